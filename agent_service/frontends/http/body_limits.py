"""Holds an HTTP body to the limits that the gateway puts on a gRPC message."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from starlette.requests import Request

from workcell._server.gateway import Gateway
from workcell._server.offloading import offload
from workcell._server.request_size import MAX_VALUES, check_json

# The libraries of MCP and A2A parse on the event loop.
MAX_VALUES_ON_THE_LOOP = 10_000
PARSED_ON_THE_LOOP = ("/mcp", "/a2a")


@asynccontextmanager
async def admitted_body(
    gateway: Gateway, request: Request, read: Callable[[Request], Awaitable[bytes]]
) -> AsyncIterator[bytes]:
    """The body counts against its tenant until the block ends."""
    caller = request.state.caller
    length = request.headers.get("content-length")
    if length and int(length) <= MAX_VALUES_ON_THE_LOOP:
        yield await read(request)
        return
    if not (length or "transfer-encoding" in request.headers):
        yield b""
        return
    is_on_the_loop = request.scope["path"].startswith(PARSED_ON_THE_LOOP)
    most = MAX_VALUES_ON_THE_LOOP if is_on_the_loop else MAX_VALUES
    async with gateway.receiving(caller):
        body = await read(request)
        await offload(check_json, body, most, tenant=caller.tenant)
    with gateway.reserve_memory(caller, len(body)):
        yield body
