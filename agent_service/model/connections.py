"""HTTP connections to one server, at a cost that does not grow with their number.

An httpx pool scans all of its connections for each of its requests, at each change: with hundreds
of streams that takes seconds. So each connection here has a client to itself.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

import httpx

from agent_service.model.sending import WithdrawableBody
from workcell.errors import ConfigurationError

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
CONNECT_SECONDS = 4
# A connection can be used again once its body has ended. After [DONE], that may never happen.
DRAIN_SECONDS = 0.05
MAX_IDLE_CONNECTIONS = 100
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=30)


@dataclass(frozen=True)
class Response:
    status_code: int
    headers: httpx.Headers
    chunks: AsyncIterator[bytes]

    async def read(self, limit: int) -> bytes:
        body = bytearray()
        while len(body) < limit and (chunk := await anext(self.chunks, b"")):
            body += chunk
        return bytes(body[:limit])


class Connections:
    def __init__(self, base_url: str, api_key: str) -> None:
        self._base_url = base_url
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._may_use_proxy = httpx.URL(base_url).host not in LOOPBACK_HOSTS
        try:
            self.tls = httpx.create_ssl_context()
            self._idle = [self._new_client()]
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            raise ConfigurationError(
                f"Can't set up HTTP: {error} Check SSL_CERT_FILE and the *_PROXY variables."
            ) from None

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, body: bytes | WithdrawableBody | None = None
    ) -> AsyncIterator[Response]:
        """Only connecting is timed here: the caller bounds the rest."""
        client = self._idle.pop() if self._idle else self._new_client()
        url, headers, ended = self._base_url + path, {}, False
        if isinstance(body, WithdrawableBody):  # or httpx would send chunks, which some refuse
            headers["Content-Length"] = str(len(body.content))
        try:
            async with client.stream(method, url, content=body, headers=headers) as response:
                chunks = response.aiter_bytes()
                yield Response(response.status_code, response.headers, chunks)
                with contextlib.suppress(TimeoutError, httpx.HTTPError):
                    async with asyncio.timeout(DRAIN_SECONDS):
                        ended = await anext(chunks, None) is None
        finally:
            # After a read was cancelled, httpx may hold the client's one connection for ever.
            if ended and len(self._idle) < MAX_IDLE_CONNECTIONS:
                self._idle.append(client)
            else:
                await client.aclose()

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers=self._headers,
            verify=self.tls,
            trust_env=self._may_use_proxy,
            limits=_ONE_CONNECTION,
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
        )
