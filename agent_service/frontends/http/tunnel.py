"""An RPC that streams bytes both ways, as a WebSocket with binary frames."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from agent_service.frontends.http.middleware import BODY_STALL_SECONDS
from agent_service.frontends.http.requests import url_request
from agent_service.frontends.http.websocket import REFUSED, accept
from agent_service.frontends.json_format import error_json
from workcell.errors import WorkcellError
from workcell.sandbox import v1 as sandbox_pb


async def serve_tunnel(method: str, socket: WebSocket) -> None:
    first = url_request(method, socket)
    # A sandbox that is not the caller's is refused with the handshake, as on any other route.
    look = sandbox_pb.GetSandboxRequest(sandbox_id=first.sandbox_id, peek=True)
    await socket.state.calls.call("GetSandbox", look)
    await accept(socket)
    frames: asyncio.Queue[bytes] = asyncio.Queue(1)

    async def requests() -> AsyncGenerator[Any, None]:
        yield first
        while data := await frames.get():  # an empty frame half-closes
            yield type(first)(data=data)

    halves = [
        asyncio.create_task(_send(socket, socket.state.calls.stream(method, requests()))),
        asyncio.create_task(_receive(socket, frames)),
    ]
    try:
        with suppress(WebSocketDisconnect, TimeoutError):
            await next(asyncio.as_completed(halves))
    finally:
        for half in halves:
            half.cancel()


async def _send(socket: WebSocket, replies: AsyncGenerator[Any, None]) -> None:
    try:
        async with aclosing(replies):
            async for reply in replies:
                await socket.send_bytes(reply.data)
    except WorkcellError as error:
        await socket.send_json(error_json(error))
        await socket.close(REFUSED)
    else:
        await socket.close()


async def _receive(socket: WebSocket, frames: asyncio.Queue[bytes]) -> None:
    while (frame := await socket.receive())["type"] == "websocket.receive":
        # While this waits for a server that doesn't read, a hang-up goes unnoticed.
        async with asyncio.timeout(BODY_STALL_SECONDS):
            await frames.put(frame.get("bytes") or (frame.get("text") or "").encode())
