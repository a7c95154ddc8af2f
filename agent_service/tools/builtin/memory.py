"""The tools of a task that names a memory space."""

from typing import Annotated

from pydantic import Field

from agent_service.memory.recall import Memory
from agent_service.memory.wording import MAX_ENTRY_CHARS, fingerprint, storable
from agent_service.store.memories import Entry, Memories, Space
from agent_service.tools.context import ToolContext
from agent_service.tools.tool import Effect, ToolError, tool


@tool(Effect.CHANGES_STORE, takes_prose=True)
async def remember(
    context: ToolContext,
    text: Annotated[str, Field(max_length=MAX_ENTRY_CHARS)],
    *,
    store: Memories,
) -> str:
    """Keep one fact for later tasks: a convention, a command that works, a trap, or a person's
    wish. Write it to stand alone, and leave out secrets and what the code plainly shows."""
    if not (text := storable(text, context.masker).strip()):
        raise ToolError("The text is empty.")
    await store.add(context.claim, _space(context), Entry(fingerprint(text), text))
    return "Remembered."


@tool(Effect.READS)
async def recall(context: ToolContext, query: str, *, memory: Memory) -> str:
    """Search what earlier tasks remembered, and their journals: goals, tool calls, output and
    answers. Give the words that you expect to find there."""
    return (
        await memory.recall(_space(context), query, journals=True) or "Memory has nothing on that."
    )


def _space(context: ToolContext) -> Space:
    return Space(context.claim.tenant, context.request.memory)
