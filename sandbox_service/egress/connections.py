"""The byte streams that the gate joins: to a command, to a server, and TLS over either."""

import asyncio
import functools
import ssl
from collections.abc import Callable, Coroutine
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Protocol

import h11

from sandbox_service.egress.access import Access, Tunnel
from sandbox_service.egress.upstream import UpstreamProxy

CHUNK_BYTES = 64 * 1024
# How long a server may go on answering a client that has stopped sending, and may be gone.
HALF_CLOSED_SECONDS = 300

Headers = list[tuple[bytes, bytes]]


class ByteStream(Protocol):
    async def read(self) -> bytes:
        """The next bytes, or none once the peer has stopped sending. Cancelling it loses none."""

    async def write(self, data: bytes) -> None:
        """Waits while the peer isn't reading. May raise OSError if it has gone."""


class Paced:
    """Writes within the sandbox's bandwidth, and can take back what was read."""

    def __init__(self, connection: ByteStream, access: Access, tunnel: Tunnel) -> None:
        self._connection = connection
        self._access = access
        self._tunnel = tunnel
        self._unread = b""

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def read(self) -> bytes:
        data, self._unread = self._unread, b""
        return data or await self._connection.read()

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), self._access.burst_bytes):
            piece = data[start : start + self._access.burst_bytes]
            with self._tunnel.in_use():
                await self._access.bandwidth.acquire(len(piece))
                await self._connection.write(piece)


class Socket:
    """Any bytes to or from a server count as reaching it."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, access: Access, host: str
    ) -> None:
        self._reader = reader
        self.writer = writer
        self._note = functools.partial(access.contacts.note_reached, host)
        self._note()

    async def read(self) -> bytes:
        if data := await self._reader.read(CHUNK_BYTES):
            self._note()
        return data

    async def write(self, data: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self._note()
        self.writer.write(data)
        await self.writer.drain()


class Server(Paced):
    def __init__(self, socket: Socket, access: Access, tunnel: Tunnel) -> None:
        super().__init__(socket, access, tunnel)
        self._writer = socket.writer
        self.proxy: UpstreamProxy | None = None
        """Set if a proxy reads this connection's requests. It would obey any bytes as its own."""
        self.origin = b""
        """What such a proxy needs before each request's path."""

    def addressed(self, method: bytes, path: bytes, headers: Headers) -> h11.Request:
        if self.proxy and self.proxy.authorization:
            headers = [*headers, (b"Proxy-Authorization", self.proxy.authorization.encode())]
        return h11.Request(method=method, target=self.origin + path, headers=headers)

    def secrets_in_answer(self, status: int) -> list[str]:
        """A proxy's error page may quote the request that it got."""
        is_error = status >= HTTPStatus.BAD_REQUEST
        return list(filter(None, [self.proxy.authorization])) if self.proxy and is_error else []

    def proxy_rejection(self, status: int) -> str:
        is_rejected = status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED
        return self.proxy.rejection() if self.proxy and is_rejected else ""

    def end_writing(self) -> None:
        """TLS has no half-closed state, so there it hangs up."""
        if not self._writer.can_write_eof():
            self.close()
        elif not self._writer.is_closing():
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.transport.abort()


Download = Callable[[Server, ByteStream], Coroutine[Any, Any, None]]


class Connector(Protocol):
    async def __call__(self, *, tls: bool) -> Server: ...


class TlsClient:
    """A command's connection, with the gate as the TLS server. asyncio's TLS needs a socket."""

    def __init__(self, connection: ByteStream, context: ssl.SSLContext) -> None:
        self._connection = connection
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    async def handshake(self) -> None:
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                pass
            finally:
                await self._flush()
            await self._fill()

    async def read(self) -> bytes:
        while True:
            try:
                return self._tls.read(CHUNK_BYTES)
            except ssl.SSLWantReadError:
                await self._fill()
            except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
                return b""

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    async def close(self) -> None:
        """Says that nothing was cut off, and waits for no answer."""
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()

    async def _fill(self) -> None:
        if data := await self._connection.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()

    async def _flush(self) -> None:
        await self._connection.write(self._outgoing.read())


async def both_ways(upload: Coroutine[Any, Any, None], download: Coroutine[Any, Any, None]) -> None:
    """Ends when the download does, or when either fails."""
    up, down = asyncio.create_task(upload), asyncio.create_task(download)
    try:
        done, _ = await asyncio.wait([up, down], return_when=asyncio.FIRST_COMPLETED)
        if up in done:
            up.result()
        async with asyncio.timeout(HALF_CLOSED_SECONDS):
            await down
    finally:
        up.cancel()
        down.cancel()
        await asyncio.gather(up, down, return_exceptions=True)


async def copy(source: ByteStream, sink: ByteStream) -> None:
    while data := await source.read():
        await sink.write(data)


async def relay(client: ByteStream, server: Server, download: Download = copy) -> None:
    async def upload() -> None:
        with suppress(OSError):
            await copy(client, server)
            server.end_writing()

    await both_ways(upload(), download(server, client))
