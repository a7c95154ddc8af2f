"""The tool for notes on governance proposals."""

from typing import Annotated

from pydantic import Field

from agent_service.request_rules import check_id, require
from agent_service.store.notes import Notes
from agent_service.tools.context import ToolContext
from agent_service.tools.tool import Effect, tool

MAX_NOTE_CHARS = 20_000


@tool(Effect.CHANGES_STORE, takes_prose=True)
async def governance_note(
    context: ToolContext,
    proposal_id: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)],
    note: Annotated[str, Field(max_length=MAX_NOTE_CHARS)],
    *,
    notes: Notes,
) -> str:
    """Append a note to a governance proposal. It is kept for good, and can't be changed."""
    check_id("proposal_id", proposal_id)
    require(note.strip() and "\0" not in note, "The note is empty, or holds a NUL character.")
    await notes.append(context.claim, context.key, proposal_id, note)
    return f"The note is added to proposal {proposal_id}."
