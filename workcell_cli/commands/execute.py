"""`workcell exec`."""

import argparse
import asyncio
import codecs
import os
import sys
import threading
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import TextIO

import grpc

from workcell.channels import CHUNK_BYTES
from workcell.launcher import private_services
from workcell.sandbox import v1 as pb
from workcell.sandbox_client import Sandbox, SandboxClient
from workcell_cli.arguments import Parser, positive, sandbox_spec
from workcell_cli.display import reason_name
from workcell_cli.following import run_command
from workcell_cli.terminal import notify, readable

EXEC_ID = "workcell-exec"
DESCRIPTION = """\
Runs one command in a throwaway sandbox, and exits with its code. A single word
after -- is a shell script. Standard input is passed on, unless it is a terminal."""


def main(argv: list[str]) -> int:
    parser = Parser("exec", DESCRIPTION, usage="workcell exec [options] -- CMD...")
    parser.add_argument("-C", dest="folder", type=Path, metavar="DIR", help="a folder to copy in")
    parser.add_sandbox()
    parser.add_argument("--timeout", type=positive, default=120, metavar="SECONDS", help="(120)")
    parser.add_server("use this sandbox service instead of starting a private one")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("no command is given after --")
    return run_command(lambda _: _execute(options))


async def _execute(options: argparse.Namespace) -> int:
    async with AsyncExitStack() as stack:
        if options.server:
            client = SandboxClient(options.server, plaintext=options.plaintext)
        else:
            services = await stack.enter_async_context(private_services(agent=False))
            client = services.sandbox_client()
        await stack.enter_async_context(client)
        sandbox = await stack.enter_async_context(client.sandbox(**sandbox_spec(options)))
        if options.folder:
            await sandbox.upload(options.folder)
        command = options.command if options.command[1:] else options.command[0]
        has_input = sys.stdin is not None and not sys.stdin.isatty()
        timeout = timedelta(seconds=options.timeout)
        # Started and then attached to, so that input is never sent before the command exists.
        async for _ in sandbox.stream(
            command, exec_id=EXEC_ID, background=True, open_stdin=has_input, timeout=timeout
        ):
            pass
        if has_input:
            stack.callback(asyncio.create_task(_forward_input(sandbox)).cancel)
        stdout, stderr = _Output(sys.stdout), _Output(sys.stderr)
        async for reply in sandbox.stream("", exec_id=EXEC_ID):
            stdout.write(reply.stdout)
            stderr.write(reply.stderr)
        _explain(reply.exit)
        return reply.exit.code


def _explain(ending: pb.Exit) -> None:
    if ending.dropped_bytes:
        notify(f"workcell: {ending.dropped_bytes:,} bytes were cut from the middle of the output")
    if ending.refused_hosts:
        notify(f"workcell: refused {', '.join(ending.refused_hosts)}; see --allow-host")
    if ending.reason != pb.EXIT_REASON_EXITED:
        notify(f"workcell: the command was stopped: {reason_name(ending.reason)}")


class _Output:
    """Exact bytes for a file or a pipe, and only text for a terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def write(self, data: bytes) -> None:
        if data and self._stream.isatty():
            data = readable(self._decoder.decode(data)).encode()
        if data:
            self._stream.buffer.write(data)
            self._stream.buffer.flush()


async def _forward_input(sandbox: Sandbox) -> None:
    request = pb.WriteStdinRequest(sandbox_id=sandbox.id, exec_id=EXEC_ID)
    # A command may end, or close its input, before it has read everything.
    with suppress(grpc.aio.AioRpcError):
        while not request.close:
            request.data = await _read_input()
            request.close = not request.data
            await sandbox.client.stub.WriteStdin(request, metadata=sandbox.client.metadata)


async def _read_input() -> bytes:
    """In a daemon thread: an input that never ends must not keep this process from exiting."""
    read: Future[bytes] = Future()

    def wait() -> None:
        data = b""
        with suppress(OSError):
            data = os.read(sys.stdin.fileno(), CHUNK_BYTES)
        read.set_result(data)

    read.set_running_or_notify_cancel()
    threading.Thread(target=wait, daemon=True).start()
    return await asyncio.wrap_future(read)
