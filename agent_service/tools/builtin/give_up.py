"""The tool with which an agent says that it can't reach the goal."""

from typing import Annotated

from pydantic import Field

from agent_service.tools.tool import Effect, ToolContext, tool

MAX_REASON_CHARS = 4000


@tool(Effect.STEERS)
async def give_up(
    use: ToolContext,
    reason: Annotated[
        str,
        Field(
            min_length=1,
            max_length=MAX_REASON_CHARS,
            description="What you tried, what stands in the way, and what the caller could do.",
        ),
    ],
) -> str:
    """End the task as failed. Use it when you can't reach the goal honestly: it is impossible or
    contradictory, or it needs something that you lack. The caller gets your reason and your changes
    so far."""
    use.gave_up = reason
    return "The task ends here."
