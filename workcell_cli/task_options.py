"""The options that `run` and `chat` share, and the request that they describe."""

import argparse
import sys
from pathlib import Path

from workcell._client.connection import build
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError
from workcell_cli.arguments import Parser, positive, sandbox_spec
from workcell_cli.manifests import implied_setup
from workcell_cli.terminal import literal, notify

PRIVATE_UNLESS_NAMED = "use this agent service instead of starting a private one"
MODES = {
    "auto": pb.PERMISSION_MODE_AUTO,
    "ask": pb.PERMISSION_MODE_ASK,
    "plan": pb.PERMISSION_MODE_PLAN,
    "read-only": pb.PERMISSION_MODE_READ_ONLY,
}


def add_task_options(parser: Parser, default_mode: str) -> None:
    add = parser.add_argument
    add("-C", dest="folder", type=Path, default=Path(), metavar="DIR", help="the project (.)")
    parser.add_list("--check", metavar="CMD", help="must pass with the patch, in a fresh sandbox")
    parser.add_list("--setup", metavar="CMD", help="prepares the sandbox; may reach public hosts")
    add("--no-setup", action="store_true", help="propose no set-up from the project's manifest")
    parser.add_list("--protect", metavar="PATH", help="a file, folder or glob to leave unchanged")
    parser.add_list("--editable", metavar="PATH", help="tests that the goal may change")
    add("--no-protect", action="store_true", help="make all tests editable")
    parser.add_sandbox()
    add("--mode", choices=MODES, default=default_mode, help="what runs unasked (%(default)s)")
    add("--model", default="", help="the model to ask first")
    parser.add_list("--tool", metavar="NAME", help="offer these tools instead of the default set")
    add("--context", default="", metavar="TEXT", help="background for the model")
    add("--memory", default="", metavar="NAME", help="a memory space, on the --server")
    add("--attempts", type=positive, metavar="N", help="tries, until one is verified (1)")
    add("--max-steps", type=positive, metavar="N", help="model turns (100)")
    add("--max-cost", type=float, metavar="USD", help="what the task may spend (5)")
    parser.add_pairs("--label", help="for finding the task on a server")
    parser.add_server(PRIVATE_UNLESS_NAMED)


def task_request(options: argparse.Namespace) -> pb.RunTaskRequest:
    """All but the goal and the workspace. It may ask the user, so call it before the event loop."""
    if options.memory and not options.server:
        raise ConfigurationError(
            "A private instance forgets its memory when it ends. Start `workcell serve`, and "
            "give --server with --memory."
        )
    setup = options.setup or ([] if options.no_setup else _proposed_setup(options))
    return build(
        pb.RunTaskRequest,
        context=options.context,
        memory=options.memory,
        tools=options.tool,
        model={"primary": options.model},
        budget={"max_steps": options.max_steps, "max_cost_usd": options.max_cost},
        sandbox=sandbox_spec(options),
        setup=setup,
        setup_allowed_hosts=["*"] if setup else [],
        checks=options.check,
        protected_paths=options.protect,
        editable_paths=options.editable,
        credentials=options.credentials,
        no_default_protected_paths=options.no_protect,
        permission_mode=MODES[options.mode],
        attempts=options.attempts,
        labels=dict(options.label),
    )


def _proposed_setup(options: argparse.Namespace) -> list[str]:
    commands = implied_setup(options.folder, own_image=bool(options.image))
    if not commands:
        return []
    shown = literal(" && ".join(commands))
    if sys.stdin.isatty() and sys.stderr.isatty():
        notify(f"The project's manifest implies this set-up:\n  {shown}")
        print("Run it in the sandbox, with public hosts in reach? [Y/n] ", end="", file=sys.stderr)
        sys.stderr.flush()
        return commands if sys.stdin.readline().lower() in ("\n", "y\n", "yes\n") else []
    # With nobody to ask, it is used only for checks, which could not pass without it.
    if options.check:
        notify(f"Set-up from the project's manifest (--setup or --no-setup overrides): {shown}")
        return commands
    notify(f"No set-up is run. To install the project's dependencies, pass --setup with: {shown}")
    return []
