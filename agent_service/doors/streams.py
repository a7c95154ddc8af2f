"""Replies that come in pieces. Each waits for its first, so that a refusal still has its status."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from agent_service.doors.json_form import Json, error_json, to_json
from workcell.errors import WorkcellError

EVENT_STREAM = "text/event-stream"
# How long a stream with nothing new to say keeps its caller waiting for the headers.
OPENING_SECONDS = 1.0

_HEADERS = {
    "cache-control": "no-store",
    "x-accel-buffering": "no",  # or nginx holds events back
    "x-content-type-options": "nosniff",  # what a model wrote must never run as a page
}


class _Pieces(Response):
    def __init__(self, source: AsyncGenerator[Any, None], media_type: str) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(_HEADERS)
        self._source = source
        self._has_begun = False
        self._writing = asyncio.Lock()

    async def _write(self, send: Send, data: bytes, *, more: bool = True) -> None:
        async with self._writing:
            if not self._has_begun:
                self._has_begun = True
                head = {"status": self.status_code, "headers": self.raw_headers}
                await send({"type": "http.response.start", **head})
            await send({"type": "http.response.body", "body": data, "more_body": more})


class Download(_Pieces):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source) as pieces:
            async for piece in pieces:
                await self._write(send, piece)
        await self._write(send, b"", more=False)


class EventStream(_Pieces):
    """Server-sent events, from a streamed RPC's replies."""

    def __init__(self, replies: AsyncGenerator[Any, None], render: Callable[[Any], bytes]) -> None:
        super().__init__(replies, EVENT_STREAM)
        self._render = render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        seconds = scope["app"].state.settings.http_keepalive_seconds
        keeping_alive = asyncio.create_task(self._keep_alive(send, seconds))
        last = b""
        try:
            async with aclosing(self._source) as replies:
                async for reply in replies:
                    await self._write(send, self._render(reply))
        except WorkcellError as error:
            if not self._has_begun:
                raise
            last = _message("error", error_json(error))
        finally:
            keeping_alive.cancel()
        if not self._has_begun:
            self.status_code = 204  # tells an EventSource not to connect again
        await self._write(send, last, more=False)

    async def _keep_alive(self, send: Send, seconds: float) -> None:
        await asyncio.sleep(OPENING_SECONDS)
        while True:
            await self._write(send, b": keep-alive\n\n")
            await asyncio.sleep(seconds)


def task_event(reply: Any) -> bytes:
    """A live event has no id, so Last-Event-ID is always that of a stored one."""
    event = to_json(reply.event)
    return _message(event["kind"], event, event["sequence"])


def command_piece(piece: tuple[str, Json]) -> bytes:
    return _message(*piece)


def _message(name: str, data: Any, sequence: int = 0) -> bytes:
    position = f"id: {sequence}\n" if sequence else ""
    return f"{position}event: {name}\ndata: {json.dumps(data)}\n\n".encode()
