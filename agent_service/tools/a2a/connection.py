"""How a peer is reached: its card, the one origin that gets its headers, and bounds on replies."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import httpx
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory

# The SDK would import these at their first use, on the event loop.
from a2a.compat.v0_3 import jsonrpc_transport, rest_transport  # noqa: F401
from a2a.types import AgentCard
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, TransportProtocol

from agent_service.settings.a2a_peers import PeerConfig
from agent_service.settings.model import http_url

CONNECT_SECONDS = 10
CARD_SECONDS = 10
MAX_REPLY_BYTES = 4 * 1024 * 1024

_BINDINGS: list[str] = [TransportProtocol.JSONRPC, TransportProtocol.HTTP_JSON]


class UnusableReplyError(Exception):
    """Asking again would bring the same reply."""


class PeerConnection:
    def __init__(self, config: PeerConfig) -> None:
        """It reads the trusted certificates, so call it in a thread."""
        self._config = config
        # It follows no redirect, which would take the headers along.
        self._http = httpx.AsyncClient(
            headers={**config.headers, "accept-encoding": "identity"},
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            # The running tasks bound the calls, and a cancellation must not queue behind them.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={"response": [_bound]},
        )
        self._clients = ClientFactory(
            ClientConfig(
                streaming=False,
                httpx_client=self._http,
                supported_protocol_bindings=_BINDINGS,
                use_client_preference=True,
            )
        )

    async def card(self) -> AgentCard:
        url = self._config.url
        path = "" if url.endswith(".json") else AGENT_CARD_WELL_KNOWN_PATH
        async with asyncio.timeout(CARD_SECONDS):
            return await A2ACardResolver(self._http, url, path).get_agent_card()

    def client(self, card: AgentCard) -> Client:
        """A card may not send the operator's headers, or the service itself, to another server."""
        offered = [each for each in card.supported_interfaces if each.protocol_binding in _BINDINGS]
        if not offered:
            raise UnusableReplyError("its card offers neither JSON-RPC nor HTTP+JSON")
        usable = AgentCard(supported_interfaces=offered)
        if endpoint := self._config.endpoint:
            for interface in usable.supported_interfaces:
                interface.url = endpoint
        elif own := [each for each in offered if _origin(each.url) == _origin(self._config.url)]:
            usable = AgentCard(supported_interfaces=own)
        else:
            raise UnusableReplyError(
                "its card points to another origin than its own, so the operator must give its "
                "entry an `endpoint`"
            )
        return self._clients.create(usable)

    async def aclose(self) -> None:
        await self._http.aclose()


def _origin(text: str) -> tuple[str, str, int | None] | None:
    url = http_url(text)
    return (url.scheme, url.host, url.port) if url else None


async def _bound(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity").lower() != "identity":
        raise UnusableReplyError("its reply is compressed, which it was asked not to be")
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _BoundedStream(response.stream)


@dataclass
class _BoundedStream(httpx.AsyncByteStream):
    inner: httpx.AsyncByteStream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in self.inner:
            if (size := size + len(piece)) > MAX_REPLY_BYTES:
                raise UnusableReplyError(f"its reply is larger than {MAX_REPLY_BYTES:,} bytes")
            yield piece

    async def aclose(self) -> None:
        await self.inner.aclose()
