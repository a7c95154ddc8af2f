"""The agent service's settings; docs/reference/settings.md describes them."""

from pathlib import Path

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr

from agent_service.settings.memory import MemorySettings
from agent_service.settings.model import ModelSettings
from agent_service.settings.telemetry import TelemetrySettings
from agent_service.settings.tools import ToolSettings


class AgentSettings(ModelSettings, ToolSettings, MemorySettings, TelemetrySettings):
    secret_key: SecretStr | None = None
    accept_new_secret_key: bool = False
    max_running_tasks: PositiveInt = 50
    reserved_tasks: NonNegativeInt = 4
    max_queued_tasks: NonNegativeInt = 1000
    answer_timeout_seconds: PositiveFloat = 24 * 3600
    sandbox_patience_seconds: PositiveFloat = 600
    keep_sandbox_seconds: NonNegativeFloat = 300
    max_kept_sandboxes: NonNegativeInt = 8
    retention_days: PositiveFloat | None = None
    max_upload_bytes: PositiveInt = 2 * 1024**3
    permission_rules_path: Path | None = None

    database_url: SecretStr | None = None
    database_connections: PositiveInt = 8
    temporal_address: str | None = None
    temporal_namespace: str = Field("default", min_length=1)
    temporal_tls: bool | None = None
