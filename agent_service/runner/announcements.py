"""The `tool_call` event, which records the policy's decision before anything is done."""

from agent_service.journal.conversation import CallState, Conversation
from agent_service.journal.sanitizing import MAX_REPLY_BYTES
from agent_service.model.protocol import ToolCall
from agent_service.proto_values import to_struct
from agent_service.runner.run import Run
from agent_service.tools.permissions.policy import Decision
from agent_service.tools.tool import Effect, Tool
from workcell._server.offloading import offload
from workcell.agent import v1 as pb


async def announce(run: Run, conversation: Conversation, call: CallState) -> None:
    tool, arguments = run.offered_to(conversation).get(call.request.name), call.request.arguments
    if run.policy.is_quick(conversation, tool, arguments):
        decision = run.policy.decide(conversation, tool, arguments)
    else:
        decision = await offload(run.policy.decide, conversation, tool, arguments)
    event = _event(conversation, call.request, decision)
    event.tool_call.call_id, event.tool_call.step = call.id, call.step
    if _needs_saved_changes(tool):
        await run.workspace.save_if_possible()
    await run.journal.append(event)


def ready_announcement(run: Run, conversation: Conversation, call: ToolCall) -> pb.Event | None:
    """For a turn's first call, unless the turn, which has been paid for, would have to wait."""
    tool = run.offered_to(conversation).get(call.name)
    awaits_save = _needs_saved_changes(tool) and run.state.unsaved
    if awaits_save or not run.policy.is_quick(conversation, tool, call.arguments):
        return None
    event = _event(conversation, call, run.policy.decide(conversation, tool, call.arguments))
    # One near the limit may need an artifact, which a filling disk refuses before it does a turn.
    return event if event.ByteSize() < MAX_REPLY_BYTES // 2 else None


def _needs_saved_changes(tool: Tool | None) -> bool:
    """After the announcement, this call's changes could pass for an earlier call's."""
    return tool is not None and tool.effect is Effect.CHANGES_SANDBOX


def _event(conversation: Conversation, call: ToolCall, decision: Decision) -> pb.Event:
    announcement = pb.ToolCall(
        name=call.name,
        input=to_struct(call.arguments),
        decision=decision.action,
        decided_by=decision.reason,
    )
    return pb.Event(tool_call=announcement, parent_call_id=conversation.id)
