"""The tools that run commands."""

import re
import shlex
from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import Field

from agent_service.interruptions import Interruption
from agent_service.proto_values import duration
from agent_service.request_rules import has_setup, secrets_of
from agent_service.tools.builtin.placeholders import MASK_IN_COMMAND
from agent_service.tools.context import ToolContext
from agent_service.tools.permissions import commands
from agent_service.tools.tool import Effect, Output, ToolError, tool
from agent_service.workspace.choosing import PatchedSetupError
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._server.masking import MASK
from workcell.errors import WorkcellError
from workcell.sandbox import v1 as sandbox_pb

DEFAULT_TIMEOUT_SECONDS = 120
MAX_TIMEOUT_SECONDS = 3600

Timeout = Annotated[
    float, Field(gt=0, le=MAX_TIMEOUT_SECONDS, description="After this, the command is killed.")
]
_REPLACED = (
    "The set-up has run on your changes, in a new sandbox that is now yours. Running processes, "
    "ignored files, changes to .git and files outside the workspace did not come along."
)
# How programs report that a name can't be looked up. It reads like a fault that would pass.
_FAILED_LOOKUP = re.compile(
    r"getaddrinfo (EAI_AGAIN|ENOTFOUND) |Temporary failure (in name resolution|resolving ')"
    r"|Could(?: not|n't) resolve host|java\.net\.UnknownHostException: |dial tcp: lookup "
    r"|: bad address '|unable to resolve host address|failed to lookup address information"
)
_NO_NETWORK = "[this sandbox has no network, so trying again, or another host, will not help]"
_PROXY_ONLY = (
    "[this sandbox has no DNS: a program reaches the allowed hosts only through the proxy that "
    "$https_proxy names]"
)


async def _show_command(context: ToolContext, command: str = "", argv: Any = (), **_: Any) -> str:
    return command or shlex.join(argv)


@tool(
    Effect.CHANGES_SANDBOX,
    preview=_show_command,
    commands=lambda call: commands.commands_of_script(call.get("command")),
)
async def bash(
    context: ToolContext,
    command: Annotated[str, Field(min_length=1, description="A script, of one line or many.")],
    timeout_seconds: Timeout = DEFAULT_TIMEOUT_SECONDS,
    background: Annotated[
        bool, Field(description="For a server or watcher: returns at once, and logs to a file.")
    ] = False,
) -> Output:
    """Run a script in a fresh bash (sh if there is none) in the workspace, with no input. Returns
    stdout and stderr together, and the exit code unless it is 0. Files last between calls; the
    current folder and variables don't, so chain commands with &&. Of long output you see the start
    and the end, and are told how to read the rest."""
    if not background:
        return await _run(
            context, sandbox_pb.ExecRequest(command=command, timeout=duration(timeout_seconds))
        )
    log = f"/tmp/{context.key}.log"
    script = f'exec >{log} 2>&1; echo "pid $$"\n{command}'
    await _run(context, sandbox_pb.ExecRequest(command=script, background=True))
    return Output(f"Started. Its output goes to {log}, whose first line has its pid.")


@tool(
    Effect.CHANGES_SANDBOX,
    preview=_show_command,
    commands=lambda call: commands.commands_of_argv(call.get("argv")),
    read_only_check=commands.objection_to,
)
async def execute(
    context: ToolContext,
    argv: Annotated[list[str], Field(min_length=1, description="The program and its arguments.")],
    timeout_seconds: Timeout = DEFAULT_TIMEOUT_SECONDS,
) -> Output:
    """Run one program in the workspace with no shell: nothing is quoted, expanded or piped. Returns
    its output, and the exit code unless it is 0. While you can only read, it runs only ls, cat,
    grep and find, within the workspace."""
    request = sandbox_pb.ExecRequest(
        argv=argv, timeout=duration(timeout_seconds), read_only=context.is_read_only
    )
    if not request.read_only:
        return await _run(context, request)

    async def read(sandbox: SandboxHandle) -> Output:
        for path in commands.paths_read_by(argv):
            await _refuse_if_outside(sandbox, path)
        return await _output_of(context, sandbox, request)

    return await context.read(read)


async def _run(context: ToolContext, request: sandbox_pb.ExecRequest) -> Output:
    if any(MASK in text for text in (request.command, *request.argv)) and secrets_of(
        context.request
    ):
        raise ToolError(MASK_IN_COMMAND)
    return await context.change(lambda sandbox: _output_of(context, sandbox, request))


async def _output_of(
    context: ToolContext, sandbox: SandboxHandle, request: sandbox_pb.ExecRequest
) -> Output:
    request.offset = 0  # a read may be tried again, in another sandbox
    ran = await context.exec(sandbox, request)
    summary = ran.summary(request.command or shlex.join(request.argv))
    lines = [ran.text() or "[no output]"]
    if _FAILED_LOOKUP.search(ran.output) and not ran.exit.refused_hosts:
        lines.append(_PROXY_ONLY if context.request.sandbox.allowed_hosts else _NO_NETWORK)
    return Output("\n".join(lines), command=summary)


async def _refuse_if_outside(sandbox: SandboxHandle, path: str) -> None:
    """The sandbox resolves the path, symlinks included. The program reports other faults."""

    async def drain(replies: AsyncIterator[object]) -> None:
        await anext(replies, None)

    try:
        await sandbox.read_file(sandbox_pb.ReadFileRequest(path=path, max_bytes=1), drain)
    except WorkcellError as error:
        if error.reason == "OUTSIDE_WORKSPACE" or isinstance(error, Interruption):
            raise


@tool(Effect.CHANGES_SANDBOX)
async def run_setup(
    context: ToolContext,
    update_lock_files: Annotated[
        bool,
        Field(description="First update the lock file of each manifest that you have changed."),
    ] = False,
) -> str:
    """Run the task's set-up again, on your changes. Use it to install a dependency that you have
    just declared in the project's manifest: the set-up may download where you can't. It takes as
    long as a fresh install. If it fails, your sandbox stays as it was."""
    if not has_setup(context.request):
        raise ToolError("This task has no set-up.")
    try:
        await context.set_up_again(update_locks=update_lock_files)
    except PatchedSetupError as error:
        raise ToolError(str(error)) from None
    return _REPLACED
