"""What every call passes on its way to its tool."""

import json
from contextlib import suppress
from dataclasses import replace

from agent_service.journal.metadata import Json
from agent_service.path_patterns import workspace_path
from agent_service.text import valid_text
from agent_service.tools.tool import Effect, Output, Tool, ToolContext, ToolError
from agent_service.verification.protection import revert_protected
from agent_service.workspace.path_rules import PathRules
from agent_service.workspace.sandbox_connection import SandboxLostError
from workcell._server.offloading import offload_if_long
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, ResourceExhaustedError


async def guarded(use: ToolContext, tool: Tool | None) -> Output:
    call = use.call
    assert call.announced
    if not tool:
        offered = ", ".join(use.run.offered_to(use.conversation)) or "none"
        raise ToolError(f"There is no tool {call.request.name[:80]!r}. Your tools: {offered}.")
    if call.request.problem:
        raise ToolError(call.request.problem)
    if call.announced.decision == pb.PERMISSION_ACTION_DENY:
        raise ToolError(f"This call is not permitted: {call.announced.decided_by}.")
    arguments = await tool.parse(call.request.arguments)
    is_guarded = tool.effect is Effect.CHANGES_SANDBOX and use.run.request.protected_paths
    if is_guarded and "path" in arguments:
        _refuse_if_protected(use, arguments["path"])
    if call.announced.decision == pb.PERMISSION_ACTION_ASK:
        await _get_approval(use, tool, arguments)
    if tool.effect is Effect.OUTSIDE and call.released_at <= use.run.journal.resumed_at:
        raise ToolError(
            "The service restarted during this call, so its outcome is unknown, and it was not "
            "repeated. Find out whether it took effect before you call it again."
        )
    output = await tool.run(use, **arguments)
    output = Output(output) if isinstance(output, str) else output
    if is_guarded and use.changed_paths is not None and (note := await _revert_protected(use)):
        return replace(output, text=f"{output.text}\n{note}")
    return output


def _refuse_if_protected(use: ToolContext, path: str) -> None:
    request = use.run.request
    if PathRules(request).is_protected(workspace_path(path)):
        patterns = ", ".join(request.protected_paths)
        raise ToolError(f"{path} is protected, so it was not changed. Protected: {patterns}.")


async def _revert_protected(use: ToolContext) -> str:
    """What this misses, as when the disk is full, is found when the agent answers."""
    sandbox, held = use.run.workspace.current(), use.run.state.sandbox
    if sandbox and held:
        with suppress(SandboxLostError, ResourceExhaustedError, FailedPreconditionError):
            return await revert_protected(use.run.request, sandbox, held, use.key)
    return ""


async def _get_approval(use: ToolContext, tool: Tool, arguments: Json) -> None:
    async def describe() -> pb.InputNeeded:
        if tool.preview:
            preview = await tool.preview(use, **arguments)
        else:
            preview = json.dumps(use.call.request.arguments, indent=2, ensure_ascii=False)
        text = await offload_if_long(use.run.journal.masker.text, valid_text(preview))
        return pb.InputNeeded(preview=text)

    answer = await use.run.inbox.ask(
        use.conversation.id, use.call, pb.INPUT_KIND_APPROVAL, describe
    )
    if not answer.approve:
        raise ToolError(f"The call was denied, and did not run. {answer.deny}".strip())
