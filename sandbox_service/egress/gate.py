"""An HTTP and CONNECT proxy that connects only to the hosts and addresses that are allowed.

gate = Gate(settings, seed)                                    # one a service
access = gate.access(spec.allowed_hosts, bytes_per_second)     # one a sandbox
with access.grant(request.allowed_hosts): ...                  # round each command
await gate.serve(connection, access)                           # for each tunnelled connection
"""

import asyncio
import re
import ssl
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import h11
import httpx

from sandbox_service.egress import connections, dialing
from sandbox_service.egress.access import Access, Tunnel, error_response
from sandbox_service.egress.connections import ByteStream, Paced, Server, copy, relay
from sandbox_service.egress.dialing import Route
from sandbox_service.egress.interception import MAX_HEAD_BYTES, Interceptor, Peer
from sandbox_service.egress.routing import Router
from sandbox_service.egress.rules import Network
from sandbox_service.egress.settings import EgressSettings
from sandbox_service.egress.upstream import UpstreamProxies
from workcell._server.credentials import parse_credentials
from workcell._server.hosts import canonical_host
from workcell.errors import ConfigurationError, InvalidArgumentError, WorkcellError
from workcell.sandbox import v1 as pb

if TYPE_CHECKING:
    from sandbox_service.egress.authority import Authority

HEAD_SECONDS = 30
# A client that is silent for this long may be waiting for the server to speak first, as in SMTP.
GREETING_SECONDS = 1

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_TLS_HANDSHAKE = b"\x16"
_HTTP_START = re.compile(rb"[A-Z]+ /")
_HOP_HEADERS = {b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization"}
_KEEP_ALIVE_LINE = re.compile(rb"(?im)^(connection|keep-alive):.*\n")
_INTERIM_STATUS = re.compile(rb"HTTP/\S+ 1")
MAX_CA_BYTES = 1024 * 1024

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\s\w+/=]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class _Request:
    host: str
    port: int
    is_tunnel: bool
    first_bytes: bytes  # for the server


class Gate:
    def __init__(
        self,
        settings: EgressSettings,
        authority_seed: bytes,
        host_networks: Callable[[], Awaitable[list[Network]]] | None = None,
        proxies: UpstreamProxies | None = None,
    ) -> None:
        self._settings = settings
        self._authority_seed = authority_seed
        self.router = Router(settings, proxies or UpstreamProxies(), host_networks)
        self._is_behind_proxy = bool(proxies and proxies.all)
        self._private_roots = read_authorities(settings.sandbox_ca) if settings.sandbox_ca else ""
        self._client_context = cache(partial(client_context, self._private_roots))

    @cached_property
    def _authority(self) -> "Authority":
        """Imported late, since most services that `workcell exec` starts never need it."""
        from sandbox_service.egress.authority import Authority

        return Authority(self._authority_seed)

    def authorities(self, *, intercepts: bool) -> str:
        """The certificates, in PEM, that a command must trust besides its image's."""
        intercepts |= self._is_behind_proxy
        return self._private_roots + (self._authority.certificate if intercepts else "")

    async def _trust(self) -> ssl.SSLContext:
        return await asyncio.to_thread(self._client_context)

    def access(
        self,
        allowed_hosts: Iterable[str],
        bytes_per_second: int = 0,
        credentials: Sequence[pb.Credential] = (),
        *,
        is_operators: bool = False,
    ) -> Access:
        """Raises InvalidArgumentError for a bad pattern or credential."""
        most = self._settings.egress_bytes_per_second
        return Access(
            allowed_hosts,
            min(bytes_per_second or most, most),
            parse_credentials(credentials),
            is_operators=is_operators,
        )

    async def connect(self, route: Route, access: Access, tunnel: Tunnel, *, tls: bool) -> Server:
        needs_trust = tls or route.needs_certificate or (route.proxy and route.proxy.is_tls)
        trust = await self._trust() if needs_trust else None
        return await dialing.connect(route, access, tunnel, trust, tls=tls)

    async def serve(self, connection: ByteStream, access: Access) -> None:
        """Carries one request or tunnel. The caller closes the connection afterwards."""
        with suppress(OSError):  # either end hung up, a wait ran out, or the tunnel was cut
            try:
                request = await _read_request(connection)
                async with access.tunnel(request.host, request.port) as tunnel:
                    await self._carry(request, Paced(connection, access, tunnel), access, tunnel)
            except WorkcellError as error:
                async with asyncio.timeout(HEAD_SECONDS):
                    await connection.write(error_response(error))

    async def _carry(
        self, request: _Request, client: Paced, access: Access, tunnel: Tunnel
    ) -> None:
        route = await self.router.route(
            request.host, request.port, access, is_tunnel=request.is_tunnel
        )
        reach = partial(self.connect, route, access, tunnel)
        client.unread(request.first_bytes)
        # A proxy must get only requests that were read here, or a second one could name any host.
        is_read = route.is_forwarded or route.needs_certificate
        if not is_read and not access.must_intercept(tunnel, is_tls=request.is_tunnel):
            tunnel.may_upload = True
            with closing(await reach(tls=False)) as server:
                if request.is_tunnel:
                    await client.write(_ESTABLISHED)
                await relay(client, server, copy if request.is_tunnel else _last_answer)
        elif request.is_tunnel:
            await client.write(_ESTABLISHED)
            await self._open_tunnel(client, route, access, tunnel)
        else:
            await Interceptor(client, reach, access, tunnel, is_tls=False).run()

    async def _open_tunnel(
        self, client: Paced, route: Route, access: Access, tunnel: Tunnel
    ) -> None:
        """A host that is open to uploads stays open to protocols other than TLS and HTTP."""
        host, reach = tunnel.host, partial(self.connect, route, access, tunnel)

        def may_relay() -> bool:
            return access.allows_uploads(host) and not route.needs_certificate

        start = await _peek(client, GREETING_SECONDS if may_relay() else None)
        if start is None:
            with closing(await reach(tls=False)) as server:
                if await _speaks_first(server, client) and may_relay():
                    tunnel.may_upload = True
                    return await relay(client, server)
            start = await _peek(client)
        if not start:
            return None
        is_tls = start.startswith(_TLS_HANDSHAKE)
        takes_credential = access.must_intercept(tunnel, is_tls=is_tls) and (
            is_tls or _HTTP_START.match(start)
        )
        if may_relay() and not takes_credential:
            tunnel.may_upload = True
            with closing(await reach(tls=False)) as server:
                return await relay(client, server)
        if not is_tls:
            return await Interceptor(client, reach, access, tunnel, is_tls=False).run()
        # Whatever name the client asks for, both of the gate's handshakes are for this host.
        context = await asyncio.to_thread(self._authority.context, host)
        secured = connections.TlsClient(client, context)
        async with asyncio.timeout(HEAD_SECONDS):
            await secured.handshake()
        await Interceptor(secured, reach, access, tunnel, is_tls=True).run()
        return await secured.close()


