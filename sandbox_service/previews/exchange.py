"""Carries one HTTP request into a sandbox and its response back, or one WebSocket."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import h11

from sandbox_service.egress.connections import copy
from sandbox_service.egress.interception import Peer
from sandbox_service.previews import headers
from sandbox_service.transport.channel import GuestStream
from workcell.errors import FailedPreconditionError

MAX_INTERIM_RESPONSES = 8


class _Tunnel:
    """A connection to a server in the sandbox. A lost sandbox is an error, and never its end."""

    def __init__(self, stream: GuestStream) -> None:
        self._stream = stream
        self._has_ended = False

    async def read(self) -> bytes:
        data = b"" if self._has_ended else (await self._stream.read())[1]
        self._has_ended = not data
        return data

    async def write(self, data: bytes) -> None:
        if data:
            await self._stream.write(data)


async def exchange(browser: Peer, request: h11.Request, stream: GuestStream, scheme: str) -> None:
    """The stream is a new connection to the server, which is used for nothing else."""
    await stream.read()
    server = Peer(_Tunnel(stream), h11.CLIENT)
    if browser.http.they_are_waiting_for_100_continue:
        await browser.send(h11.InformationalResponse(status_code=100, headers=[]))
    passed_on = headers.for_server(request, scheme)
    head = h11.Request(method=request.method, target=request.target, headers=passed_on)
    await _until_either(_upload(browser, server, head), _download(server, browser))
    if browser.http.our_state is h11.SWITCHED_PROTOCOL:
        await browser.connection.write(server.http.trailing_data[0])
        await server.connection.write(browser.http.trailing_data[0])
        await _until_either(
            copy(browser.connection, server.connection), copy(server.connection, browser.connection)
        )


async def _upload(browser: Peer, server: Peer, head: h11.Request) -> None:
    """Ends only if the browser hangs up."""
    with suppress(BrokenPipeError):  # A server may answer, and hang up, before it has read all.
        await server.send(head)
        async for data in browser.body():
            await server.send_body(data)
            await asyncio.sleep(0)
        await server.send(h11.EndOfMessage())
        if not browser.http.trailing_data[0]:  # Requests that it sends ahead can wait.
            browser.http.receive_data(data := await browser.connection.read())
            if not data:
                return
    await asyncio.Event().wait()


async def _download(server: Peer, browser: Peer) -> None:
    response = await _response(server)
    passed_on = headers.for_browser(response)
    await browser.send(
        type(response)(status_code=response.status_code, reason=response.reason, headers=passed_on)
    )
    if isinstance(response, h11.Response):
        async for data in server.body():
            await browser.send_body(data)
            await asyncio.sleep(0)  # One read can hold 40,000 chunks, and other calls must go on.
        await browser.send(h11.EndOfMessage())


async def _response(server: Peer) -> h11.Response | h11.InformationalResponse:
    """The final one, or the switch to a WebSocket."""
    with suppress(h11.RemoteProtocolError):
        for _ in range(MAX_INTERIM_RESPONSES):
            event = await server.receive()
            if isinstance(event, h11.Response):
                return event
            if not isinstance(event, h11.InformationalResponse):
                break
            if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                return event
    raise FailedPreconditionError("NOT_HTTP", "The server in the sandbox sent no HTTP response.")


async def _until_either(*works: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
