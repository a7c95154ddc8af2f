"""A sub-agent is another conversation in the same journal, so it shares everything else."""

from typing import Annotated, Literal

from pydantic import Field

from agent_service.interruptions import TaskFailedError
from agent_service.journal.metadata import EventMetadata, SubAgent
from agent_service.runner.loop import converse
from agent_service.tools.permissions.rules import only_reading, suits_reading
from agent_service.tools.tool import Effect, ToolContext, ToolError, tool

MAX_DEPTH = 2
_OWN_FAILURES = ("STUCK", "CONTEXT_OVERFLOW", "INVALID_TOOL_CALL")
_BRIEF = (
    "You are a sub-agent. Another agent gave you the goal below, and will see only your final "
    "answer, so make that complete, with paths and line numbers.{limits}\n\n{goal}"
)


@tool(Effect.STEERS, reads_if="read_only")
async def task(
    use: ToolContext,
    goal: Annotated[str, Field(min_length=1, description="With all that it needs to know.")],
    read_only: Annotated[
        bool, Field(description="It can only read. Such tasks in one turn run in parallel.")
    ] = False,
    model: Annotated[
        Literal["primary", "cheaper"], Field(description="Choose cheaper for simple searches.")
    ] = "primary",
) -> str:
    """Give a self-contained goal to a sub-agent, and get its answer. It works in your workspace
    and spends your budget, but starts with an empty conversation, which keeps a broad search or a
    long side job out of yours."""
    run, agent = use.run, use.call.id
    if agent not in run.state.conversations:
        read_only = read_only or only_reading(use)
        brief = _BRIEF.format(limits=" You can only read." if read_only else "", goal=goal)
        opening = EventMetadata(sub_agent=_sub_agent(use, read_only, model == "cheaper"))
        await run.journal.tell(agent, brief, opening)
    try:
        return await converse(run, run.state.conversations[agent]) or "[no answer]"
    except TaskFailedError as error:
        if error.reason not in _OWN_FAILURES:
            raise
        raise ToolError(f"The sub-agent was stopped ({error.reason}). Take another way.") from None


def _sub_agent(use: ToolContext, read_only: bool, cheaper: bool) -> SubAgent:
    options, parent = use.run.request.model, use.conversation.sub_agent
    depth = parent.depth + 1 if parent else 1
    fallback = (
        options.fallback if options.HasField("fallback") else use.run.services.models.fallback
    )
    withheld = {"exit_plan", "give_up", *(["task"] if depth >= MAX_DEPTH else [])}
    return SubAgent(
        depth=depth,
        read_only=read_only,
        model=(cheaper and fallback) or options.primary,
        tools=[
            name
            for name, tool in use.run.offered_to(use.conversation).items()
            if name not in withheld and (suits_reading(tool) or not read_only)
        ],
    )
