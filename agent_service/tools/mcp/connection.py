"""One connection to an MCP server. Importing this needs the extra `mcp`."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any, TextIO

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from agent_service.settings.mcp_servers import ServerConfig
from workcell._server.logs import log

CONNECT_SECONDS = 10
LOG_CHUNK_BYTES = 64 * 1024


class McpConnection:
    """The SDK's client must be entered and left by one task, so each has a task that holds it."""

    def __init__(self, name: str, config: ServerConfig, seconds: float) -> None:
        self._name, self._config = name, config
        self._client: Client | None = None
        self._failure: Exception = ConnectionError("the connection was closed")
        self._settled = asyncio.Event()
        self.holder = asyncio.create_task(self._hold(seconds))
        self.holder.add_done_callback(lambda _: self._settled.set())

    async def client(self) -> Client:
        await self._settled.wait()
        if not self._client:
            raise self._failure
        return self._client

    def close(self) -> None:
        # A second cancellation would cut short the SDK's stopping of the process.
        if not self.holder.cancelling():
            self.holder.cancel()

    async def _hold(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds) as starting, AsyncExitStack() as stack:
                client = Client(await self._transport(stack), cache=None)
                self._client = await stack.enter_async_context(client)
                starting.reschedule(None)
                self._settled.set()
                await asyncio.Future()
        except Exception as error:
            self._failure = error
        finally:
            self._client = None

    async def _transport(self, stack: AsyncExitStack) -> Any:
        config = self._config
        if config.command:
            # The SDK adds only HOME, LOGNAME, PATH, SHELL, TERM and USER to the environment.
            process = StdioServerParameters(
                command=config.command, args=config.args, env=config.environment(), cwd=config.cwd
            )
            return stdio_client(process, stack.enter_context(_pipe_to_log(self._name)))
        if config.type == "sse":
            return sse_client(config.url, config.headers)
        timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        http = await asyncio.to_thread(httpx2.AsyncClient, headers=config.headers, timeout=timeout)
        return streamable_http_client(config.url, http_client=await stack.enter_async_context(http))


@contextmanager
def _pipe_to_log(server: str) -> Iterator[TextIO]:
    """What a server prints is masked and quoted like the rest of the log."""
    loop, (source, sink) = asyncio.get_running_loop(), os.pipe()

    def relay() -> None:
        text = os.read(source, LOG_CHUNK_BYTES).decode(errors="replace")
        log.info("mcp_server_output", server=server, text=text)

    loop.add_reader(source, relay)
    try:
        with open(sink, "w") as file:
            yield file
    finally:
        loop.remove_reader(source)
        os.close(source)
