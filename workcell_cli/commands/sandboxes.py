"""`workcell sandboxes`. Each action adds its options to a parser, and gives the work to do."""

import argparse
import asyncio
import re
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from workcell._client.cells import abandon_cell
from workcell._client.commands import Command, abandon
from workcell._client.connection import new_id
from workcell._client.sandbox import Sandbox
from workcell._client.sandbox_client import SandboxClient
from workcell.errors import ConfigurationError, NotFoundError
from workcell.sandbox import v1 as pb
from workcell_cli import command_io, copying, shell
from workcell_cli.arguments import (
    FAILED,
    INTERRUPTED,
    Parser,
    choose_action,
    duration,
    positive,
    sandbox_spec,
    size,
)
from workcell_cli.cells import show_cell
from workcell_cli.display import to_json
from workcell_cli.sandbox_access import reach, sandbox_client
from workcell_cli.signals import run_command
from workcell_cli.tables import local_time, print_table
from workcell_cli.tenants import mention_others, with_tenants
from workcell_cli.terminal import literal, notify

DESCRIPTION = """\
Works with the sandboxes of a running server, which keep their files and processes
between commands. A DURATION is a number of seconds, or such as 30m, 6h or 1d."""
STATES = {"running": pb.SANDBOX_STATE_RUNNING, "paused": pb.SANDBOX_STATE_PAUSED}

Options = argparse.Namespace
Work = Callable[[SandboxClient, Options], Awaitable[int | None]]

_IN_A_SANDBOX = re.compile(r"([\w-]+):(.*)", re.DOTALL)


def main(argv: list[str]) -> int:
    action, parser, argv = choose_action("sandboxes", DESCRIPTION, _ACTIONS, argv)
    work = action(parser)
    parser.add_tenant(every="list every tenant's" if action is _list else "")
    parser.add_server("either service (this machine's)")
    end = argv.index("--") if "--" in argv and action in (_exec, _shell) else len(argv)
    options = parser.parse_intermixed_args(argv[:end])
    if end < len(argv):
        options.command += argv[end + 1 :]

    async def act(_: object) -> int:
        async with sandbox_client(options, options.tenant) as client:
            try:
                return await work(client, options) or 0
            except BrokenPipeError:
                raise
            except OSError as error:
                raise ConfigurationError(str(error)) from None

    return run_command(act)


def _create(parser: Parser) -> Work:
    """Start a sandbox, and print its id."""
    add = parser.add_argument
    add("-C", dest="folder", type=Path, metavar="DIR", help="a folder to copy in, as `run` does")
    parser.add_sandbox()
    parser.add_pairs("--label", help="for finding it in the list")
    add("--from", dest="checkpoint", metavar="CHECKPOINT", help="start with that one's files")
    add("--ttl", type=duration, metavar="DURATION", help="how long it lives unused (30m)")
    add("--pause-on-expiry", action="store_true", help="then pause it, and don't delete it")
    add("--cpus", type=float, metavar="N", help="its CPU cores (1)")
    add("--memory", type=size, metavar="SIZE", help="its memory, such as 512M (2G)")
    add("--disk", type=size, metavar="SIZE", help="all that it may store (4G)")
    add("--root", action="store_true", help="run commands as root, where that is allowed")
    add("--writable-root", action="store_true", help="let them write anywhere, likewise")
    add("--request-id", default="", metavar="ID", help="a repeat with it makes no second sandbox")

    async def work(client: SandboxClient, options: Options) -> None:
        if options.folder and not await asyncio.to_thread(options.folder.is_dir):
            parser.error(f"{options.folder} is not a folder")
        limits = {"cpus": options.cpus, "memory_bytes": options.memory, "disk_bytes": options.disk}
        sandbox = await client.create(
            sandbox_spec(options),
            request_id=options.request_id,
            credentials=options.credentials,
            labels=dict(options.label),
            checkpoint_id=options.checkpoint,
            ttl=options.ttl,
            pause_on_expiry=options.pause_on_expiry,
            limits=limits,
            run_as_root=options.root,
            writable_root=options.writable_root,
        )
        print(literal(sandbox.id), flush=True)  # first, since the upload may fail
        if options.folder:
            await sandbox.upload(options.folder)

    return work


