"""Replies that come in pieces. Each waits for its first, so that a refusal still has its status."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from agent_service.frontends.json_format import error_json, to_json
from workcell.errors import WorkcellError

EVENT_STREAM = "text/event-stream"
OCTET_STREAM = "application/octet-stream"
# How long a stream with nothing new to say keeps its caller waiting for the headers.
OPENING_SECONDS = 1.0

_HEADERS = {
    "cache-control": "no-store",
    "x-accel-buffering": "no",  # or nginx holds events back
    "x-content-type-options": "nosniff",  # what a model wrote must never run as a page
}


class _StreamedResponse(Response):
    def __init__(self, media_type: str) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(_HEADERS)
        self._has_begun = False
        self._writing = asyncio.Lock()

    async def _write(self, send: Send, data: bytes, *, more: bool = True) -> None:
        async with self._writing:
            if not self._has_begun:
                self._has_begun = True
                head = {"status": self.status_code, "headers": self.raw_headers}
                await send({"type": "http.response.start", **head})
            await send({"type": "http.response.body", "body": data, "more_body": more})

    def _keep_alive(
        self, scope: Scope, send: Send, filler: bytes, first_seconds: float | None = None
    ) -> asyncio.Task[None]:
        """A proxy cuts a reply that is quiet for long."""
        seconds = scope["app"].state.settings.http_keepalive_seconds

        async def fill() -> None:
            await asyncio.sleep(first_seconds or seconds)
            while True:
                await self._write(send, filler)
                await asyncio.sleep(seconds)

        return asyncio.create_task(fill())


class SlowJson(_StreamedResponse):
    """A JSON reply that may take long. Meanwhile it sends blank lines, which parsers skip."""

    def __init__(self, reply: Callable[[], Awaitable[Response]]) -> None:
        super().__init__(JSONResponse.media_type)
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeping_alive = self._keep_alive(scope, send, b"\n")
        try:
            reply = await self._reply()
        except WorkcellError as error:
            if not self._has_begun:
                raise
            reply = JSONResponse(error_json(error))
        finally:
            keeping_alive.cancel()
        if self._has_begun:
            await self._write(send, bytes(reply.body), more=False)
        else:
            await reply(scope, receive, send)


class Download(_StreamedResponse):
    def __init__(self, source: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__(media_type)
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source) as pieces:
            async for piece in pieces:
                await self._write(send, piece)
        await self._write(send, b"", more=False)


class EventStream(_StreamedResponse):
    """Server-sent events, from a streamed RPC's replies."""

    def __init__(self, replies: AsyncGenerator[Any, None], render: Callable[[Any], bytes]) -> None:
        super().__init__(EVENT_STREAM)
        self._source, self._render = replies, render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeping_alive = self._keep_alive(scope, send, b": keep-alive\n\n", OPENING_SECONDS)
        last = b""
        try:
            async with aclosing(self._source) as replies:
                async for reply in replies:
                    await self._write(send, self._render(reply))
        except WorkcellError as error:
            if not self._has_begun:
                raise
            last = sse_message("error", error_json(error))
        finally:
            keeping_alive.cancel()
        if not self._has_begun:
            self.status_code = 204  # tells an EventSource not to connect again
        await self._write(send, last, more=False)


def task_event(reply: Any) -> bytes:
    """A live event has no id, so Last-Event-ID is always that of a stored one."""
    event = to_json(reply.event)
    return sse_message(event["kind"], event, event["sequence"])


def sse_message(name: str, data: Any, sequence: int = 0) -> bytes:
    position = f"id: {sequence}\n" if sequence else ""
    return f"{position}event: {name}\ndata: {json.dumps(data)}\n\n".encode()
