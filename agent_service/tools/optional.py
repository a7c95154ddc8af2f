"""Builds the catalog: the tools that a task must name, as far as they are set up."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from importlib.util import find_spec

from agent_service.model.stack import Models
from agent_service.settings import AgentSettings
from agent_service.tools.builtin.arithmetic import math
from agent_service.tools.builtin.governance import governance_note
from agent_service.tools.builtin.web_fetch import web_fetch
from agent_service.tools.builtin.web_search import open_web_search
from agent_service.tools.catalog import Catalog
from agent_service.tools.mcp.servers import McpServer
from workcell.errors import ConfigurationError


@asynccontextmanager
async def open_catalog(settings: AgentSettings, models: Models) -> AsyncIterator[Catalog]:
    tools, unavailable = [math, governance_note, web_fetch], {}
    if not find_spec("trafilatura"):
        unavailable["web_fetch"] = "The service needs an extra: pip install 'workcell[web]'."
    if settings.mcp_servers and not find_spec("mcp"):
        raise ConfigurationError(
            "WORKCELL_MCP_SERVERS_PATH needs an extra: pip install 'workcell[mcp]'."
        )
    async with AsyncExitStack() as stack:
        if web_search := await stack.enter_async_context(open_web_search(settings, models)):
            tools.append(web_search)
        else:
            unavailable["web_search"] = (
                "The service needs OpenRouter as its model endpoint, or WORKCELL_SEARXNG_URL."
            )
        servers = [
            await stack.enter_async_context(
                aclosing(McpServer(name, config, settings.mcp_timeout_seconds))
            )
            for name, config in settings.mcp_servers.items()
        ]
        yield Catalog(tools, unavailable, servers)
