"""An HTTP and CONNECT proxy that checks the name, resolves it once, and connects to that address.

gate = Gate(settings)                                          # one a service
access = gate.access(spec.allowed_hosts, bytes_per_second)     # one a sandbox
with access.grant(request.allowed_hosts): ...                  # round each command
await gate.serve(connection, access)                           # for each tunnelled connection
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_network
from typing import Protocol
from urllib.parse import urlsplit

import h11
import structlog

from sandbox_service.egress.access import Access, Tunnel
from sandbox_service.egress.rules import is_reachable, matches
from sandbox_service.egress.settings import EgressSettings
from workcell.credentials import parse_credentials
from workcell.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    WorkcellError,
)
from workcell.hosts import canonical_host
from workcell.sandbox import v1 as pb

MAX_ADDRESSES = 4  # of one name, tried in turn
MAX_HEAD_BYTES = 64 * 1024
CHUNK_BYTES = 64 * 1024
HEAD_SECONDS = 30
CONNECT_SECONDS = 10
# How long a server may go on answering a client that has stopped sending, and may be gone.
HALF_CLOSED_SECONDS = 300

_HTTP_STATUS = {InvalidArgumentError: 400, PermissionDeniedError: 403}
_HOP_HEADERS = {b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization"}
_KEEP_ALIVE_LINE = re.compile(rb"(?im)^(connection|keep-alive):.*\n")
_INTERIM_STATUS = re.compile(rb"HTTP/\S+ 1")

log = structlog.get_logger()


class Connection(Protocol):
    """One TCP connection that a command made to its sandbox's proxy port."""

    async def read(self) -> bytes:
        """The next bytes, or none once the command has stopped sending."""

    async def write(self, data: bytes) -> None:
        """Waits while the command isn't reading. May raise OSError if it has gone."""


@dataclass(frozen=True)
class _Request:
    host: str
    port: int
    is_tunnel: bool
    first_bytes: bytes  # for the server


class Gate:
    def __init__(self, settings: EgressSettings) -> None:
        self._settings = settings
        self._listed = [ip_network(text) for text in settings.egress_private_addresses]

    def access(
        self,
        allowed_hosts: Iterable[str],
        bytes_per_second: int = 0,
        credentials: Sequence[pb.Credential] = (),
    ) -> Access:
        """Raises InvalidArgumentError for a bad pattern, as `rules.host_patterns` does."""
        most = self._settings.egress_bytes_per_second
        return Access(
            allowed_hosts, min(bytes_per_second or most, most), parse_credentials(credentials)
        )

    async def resolve(self, host: str, access: Access) -> list[str]:
        """The addresses at which a canonical host may be reached. Connect to these, never to it."""
        # The name comes first, since even a look-up carries data out.
        if not access.allows(host):
            raise _refusal(host, access, "it is not in allowed_hosts")
        if not matches(self._settings.egress_hosts, host):
            raise _refusal(host, access, "it is not in the operator's WORKCELL_EGRESS_HOSTS")
        addresses = await access.resolver.addresses(host)
        if addresses is None:
            raise unreachable(host, "the name server did not answer")
        if reachable := [str(each) for each in addresses if is_reachable(each, self._listed)]:
            return reachable[:MAX_ADDRESSES]
        # The same for a name that doesn't exist, or a command could list a private network's names.
        raise _refusal(
            host, access, "it has no public address, nor one in WORKCELL_EGRESS_PRIVATE_ADDRESSES"
        )

    async def serve(self, connection: Connection, access: Access) -> None:
        """Carries one request or tunnel. The caller closes the connection afterwards."""
        with suppress(OSError):  # either end hung up, a wait ran out, or the tunnel was cut
            try:
                await self._carry(connection, access)
            except WorkcellError as error:
                async with asyncio.timeout(HEAD_SECONDS):
                    await connection.write(_error_response(error))

    async def _carry(self, connection: Connection, access: Access) -> None:
        request = await _read_request(connection)
        async with access.tunnel(request.host) as tunnel:
            reader, writer = await _connect(request, await self.resolve(request.host, access))
            access.contacts.note_reached(request.host)
            try:
                await _relay(request, connection, reader, writer, access, tunnel)
            finally:
                writer.transport.abort()


def unreachable(host: str, why: str) -> WorkcellError:
    # Not UNAVAILABLE, which tells a caller that this service is down.
    return FailedPreconditionError("HOST_UNREACHABLE", f"Can't get an answer from {host}: {why}.")


