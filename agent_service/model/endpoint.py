"""A server that has models, with its key and its limits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import httpx
from aiolimiter import AsyncLimiter

from agent_service.model.catalog import ModelCatalog
from agent_service.model.connections import LOOPBACK_HOSTS, Connections
from agent_service.settings.model import ModelSettings
from workcell.errors import ConfigurationError

OPENROUTER_URL = "https://openrouter.ai/api/v1"
# OPENROUTER_API_KEY goes to no other host. Loopback is for a local proxy, or the scripted model.
_OPENROUTER_KEY_HOSTS = ("openrouter.ai", *LOOPBACK_HOSTS)
_DIALECTS = {"api.openai.com": "openai", "ai-gateway.vercel.sh": "vercel"}


class Endpoint:
    def __init__(self, settings: ModelSettings, prefix: str) -> None:
        """`prefix` is how this endpoint's settings start: "model" or "fallback"."""
        own = {name.removeprefix(f"{prefix}_"): value for name, value in settings}
        self.base_url: str = own["base_url"] or settings.model_base_url or OPENROUTER_URL
        self.reasoning_effort: str = own["reasoning_effort"]
        self._dialect: str = own["dialect"]
        self._host = httpx.URL(self.base_url).host

        key, self.key_variable = own["api_key"], settings.variable(f"{prefix}_api_key")
        is_openrouter = self._host == "openrouter.ai"
        if not key and (
            is_openrouter or (prefix == "model" and self._host in _OPENROUTER_KEY_HOSTS)
        ):
            key = settings.openrouter_api_key
            if key or is_openrouter:
                self.key_variable = "OPENROUTER_API_KEY"
        self.api_key: str = key.get_secret_value() if key else ""
        if is_openrouter and not self.api_key:
            raise ConfigurationError(
                "OPENROUTER_API_KEY is not set. Set it to a key from openrouter.ai/keys, "
                f"or set {settings.variable(f'{prefix}_base_url')} to another server."
            )

        self.connections = Connections(self.base_url, self.api_key)
        self.catalog = ModelCatalog(self.base_url, self.connections, settings)
        self._slots = asyncio.Semaphore(own["max_concurrency"])
        self._pace: AsyncLimiter | None = None
        if a_second := own["requests_per_minute"] / 60:
            burst = max(1, a_second)
            self._pace = AsyncLimiter(burst, burst / a_second)

    @property
    def dialect(self) -> str:
        if self._dialect != "auto":
            return self._dialect
        if self.catalog.is_openrouter:
            return "openrouter"
        return _DIALECTS.get(self._host, "compatible")

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Waits until the limits on concurrency and rate allow one more call."""
        async with self._slots:
            if self._pace:
                await self._pace.acquire()
            yield

    async def aclose(self) -> None:
        await self.catalog.aclose()
        await self.connections.aclose()
