"""The MCP server, for either transport."""

import inspect
import itertools
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from operator import attrgetter
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
from pydantic import ValidationError
from starlette.routing import Route

from agent_service.frontends.json_format import Json, error_json
from agent_service.frontends.mcp import tools
from agent_service.frontends.mcp.model_tools import MODEL_TOOLS, ListModels
from agent_service.frontends.mcp.sandbox_tools import READING_TOOLS, SANDBOX_TOOLS
from agent_service.frontends.mcp.tools import GetTask, ReadPatch, ServedTool
from agent_service.frontends.rpc import RpcClient
from workcell._server.serving import MAX_REQUEST_BYTES
from workcell.errors import InvalidArgumentError, WorkcellError

Context = ServerRequestContext[Any, Any]

TOOLS = tools.TOOLS | SANDBOX_TOOLS | MODEL_TOOLS
READ_ONLY_TOOLS = (GetTask, ReadPatch, ListModels, *READING_TOOLS)


def mcp_server(
    calls_of: Callable[[Context], RpcClient], instructions: str | None = None
) -> Server[Any]:
    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_describe(name, tool) for name, tool in TOOLS.items()])

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if call.name not in TOOLS:
            raise MCPError(types.INVALID_PARAMS, f"The tools are {', '.join(TOOLS)}.")
        count = itertools.count(1)

        async def report(line: str) -> None:
            await context.session.report_progress(next(count), message=line)

        try:
            tool = _parse(TOOLS[call.name], call.arguments or {})
            reply = await tool.run(calls_of(context), report)
        except WorkcellError as error:
            reply = error_json(error)
        # As text, an image would fill the model's context and show it nothing.
        images = [types.ImageContent(**image) for image in reply.pop("images", ())]
        return types.CallToolResult(
            content=[types.TextContent(text=json.dumps(reply, ensure_ascii=False)), *images],
            structured_content=reply,
            is_error=reply.get("status") in ("error", "failed"),
        )

    return Server(
        "workcell",
        version=version("workcell"),
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


@asynccontextmanager
async def mcp_routes() -> AsyncIterator[list[Route]]:
    """With no sessions, every request stands on its own token, and any replica can serve it."""
    server = mcp_server(attrgetter("request.state.calls"))
    manager = StreamableHTTPSessionManager(
        server, stateless=True, max_request_body_size=MAX_REQUEST_BYTES
    )
    failure = None
    async with manager.run():
        try:
            yield [Route(path, StreamableHTTPASGIApp(manager)) for path in ("/mcp", "/mcp/")]
        except WorkcellError as error:  # the manager's task group would wrap it
            failure = error
    if failure:
        raise failure


def _describe(name: str, tool: type[ServedTool]) -> types.Tool:
    return types.Tool(
        name=name,
        description=" ".join((inspect.getdoc(tool) or "").split()),
        input_schema=tool.model_json_schema(),
        annotations=types.ToolAnnotations(read_only_hint=tool in READ_ONLY_TOOLS),
    )


def _parse(tool: type[ServedTool], arguments: Json) -> ServedTool:
    try:
        return tool.model_validate(arguments)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors()[:5])
        raise InvalidArgumentError("BAD_REQUEST", f"{'; '.join(problems)}.") from None
