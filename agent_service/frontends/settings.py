"""The HTTP port's settings; docs/reference/settings.md describes them."""

from typing import Annotated

from pydantic import Field, PositiveFloat, field_validator

from workcell.settings import Settings

DEFAULT_HTTP_ADDRESS = "127.0.0.1:8080"


class HttpSettings(Settings):
    http_origins: list[str] = Field(default_factory=list)
    http_public_url: Annotated[str, Field(pattern=r"^(https?://\S+)?$")] = ""
    http_keepalive_seconds: PositiveFloat = 15

    @field_validator("http_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in origins]
        if not all(
            o == "*" or ("://" in o and o.count("/") == 2 and "*" not in o) for o in origins
        ):
            raise ValueError("an origin is written as https://app.example.com, or * for any")
        return origins