def _list(parser: Parser) -> Work:
    """List the sandboxes, running and paused."""
    parser.add_pairs("--label", help="only those with this label")
    parser.add_argument("--state", choices=STATES, help="only those in this state")
    add = parser.add_argument
    add("--search", default="", metavar="WORDS", help="only those with these in id, image or label")
    parser.add_dates("those created")
    add("--include-tasks", action="store_true", help="also those that tasks are using")
    _add_formats(parser)

    async def work(client: SandboxClient, options: Options) -> None:
        search = partial(
            client.sandboxes,
            labels=dict(options.label),
            state=STATES.get(options.state),
            query=options.search,
            start_time=options.since,
            end_time=options.until,
            include_tasks=options.include_tasks,
        )
        found = await search(all_tenants=options.all_tenants)
        found.sort(key=lambda sandbox: sandbox.create_time.ToNanoseconds(), reverse=True)
        heading = ("ID", "STATE", "CREATED", "EXPIRES", "IMAGE", "LABELS")
        table = with_tenants(heading, found, _sandbox_row, shown=options.all_tenants)
        _print_list(options, found, *table)

        async def count_others() -> int:
            return len(await search(all_tenants=True)) - len(found)

        if not (options.json or options.quiet):
            is_chosen = options.all_tenants or options.tenant
            await mention_others("sandboxes", found, None if is_chosen else count_others)

    return work


def _sandbox_row(sandbox: pb.Sandbox) -> Sequence[str]:
    state = "paused" if sandbox.state == pb.SANDBOX_STATE_PAUSED else "running"
    times = map(local_time, (sandbox.create_time, sandbox.expire_time))
    purpose = f"(for {sandbox.task_id})" if sandbox.task_id else _labels(sandbox.spec)
    return sandbox.id, state, *times, sandbox.spec.image, purpose


def _show(parser: Parser) -> Work:
    """Print a sandbox and its spec, in protobuf's JSON form."""
    _add_id(parser)
    parser.add_argument(
        "--keep-alive", type=duration, metavar="DURATION", help="also keep it this long, if idle"
    )

    async def work(client: SandboxClient, options: Options) -> None:
        fields = {"keep_alive": options.keep_alive, "peek": not options.keep_alive}
        print(to_json(await (await reach(client, options.id)).describe(**fields)))

    return work


def _shell(parser: Parser) -> Work:
    """Open a terminal in a sandbox. To leave one that hangs, type Enter, ~ and a full stop."""
    parser.usage = f"{parser.prog} ID [options] [-- CMD...]"
    _add_command_options(parser)

    async def work(client: SandboxClient, options: Options) -> int:
        if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
            parser.error("this needs a terminal: in a script, use `workcell sandboxes exec`")
        command = _command(options) or shell.SHELL
        sandbox = await reach(client, options.id)
        if not (ending := await shell.run_on_terminal(sandbox, command, **_fields(options))):
            notify("\nDisconnected. The sandbox is still there.")
            return INTERRUPTED
        command_io.explain(ending)
        return ending.code

    return work


def _exec(parser: Parser) -> Work:
    """Run a command in a sandbox, and exit with its code. A single word is a shell script."""
    parser.usage = f"{parser.prog} ID [options] -- CMD..."
    _add_command_options(parser)
    add = parser.add_argument
    add("--timeout", type=duration, metavar="DURATION", help="(120, and none with --background)")
    add("--background", action="store_true", help="leave it running, as for a server")

    async def work(client: SandboxClient, options: Options) -> int:
        if not (command := _command(options)):
            parser.error("no command is given after --")
        sandbox, fields = await reach(client, options.id), _fields(options)
        if options.background:
            await sandbox.start(command, timeout=options.timeout, **fields)
            return 0
        process = sandbox.process(new_id())
        stdin = command_io.input_pieces() if command_io.has_input() else b""
        replies = sandbox.stream(
            command, stdin=stdin, exec_id=process.id, timeout=options.timeout, **fields
        )
        try:
            async with aclosing(replies):
                return await command_io.show(replies)
        except (asyncio.CancelledError, BrokenPipeError):
            await abandon(process)
            raise

    return work


