"""What the catalog needs of a server outside Workcell, whose tools tasks know as SERVER__TOOL."""

from collections.abc import Collection
from typing import Protocol

from agent_service.tools.tool import Tool

SEPARATOR = "__"


class ToolServer(Protocol):
    name: str

    @property
    def listed(self) -> Collection[str] | None:
        """The names of its tools. None until they are known."""

    def serves(self, tenant: str) -> bool: ...

    async def discover(self) -> None:
        """Learns what to tell a new task's model. It waits a short time, and never fails."""

    def tool(self, name: str) -> Tool: ...
