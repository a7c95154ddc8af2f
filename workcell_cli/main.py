"""The table of commands. Only the chosen one is imported, which keeps `--help` instant."""

import argparse
import io
import os
import signal
import sys
from importlib import import_module

from workcell_cli.arguments import COULD_NOT_START, INTERRUPTED, Parser, take_env_file
from workcell_cli.terminal import discard_output, notify

# Each module has `main(argv: list[str]) -> int`.
COMMANDS = {
    "run": ("workcell_cli.commands.run", "Do one task on a folder, and show the patch."),
    "chat": ("workcell_cli.commands.chat", "Work on a folder in a conversation."),
    "batch": ("workcell_cli.commands.batch", "Run a JSON Lines file of tasks."),
    "exec": ("workcell_cli.commands.execute", "Run one command in a throwaway sandbox."),
    "tasks": ("workcell_cli.commands.tasks", "List, show, watch, cancel, resume or delete tasks."),
    "mcp": ("workcell_cli.commands.mcp", "Offer tasks and commands to an MCP client."),
    "serve": ("workcell_cli.commands.serve", "Run both services."),
    "agent": ("agent_service.main", "Run the agent service alone."),
    "sandbox": ("sandbox_service.main", "Run the sandbox service alone."),
    "token": ("workcell_cli.commands.token", "Create, list or revoke tenants' tokens."),
    "backup": ("workcell_cli.commands.backup", "Copy the database and keys, while it serves."),
    "restore": ("workcell_cli.commands.restore", "Fill an empty data folder from a backup."),
    "health": ("workcell_cli.commands.health", "Ask a service whether it is serving."),
    "scripted-model": ("workcell.testing.main", "Stand in for OpenRouter, in tests."),
    "doctor": ("workcell_cli.commands.doctor", "Check the settings, Docker and the model."),
}


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(import_module("importlib.metadata").version("workcell"))
        parser.exit()


def _parser() -> Parser:
    table = "\n".join(f"  {name:16}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = Parser(
        "",
        f"A coding agent and a command sandbox.\n\ncommands:\n{table}",
        usage="workcell [--env-file FILE] COMMAND [--help] ...",
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version")
    parser.add_argument("command", nargs=argparse.PARSER, help=argparse.SUPPRESS)
    return parser


def main() -> int:
    parser = _parser()
    name, *argv = parser.parse_args(take_env_file(sys.argv[1:]) or ["--help"]).command
    if name not in COMMANDS:
        parser.error(f"there is no command {name!r}")
    sys.argv[0] = f"workcell {name}"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text need not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    # gRPC's core otherwise writes notes of its own to the terminal.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        return _run(COMMANDS[name][0], argv)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        discard_output()  # for the flush at exit
        return 128 + signal.SIGPIPE


def _run(module: str, argv: list[str]) -> int:
    from workcell.errors import WorkcellError

    try:
        return int(import_module(module).main(argv))
    except WorkcellError as error:
        notify(f"error: {error}")
    except UnicodeEncodeError as error:  # protobuf's text is UTF-8, and an argument need not be
        notify(f"error: {error.object} is not UTF-8. Check the terminal's encoding.")
    return COULD_NOT_START
