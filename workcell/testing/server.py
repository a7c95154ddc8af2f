"""The scripted model's server."""

import asyncio
import contextlib
import inspect
import json
import math
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, Self

import h11

from workcell.errors import ConfigurationError
from workcell.testing import strict as rules
from workcell.testing.http import Exchange, receive
from workcell.testing.replies import Completion, error_of, listing
from workcell.testing.script import (
    Fault,
    Json,
    ListedModel,
    ScriptFile,
    Turn,
    TurnFunction,
    is_summary_request,
    locate,
    summary,
    text_of,
)

KEEP_ALIVE_SECONDS = 0.1
_BACKLOG = 2048
_ROOT = "/api/v1"
_KEEP_ALIVE = b": OPENROUTER PROCESSING\n\n"
_DONE = b"data: [DONE]\n\n"


class _RefusedError(Exception):
    pass


class ScriptedModel:
    """Answers from scripts, in OpenRouter's wire format. See docs/guides/testing.md."""

    def __init__(
        self,
        *,
        listen: str = "127.0.0.1:0",
        strict: bool = True,
        api_key: str = "",
        max_recorded: int = 10_000,
    ) -> None:
        self.base_url = ""
        self.refusals: deque[str] = deque(maxlen=max_recorded)
        self.routes: dict[str, Callable[[Exchange], Awaitable[None]]] = {
            "GET /models": self._list_models,
            "GET /key": lambda exchange: exchange.reply(200, {"data": {"limit": None}}),
            "POST /chat/completions": self._chat,
        }
        self._listen, self._strict, self._api_key = listen, strict, api_key
        self._recorded: deque[tuple[str, Json]] = deque(maxlen=max_recorded)
        self._scripts: dict[str, list[Turn | TurnFunction]] = {}
        self._models: dict[str, ListedModel] = {}
        self._outages: dict[str, Fault] = {}
        self._faults_used: Counter[tuple[str, int, str, int]] = Counter()
        self._connections: set[asyncio.Task[None]] = set()
        self.add_model("anthropic/claude-sonnet-5.5")
        self.add_model("openai/gpt-6-luna", prices=(0.1, 0.5))
        self.add_model("scripted/small", window=16_384)
        self.add_model("scripted/unpriced", prices=None)
        self.add_model("scripted/blind", sees_images=False)

    @classmethod
    def from_file(cls, path: str | Path, **options: Any) -> Self:
        file = ScriptFile.read(Path(path))
        model = cls(**options)
        model._models |= {listed.id: listed for listed in file.models}
        for script in (file, *file.scripts):
            if script.turns:
                model.script(script.match, script.turns)
        return model

    def script(self, match: str, turns: Iterable[Json | Turn | TurnFunction]) -> None:
        """Answers the conversations in which a user message contains `match`."""
        self._scripts[match] = [
            turn if callable(turn) else Turn.parse(turn, f"Turn {number}")
            for number, turn in enumerate(turns, 1)
        ]
        for key in [key for key in self._faults_used if key[0] == match]:
            del self._faults_used[key]

    def add_model(self, name: str, **traits: Any) -> str:
        """Lists a model, with any of `window`, `prices` and `sees_images`."""
        self._models[name] = ListedModel.parse({"id": name, **traits}, f"The model {name}")
        return name

    def set_outage(self, model: str, fault: Json | int | str | None) -> None:
        """Fails every request to one model, until it is set to None."""
        if fault is None:
            self._outages.pop(model, None)
        else:
            self._outages[model] = Fault.parse(fault, "The fault")

    @property
    def requests(self) -> list[Json]:
        return [body for _, body in self._recorded]

    def requests_for(self, match: str) -> list[Json]:
        return [
            body
            for script, body in self._recorded
            if script == match
            or any(match in text_of(each) for each in body["messages"] if each["role"] == "user")
        ]

    async def __aenter__(self) -> Self:
        host, _, port = self._listen.rpartition(":")
        host = host or "127.0.0.1"
        try:
            self._server = await asyncio.start_server(
                self._accept, host.strip("[]"), int(port), backlog=_BACKLOG
            )
        except (OSError, ValueError, OverflowError) as error:
            raise ConfigurationError(
                f"Can't listen on {self._listen}: {error}. Give a free HOST:PORT."
            ) from None
        self.base_url = f"http://{host}:{self._server.sockets[0].getsockname()[1]}{_ROOT}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, h11.ProtocolError):
            while not writer.is_closing() and (exchange := await receive(reader, writer)):
                route = self.routes.get(f"{exchange.method} {exchange.path.removeprefix(_ROOT)}")
                authorization = exchange.headers.get("authorization")
                if self._api_key and authorization != f"Bearer {self._api_key}":
                    await exchange.refuse(401, "No auth credentials found")
                elif route:
                    await route(exchange)
                else:
                    await exchange.refuse(404, f"Not found. The base URL is {self.base_url}")
                if exchange.headers.get("connection", "").lower() == "close":
                    return

    async def _list_models(self, exchange: Exchange) -> None:
        await exchange.reply(200, {"data": [listing(model) for model in self._models.values()]})

    async def _chat(self, exchange: Exchange) -> None:
        try:
            body = json.loads(exchange.body)
            model, prompt_tokens, match, taken = self._admit(body)
            turn = await self._turn(body, match, taken)
        except Exception as error:  # a malformed request, or a failed assertion in a turn function
            reason = str(error) if isinstance(error, _RefusedError) else repr(error)
            self.refusals.append(reason)
            return await exchange.refuse(400, reason)
        fault = self._outages.get(model.id) or self._next_fault(turn, body, match, taken)
        if fault and fault.kind == "empty":
            turn, fault = Turn(usage=fault.usage or {}), None
        completion = Completion(turn, body, model, prompt_tokens)
        if fault:
            return await _fail(exchange, completion, fault)
        await asyncio.sleep(turn.delay_seconds)
        if not body.get("stream"):
            return await exchange.reply(200, completion.whole())
        return await _stream(exchange, completion, turn)

    def _admit(self, body: Json) -> tuple[ListedModel, int, str, int]:
        prompt_tokens = rules.count_prompt_tokens(body)
        match, taken = locate(body, self._scripts)
        self._recorded.append((match, body))
        model = self._models.get(body["model"])
        if not self._strict:
            model = model or ListedModel(id=body["model"])
        elif not model:
            raise _RefusedError(f"{body['model']} is not a valid model ID")
        elif reason := next(rules.refusals(body, model, prompt_tokens), None):
            raise _RefusedError(reason)
        return model, prompt_tokens, match, taken

    async def _turn(self, body: Json, match: str, taken: int) -> Turn:
        if is_summary_request(body):
            return summary(match, taken)
        if match not in self._scripts:
            raise _RefusedError("No script matches a user message of this conversation.")
        if taken >= len(self._scripts[match]):
            raise _RefusedError(f"The script {match!r} has no turn {taken + 1}.")
        turn = self._scripts[match][taken]
        if isinstance(turn, Turn):
            return turn
        made = turn(body)
        return Turn.parse(await made if inspect.isawaitable(made) else made, f"Turn {taken + 1}")

    def _next_fault(self, turn: Turn, body: Json, match: str, taken: int) -> Fault | None:
        for index, fault in enumerate(turn.faults):
            key = (match, taken, str(body.get("session_id")), index)
            if fault.model in ("", body["model"]) and self._faults_used[key] != fault.times:
                self._faults_used[key] += 1
                return fault
        return None


