"""Which tools there are, and which of them a request gets."""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from graphlib import CycleError, TopologicalSorter
from typing import Self

from agent_service.extras import has_extra, install_hint, require_extra
from agent_service.memory.recall import Memory
from agent_service.model.stack import Models
from agent_service.request_rules import TOOL_NAME, has_setup, require
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.vault import Vault
from agent_service.tools.builtin.arithmetic import math
from agent_service.tools.builtin.code import run_code
from agent_service.tools.builtin.control import exit_plan, give_up, propose_plans, task, todo_write
from agent_service.tools.builtin.governance import governance_note
from agent_service.tools.builtin.memory import recall, remember
from agent_service.tools.builtin.models import list_models
from agent_service.tools.builtin.reading import glob, grep, list_dir, read_file
from agent_service.tools.builtin.shell import bash, execute, run_setup
from agent_service.tools.builtin.web_fetch import web_fetch
from agent_service.tools.builtin.web_search import open_web_search
from agent_service.tools.builtin.writing import edit_file, multi_edit, write_file
from agent_service.tools.client import client_tool
from agent_service.tools.mcp.servers import McpServer
from agent_service.tools.server import SEPARATOR, ToolServer
from agent_service.tools.tool import Tool
from agent_service.workspace.sandbox_services import SandboxClients
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError, InvalidArgumentError

DEFAULT_TOOLS = (
    *(bash, execute, read_file, write_file, edit_file, multi_edit),
    *(list_dir, glob, grep, todo_write, task),
)
DEFAULT_SET = "default"
"""In a request's `tools`, it stands for the tools that a request with none would get."""
MEMORY_TOOLS = (remember, recall)


class ToolCatalog:
    def __init__(
        self, tools: Iterable[Tool], unavailable: Mapping[str, str], servers: Iterable[ToolServer]
    ) -> None:
        """`unavailable` says, for each tool that this service is not set up for, what it lacks."""
        self._tools = {tool.name: tool for tool in tools}
        self._servers = {server.name: server for server in servers}
        self._unavailable = unavailable

    def for_tenant(self, tenant: str) -> Self:
        """To a tenant, an MCP server or a peer that does not list it is one that does not exist."""
        own = copy.copy(self)
        own._servers = {name: each for name, each in self._servers.items() if each.serves(tenant)}
        return own

    async def offer(self, request: pb.RunTaskRequest) -> list[Tool]:
        """The tools to describe to a new task's model."""
        mode = request.permission_mode
        reading = mode == pb.PERMISSION_MODE_READ_ONLY
        servers = filter(None, set(map(self._server_of, request.tools)))
        await asyncio.gather(*(server.discover() for server in servers))
        offered: dict[str, Tool] = {}
        if DEFAULT_SET in request.tools or not (request.tools or request.no_default_tools):
            offered = {t.name: t for t in _defaults(request) if t.suits_read_only or not reading}
        listed = (name for name in request.tools if name != DEFAULT_SET)
        offered |= {tool.name: tool for name in listed for tool in self._find(name)}
        if request.memory:
            offered |= {t.name: t for t in MEMORY_TOOLS if t.suits_read_only or not reading}
        require(
            request.memory or not any(tool.name in offered for tool in MEMORY_TOOLS),
            "remember and recall need a space. Name one in the request's `memory`.",
        )
        offered.pop(exit_plan.name, None)
        offered.pop(propose_plans.name, None)
        if request.branches > 1:
            offered[propose_plans.name] = propose_plans
        elif mode == pb.PERMISSION_MODE_PLAN:
            offered[exit_plan.name] = exit_plan
        for declared in request.client_tools:
            require(
                declared.name not in offered and declared.name != exit_plan.name,
                f"Two tools are named {declared.name}. Rename the client tool.",
            )
            offered[declared.name] = client_tool(declared)
        for tool in offered.values():
            require(
                tool.suits_read_only or not reading,
                f"The tool {tool.name} may write, so READ_ONLY mode can't offer it. Leave it out, "
                "or set read_only on a client tool that changes nothing.",
            )
        _check_requirements(request, offered)
        return list(offered.values())

    def named(self, request: pb.RunTaskRequest, names: list[str]) -> dict[str, Tool]:
        """The tools of a stored task, less any that the operator has removed since."""
        known = {name: server.tool(name) for name in names if (server := self._server_of(name))}
        known |= self._tools
        for declared in request.client_tools:
            # Rules on commands hold for a caller's own `bash` too.
            commands = known[declared.name].commands if declared.name in known else None
            known[declared.name] = replace(client_tool(declared), commands=commands)
        return {name: known[name] for name in names if name in known}

    def _server_of(self, name: str) -> ToolServer | None:
        prefix, separator, _ = name.partition(SEPARATOR)
        return self._servers.get(prefix) if separator else None

    def _find(self, name: str) -> list[Tool]:
        if server := self._server_of(name):
            return _find_on(server, name)
        if name in self._unavailable:
            raise InvalidArgumentError(
                "TOOL_UNAVAILABLE", f"The tool {name} is not available. {self._unavailable[name]}"
            )
        if name not in self._tools:
            raise _unknown(name, [*self._tools, *(f"{each}{SEPARATOR}*" for each in self._servers)])
        return [self._tools[name]]


