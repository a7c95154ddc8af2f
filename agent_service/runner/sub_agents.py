"""A sub-agent is another conversation in the same journal, so it shares everything else."""

from collections.abc import Awaitable, Callable

from agent_service.interruptions import TaskFailedError
from agent_service.journal.conversation import CallState, Conversation
from agent_service.journal.metadata import EventMetadata, SubAgent
from agent_service.runner import facts
from agent_service.runner.run import Run
from agent_service.tools.tool import ToolError

_OWN_FAILURES = ("STUCK", "CONTEXT_OVERFLOW", "INVALID_TOOL_CALL")
_BRIEF = (
    "You are a sub-agent. Another agent gave you the goal below, and will see only your final "
    "answer, so make that complete, with paths and line numbers.{limits}\n\n{goal}"
)


async def run_sub_agent(
    loop: Callable[[Run, Conversation], Awaitable[str]],
    run: Run,
    parent: Conversation,
    call: CallState,
    goal: str,
    read_only: bool,
    cheaper: bool,
) -> str:
    if call.id not in run.state.conversations:
        brief = _BRIEF.format(limits=" You can only read." if read_only else "", goal=goal)
        brief = "\n\n".join([brief, *facts.network_and_services(run.request)])
        opening = EventMetadata(sub_agent=_describe(run, parent, read_only, cheaper))
        await run.journal.add_message(call.id, brief, opening)
    try:
        return await loop(run, run.state.conversations[call.id])
    except TaskFailedError as error:
        if error.reason not in _OWN_FAILURES:
            raise
        raise ToolError(f"The sub-agent was stopped ({error.reason}). Take another way.") from None


def _describe(run: Run, parent: Conversation, read_only: bool, cheaper: bool) -> SubAgent:
    options, depth = run.request.model, parent.sub_agent.depth + 1 if parent.sub_agent else 1
    fallback = options.fallback if options.HasField("fallback") else run.services.models.fallback
    cheapest = options.escalation[0] if options.escalation else fallback
    return SubAgent(
        depth=depth,
        read_only=read_only,
        model=(cheaper and cheapest) or run.state.main.model(run.request),
        tools=[
            name
            for name, tool in run.offered_to(parent).items()
            if depth <= tool.max_depth and (tool.suits_read_only or not read_only)
        ],
    )
