"""Workcell: a coding agent and a command sandbox, as gRPC services."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workcell._client.blocking import BlockingProcess, BlockingSandbox, BlockingSandboxClient
    from workcell._client.cells import Cell
    from workcell._client.client import Client
    from workcell._client.client_tools import tool
    from workcell._client.commands import Completed, Process
    from workcell._client.job import Agent
    from workcell._client.launcher import private_services
    from workcell._client.sandbox import Sandbox
    from workcell._client.sandbox_client import SandboxClient
    from workcell.errors import WorkcellError

__all__ = [
    "Agent",
    "BlockingProcess",
    "BlockingSandbox",
    "BlockingSandboxClient",
    "Cell",
    "Client",
    "Completed",
    "Process",
    "Sandbox",
    "SandboxClient",
    "WorkcellError",
    "private_services",
    "tool",
]

# Imported on first use, since every process of the project passes through this file.
_MODULES = {
    "Agent": "_client.job",
    "BlockingProcess": "_client.blocking",
    "BlockingSandbox": "_client.blocking",
    "BlockingSandboxClient": "_client.blocking",
    "Cell": "_client.cells",
    "Client": "_client.client",
    "Completed": "_client.commands",
    "Process": "_client.commands",
    "Sandbox": "_client.sandbox",
    "SandboxClient": "_client.sandbox_client",
    "WorkcellError": "errors",
    "private_services": "_client.launcher",
    "tool": "_client.client_tools",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'workcell' has no attribute {name!r}")
        return getattr(import_module(f"workcell.{_MODULES[name]}"), name)
