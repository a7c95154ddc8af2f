"""Workcell: a coding agent and a command sandbox, as gRPC services."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workcell.client import Client
    from workcell.client_tools import tool
    from workcell.errors import WorkcellError
    from workcell.job import Agent
    from workcell.launcher import private_services
    from workcell.sandbox_client import SandboxClient

__all__ = ["Agent", "Client", "SandboxClient", "WorkcellError", "private_services", "tool"]

# Imported on first use, since every process of the project passes through this file.
_MODULES = {
    "Agent": "job",
    "Client": "client",
    "SandboxClient": "sandbox_client",
    "WorkcellError": "errors",
    "private_services": "launcher",
    "tool": "client_tools",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'workcell' has no attribute {name!r}")
        return getattr(import_module(f"workcell.{_MODULES[name]}"), name)
