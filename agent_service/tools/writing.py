"""The tools that change files."""

import asyncio
import difflib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from agent_service.tools.output import head_and_tail
from agent_service.tools.reading import Path
from agent_service.tools.tool import Effect, Use, tool
from workcell.channels import CHUNK_BYTES
from workcell.errors import NotFoundError
from workcell.sandbox import v1 as sandbox_pb

MAX_PREVIEWED_BYTES = 256 * 1024
SHOWN_DIFF_CHARS = 3000

OldString = Annotated[
    str, Field(min_length=1, description="Exactly as in the file, indentation included.")
]
ReplaceAll = Annotated[bool, Field(description="Change every match, as for a rename.")]


class Edit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    old_string: OldString
    new_string: str
    replace_all: ReplaceAll = False


async def _show_write(use: Use, path: str, content: str) -> str:
    async def text(replies: AsyncIterator[sandbox_pb.ReadFileResponse]) -> str:
        return b"".join([reply.data async for reply in replies]).decode(errors="replace")

    request = sandbox_pb.ReadFileRequest(path=path, max_bytes=MAX_PREVIEWED_BYTES)
    try:
        old, old_name = await use.read(lambda box: box.read("ReadFile", request, text)), f"a/{path}"
    except NotFoundError:
        old, old_name = "", "/dev/null"
    diff = difflib.unified_diff(
        old.splitlines(), content.splitlines(), old_name, f"b/{path}", lineterm=""
    )
    return await asyncio.to_thread("\n".join, diff)


async def _show_edits(use: Use, path: str, edits: list[Edit] | None = None, **edit: Any) -> str:
    request = _request(path, edits or [Edit(**edit)], dry_run=True)
    return str((await use.read(lambda sandbox: sandbox.call("EditFile", request))).diff)


@tool(Effect.CHANGES_SANDBOX, preview=_show_write)
async def write_file(use: Use, path: Path, content: str) -> str:
    """Create a file, or replace all of one. Missing folders are made. To change part of a file,
    use edit_file."""
    data = content.encode(errors="replace")

    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]

    request = sandbox_pb.WriteFileRequest(path=path, operation_id=use.key)
    written = await use.change(lambda sandbox: sandbox.send("WriteFile", request, pieces), path)
    return f"{'Created' if written.created else 'Replaced'} {path} ({written.size_bytes} bytes)."


@tool(Effect.CHANGES_SANDBOX, preview=_show_edits)
async def edit_file(
    use: Use, path: Path, old_string: OldString, new_string: str, replace_all: ReplaceAll = False
) -> str:
    """Replace text in a file, and get the diff. Read the file first, and copy old_string without
    the line numbers. It must match in exactly one place, so include a few lines around the change.
    Line endings and all other bytes are kept."""
    edit = Edit(old_string=old_string, new_string=new_string, replace_all=replace_all)
    return await _edit(use, path, [edit])


@tool(Effect.CHANGES_SANDBOX, preview=_show_edits)
async def multi_edit(
    use: Use, path: Path, edits: Annotated[list[Edit], Field(min_length=1)]
) -> str:
    """Make several edits to one file, as edit_file would. Each sees the result of those before
    it. If one fails, none is made."""
    return await _edit(use, path, edits)


async def _edit(use: Use, path: str, edits: list[Edit]) -> str:
    request = _request(path, edits, operation_id=use.key)
    edited = await use.change(lambda sandbox: sandbox.call("EditFile", request), path)
    places = "1 place" if edited.replacements == 1 else f"{edited.replacements} places"
    diff = head_and_tail(use.run.journal.masker.text(edited.diff), SHOWN_DIFF_CHARS)
    return f"Edited {path} in {places}.\n{diff}"


def _request(path: str, edits: list[Edit], **fields: Any) -> sandbox_pb.EditFileRequest:
    return sandbox_pb.EditFileRequest(
        path=path, edits=[sandbox_pb.Edit(**dict(edit)) for edit in edits], **fields
    )
