"""Opens a connection that the gate has allowed, directly or through the operator's proxy."""

import asyncio
import re
import ssl
from dataclasses import dataclass
from http import HTTPStatus

from sandbox_service.egress.access import Access, Tunnel, refusal, unreachable
from sandbox_service.egress.connections import Server, Socket
from sandbox_service.egress.upstream import UpstreamProxy

CONNECT_SECONDS = 10
# A proxy has a name to look up, and a connection of its own to make.
TUNNEL_SECONDS = 30

_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})\b")
_NO_CERTIFICATE = (
    "behind a proxy, it must answer with TLS and a valid certificate. If it can't, the operator "
    "names it in WORKCELL_EGRESS_HOSTS or NO_PROXY"
)

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Route:
    targets: list[str]
    """Addresses to try in turn, or the one name or address to ask the proxy for."""
    proxy: UpstreamProxy | None = None
    is_forwarded: bool = False
    """The proxy takes whole requests, as most allow no tunnel for plain HTTP."""
    needs_certificate: bool = False
    """The proxy may take the name to a private server, which has no certificate for it. So each
    connection must be one on which the gate itself has checked the certificate."""


class DialError(Exception):
    """The message ends the sentence "Can't get an answer from HOST: ..."."""


class NoServerError(DialError):
    """The proxy, if any, is in order, and the server is not there."""


class ProxyRefusalError(DialError):
    """The proxy's own rules forbid the connection."""


def authority(host: str, port: int | None = None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


async def connect(
    route: Route, access: Access, tunnel: Tunnel, trust: ssl.SSLContext | None, *, tls: bool
) -> Server:
    port = tunnel.port
    if route.needs_certificate and not tls and port == 80:
        port, tls = 443, True
    try:
        if route.needs_certificate and not tls:
            raise NoServerError
        streams = await dial(route, tunnel.host, port, trust, tls=tls)
    except DialError as error:
        # One message for all of these, or a command could list a private network's servers.
        if route.needs_certificate and isinstance(error, NoServerError):
            failure = refusal(tunnel.host, access, _NO_CERTIFICATE)
        else:
            failure = unreachable(tunnel.host, str(error))
        raise access.contacts.note_error(tunnel.host, failure) from None
    server = Server(Socket(*streams, access, tunnel.host), access, tunnel)
    if route.is_forwarded:
        server.proxy = route.proxy
        server.origin = (
            f"http://{authority(route.targets[0], None if port == 80 else port)}".encode()
        )
    return server


async def dial(
    route: Route, host: str, port: int, trust: ssl.SSLContext | None, *, tls: bool
) -> Streams:
    """With `tls`, the server must prove that it is the host. A proxy with TLS needs `trust` too."""
    if not (proxy := route.proxy):
        return await _open(route.targets, port, host, trust if tls else None)
    try:
        reader, writer = await _open(
            [proxy.host], proxy.port, proxy.host, trust if proxy.is_tls else None
        )
    except DialError as error:
        raise DialError(f"the proxy in {proxy.variable} can't be used, as {error}") from None
    try:
        if not route.is_forwarded:
            await _ask_for_tunnel(proxy, authority(route.targets[0], port), reader, writer)
        if tls and trust:
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    await writer.start_tls(trust, server_hostname=host)
            except OSError as error:
                raise _failure(error, port) from None
    except BaseException:
        writer.transport.abort()
        raise
    return reader, writer


async def _open(addresses: list[str], port: int, host: str, tls: ssl.SSLContext | None) -> Streams:
    failure: DialError | None = None
    for address in addresses:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await asyncio.open_connection(
                    address, port, ssl=tls, server_hostname=host if tls else None
                )
        except OSError as error:
            if not failure or isinstance(error, ssl.SSLError):
                failure = _failure(error, port)
    assert failure
    raise failure


def _failure(error: OSError, port: int) -> DialError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return DialError(
            f"its certificate fails the check ({error.verify_message.rstrip('.')}). For a "
            "private authority, the operator sets WORKCELL_SANDBOX_CA"
        )
    if isinstance(error, ssl.SSLError):
        return NoServerError(f"the TLS handshake on port {port} failed")
    return NoServerError(f"it does not answer on port {port}")


async def _ask_for_tunnel(
    proxy: UpstreamProxy, target: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Only the status of a refusal is passed on, since its text may quote the password."""
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
    lines += [f"Proxy-Authorization: {proxy.authorization}"] * bool(proxy.authorization)
    found = None
    try:
        async with asyncio.timeout(TUNNEL_SECONDS):
            writer.write("\r\n".join([*lines, "", ""]).encode())
            found = _STATUS.match(await reader.readuntil(b"\r\n\r\n"))
    except TimeoutError:
        raise NoServerError(f"the proxy in {proxy.variable} made no connection in time") from None
    except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        pass
    if not found:
        raise DialError(f"the proxy in {proxy.variable} sent no HTTP answer. Check its scheme")
    status = int(found[1])
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        raise DialError(proxy.rejection())
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        raise NoServerError(
            f"the proxy in {proxy.variable} can't reach it (status {status}). For a host that "
            "needs no proxy, the operator sets NO_PROXY"
        )
    if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
        raise ProxyRefusalError(
            f"the proxy in {proxy.variable} refuses it (status {status}). Have the proxy allow it, "
            "or add it to NO_PROXY"
        )