async def _read_request(connection: ByteStream) -> _Request:
    client = Peer(connection, h11.SERVER)
    try:
        async with asyncio.timeout(HEAD_SECONDS):
            head = await client.receive()
        if not isinstance(head, h11.Request):
            raise ConnectionResetError
        return _parse_request(head, client.http.trailing_data[0])
    except (h11.ProtocolError, ValueError):
        raise InvalidArgumentError(
            "BAD_PROXY_REQUEST", "This proxy takes CONNECT HOST:PORT, or a whole http:// URL."
        ) from None


def _parse_request(head: h11.Request, rest: bytes) -> _Request:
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


async def _peek(connection: Paced, seconds: float | None = None) -> bytes | None:
    """None if nothing comes in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            connection.unread(data := await connection.read())
            return data
    return None


async def _speaks_first(server: Server, client: Paced) -> bool:
    peeks = [asyncio.create_task(_peek(each)) for each in (server, client)]
    try:
        done, _ = await asyncio.wait(peeks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for peek in peeks:
            peek.cancel()
        await asyncio.gather(*peeks, return_exceptions=True)
    return peeks[0] in done


async def _last_answer(server: Server, client: ByteStream) -> None:
    """The client's next request may be for another host, so it needs a new connection."""
    while _INTERIM_STATUS.match(head := await _read_head(server)):
        await client.write(head + b"\r\n")
    await client.write(_KEEP_ALIVE_LINE.sub(b"", head) + b"Connection: close\r\n\r\n")
    await copy(server, client)


async def _read_head(server: Server) -> bytes:
    """Without the empty line that ends it."""
    received = b""
    while b"\r\n\r\n" not in received:
        if len(received) > MAX_HEAD_BYTES or not (data := await server.read()):
            raise ConnectionResetError
        received += data
    head, _, rest = received.partition(b"\r\n\r\n")
    server.unread(rest)
    return head + b"\r\n"


def read_authorities(path: Path) -> str:
    """Only the certificates, since sandboxes get this text, and the file may hold a key too."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CA_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(f"Can't read WORKCELL_SANDBOX_CA: {error}.") from None
    if len(content) > MAX_CA_BYTES:
        raise ConfigurationError(f"WORKCELL_SANDBOX_CA: {path} is over {MAX_CA_BYTES >> 20} MiB.")
    text = "".join(
        f"{line.strip()}\n"
        for certificate in _CERTIFICATE.findall(content)
        for line in certificate.decode().splitlines()
        if line.strip()
    )
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise ConfigurationError(
            f"WORKCELL_SANDBOX_CA: {path} must hold valid certificates in PEM, each from a line "
            "BEGIN CERTIFICATE to a line END CERTIFICATE."
        ) from None
    return text


def client_context(authorities: str) -> ssl.SSLContext:
    """It blocks, to read the public roots from disk. SSL_CERT_FILE replaces those."""
    context = httpx.create_ssl_context()
    if authorities:
        context.load_verify_locations(cadata=authorities)
    return context
