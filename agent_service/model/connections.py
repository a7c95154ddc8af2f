"""HTTP connections to one server, at a cost that does not grow with their number.

An httpx pool scans all of its connections for each of its requests, at each change: with hundreds
of streams that takes seconds. So each connection here has a client to itself.
"""

import contextlib
from collections.abc import AsyncIterator

import httpx

CONNECT_SECONDS = 4
MAX_IDLE_CONNECTIONS = 100
_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=30)


class Connections:
    def __init__(self, base_url: str, api_key: str) -> None:
        self._base_url = base_url
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.tls = httpx.create_ssl_context()
        self._idle: list[httpx.AsyncClient] = []

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Only connecting is timed here: the caller bounds the rest."""
        client = self._idle.pop() if self._idle else self._new_client()
        reusable = False
        try:
            async with client.stream(method, self._base_url + path, content=body) as response:
                yield response
            reusable = len(self._idle) < MAX_IDLE_CONNECTIONS
        finally:
            if reusable:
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
            limits=_ONE_CONNECTION,
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
        )


async def read_up_to(response: httpx.Response, limit: int) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) >= limit:
            break
    return bytes(body[:limit])
