"""Where events are published, and whether traces hold text."""

import base64
from typing import Self

from pydantic import Field, PositiveInt, SecretStr, field_validator, model_validator

from agent_service.settings.model import Seconds, http_url
from workcell.agent import v1 as pb
from workcell.settings import Settings

SECRET_PREFIX = "whsec_"
MIN_SECRET_BYTES = 24
_LIVE_KINDS = ("text_delta", "tool_output")
STORED_KINDS = [
    field.name
    for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields
    if field.name not in _LIVE_KINDS
]


def signing_key(secret: SecretStr) -> bytes:
    try:
        return base64.b64decode(
            secret.get_secret_value().strip().removeprefix(SECRET_PREFIX), validate=True
        )
    except ValueError:
        return b""


class TelemetrySettings(Settings):
    trace_content: bool = False
    # A secret, since receivers often put one in the path or the query.
    webhook_url: SecretStr | None = None
    webhook_secret: SecretStr | None = None
    webhook_events: list[str] = Field(["finished"])
    webhook_timeout_seconds: Seconds = 15
    webhook_attempts: PositiveInt = 36
    webhook_backlog: PositiveInt = 10_000

    @field_validator("webhook_url")
    @classmethod
    def _check_url(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret and not http_url(secret.get_secret_value()):
            raise ValueError("give an http or https URL")
        return secret

    @field_validator("webhook_events")
    @classmethod
    def _check_kinds(cls, kinds: list[str]) -> list[str]:
        if unknown := set(kinds) - set(STORED_KINDS):
            raise ValueError(f"{min(unknown)!r} is not one of {', '.join(STORED_KINDS)}")
        return kinds

    @model_validator(mode="after")
    def _check_secret(self) -> Self:
        key = signing_key(self.webhook_secret or SecretStr(""))
        if self.webhook_url and len(key) < MIN_SECRET_BYTES:
            raise ValueError(
                f"a webhook needs WORKCELL_WEBHOOK_SECRET, with at least {MIN_SECRET_BYTES} bytes "
                f'in base64. Make one with: echo "{SECRET_PREFIX}$(openssl rand -base64 32)"'
            )
        return self

    def published_kinds(self) -> list[str]:
        return self.webhook_events if self.webhook_url else []
