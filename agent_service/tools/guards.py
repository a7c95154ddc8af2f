"""What every call passes on its way to its tool."""

import json

from agent_service.tasks.details import Json
from agent_service.tasks.rewriting import valid_text
from agent_service.tools.tool import Effect, Output, Tool, ToolError, Use
from workcell.agent import v1 as pb


async def guarded(use: Use, tool: Tool | None) -> Output:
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
    if call.announced.decision == pb.PERMISSION_ACTION_ASK:
        await _get_approval(use, tool, arguments)
    if tool.effect is Effect.OUTSIDE and call.released_at <= use.run.journal.resumed_at:
        raise ToolError(
            "The service restarted during this call, so its outcome is unknown, and it was not "
            "repeated. Find out whether it took effect before you call it again."
        )
    output = await tool.run(use, **arguments)
    return Output(output) if isinstance(output, str) else output


async def _get_approval(use: Use, tool: Tool, arguments: Json) -> None:
    async def describe() -> pb.InputNeeded:
        if tool.preview:
            preview = await tool.preview(use, **arguments)
        else:
            preview = json.dumps(use.call.request.arguments, indent=2, ensure_ascii=False)
        text = use.run.journal.masker.text(valid_text(preview))
        return pb.InputNeeded(preview=text)

    answer = await use.run.inbox.ask(
        use.conversation.id, use.call, pb.INPUT_KIND_APPROVAL, describe
    )
    if not answer.approve:
        raise ToolError(f"The call was denied, and did not run. {answer.deny}".strip())
