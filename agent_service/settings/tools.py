"""What the operator sets up for the tools that reach outside."""

from functools import cached_property
from pathlib import Path

from agent_service.settings.mcp_servers import ServerConfig, read_servers
from agent_service.settings.model import BaseUrl, Seconds
from workcell.settings import Settings


class ToolSettings(Settings):
    searxng_url: BaseUrl | None = None
    search_model: str = ""
    mcp_servers_path: Path | None = None
    mcp_timeout_seconds: Seconds = 120

    @cached_property
    def mcp_servers(self) -> dict[str, ServerConfig]:
        return read_servers(self.mcp_servers_path) if self.mcp_servers_path else {}

    def secret_values(self) -> list[str]:
        servers = self.mcp_servers.values()
        return [*super().secret_values(), *(value for each in servers for value in each.secrets())]