def _refusal(host: str, access: Access, why: str) -> WorkcellError:
    access.contacts.note_refused(host)
    log.debug("host_refused", host=host, why=why)
    return PermissionDeniedError("HOST_NOT_ALLOWED", f"The host {host} is not allowed: {why}.")


def _error_response(error: WorkcellError) -> bytes:
    """pip shows only the status line, npm a JSON body's `error`, and git a text/plain body."""
    body = json.dumps({"error": error.message}) + "\n"
    return (
        f"HTTP/1.1 {_HTTP_STATUS.get(type(error), 502)} {error.message}\r\n"
        f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
        f"Connection: close\r\n\r\n{body}"
    ).encode()


async def _read_request(connection: Connection) -> _Request:
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
    try:
        async with asyncio.timeout(HEAD_SECONDS):
            while (head := parser.next_event()) is h11.NEED_DATA:
                parser.receive_data(await connection.read())
        if not isinstance(head, h11.Request):
            raise ConnectionResetError
        return _understand(head, parser.trailing_data[0])
    except (h11.ProtocolError, ValueError):
        raise InvalidArgumentError(
            "BAD_PROXY_REQUEST", "This proxy takes CONNECT HOST:PORT, or a whole http:// URL."
        ) from None


def _understand(head: h11.Request, rest: bytes) -> _Request:
    is_tunnel = head.method == b"CONNECT"
    url = urlsplit(("http://" if is_tunnel else "") + head.target.decode())
    host = canonical_host(url.hostname or "")
    if not host or url.scheme != "http" or (is_tunnel and not url.port):
        raise ValueError(head.target)
    if is_tunnel:
        return _Request(host, url.port or 0, True, rest)
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    lines = [
        b"%s %s HTTP/%s" % (head.method, target.encode(), head.http_version),
        b"Host: " + url.netloc.rpartition("@")[2].encode(),
        *(b"%s: %s" % pair for pair in head.headers.raw_items() if _is_end_to_end(pair[0])),
        b"Connection: close\r\n\r\n",
    ]
    return _Request(host, url.port or 80, False, b"\r\n".join(lines) + rest)


def _is_end_to_end(header: bytes) -> bool:
    return header.lower() not in _HOP_HEADERS


async def _connect(
    request: _Request, addresses: list[str]
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    for address in addresses:
        with suppress(OSError):
            async with asyncio.timeout(CONNECT_SECONDS):
                return await asyncio.open_connection(address, request.port, limit=MAX_HEAD_BYTES)
    raise unreachable(request.host, f"it does not answer on port {request.port}")


async def _relay(
    request: _Request,
    connection: Connection,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    access: Access,
    tunnel: Tunnel,
) -> None:
    """Ends when the server has no more to say."""

    async def paced(data: bytes, write: Callable[[bytes], Awaitable[None]]) -> None:
        for start in range(0, len(data), access.burst_bytes):
            piece = data[start : start + access.burst_bytes]
            access.contacts.note_reached(request.host)
            with tunnel.in_use():
                await access.bandwidth.acquire(len(piece))
                await write(piece)

    async def to_server(data: bytes) -> None:
        if writer.is_closing():
            raise ConnectionResetError
        writer.write(data)
        await writer.drain()

    async def upload() -> None:
        with suppress(OSError):
            await paced(request.first_bytes, to_server)
            while data := await connection.read():
                await paced(data, to_server)
            if not writer.is_closing():
                writer.write_eof()

    async def download() -> None:
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            if not request.is_tunnel:
                while _INTERIM_STATUS.match(head := await reader.readuntil(b"\r\n\r\n")):
                    await paced(head, connection.write)
                # The client's next request may be for another host, so it needs a new connection.
                head = _KEEP_ALIVE_LINE.sub(b"", head[:-2]) + b"Connection: close\r\n\r\n"
                await paced(head, connection.write)
            while data := await reader.read(CHUNK_BYTES):
                await paced(data, connection.write)

    if request.is_tunnel:
        await connection.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    up, down = asyncio.create_task(upload()), asyncio.create_task(download())
    try:
        done, _ = await asyncio.wait([up, down], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
        await asyncio.wait_for(down, HALF_CLOSED_SECONDS)
    finally:
        up.cancel()
        down.cancel()
