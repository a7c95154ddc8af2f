"""HTTP connections to one server.

aiohttp parses in C, and its pool's cost does not grow with the number of connections. httpx takes
several times as long for each piece of a stream, and scans its whole pool for each request.
"""

import asyncio
import contextlib
import os
import urllib.request
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import aiohttp
import httpx
from aiohttp.http import HttpProcessingError
from yarl import URL

from agent_service.model.sending import WithdrawableBody
from workcell._server.hosts import canonical_host, no_proxy_covers
from workcell.errors import ConfigurationError

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
CONNECT_SECONDS = 4
# With the look-up of the name, and a proxy's tunnel.
WHOLE_CONNECT_SECONDS = 3 * CONNECT_SECONDS
# A connection can be used again once its body has ended. After [DONE], that may never happen.
DRAIN_SECONDS = 0.05
IDLE_SECONDS = 30
MAX_HEADER_BYTES = 64 * 1024


class ConnectTimeoutError(ConnectionError):
    pass


@dataclass(frozen=True)
class Response:
    status_code: int
    headers: Mapping[str, str]
    _body: aiohttp.StreamReader

    async def next_bytes(self) -> bytes:
        """All that has come since the last call, or nothing at the end."""
        try:
            return await self._body.readany()
        # It is a RuntimeError if the connection went just as a chunk had ended.
        except (aiohttp.ClientError, HttpProcessingError, RuntimeError):
            raise ConnectionError("the reply broke off") from None

    async def read(self, limit: int) -> bytes:
        body = bytearray()
        while len(body) < limit and (chunk := await self.next_bytes()):
            body += chunk
        return bytes(body[:limit])


class _AbortingResponse(aiohttp.ClientResponse):
    def close(self) -> None:
        """A plain close would hold the socket and the unsent body until a stalled server reads."""
        if self.connection and self.connection.transport:
            self.connection.transport.abort()
        super().close()


class Connections:
    def __init__(self, base_url: str, api_key: str) -> None:
        self._base_url = base_url
        # Not the session's default headers, which aiohttp would also send to a proxy.
        self._headers = {"Content-Type": "application/json", "User-Agent": "workcell"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._tunnel_headers: dict[str, str] = {}
        try:
            url = URL(base_url)
            self._proxy = proxy = _proxy_for(url)
            if proxy and (proxy.user or proxy.password):
                # From the URL, aiohttp would encode them as Latin-1, and quote them in errors.
                headers = self._tunnel_headers if url.scheme == "https" else self._headers
                login = aiohttp.encode_basic_auth(proxy.user or "", proxy.password or "")
                self._proxy, headers["Proxy-Authorization"] = proxy.with_user(None), login
            self.tls = httpx.create_ssl_context()
        except (ValueError, OSError) as error:
            raise ConfigurationError(
                f"Can't set up HTTP: {error} Check SSL_CERT_FILE and the *_PROXY variables."
            ) from None

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, body: bytes | WithdrawableBody | None = None
    ) -> AsyncIterator[Response]:
        """Only connecting is timed here: the caller bounds the rest. It fails with `OSError`."""
        async with await self._send(method, path, body) as reply:
            response = Response(reply.status, reply.headers, reply.content)
            yield response
            if not reply.content.is_eof():
                with contextlib.suppress(OSError):
                    async with asyncio.timeout(DRAIN_SECONDS):
                        await response.next_bytes()

    async def aclose(self) -> None:
        await self._session.close()

    async def _send(
        self, method: str, path: str, body: bytes | WithdrawableBody | None
    ) -> aiohttp.ClientResponse:
        headers = self._headers
        if isinstance(body, bytes):  # aiohttp warns of a large body that is plain bytes
            body = WithdrawableBody(body, None)
        if body:  # or it would be sent in chunks, which some refuse
            headers = headers | {"Content-Length": str(len(body.content))}
        try:
            return await self._session.request(
                method,
                self._base_url + path,
                data=body,
                headers=headers,
                proxy=self._proxy,
                proxy_headers=self._tunnel_headers,
                allow_redirects=False,
            )
        except aiohttp.ClientError as error:
            raise (body and body.withdrawal) or _failure(error) from None

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made at its first use, since it needs a running loop."""
        return aiohttp.ClientSession(
            # Callers bound the number of requests, and so that of the idle connections.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS, ssl=self.tls),
            timeout=aiohttp.ClientTimeout(
                connect=WHOLE_CONNECT_SECONDS, sock_connect=CONNECT_SECONDS
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=MAX_HEADER_BYTES,
            response_class=_AbortingResponse,
        )


def _proxy_for(url: URL) -> URL | None:
    """aiohttp's `trust_env` would ask a thread at each request, and send what .netrc holds."""
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or url.host in LOOPBACK_HOSTS or _is_exempt(url, proxies.get("no", "")):
        return None
    try:
        proxy = URL(address if "://" in address else f"http://{address}")
    except ValueError:  # whose text may quote the password
        proxy = URL()
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise ValueError("a proxy's address must be an http or https URL.")
    return proxy


def _is_exempt(url: URL, no_proxy: str) -> bool:
    host = canonical_host(url.raw_host or "") or ""
    entries = no_proxy.replace(f"{url.scheme}://", "").replace(",", " ").split()
    return any(no_proxy_covers(entry, host, url.port or 0) for entry in entries)


def _failure(error: aiohttp.ClientError) -> ConnectionError:
    """aiohttp's own errors can quote the request's headers, and so the key."""
    match error:
        case aiohttp.ConnectionTimeoutError():
            return ConnectTimeoutError("connecting timed out")
        case aiohttp.ClientConnectorCertificateError():
            return ConnectionError(str(error.certificate_error))
        case aiohttp.ClientConnectorError(os_error=ConnectionError(errno=int(number))):
            return ConnectionError(os.strerror(number))
        case aiohttp.ClientConnectorError():
            return ConnectionError(str(error.os_error) or "the server hung up")
        case aiohttp.ClientHttpProxyError():
            phrase = error.message.encode(errors="replace").decode()
            return ConnectionError(f"the proxy answered {error.status} {phrase}")
        case aiohttp.ClientResponseError():
            return ConnectionError("the reply was not valid HTTP")
        case aiohttp.ServerDisconnectedError():
            return ConnectionError("the server hung up without a reply")
    return ConnectionError(str(error))