def _code(parser: Parser) -> Work:
    """Run a cell of code on a kernel that keeps its variables."""
    _add_id(parser)
    add = parser.add_argument
    add("code", metavar="CODE", help="the cell, or - for standard input")
    add("--language", help="one that the image has a kernel for (Python)")
    add("--context", metavar="NAME", help="cells with another name have other variables")
    add("--restart", action="store_true", help="first forget the variables")
    add("--timeout", type=duration, metavar="DURATION", help="then it is interrupted (120)")
    add("--images", type=Path, metavar="DIR", help="save its PNG images there")

    async def work(client: SandboxClient, options: Options) -> int:
        code = options.code
        if code == copying.STANDARD_STREAM:
            data = b"".join([piece async for piece in command_io.input_pieces()])
            code = data.decode("utf-8-sig", "surrogateescape")
        fields = {n: getattr(options, n) for n in ("language", "context", "restart", "timeout")}
        run_id = new_id()
        events = (await reach(client, options.id)).stream_code(code, run_id=run_id, **fields)
        try:
            async with aclosing(events):
                return 0 if await show_cell(events, options.images) else FAILED
        except (asyncio.CancelledError, BrokenPipeError):
            await abandon_cell(client, options.id, run_id)
            raise

    return work


def _copy(parser: Parser) -> Work:
    """Copy a file or a folder to or from a sandbox, where a path is written ID:PATH."""
    parser.add_argument("source", metavar="SOURCE", help="DIR/. copies a folder's content")
    parser.add_argument("target", metavar="TARGET", help="- is standard input or output")

    async def work(client: SandboxClient, options: Options) -> None:
        source, target = map(_IN_A_SANDBOX.fullmatch, (options.source, options.target))
        if source and not target:
            await copying.copy_out(await reach(client, source[1]), source[2], options.target)
        elif target and not source:
            await copying.copy_in(await reach(client, target[1]), options.source, target[2])
        else:
            parser.error("exactly one side is ID:PATH; start a local name that has a colon with ./")

    return work


def _preview(parser: Parser) -> Work:
    """Print an expiring URL for a web server in a sandbox."""
    _add_id(parser)
    parser.add_argument("port", type=positive, metavar="PORT")
    parser.add_argument("--ttl", type=duration, metavar="DURATION", help="how long it works (1h)")

    async def work(client: SandboxClient, options: Options) -> None:
        preview = await (await reach(client, options.id)).preview(options.port, ttl=options.ttl)
        print(literal(preview.url))
        notify(f"Anyone who has it can use that server until {local_time(preview.expire_time)}.")

    return work


def _pause(parser: Parser) -> Work:
    """End sandboxes' processes, and keep their files."""
    return _for_each(parser, "paused", partial(_change, Sandbox.pause))


def _resume(parser: Parser) -> Work:
    """Start paused sandboxes again."""
    return _for_each(parser, "running", partial(_change, Sandbox.resume))


def _remove(parser: Parser) -> Work:
    """Delete sandboxes, with their files."""
    return _for_each(parser, "deleted", partial(_change, Sandbox.delete))


async def _change(
    change: Callable[[Sandbox], Awaitable[object]], client: SandboxClient, sandbox_id: str
) -> None:
    await change(await reach(client, sandbox_id))