def _defaults(request: pb.RunTaskRequest) -> list[Tool]:
    """A client tool may take the name of one of the last two."""
    taken = {tool.name for tool in request.client_tools}
    extra = [give_up, run_setup] if has_setup(request) else [give_up]
    return [*DEFAULT_TOOLS, *(tool for tool in extra if tool.name not in taken)]


def _find_on(server: ToolServer, pattern: str) -> list[Tool]:
    if server.listed is None:
        require(
            TOOL_NAME.fullmatch(pattern),
            f"The MCP server {server.name} has never answered, so its tools are not known. Try "
            "again, or see the service's log.",
            "TOOL_UNAVAILABLE",
        )
        return [server.tool(pattern)]
    if not (names := [name for name in server.listed if fnmatchcase(name, pattern)]):
        raise _unknown(pattern, server.listed)
    return [server.tool(name) for name in names]


def _unknown(name: str, choices: Iterable[str]) -> InvalidArgumentError:
    return InvalidArgumentError(
        "UNKNOWN_TOOL", f"There is no tool {name[:80]!r}. Choose from: {', '.join(choices)}."
    )


def _check_requirements(request: pb.RunTaskRequest, offered: Mapping[str, Tool]) -> None:
    needs = {tool.name: tool.requires for tool in request.client_tools}
    for name, required in needs.items():
        for other in required:
            # In a continued task, it may have succeeded in an earlier turn.
            require(
                other in offered or request.continue_task_id,
                f"{name} requires {other[:80]!r}, which is not one of this task's tools.",
            )
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        raise InvalidArgumentError(
            "BAD_REQUEST", f"These tools require each other: {', '.join(error.args[1])}."
        ) from None


@asynccontextmanager
async def open_catalog(
    settings: AgentSettings, models: Models, store: Store, memory: Memory, sandboxes: SandboxClients
) -> AsyncIterator[ToolCatalog]:
    """Gives each tool what it needs, as far as the service is set up for it."""
    tools = [
        *(tool.given(models=models) if tool is read_file else tool for tool in DEFAULT_TOOLS),
        *(give_up, run_setup, exit_plan, propose_plans),
        remember.given(store=store.memories),
        recall.given(memory=memory),
        math,
        run_code,
        list_models.given(models=models),
        governance_note.given(notes=store.notes),
        web_fetch.given(sandboxes=sandboxes),
    ]
    unavailable = {}
    if not has_extra("web"):
        unavailable["web_fetch"] = f"The service needs the `web` extra. {install_hint('web')}"
    if settings.mcp_servers:
        require_extra("mcp", "WORKCELL_MCP_SERVERS_PATH")
    async with AsyncExitStack() as stack:
        if web_search := await stack.enter_async_context(open_web_search(settings, models)):
            tools.append(web_search)
        else:
            unavailable["web_search"] = (
                "The service needs OpenRouter as its model endpoint, or WORKCELL_SEARXNG_URL."
            )
        servers: list[ToolServer] = [
            await stack.enter_async_context(
                aclosing(McpServer(name, config, settings.mcp_timeout_seconds))
            )
            for name, config in settings.mcp_servers.items()
        ]
        if settings.a2a_peers:
            servers += await _open_peers(settings, store.vault, stack)
        yield ToolCatalog(tools, unavailable, servers)


async def _open_peers(
    settings: AgentSettings, vault: Vault, stack: AsyncExitStack
) -> list[ToolServer]:
    require_extra("a2a", "WORKCELL_A2A_PEERS_PATH")
    from agent_service.tools.a2a.peer import open_peer

    if both := settings.a2a_peers.keys() & settings.mcp_servers.keys():
        raise ConfigurationError(
            f"{min(both)} names both an MCP server and an A2A peer. Rename one of them."
        )
    seconds = settings.a2a_timeout_seconds
    return [
        await stack.enter_async_context(open_peer(name, config, vault, seconds))
        for name, config in settings.a2a_peers.items()
    ]
