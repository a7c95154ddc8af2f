"""`workcell exec`."""

import argparse
import asyncio
import codecs
import os
import shlex
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from workcell._client.client import Client
from workcell._client.commands import Process
from workcell._client.launcher import private_services
from workcell._client.sandbox_client import SandboxClient
from workcell._common.channels import CHUNK_BYTES
from workcell._common.network_advice import MAX_SEARCHED_CHARS, network_causes, unlisted_hosts
from workcell.errors import ConfigurationError, FailedPreconditionError, WorkcellError
from workcell.sandbox import v1 as pb
from workcell_cli.arguments import Parser, positive, sandbox_spec
from workcell_cli.display import reason_name
from workcell_cli.signals import run_command
from workcell_cli.terminal import notify, readable

EXEC_ID = "workcell-exec"
MAX_WHOLE_INPUT_BYTES = 16 * 1024**2
REMINDER_SECONDS = 3
DESCRIPTION = """\
Runs one command in a throwaway sandbox, and exits with its code. A single word
after -- is a shell script. Standard input is passed on, unless it is a terminal."""


def main(argv: list[str]) -> int:
    parser = Parser("exec", DESCRIPTION, usage="workcell exec [options] -- CMD...")
    parser.add_argument("-C", dest="folder", type=Path, metavar="DIR", help="a folder to copy in")
    parser.add_sandbox()
    parser.add_argument(
        "--downloads-only", action="store_true", help="refuse uploads to the allowed hosts"
    )
    parser.add_argument("--user", default="", help="run as this user, where root is allowed")
    parser.add_argument("--timeout", type=positive, default=120, metavar="SECONDS", help="(120)")
    parser.add_server("use this sandbox or agent service instead of starting a private one")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("no command is given after --")
    return run_command(lambda _: _execute(options))


async def _execute(options: argparse.Namespace) -> int:
    if not options.server:
        async with private_services(agent=False) as services, services.sandbox_client() as client:
            return await _in_sandbox(client, options)
    try:
        async with SandboxClient(options.server, plaintext=options.plaintext) as client:
            return await _in_sandbox(client, options)
    except FailedPreconditionError as error:
        if error.reason != "WRONG_SERVICE":
            raise
    async with Client(options.server, plaintext=options.plaintext) as agent:
        return await _through_agent(agent, options)


async def _in_sandbox(client: SandboxClient, options: argparse.Namespace) -> int:
    spec = _spec(options)
    fields: dict[str, Any] = {
        "open_stdin": _has_input(),
        "user": options.user,
        "timeout": timedelta(seconds=options.timeout),
    }
    if options.downloads_only:  # which binds a command's own hosts, and not its sandbox's
        fields |= {name: spec.pop(name) for name in ("allowed_hosts", "credentials")}
        fields["downloads_only"] = True
    async with client.sandbox(**spec) as sandbox, AsyncExitStack() as stack:
        if options.folder:
            await sandbox.upload(options.folder)
        command = options.command if options.command[1:] else options.command[0]
        # Started and then attached to, so that input is never sent before the command exists.
        process = await sandbox.start(command, EXEC_ID, **fields)
        if _has_input():
            stack.callback(asyncio.create_task(_forward_input(process)).cancel)
        # With the whole request, from which a restarted service learns the command's hosts.
        replies = sandbox.stream(command, exec_id=EXEC_ID, **fields)
        return await _show(replies, options.downloads_only)


def _spec(options: argparse.Namespace) -> dict[str, object]:
    return sandbox_spec(options) | {
        "credentials": options.credentials,
        "run_as_root": bool(options.user),
    }


async def _through_agent(agent: Client, options: argparse.Namespace) -> int:
    """The agent service takes a command in one message, with all of its input."""
    given = {
        "-C": options.folder,
        "--downloads-only": options.downloads_only,
        "--user": options.user,
    }
    if option := next(filter(given.get, given), None):
        raise ConfigurationError(
            f"{option} needs the sandbox service's address, and this is the agent's."
        )
    stdin = bytearray()
    reminder = asyncio.get_running_loop().call_later(
        REMINDER_SECONDS, notify, "workcell: reading the input to its end; </dev/null gives none"
    )
    while _has_input() and (data := await _read_input()):
        stdin += data
        if len(stdin) > MAX_WHOLE_INPUT_BYTES:
            raise ConfigurationError("Input over 16 MiB needs the sandbox service's address.")
    reminder.cancel()
    replies = agent.run_command(
        shlex.join(options.command) if options.command[1:] else options.command[0],
        sandbox=_spec(options),
        stdin=bytes(stdin),
        timeout=timedelta(seconds=options.timeout),
    )
    return await _show(replies)


async def _show(replies: AsyncIterator[pb.ExecResponse], downloads_only: bool = False) -> int:
    stdout, stderr = _Output(sys.stdout), _Output(sys.stderr)
    tail = b""
    async for reply in replies:
        stdout.write(reply.stdout)
        stderr.write(reply.stderr)
        tail = (tail + reply.stdout + reply.stderr)[-MAX_SEARCHED_CHARS:]
    _explain(reply.exit, tail.decode(errors="replace"), downloads_only)
    return reply.exit.code


def _has_input() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def _explain(ending: pb.Exit, output: str, downloads_only: bool) -> None:
    if ending.dropped_bytes:
        notify(f"workcell: {ending.dropped_bytes:,} bytes were cut from the middle of the output")
    for cause in network_causes(ending, output):
        notify(f"workcell: {cause}")
    if refused := unlisted_hosts(ending):
        options = "--allow-host and --downloads-only" if downloads_only else "--allow-host"
        notify(f"workcell: refused {', '.join(refused)}; see {options}")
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


async def _forward_input(process: Process) -> None:
    # A command may end, or close its input, before it has read everything.
    with suppress(WorkcellError):
        while data := await _read_input():
            await process.write(data)
        await process.close_stdin()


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