def _checkpoint(parser: Parser) -> Work:
    """Save a sandbox's files for `create --from`, and print the checkpoint's id."""
    _add_id(parser)
    add = parser.add_argument
    parser.add_pairs("--label", help="for finding it in the list")
    add("--ttl", type=duration, metavar="DURATION", help="how long it is kept unused")
    add("--require-no-processes", action="store_true", help="refuse while a command runs")

    async def work(client: SandboxClient, options: Options) -> None:
        checkpoint = await (await reach(client, options.id)).checkpoint(
            labels=dict(options.label),
            ttl=options.ttl,
            require_no_processes=options.require_no_processes,
        )
        print(literal(checkpoint.id))

    return work


def _list_checkpoints(parser: Parser) -> Work:
    """List the checkpoints, newest first."""
    parser.add_pairs("--label", help="only those with this label")
    _add_formats(parser)

    def row(each: pb.Checkpoint) -> Sequence[str]:
        times = map(local_time, (each.create_time, each.expire_time))
        return each.id, each.sandbox_id, f"{each.size_bytes:,}", *times, _labels(each)

    async def work(client: SandboxClient, options: Options) -> None:
        found = await client.checkpoints(labels=dict(options.label))
        heading = ("ID", "SANDBOX", "BYTES", "CREATED", "EXPIRES", "LABELS")
        _print_list(options, found, heading, map(row, found))
        if not (found or options.json or options.quiet):
            notify("No checkpoints.")

    return work


def _remove_checkpoints(parser: Parser) -> Work:
    """Delete checkpoints."""
    return _for_each(parser, "deleted", SandboxClient.delete_checkpoint)


def _for_each(
    parser: Parser, outcome: str, change: Callable[[SandboxClient, str], Awaitable[object]]
) -> Work:
    """One that is missing doesn't stop the others: it may have expired since it was listed."""
    parser.add_argument("ids", nargs="+", metavar="ID")

    async def work(client: SandboxClient, options: Options) -> int:
        code = 0
        for each in options.ids:
            client.tenant = options.tenant  # the last one may have been another tenant's
            try:
                await change(client, each)
                print(literal(f"{each}: {outcome}"))
            except NotFoundError as error:
                notify(f"error: {error}")
                code = FAILED
        return code

    return work


def _add_id(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="the sandbox")


def _add_command_options(parser: Parser) -> None:
    _add_id(parser)
    parser.add_argument("command", nargs="*", default=[], help=argparse.SUPPRESS)
    parser.add_argument("--cwd", metavar="PATH", help="the working folder (the workspace)")
    parser.add_pairs("-e", "--env", help="a variable")
    parser.add_argument("--user", help="run as this user, in a sandbox made with --root")
    parser.add_list("--allow-host", metavar="HOST", help="a host to reach while it runs")


def _command(options: Options) -> Command:
    return list(options.command) if options.command[1:] else "".join(options.command)


def _fields(options: Options) -> dict[str, Any]:
    hosts = {"allowed_hosts": options.allow_host}
    return {"cwd": options.cwd, "env": dict(options.env), "user": options.user, **hosts}


def _add_formats(parser: Parser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("-q", "--quiet", action="store_true", help="print only the ids")
    add("--json", action="store_true", help="print protobuf's JSON form, one message a line")


def _print_list(
    options: Options, found: Sequence[Any], heading: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    if options.json or options.quiet:
        for each in found:
            print(to_json(each) if options.json else literal(each.id))
    elif found:
        print_table(heading, rows)


def _labels(holder: pb.SandboxSpec | pb.Checkpoint) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(holder.labels.items()))


_ACTIONS = {
    "create": _create,
    "list": _list,
    "show": _show,
    "shell": _shell,
    "exec": _exec,
    "code": _code,
    "cp": _copy,
    "preview": _preview,
    "pause": _pause,
    "resume": _resume,
    "rm": _remove,
    "checkpoint": _checkpoint,
    "checkpoints": _list_checkpoints,
    "rm-checkpoint": _remove_checkpoints,
}
