"""`workcell exec`."""

import argparse
import asyncio
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from workcell._client.commands import Process
from workcell._client.launcher import private_services
from workcell._client.sandbox_client import SandboxClient
from workcell.errors import WorkcellError
from workcell_cli.arguments import Parser, positive, sandbox_spec
from workcell_cli.command_io import has_input, input_pieces, show
from workcell_cli.sandbox_access import sandbox_client
from workcell_cli.signals import run_command

EXEC_ID = "workcell-exec"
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
    async with sandbox_client(options) as client:
        return await _in_sandbox(client, options)


async def _in_sandbox(client: SandboxClient, options: argparse.Namespace) -> int:
    spec = _spec(options)
    fields: dict[str, Any] = {
        "open_stdin": has_input(),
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
        if has_input():
            stack.callback(asyncio.create_task(_forward_input(process)).cancel)
        # With the whole request, from which a restarted service learns the command's hosts.
        replies = sandbox.stream(command, exec_id=EXEC_ID, **fields)
        return await show(replies, options.downloads_only)


def _spec(options: argparse.Namespace) -> dict[str, object]:
    return sandbox_spec(options) | {
        "credentials": options.credentials,
        "run_as_root": bool(options.user),
    }


async def _forward_input(process: Process) -> None:
    # A command may end, or close its input, before it has read everything.
    with suppress(WorkcellError):
        async for data in input_pieces():
            await process.write(data)
        await process.close_stdin()
