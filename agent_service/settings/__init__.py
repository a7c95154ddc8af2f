"""The agent service's settings; docs/reference/settings.md describes them."""

from functools import cached_property
from pathlib import Path
from typing import Annotated

import pydantic

from agent_service.settings.a2a_peers import PeerConfig, read_peers
from agent_service.settings.mcp_servers import ServerConfig, read_servers
from agent_service.settings.model import ApiKey, BaseUrl, ModelSettings, Seconds
from agent_service.settings.telemetry import TelemetrySettings
from workcell.settings import Settings

DEFAULT_HTTP_ADDRESS = "127.0.0.1:8080"


class AgentSettings(ModelSettings, TelemetrySettings):
    secret_key: pydantic.SecretStr | None = None
    accept_new_secret_key: bool = False
    max_running_tasks: pydantic.PositiveInt = 50
    reserved_tasks: pydantic.NonNegativeInt = 4
    max_queued_tasks: pydantic.NonNegativeInt = 1000
    answer_timeout_seconds: pydantic.PositiveFloat = 24 * 3600
    sandbox_patience_seconds: pydantic.PositiveFloat = 600
    keep_sandbox_seconds: pydantic.NonNegativeFloat = 300
    max_kept_sandboxes: pydantic.NonNegativeInt = 8
    setup_cache_entries: pydantic.NonNegativeInt = 20
    setup_cache_bytes: pydantic.PositiveInt = 10 * 1024**3
    setup_cache_seconds: pydantic.PositiveFloat = 24 * 3600
    retention_days: pydantic.PositiveFloat | None = None
    max_upload_bytes: pydantic.PositiveInt = 2 * 1024**3
    permission_rules_path: Path | None = None

    database_url: pydantic.SecretStr | None = None
    database_connections: pydantic.PositiveInt = 8
    sandbox_services: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    sandbox_restart_seconds: pydantic.PositiveFloat = 300
    temporal_address: str | None = None
    temporal_namespace: str = pydantic.Field("default", min_length=1)
    temporal_tls: bool | None = None
    temporal_tls_ca: Path | None = None
    temporal_tls_cert: Path | None = None
    temporal_tls_key: Path | None = None

    memory_fade_days: pydantic.PositiveFloat = 180
    embedding_model: str = ""
    embedding_base_url: BaseUrl | None = None
    embedding_api_key: ApiKey | None = None
    embedding_min_similarity: float = pydantic.Field(0.25, gt=0, lt=1)

    searxng_url: BaseUrl | None = None
    search_model: str = ""
    mcp_servers_path: Path | None = None
    mcp_timeout_seconds: Seconds = 120
    a2a_peers_path: Path | None = None
    a2a_timeout_seconds: Seconds = 900

    @cached_property
    def mcp_servers(self) -> dict[str, ServerConfig]:
        return read_servers(self.mcp_servers_path) if self.mcp_servers_path else {}

    @cached_property
    def a2a_peers(self) -> dict[str, PeerConfig]:
        return read_peers(self.a2a_peers_path) if self.a2a_peers_path else {}

    def secret_values(self) -> list[str]:
        servers: list[ServerConfig | PeerConfig]
        servers = [*self.mcp_servers.values(), *self.a2a_peers.values()]
        return [*super().secret_values(), *(value for each in servers for value in each.secrets())]


class HttpSettings(Settings):
    http_origins: list[str] = pydantic.Field(default_factory=list)
    http_public_url: Annotated[str, pydantic.Field(pattern=r"^(https?://\S+)?$")] = ""
    http_keepalive_seconds: pydantic.PositiveFloat = 15
    console_notice: str = ""

    @pydantic.field_validator("http_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in origins]
        if not all(
            o == "*" or ("://" in o and o.count("/") == 2 and "*" not in o) for o in origins
        ):
            raise ValueError("an origin is written as https://app.example.com, or * for any")
        return origins
