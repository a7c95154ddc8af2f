"""`workcell mcp`."""

import argparse
import asyncio
import os
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import Any, cast

from agent_service.extras import require_extra
from agent_service.frontends.rpc import RpcClient
from workcell._client.client import Client
from workcell._client.launcher import agent_client
from workcell._common.retries import source_of
from workcell.agent import v1 as pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub
from workcell_cli.arguments import Parser
from workcell_cli.signals import run_command

CANCEL_SECONDS = 5
DESCRIPTION = """\
An MCP server on standard input and output, with tools that run tasks and that
work in sandboxes. Name this command in your MCP client's settings."""


def main(argv: list[str]) -> int:
    parser = Parser("mcp", DESCRIPTION)
    parser.add_argument(
        "-C", dest="folder", type=Path, metavar="DIR", help="a folder that tasks get a copy of"
    )
    parser.add_server("use this agent service instead of starting private services")
    options = parser.parse_args(argv)
    if options.folder and not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    require_extra("mcp", "workcell mcp")
    code = run_command(lambda _: _serve(options))
    # After a signal, a thread still waits for input, and Python would wait for it.
    sys.stderr.flush()
    os._exit(code)


async def _serve(options: argparse.Namespace) -> int:
    from mcp.server.stdio import stdio_server

    from agent_service.frontends.mcp.server import mcp_server

    async with agent_client(options.server, options.plaintext) as client:
        await client.check_service()
        calls = _RemoteRpcClient(client, options.folder)
        note = options.folder and f"Given no files, run_task works on a copy of {options.folder}."
        server = mcp_server(lambda _: calls, note)
        try:
            async with stdio_server(cast(Any, _input_lines())) as (reading, writing):
                await server.run(reading, writing, server.create_initialization_options())
        finally:
            if calls.cancellations:
                await asyncio.wait(calls.cancellations, timeout=CANCEL_SECONDS)
    return 0


async def _input_lines() -> AsyncGenerator[str, None]:
    """The SDK's own reader can't be interrupted, so a signal would not stop the command."""
    from anyio import to_thread

    while line := await to_thread.run_sync(sys.stdin.buffer.readline, abandon_on_cancel=True):
        yield line.decode(errors="replace")


class _RemoteRpcClient(RpcClient):
    def __init__(self, client: Client, folder: Path | None) -> None:
        self._client, self._folder = client, folder
        self._sandboxes = SandboxServiceStub(client.channel)
        self.cancellations: set[asyncio.Task[None]] = set()

    async def call(self, method: str, request: Any) -> Any:
        if method != "RunTask":
            return await self._client.call(self._stub(method), request)
        has_files = request.HasField("workspace") or request.continue_task_id
        events = self._client.stream(request, workspace=None if has_files else self._folder)
        async with aclosing(events):
            return pb.RunTaskResponse(event=await anext(events))

    async def stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        """A task's events come through the client's own methods, which outlast an outage."""
        source: AsyncGenerator[Any, None]
        if method == "WatchTask":
            source = self._client.watch(request.task_id, request.after_sequence)
        else:
            source = self._client.replies(self._stub(method), request)
        async with aclosing(source):
            async for reply in source:
                yield pb.WatchTaskResponse(event=reply) if isinstance(reply, pb.Event) else reply

    async def upload(self, method: str, request: Any) -> Any:
        return await self._client.send(self._stub(method), request, source_of(b""))

    def _stub(self, method: str) -> Any:
        return getattr(self._client.stub, method, None) or getattr(self._sandboxes, method)

    def abandon(self, task_id: str) -> None:
        """A pipe does not break by chance: the user has said stop, or has gone."""
        cancellation = asyncio.create_task(self._client.cancel(task_id))
        self.cancellations.add(cancellation)
        cancellation.add_done_callback(self.cancellations.discard)
