"""The tools that run commands."""

import shlex
from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import Field

from agent_service.interruptions import Interruption
from agent_service.proto_values import duration
from agent_service.request_rules import secrets_of
from agent_service.tools.builtin.placeholders import MASK_IN_COMMAND
from agent_service.tools.permissions.read_only import paths_read_by
from agent_service.tools.permissions.rules import only_reading
from agent_service.tools.tool import Effect, ToolContext, ToolError, tool
from agent_service.workspace.commands import run_command
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._server.masking import MASK
from workcell.errors import WorkcellError
from workcell.sandbox import v1 as sandbox_pb

DEFAULT_TIMEOUT_SECONDS = 120
MAX_TIMEOUT_SECONDS = 3600

Timeout = Annotated[
    float, Field(gt=0, le=MAX_TIMEOUT_SECONDS, description="After this, the command is killed.")
]


async def _show_command(use: ToolContext, command: str = "", argv: Any = (), **_: Any) -> str:
    return command or shlex.join(argv)


@tool(Effect.CHANGES_SANDBOX, preview=_show_command)
async def bash(
    use: ToolContext,
    command: Annotated[str, Field(min_length=1, description="A script, of one line or many.")],
    timeout_seconds: Timeout = DEFAULT_TIMEOUT_SECONDS,
    background: Annotated[
        bool, Field(description="For a server or watcher: returns at once, and logs to a file.")
    ] = False,
) -> str:
    """Run a script in a fresh bash (sh if there is none) in /workspace, with no input. Returns
    stdout and stderr together, and the exit code unless it is 0. Files last between calls; the
    current folder and variables don't, so chain commands with &&. Of long output you see the start
    and the end, and are told how to read the rest."""
    if not background:
        return await _run(use, command=command, timeout=duration(timeout_seconds))
    log = f"/tmp/{use.key}.log"
    await _run(use, command=f'exec >{log} 2>&1; echo "pid $$"\n{command}', background=True)
    return f"Started. Its output goes to {log}, whose first line has its pid."


@tool(Effect.CHANGES_SANDBOX, preview=_show_command)
async def execute(
    use: ToolContext,
    argv: Annotated[list[str], Field(min_length=1, description="The program and its arguments.")],
    timeout_seconds: Timeout = DEFAULT_TIMEOUT_SECONDS,
) -> str:
    """Run one program in /workspace with no shell: nothing is quoted, expanded or piped. Returns
    its output, and the exit code unless it is 0. While you can only read, it runs only ls, cat,
    grep and find, within the workspace."""
    timeout = duration(timeout_seconds)
    if not only_reading(use):
        return await _run(use, argv=argv, timeout=timeout)

    async def read(sandbox: SandboxHandle) -> str:
        for path in paths_read_by(argv):
            await _refuse_if_outside(sandbox, path)
        return await _output_of(use, sandbox, argv=argv, timeout=timeout, read_only=True)

    return await use.read(read)


async def _run(use: ToolContext, **fields: Any) -> str:
    if MASK in await _show_command(use, **fields) and secrets_of(use.run.request):
        raise ToolError(MASK_IN_COMMAND)
    return await use.change(lambda sandbox: _output_of(use, sandbox, **fields))


async def _output_of(use: ToolContext, sandbox: SandboxHandle, **fields: Any) -> str:
    request = sandbox_pb.ExecRequest(exec_id=use.key, **fields)
    ran = await run_command(use.run.journal, sandbox, request, use.call.id, use.conversation.id)
    return ran.text() or "[no output]"


async def _refuse_if_outside(sandbox: SandboxHandle, path: str) -> None:
    """The sandbox resolves the path, symlinks included. The program reports other faults."""

    async def drain(replies: AsyncIterator[object]) -> None:
        await anext(replies, None)

    try:
        await sandbox.read_file(sandbox_pb.ReadFileRequest(path=path, max_bytes=1), drain)
    except WorkcellError as error:
        if error.reason == "OUTSIDE_WORKSPACE" or isinstance(error, Interruption):
            raise
