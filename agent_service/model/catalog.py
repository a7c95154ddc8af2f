"""What is known of an endpoint's models: from the settings, its /models, or a bundled table."""

import asyncio
import json
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import httpx

from agent_service.model.connections import Connections
from agent_service.model.protocol import Usage
from agent_service.settings.model import ModelSettings
from workcell._server.logs import log

ASSUMED_WINDOW = 128_000
WAIT_SECONDS = 3
FETCH_SECONDS = 20
RETRY_SECONDS = 5
REFRESH_SECONDS = 3600
MAX_LISTING_BYTES = 16 * 1024 * 1024
# Few enough for the lowest tier of any price.
SAMPLE_TOKENS = 1000


@dataclass(frozen=True)
class Price:
    """USD a token."""

    prompt: float
    completion: float
    cached: float


@dataclass(frozen=True)
class ModelInfo:
    window: int = 0
    max_reply: int = 0
    price: Price | None = None
    sees_images: bool = True
    window_is_assumed: bool = False

    def reply_cap(self, asked: int | None, default: int) -> int:
        """A reply counts against the window, so it may take only a share of it."""
        share = self.window // 2 if asked else self.window // 4
        return min(asked or default, share, self.max_reply or share)


class ModelCatalog:
    def __init__(self, base_url: str, connections: Connections, settings: ModelSettings) -> None:
        self.listed: dict[str, ModelInfo] = {}
        self.has_answered = False
        """The endpoint has given its list, or said that it has none."""
        self.is_openrouter = httpx.URL(base_url).host == "openrouter.ai"
        self._base_url, self._connections = base_url, connections
        self._windows, self._prices = settings.windows(), settings.prices()
        self._reported_windows: dict[str, int] = {}
        self._table: Any = None
        self._fetch: asyncio.Task[None] | None = None
        self._started = self._due = -math.inf
        self._current = False

    async def is_unknown(self, name: str) -> bool:
        """Only OpenRouter's list is complete: other servers also answer to aliases."""
        is_alias = name.startswith("~") or "@preset/" in name
        if not self._listing(name):
            self._refresh(now=self._current and self.is_openrouter and not is_alias)
            await self._wait()
        return self._current and self.is_openrouter and not is_alias and not self._listing(name)

    async def info(self, name: str) -> ModelInfo:
        self._refresh()
        info = self._listing(name) or ModelInfo()
        if name in self._prices:
            prompt, completion = (usd / 1e6 for usd in self._prices[name])
            info = replace(info, price=Price(prompt, completion, prompt))
        window = self._windows.get(name) or await self.stated_window(name)
        window = window or self._reported_windows.get(name, 0)
        return replace(info, window=window or ASSUMED_WINDOW, window_is_assumed=not window)

    async def names(self) -> list[str]:
        """Those that the endpoint lists, and those that the settings describe."""
        self._refresh()
        if not self.listed:
            await self._wait()
        return [*map(str, self.listed), *self._windows, *self._prices]

    async def price(self, name: str) -> Price | None:
        if price := (await self.info(name)).price:
            return price
        if not (empty := await self._look_up(name, Usage())):
            return None
        # The bundled table has tiers and dates, which only its own calculation resolves.
        count = SAMPLE_TOKENS
        samples = [Usage(count), Usage(0, count), Usage(count, 0, count)]
        found = [await self._look_up(name, sample) for sample in samples]
        if not all(found):
            return None
        return Price(*(float(each.total_price - empty.total_price) / count for each in found))

    async def stated_window(self, name: str) -> int:
        """What the provider says, in its list or in the bundled table; 0 if it says nothing."""
        if (info := self._listing(name)) and info.window:
            return info.window
        found = await self._look_up(name, Usage())
        return (found and found.model.context_window) or 0

    async def cost(self, name: str, usage: Usage) -> float | None:
        if price := (await self.info(name)).price:
            cached = min(usage.cached_tokens, usage.prompt_tokens)
            return (
                (usage.prompt_tokens - cached) * price.prompt
                + cached * price.cached
                + usage.completion_tokens * price.completion
            )
        found = await self._look_up(name, usage)
        return float(found.total_price) if found else None

    def note_window(self, name: str, window: int) -> None:
        """Takes a window from an error's text: the last resort, as that can echo a request."""
        self._reported_windows[name] = window

    async def aclose(self) -> None:
        if self._fetch:
            self._fetch.cancel()
            await asyncio.wait([self._fetch])

    def _listing(self, name: str) -> ModelInfo | None:
        # On OpenRouter, a suffix such as :nitro only changes the routing.
        plain = name.partition(":")[0] if self.is_openrouter else name
        return self.listed.get(name) or self.listed.get(plain)

    def _refresh(self, now: bool = False) -> None:
        if (now or time.monotonic() >= self._due) and (not self._fetch or self._fetch.done()):
            self._started = time.monotonic()
            self._fetch = asyncio.create_task(self._load())

    async def _wait(self) -> None:
        if self._fetch and (left := self._started + WAIT_SECONDS - time.monotonic()) > 0:
            await asyncio.wait([self._fetch], timeout=left)

    async def _load(self) -> None:
        self._current = False
        try:
            async with (
                asyncio.timeout(FETCH_SECONDS),
                self._connections.request("GET", "/models") as response,
            ):
                body = await response.read(MAX_LISTING_BYTES)
            if response.status_code != 200:
                self.has_answered |= response.status_code == 404
                raise ValueError(f"HTTP {response.status_code}")
            entries = (await asyncio.to_thread(json.loads, body))["data"]
            self.listed = {entry["id"]: _read_entry(entry) for entry in entries}
            self.is_openrouter |= any("canonical_slug" in entry for entry in entries)
            self._current, self.has_answered = bool(entries), True
            self._reported_windows.clear()
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as e:
            log.info("model_list_unavailable", url=self._base_url, error=repr(e))
        self._due = time.monotonic() + (REFRESH_SECONDS if self._current else RETRY_SECONDS)

    async def _look_up(self, name: str, usage: Usage) -> Any:
        """By the provider's URL only: a local model may share a name with one that costs money."""
        if not self._base_url.startswith("https:"):
            return None
        self._table = self._table or await asyncio.to_thread(_load_table)
        tokens = self._table.Usage(
            input_tokens=usage.prompt_tokens,
            cache_read_tokens=min(usage.cached_tokens, usage.prompt_tokens),
            output_tokens=usage.completion_tokens,
        )
        try:
            return self._table.calc_price(tokens, name, provider_api_url=self._base_url)
        except (LookupError, ValueError):
            return None


