"""The Fetch RPC: a GET through the gate, with no sandbox."""

import asyncio
import zlib
from contextlib import aclosing

import httpx

from sandbox_service.egress.access import Access, unreachable
from sandbox_service.egress.connections import CONNECT_SECONDS
from sandbox_service.egress.gate import Gate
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

_HEADERS = {"User-Agent": "workcell", "Accept-Encoding": "gzip"}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class FetchApi:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._slots = asyncio.Semaphore(MAX_FETCHES)

    async def fetch(
        self, request: sandbox_pb.FetchRequest, caller: Caller
    ) -> sandbox_pb.FetchResponse:
        access = self._gate.access(request.allowed_hosts)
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
            # A transport for each hop: a pool would take two names at one address for one server.
            transport = httpx.AsyncHTTPTransport(verify=await self._gate.server_trust())
            try:
                async with transport, aclosing(await self._get(transport, url, access)) as response:
                    if response.has_redirect_location:
                        url = _web_url(url, response.headers["location"])
                        continue
                    body = await _read_body(response, limit + 1)
            except (httpx.TransportError, zlib.error) as error:
                raise unreachable(url.host, str(error) or type(error).__name__) from None
            return sandbox_pb.FetchResponse(
                status=response.status_code,
                url=str(url),
                content_type=response.headers.get("content-type", "")[:MAX_CONTENT_TYPE_LENGTH],
                body=body[:limit],
                truncated=len(body) > limit,
            )
        raise unreachable(url.host, f"it redirects more than {MAX_REDIRECTS} times")

    async def _get(
        self, transport: httpx.AsyncHTTPTransport, url: httpx.URL, access: Access
    ) -> httpx.Response:
        host = canonical_host(url.raw_host.decode()) or ""
        for address in await self._gate.resolve(host, access):
            request = httpx.Request(
                "GET",
                url.copy_with(host=address),
                headers=_HEADERS | {"Host": url.netloc.decode()},
                extensions={"sni_hostname": host, "timeout": {"connect": CONNECT_SECONDS}},
            )
            try:
                return await transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                cause = str(error) or "it does not answer"
        raise unreachable(url.host, cause)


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


async def _read_body(response: httpx.Response, limit: int) -> bytes:
    """httpx's own decoding has no bound, and a kilobyte of gzip can hold a megabyte."""
    encoding = response.headers.get("content-encoding", "").lower()
    is_packed = encoding in ("gzip", "x-gzip", "deflate")
    if not is_packed and encoding not in ("", "identity"):
        raise httpx.RemoteProtocolError(f"it sent the encoding {encoding[:20]!r} unasked")
    decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += decoder.decompress(chunk, limit - len(body)) if is_packed else chunk
        if len(body) >= limit or decoder.eof:
            break
    return bytes(body[:limit])
