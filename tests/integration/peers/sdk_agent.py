"""An agent on a2a-sdk's own server, on loopback. A message's first word says what it does."""

import asyncio
import base64
import socket
from collections import defaultdict

import uvicorn
from a2a import types as a2a
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.support.services import eventually

KEY = "key-of-the-peer-agent"
CARD = "/.well-known/agent-card.json"
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


class SdkAgent(AgentExecutor):
    """It serves JSON-RPC at `url`, REST at `url/rest`, and version 0.3 at `url/old`."""

    def __init__(self):
        self.received, self.cancelled, self.requests = [], [], []
        self.released = defaultdict(asyncio.Event)
        self.refusing = 0
        """How many of the next requests get a 503."""
        self.accepting = asyncio.Event()
        """While it is clear, the replies to calls are held back."""
        self.accepting.set()
        self._texts, self._turns = {}, defaultdict(list)

    async def execute(self, context, queue):
        text = context.get_user_input()
        self.received.append(text)
        self._texts[context.task_id] = text
        (turns := self._turns[context.context_id]).append(text)
        verb = text.split()[0]
        if verb == "chat":
            return await queue.enqueue_event(new_text_message(f"You said: {text}"))
        if not context.current_task:
            await queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(queue, context.task_id, context.context_id)

        def saying(words):
            return task.new_agent_message([a2a.Part(text=words)])

        await task.start_work()
        if verb == "wait":
            await self.released[text].wait()
        elif verb == "question":
            return await task.requires_input(saying("Which year?"))
        elif verb == "fail":
            return await task.failed(saying(f"The archive refused my key {KEY}."))
        elif verb == "reject":
            return await task.reject()
        elif verb == "login":
            return await task.requires_auth(saying("Sign in first."))
        elif verb == "long":
            await task.add_artifact([a2a.Part(text="x" * int(text.split()[1]))])
        elif verb == "files":
            parts = [
                new_data_part({"rows": 3}),
                a2a.Part(raw=PNG, filename="plot.png"),
                a2a.Part(raw="a,é\n".encode(), filename="table.csv"),
                a2a.Part(raw=b"\0\1", filename="model.bin"),
                a2a.Part(url=f"{self.url}/download", filename="all.zip"),
            ]
            await task.add_artifact(parts, name="data")
        await task.add_artifact([a2a.Part(text="Heard")], "report", name="report")
        await task.add_artifact([a2a.Part(text=f": {' + '.join(turns)}")], "report", append=True)
        return await task.complete()

    async def cancel(self, context, queue):
        self.cancelled.append(self._texts[context.task_id])
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()

    def card(self, url, binding="JSONRPC"):
        return a2a.AgentCard(
            name="Librarian",
            description="Finds things in the archive.",
            version="1",
            supported_interfaces=[
                a2a.AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")
            ],
            capabilities=a2a.AgentCapabilities(streaming=True),
            skills=[a2a.AgentSkill(id="find", name="Find", description="Looks a report up.")],
        )

    async def __aenter__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        url = self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        card = self.card(f"{url}/rpc")
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), card)
        old_card = {"name": "Old", "url": f"{url}/old/rpc", "protocolVersion": "0.3.0"}
        self._routes = Starlette(
            routes=[
                *create_agent_card_routes(card),
                *create_jsonrpc_routes(handler, "/rpc"),
                Route(f"/old{CARD}", lambda _: JSONResponse(old_card)),
                *create_jsonrpc_routes(handler, "/old/rpc", enable_v0_3_compat=True),
                *create_agent_card_routes(
                    self.card(f"{url}/rest", "HTTP+JSON"), card_url="/rest-card.json"
                ),
                *create_rest_routes(handler, path_prefix="/rest"),
            ]
        )
        config = uvicorn.Config(self._serve, interface="asgi3", lifespan="off", log_config=None)
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        await eventually(lambda: self._server.started)
        return self

    async def __aexit__(self, *_):
        for release in self.released.values():
            release.set()
        self._server.should_exit = True
        await self._serving

    async def _serve(self, scope, receive, send):
        async def held_back(message):
            await self.accepting.wait()
            await send(message)

        self.requests.append(scope["path"])
        app = self._routes
        if Headers(scope=scope).get("authorization") != f"Bearer {KEY}":
            app = Response(status_code=401)
        elif self.refusing:
            self.refusing, app = self.refusing - 1, Response(status_code=503)
        await app(scope, receive, held_back if scope["method"] == "POST" else send)