def _load_table() -> Any:
    import genai_prices.data_snapshot  # most of a second, and OpenRouter's list makes it needless

    genai_prices.data_snapshot.get_snapshot()
    return genai_prices


def _read_entry(entry: dict[str, Any]) -> ModelInfo:
    top = entry.get("top_provider") or {}
    windows = [
        entry.get("context_length"),  # OpenRouter
        top.get("context_length"),
        entry.get("context_window"),  # Vercel
        entry.get("max_model_len"),  # vLLM
        (entry.get("meta") or {}).get("n_ctx"),  # llama.cpp
    ]
    # llama.cpp refuses an image unless it has loaded a projector.
    assumed = ["text"] if entry.get("owned_by") == "llamacpp" else ["image"]
    return ModelInfo(
        window=min((int(window) for window in windows if window), default=0),
        max_reply=int(top.get("max_completion_tokens") or entry.get("max_tokens") or 0),
        price=_read_price(entry.get("pricing")),
        sees_images="image" in (entry.get("architecture") or {}).get("input_modalities", assumed),
    )


def _read_price(pricing: Any) -> Price | None:
    """OpenRouter and Vercel list strings of USD a token. Others' numbers are in other units."""
    if not isinstance(pricing, dict):
        return None
    prompt = pricing.get("prompt") or pricing.get("input")
    completion = pricing.get("completion") or pricing.get("output")
    if not isinstance(prompt, str) or not isinstance(completion, str) or float(prompt) < 0:
        return None
    return Price(float(prompt), float(completion), float(pricing.get("input_cache_read") or prompt))