def _events(chunks: Iterable[Json]) -> bytes:
    # Like OpenRouter, it leaves U+2028 and the like unescaped.
    text = "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks)
    return text.encode(errors="backslashreplace")


async def _stream(exchange: Exchange, completion: Completion, turn: Turn) -> None:
    exchange.start(200, "text/event-stream")
    deltas, seconds = list(completion.deltas()), turn.stream_seconds
    if turn.pause_seconds:
        before = [each for each in deltas if "tool_calls" not in each["choices"][0]["delta"]]
        await exchange.send(_events(before))
        del deltas[: len(before)]
        for _ in range(math.ceil(turn.pause_seconds / KEEP_ALIVE_SECONDS)):
            await exchange.send(_KEEP_ALIVE)
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
    while seconds and deltas:
        await exchange.send(_events([deltas.pop(0)]))
        pause = seconds / (len(deltas) + 1)
        await asyncio.sleep(pause)
        seconds -= pause
    await exchange.send(_KEEP_ALIVE + _events(deltas + completion.ending()) + _DONE, last=True)


async def _fail(exchange: Exchange, completion: Completion, fault: Fault) -> None:
    if fault.kind == "status":
        return await exchange.reply(fault.status or 502, error_of(fault), fault.retry_after)
    if fault.kind == "raw":
        is_json = fault.body.startswith("{")
        exchange.start(fault.status or 200, "application/json" if is_json else "text/event-stream")
        return await exchange.send(fault.body.encode(), last=True)
    exchange.start(200, "text/event-stream")
    await exchange.send(_events(list(completion.deltas())[: fault.after_events]))
    if fault.kind == "reset":
        await asyncio.sleep(KEEP_ALIVE_SECONDS)  # a reset discards what the client hasn't yet read
        return exchange.reset()
    while fault.kind in ("stall", "silence") and not exchange.reader.at_eof():
        if fault.kind == "stall":
            await exchange.send(_KEEP_ALIVE)
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
    failure = [completion.failure(fault)] if fault.kind == "error" else []
    return await exchange.send(_events(failure), last=True)
