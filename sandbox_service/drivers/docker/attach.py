"""The standard streams of a container, or of a program run in it by exec, as plain bytes.

docker-py's own attach blocks, and can swallow the bytes that come with the HTTP reply.
"""

import asyncio
import json
import ssl
import struct
from typing import Any, cast
from urllib.parse import urlsplit

from sandbox_service.drivers.base import engine_down
from sandbox_service.drivers.docker.engine import CALL_TIMEOUT_SECONDS
from sandbox_service.transport.channel import Receiver

MAX_HTTP_HEAD_BYTES = 16 << 10
# Before each piece of output: which stream it is from, and its length.
_HEADER = struct.Struct("!BxxxI")
_STDOUT = 1
# In the reply to a wait, and in no refusal of one.
_EXIT_FIELD = b'"StatusCode"'
_LAST_OUTPUT_SECONDS = 1


async def attach(api: Any, container: str, receiver: Receiver) -> asyncio.Transport:
    endpoint = f"containers/{container}/attach?stream=1&stdin=1&stdout=1&stderr=1"
    return await _upgrade(api, endpoint, "", Demultiplexer(receiver))


async def watch_stderr(api: Any, container: str, receiver: Receiver) -> asyncio.Transport:
    """The receiver gets the container's diagnostics, and is not told of this connection."""
    endpoint = f"containers/{container}/attach?stream=1&stderr=1"
    return await _upgrade(api, endpoint, "", Demultiplexer(_StderrOnly(receiver)))


async def start_exec(
    api: Any, container: str, exec_id: str, receiver: Receiver, first_input: bytes
) -> None:
    """Docker can leave an exec's stream open when the host kills gVisor, so its exit is watched."""
    watch, stream = _ExitWatch(), Demultiplexer(receiver, first_input)
    watching = await _upgrade(api, f"containers/{container}/wait", "", watch)
    try:
        body = json.dumps({"Detach": False, "Tty": False})
        transport = await _upgrade(api, f"exec/{exec_id}/start", body, stream)
    except BaseException:
        watching.abort()
        raise
    later = asyncio.get_running_loop().call_later
    watch.exited.add_done_callback(lambda _: later(_LAST_OUTPUT_SECONDS, transport.abort))
    stream.ended.add_done_callback(lambda _: watching.abort())


async def _upgrade(
    api: Any, endpoint: str, body: str, protocol: asyncio.Protocol
) -> asyncio.Transport:
    loop, url = asyncio.get_running_loop(), urlsplit(api.base_url)
    if url.scheme == "http+docker":
        path = api.get_adapter(api.base_url).socket_path
        connecting = loop.create_unix_connection(lambda: protocol, path)
    else:
        tls = _tls_context(api) if url.scheme == "https" else None
        connecting = loop.create_connection(
            lambda: protocol, url.hostname or "", url.port or 0, ssl=tls
        )
    try:
        async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
            transport, _ = await connecting
    except OSError:
        raise engine_down() from None
    transport.write(
        f"POST {url.path}/v{api.api_version}/{endpoint} HTTP/1.1\r\nHost: {url.netloc}\r\n"
        "Connection: Upgrade\r\nUpgrade: tcp\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return transport


def _tls_context(api: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=api.verify if isinstance(api.verify, str) else None)
    if not api.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if api.cert:
        context.load_cert_chain(*api.cert)
    return context


class _ExitWatch(asyncio.Protocol):
    def __init__(self) -> None:
        self.exited: asyncio.Future[None] = asyncio.Future()
        self._tail = b""

    def data_received(self, data: bytes) -> None:
        self._tail = self._tail[-len(_EXIT_FIELD) :] + data
        if _EXIT_FIELD in self._tail and not self.exited.done():
            self.exited.set_result(None)


class _StderrOnly(Receiver):
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def stderr_received(self, data: bytes | memoryview) -> None:
        self._receiver.stderr_received(data)


class Demultiplexer(asyncio.Protocol):
    """Strips the HTTP reply and the headers. Input has none, so the receiver writes directly."""

    def __init__(self, receiver: Receiver, first_input: bytes = b"") -> None:
        self.ended: asyncio.Future[None] = asyncio.Future()
        self._receiver = receiver
        self._first_input = first_input
        self._is_upgraded = False
        self._unparsed = b""  # The start of the HTTP reply, or of a header.
        self._source = self._remaining = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set_result(None)
        self._receiver.connection_lost(error)

    def pause_writing(self) -> None:
        self._receiver.pause_writing()

    def resume_writing(self) -> None:
        self._receiver.resume_writing()

    def data_received(self, data: bytes) -> None:
        data, self._unparsed = self._unparsed + data, b""
        rest = memoryview(data if self._is_upgraded else self._upgrade(data))
        while rest and not self._transport.is_closing():
            if not self._remaining:
                if len(rest) < _HEADER.size:
                    self._unparsed = bytes(rest)
                    return
                self._source, self._remaining = _HEADER.unpack_from(rest)
                rest = rest[_HEADER.size :]
            piece, rest = rest[: self._remaining], rest[self._remaining :]
            self._remaining -= len(piece)
            if self._source == _STDOUT:
                self._receiver.data_received(piece)
            else:
                self._receiver.stderr_received(piece)

    def _upgrade(self, data: bytes) -> bytes:
        head, found, rest = data.partition(b"\r\n\r\n")
        if not found and len(data) < MAX_HTTP_HEAD_BYTES:
            self._unparsed = data
        elif head.split()[1:2] in ([b"101"], [b"200"]):
            self._is_upgraded = True
            if self._first_input:
                self._transport.write(self._first_input)
            self._receiver.connection_made(self._transport)
        else:
            self._transport.abort()
        return rest
