"""The table of commands. Only the chosen one is imported, which keeps `--help` instant."""

import argparse
import io
import os
import signal
import sys
from importlib import import_module

from workcell_cli.arguments import COULD_NOT_START, INTERRUPTED, Parser, take_env_file
from workcell_cli.terminal import discard_output, notify

# Each function takes the arguments and returns the exit code. A leading dot is `commands/`.
COMMANDS = {
    "run": (".run:main", "Do one task on a folder, and show the patch."),
    "chat": (".chat:main", "Work on a folder in a conversation."),
    "batch": (".batch:main", "Run a JSON Lines file of tasks."),
    "exec": (".execute:main", "Run one command in a throwaway sandbox."),
    "console": (".console:main", "Open the web console, with a link that signs in once."),
    "tasks": (".tasks:main", "List, show, watch, cancel, resume or delete tasks."),
    "models": (".models:main", "List the models, or change the default ones."),
    "sandboxes": (".sandboxes:main", "Create sandboxes, and open a shell or copy files in them."),
    "schedules": (".schedules:main", "Create, list or delete a cluster's schedules."),
    "usage": (".usage:main", "Add up tasks, tokens, cost and sandbox time."),
    "status": (".status:main", "Show the queue and each model's health."),
    "mcp": (".mcp:main", "Offer tasks and sandboxes to an MCP client."),
    "serve": (".serve:main", "Run both services."),
    "agent": ("agent_service.main:main", "Run the agent service alone."),
    "sandbox": ("sandbox_service.main:main", "Run the sandbox service alone."),
    "token": (".token:main", "Manage tenants' tokens, or make a scoped one."),
    "backup": (".backup:backup", "Copy the database and keys, while it serves."),
    "restore": (".backup:restore", "Fill an empty data folder from a backup."),
    "health": (".health:main", "Ask a service whether it is serving."),
    "scripted-model": (".scripted_model:main", "Stand in for OpenRouter, in tests."),
    "doctor": (".doctor:main", "Check the settings, Docker and the model."),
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


def _run(entry_point: str, argv: list[str]) -> int:
    from workcell.errors import WorkcellError

    module, function = entry_point.split(":")
    try:
        return int(getattr(import_module(module, "workcell_cli.commands"), function)(argv))
    except WorkcellError as error:
        notify(f"error: {error}")
    except UnicodeEncodeError as error:  # protobuf's text is UTF-8, and an argument need not be
        notify(f"error: {error.object} is not UTF-8. Check the terminal's encoding.")
    return COULD_NOT_START
