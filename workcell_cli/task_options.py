"""The options that `run` and `chat` share, and the request that they describe."""

import argparse
import asyncio
import sys
from pathlib import Path

from workcell._client.client import Client
from workcell._client.connection import build
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError, ResourceExhaustedError
from workcell_cli.arguments import Parser, positive, sandbox_spec
from workcell_cli.terminal import literal, notify

PRIVATE_UNLESS_NAMED = "use this agent service instead of starting a private one"
MODES = {
    "auto": pb.PERMISSION_MODE_AUTO,
    "ask": pb.PERMISSION_MODE_ASK,
    "plan": pb.PERMISSION_MODE_PLAN,
    "read-only": pb.PERMISSION_MODE_READ_ONLY,
}


def add_task_options(parser: Parser, default_mode: str, server: str = PRIVATE_UNLESS_NAMED) -> None:
    add = parser.add_argument
    add("-C", dest="folder", type=Path, default=Path(), metavar="DIR", help="the project (.)")
    parser.add_list("--check", metavar="CMD", help="must pass with the patch, in a fresh sandbox")
    parser.add_list("--setup", metavar="CMD", help="prepares the sandbox; may reach public hosts")
    detection = parser.add_mutually_exclusive_group().add_argument
    detection("--detect-setup", action="store_true", help="run the manifests' set-up, unasked")
    detection("--no-setup", action="store_true", help="propose no set-up from the manifests")
    add("--no-setup-cache", action="store_true", help="run the set-up, and don't cache its result")
    parser.add_list(
        "--service", nargs=2, metavar=("CMD", "READY"), help="a server, and a test that it is up"
    )
    add("--service-timeout", type=positive, metavar="SECONDS", help="the wait for READY (60)")
    parser.add_list("--protect", metavar="PATH", help="a file, folder or glob to leave unchanged")
    parser.add_list("--editable", metavar="PATH", help="tests that the goal may change")
    add("--no-protect", action="store_true", help="make all tests editable")
    parser.add_sandbox()
    add("--mode", choices=MODES, default=default_mode, help="what runs unasked (%(default)s)")
    models = parser.add_mutually_exclusive_group().add_argument
    models("--model", default="", help="the model to ask first")
    models(
        "--escalation",
        action="extend",
        type=lambda names: [name.strip() for name in names.split(",")],
        metavar="MODEL,MODEL",
        help="models to try in turn, cheapest first",
    )
    parser.add_list("--tool", metavar="NAME", help="offer these tools instead of the default set")
    add("--run-code", action="store_true", help="also offer run_code, a Python notebook's kernel")
    add("--context", default="", metavar="TEXT", help="background for the model")
    add("--memory", default="", metavar="NAME", help="a memory space, on the --server")
    add("--attempts", type=positive, metavar="N", help="tries, until one is verified (1)")
    add("--branches", type=positive, metavar="N", help="plans to try at the same time (1)")
    add("--max-steps", type=positive, metavar="N", help="model turns (100 a branch and model)")
    add("--max-cost", type=float, metavar="USD", help="what the task may spend (5)")
    parser.add_pairs("--label", help="for finding the task on a server")
    parser.add_server(server)


def task_request(options: argparse.Namespace) -> pb.RunTaskRequest:
    """All but the goal and the workspace."""
    if options.memory and not options.server:
        raise ConfigurationError(
            "A private instance forgets its memory when it ends. Start `workcell serve`, and "
            "give --server with --memory."
        )
    ready_timeout = {"seconds": options.service_timeout or 0}
    return build(
        pb.RunTaskRequest,
        context=options.context,
        memory=options.memory,
        tools=[*(options.tool or ["default"]), "run_code"] if options.run_code else options.tool,
        model={"primary": options.model, "escalation": options.escalation},
        budget={"max_steps": options.max_steps, "max_cost_usd": options.max_cost},
        sandbox=sandbox_spec(options),
        setup=options.setup,
        setup_allowed_hosts=["*"] if options.setup else [],
        no_setup_cache=options.no_setup_cache,
        services=[
            {"command": command, "ready": ready, "ready_timeout": ready_timeout}
            for command, ready in options.service
        ],
        checks=options.check,
        protected_paths=options.protect,
        editable_paths=options.editable,
        credentials=options.credentials,
        no_default_protected_paths=options.no_protect,
        permission_mode=MODES[options.mode],
        attempts=options.attempts,
        branches=options.branches,
        labels=dict(options.label),
    )


async def propose_setup(
    client: Client, options: argparse.Namespace, request: pb.RunTaskRequest
) -> None:
    """Turns on detect_setup if the user wants it. A folder must have been uploaded."""
    if options.detect_setup or (
        not (options.setup or options.no_setup) and await _is_accepted(client, request)
    ):
        request.detect_setup = True
        request.setup_allowed_hosts[:] = ["*"]


async def _is_accepted(client: Client, request: pb.RunTaskRequest) -> bool:
    can_ask = sys.stdin.isatty() and sys.stderr.isatty()
    if request.workspace.HasField("git"):  # there is nothing to show until the task has cloned it
        return bool(request.checks)
    # With nobody to ask, it is used only for checks, which could not pass without it.
    if request.checks and not can_ask:
        return True
    if not (shown := "".join(f"\n  {literal(line)}" for line in await _preview(client, request))):
        return False
    if not can_ask:
        notify(f"No set-up is run. To run this one, pass --detect-setup:{shown}")
        return False
    notify(f"The project's manifests imply this set-up:{shown}")
    print("Run it in the sandbox, with public hosts in reach? [Y/n] ", end="", file=sys.stderr)
    sys.stderr.flush()
    return (await _typed_line()).lower() in ("\n", "y\n", "yes\n")


async def _preview(client: Client, request: pb.RunTaskRequest) -> list[str]:
    try:
        setup = await client.detect_setup(request.workspace.artifact_id, sandbox=request.sandbox)
    except ResourceExhaustedError:  # The task itself can wait for a sandbox.
        return ["(the service is too busy to work it out beforehand)"]
    toolchains = [f"toolchains: {' '.join(setup.toolchains)}"] if setup.toolchains else []
    return [*toolchains, *setup.commands]


async def _typed_line() -> str:
    """Not in a thread, which Ctrl-C could not end."""
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return sys.stdin.readline()
