"""The Fetch RPC: a GET through the gate, with no sandbox."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import closing

import h11
import httpx

from sandbox_service.egress.access import Access, unreachable
from sandbox_service.egress.connections import Server
from sandbox_service.egress.gate import Gate
from sandbox_service.egress.interception import Peer
from sandbox_service.egress.redaction import Redactor
from workcell._server.auth import Caller
from workcell._server.hosts import canonical_host
from workcell.errors import DeadlineExceededError, InvalidArgumentError
from workcell.sandbox import v1 as sandbox_pb

MAX_BODY_BYTES = 1_000_000
MAX_URL_LENGTH = 8192
MAX_CONTENT_TYPE_LENGTH = 256
MAX_REDIRECTS = 10
MAX_FETCHES = 64  # at once; more wait their turn within their own timeout
DEFAULT_SECONDS = 30
MAX_SECONDS = 300

_HEADERS = [(b"User-Agent", b"workcell"), (b"Accept-Encoding", b"gzip")]
_REDIRECTS = (301, 302, 303, 307, 308)
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class FetchApi:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._slots = asyncio.Semaphore(MAX_FETCHES)

    async def fetch(
        self, request: sandbox_pb.FetchRequest, caller: Caller
    ) -> sandbox_pb.FetchResponse:
        access = self._gate.access(request.allowed_hosts, is_operators=caller.is_operator)
        limit = min(request.max_bytes or MAX_BODY_BYTES, MAX_BODY_BYTES)
        seconds = request.timeout.ToNanoseconds() / 1e9 or DEFAULT_SECONDS
        if not 0 < seconds <= MAX_SECONDS:
            raise InvalidArgumentError("BAD_TIMEOUT", f"Give a timeout of up to {MAX_SECONDS} s.")
        url = _web_url(httpx.URL(), request.url.strip())
        try:
            async with asyncio.timeout(seconds), self._slots:
                return await self._follow(url, access, limit)
        except TimeoutError:
            raise DeadlineExceededError(
                "FETCH_TIMEOUT", f"{url.host} gave no whole answer within {seconds:g} s."
            ) from None

    async def _follow(self, url: httpx.URL, access: Access, limit: int) -> sandbox_pb.FetchResponse:
        for _ in range(MAX_REDIRECTS + 1):
            host, tls = canonical_host(url.raw_host.decode()) or "", url.scheme == "https"
            port = url.port or (443 if tls else 80)
            route = await self._gate.router.route(host, port, access, is_tunnel=tls)
            async with access.tunnel(host, port) as tunnel:
                with closing(await self._gate.connect(route, access, tunnel, tls=tls)) as server:
                    try:
                        answer = await _get(server, url, limit)
                    except (OSError, h11.ProtocolError, zlib.error):  # which may quote a proxy
                        raise unreachable(host, "its answer is broken, or was cut off") from None
            if not isinstance(answer, httpx.URL):
                return answer
            url = answer
        raise unreachable(url.host, f"it redirects more than {MAX_REDIRECTS} times")


async def _get(server: Server, url: httpx.URL, limit: int) -> sandbox_pb.FetchResponse | httpx.URL:
    """The answer, or where it redirects to."""
    peer = Peer(server, h11.CLIENT)
    await peer.send(server.addressed(b"GET", url.raw_path, [(b"Host", url.netloc), *_HEADERS]))
    await peer.send(h11.EndOfMessage())
    while not isinstance(response := await peer.receive(), h11.Response):
        if not isinstance(response, h11.InformationalResponse):
            raise ConnectionResetError
    status, headers = response.status_code, httpx.Headers(list(response.headers))
    if why := server.proxy_rejection(status):
        raise unreachable(url.host, why)
    if status in _REDIRECTS and "location" in headers:
        return _web_url(url, headers["location"])
    encoding = headers.get("content-encoding", "").lower()
    is_packed = encoding in ("gzip", "x-gzip", "deflate")
    if not is_packed and encoding not in ("", "identity"):
        raise unreachable(url.host, f"it sent the encoding {encoding[:20]!r} unasked")
    # Enough more that no cut can leave half of a secret.
    secrets = server.secrets_in_answer(status)
    body = await _read_body(peer.body(), is_packed, limit + 1 + 6 * sum(map(len, secrets)))
    return sandbox_pb.FetchResponse(
        status=status,
        url=str(url),
        content_type=headers.get("content-type", "")[:MAX_CONTENT_TYPE_LENGTH],
        body=Redactor(secrets).whole(body)[:limit],
        truncated=len(body) > limit,
    )


def _web_url(base: httpx.URL, reference: str) -> httpx.URL:
    try:
        url = base.join(reference)
        if (
            url.scheme in ("http", "https")
            and url.host
            and canonical_host(url.raw_host.decode())
            and 0 < (url.port or 80) < 2**16
            and not url.userinfo
            and len(str(url)) <= MAX_URL_LENGTH
        ):
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    what = f"The redirect from {base.host}" if base.host else "The URL"
    raise InvalidArgumentError(
        "BAD_URL",
        f"{what} must be an http or https URL with a host and no user name, of up to "
        f"{MAX_URL_LENGTH} characters.",
    )


async def _read_body(chunks: AsyncIterator[bytes], is_packed: bool, limit: int) -> bytes:
    """The limit is on the unpacked bytes, as a kilobyte of gzip can hold a megabyte."""
    decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
    body = bytearray()
    async for chunk in chunks:
        body += decoder.decompress(chunk, limit - len(body)) if is_packed else chunk
        if len(body) >= limit or decoder.eof:
            break
    return bytes(body[:limit])
