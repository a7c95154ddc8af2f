"""Which models to ask, where, and with what timeouts."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import httpx
from pydantic import AfterValidator, Field, SecretStr, field_validator

from workcell.settings import Settings

Dialect = Literal["auto", "openrouter", "openai", "vercel", "compatible"]


def http_url(text: str) -> httpx.URL | None:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return None
    return url if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16 else None


def _base_url(url: str) -> str:
    if not (parts := http_url(url)) or parts.userinfo or parts.query:
        raise ValueError("give an http or https URL with no password or query")
    return url.rstrip("/")


def _header_safe(key: SecretStr) -> SecretStr:
    value = key.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]*", value):
        raise ValueError("a key is plain ASCII with no spaces; copy it again")
    return SecretStr(value)


BaseUrl = Annotated[str, AfterValidator(_base_url)]
ApiKey = Annotated[SecretStr, AfterValidator(_header_safe)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class ModelChoice:
    """What SetModels has put in place of the settings' models. None leaves the setting in force."""

    primary: str | None = None
    fallback: str | None = None
    set_at: float = 0

    def updated(self, change: "ModelChoice") -> "ModelChoice":
        fallback = self.fallback if change.fallback is None else change.fallback
        return ModelChoice(change.primary or self.primary, fallback)


class ModelSettings(Settings):
    openrouter_api_key: ApiKey | None = Field(None, alias="OPENROUTER_API_KEY")

    primary_model: str = Field("anthropic/claude-sonnet-5.5", min_length=1)
    model_base_url: BaseUrl | None = None
    model_api_key: ApiKey | None = None
    model_dialect: Dialect = "auto"
    model_reasoning_effort: str = ""
    model_requests_per_minute: float = Field(0, ge=0)
    model_max_concurrency: int = Field(1000, gt=0)

    fallback_model: str = "openai/gpt-6-luna"
    fallback_base_url: BaseUrl | None = None
    fallback_api_key: ApiKey | None = None
    fallback_dialect: Dialect = "auto"
    fallback_reasoning_effort: str = ""
    fallback_requests_per_minute: float = Field(0, ge=0)
    fallback_max_concurrency: int = Field(1000, gt=0)

    model_client: Literal["builtin", "vercel"] = "builtin"
    model_max_tokens: int = Field(16_384, ge=16)
    model_windows: list[str] = Field(default_factory=list)
    model_prices: list[str] = Field(default_factory=list)

    model_stall_seconds: Seconds | None = None
    model_quiet_seconds: Seconds | None = None
    model_first_event_seconds: Seconds | None = None
    model_call_seconds: Seconds = 900
    model_retry_seconds: float = Field(1, ge=0, le=60)
    model_breaker_failures: int = Field(3, gt=0)
    model_breaker_open_seconds: Seconds = 300
    model_breaker_trial_seconds: Seconds = 60

    model_cache_seconds: Seconds = 24 * 60 * 60
    model_cache_entries: int = Field(1000, gt=0)

    prompts_dir: Path | None = None

    @field_validator("model_windows")
    @classmethod
    def _check_windows(cls, items: list[str]) -> list[str]:
        if not all(re.fullmatch(r"\S+=[1-9][0-9]{2,8}", item) for item in items):
            raise ValueError("write MODEL=TOKENS, as in qwen3:8b=32768")
        return items

    @field_validator("model_prices")
    @classmethod
    def _check_prices(cls, items: list[str]) -> list[str]:
        if not all(re.fullmatch(r"\S+=\d+(\.\d+)?/\d+(\.\d+)?", item) for item in items):
            raise ValueError("write MODEL=IN/OUT in USD for a million tokens, as in mine=0.1/0.5")
        return items

    def windows(self) -> dict[str, int]:
        pairs = (item.rsplit("=", 1) for item in self.model_windows)
        return {name: int(tokens) for name, tokens in pairs}

    def prices(self) -> dict[str, list[float]]:
        pairs = (item.rsplit("=", 1) for item in self.model_prices)
        return {name: [float(usd) for usd in both.split("/")] for name, both in pairs}
