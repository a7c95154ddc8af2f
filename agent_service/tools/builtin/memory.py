"""The tools of a task that names a memory space."""

from typing import Annotated

from pydantic import Field

from agent_service.memory.wording import fingerprint, storable
from agent_service.store.memories import Entry, Space
from agent_service.tools.tool import Effect, ToolContext, ToolError, tool

MAX_ENTRY_CHARS = 2000


@tool(Effect.CHANGES_STORE)
async def remember(
    use: ToolContext, text: Annotated[str, Field(max_length=MAX_ENTRY_CHARS)]
) -> str:
    """Keep one fact for later tasks: a convention, a command that works, a trap, or a person's
    wish. Write it to stand alone, and leave out secrets and what the code plainly shows."""
    journal = use.run.journal
    if not (text := storable(text, journal.masker).strip()):
        raise ToolError("The text is empty.")
    entry = Entry(fingerprint(text), text)
    await use.run.services.store.memories.add(journal.claim, _space(use), entry)
    return "Remembered."


@tool(Effect.READS)
async def recall(use: ToolContext, query: str) -> str:
    """Search what earlier tasks remembered, and their journals: goals, tool calls, output and
    answers. Give the words that you expect to find there."""
    found = await use.run.services.memory.recall(_space(use), query, journals=True)
    return found or "Memory has nothing on that."


def _space(use: ToolContext) -> Space:
    return Space(use.run.journal.claim.tenant, use.run.request.memory)
