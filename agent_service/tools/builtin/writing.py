"""The tools that change files."""

import asyncio
import difflib
from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from agent_service.interruptions import Interruption
from agent_service.request_rules import secrets_of
from agent_service.text import head_and_tail
from agent_service.tools.builtin import placeholders
from agent_service.tools.builtin.reading import Path, encoding_of
from agent_service.tools.context import ToolContext
from agent_service.tools.tool import Effect, Output, ToolError, tool
from workcell._common.retries import source_of
from workcell._server.masking import MASK
from workcell._server.offloading import offload, offload_if_long
from workcell.errors import FailedPreconditionError, NotFoundError, WorkcellError
from workcell.sandbox import v1 as sandbox_pb

MAX_PREVIEWED_BYTES = 256 * 1024
# Comparing longer files could slow every such write down.
MAX_COMPARED_BYTES = 64 * 1024
MAX_CHECKED_BYTES = 4 * 1024 * 1024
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


async def _text_of(
    context: ToolContext, path: str, max_bytes: int, *, whole_only: bool = False
) -> str | None:
    async def text(replies: AsyncIterator[sandbox_pb.ReadFileResponse]) -> str | None:
        data = b"".join([reply.data async for reply in replies])
        if whole_only and len(data) == max_bytes:
            return None
        return data.decode(encoding_of(data), errors="replace")

    request = sandbox_pb.ReadFileRequest(path=path, max_bytes=max_bytes)
    try:
        return await context.read(lambda sandbox: sandbox.read_file(request, text))
    except NotFoundError:
        return None


async def _has_secrets(context: ToolContext, path: str) -> bool:
    """Whether a mask that is bound for this file may stand for a secret."""
    if secrets_of(context.request):
        return True
    text = await _text_of(context, path, MAX_CHECKED_BYTES) or ""
    return bool(await asyncio.to_thread(context.masker.spans, text))


async def _show_write(context: ToolContext, path: str, content: str) -> str:
    return await _diff(context, path, await _text_of(context, path, MAX_PREVIEWED_BYTES), content)


async def _replaced_text(context: ToolContext, path: str, content: str) -> str | None:
    """None unless there is some to compare with. The write itself reports a bad path."""
    if len(content.encode(errors="replace")) > MAX_COMPARED_BYTES:
        return None
    try:
        old = await _text_of(context, path, MAX_COMPARED_BYTES + 1, whole_only=True)
    except Interruption:
        raise
    except WorkcellError:
        return None
    return None if old is None or "\0" in old else old


async def _diff(context: ToolContext, path: str, old: str | None, new: str) -> str:
    def compare() -> str:
        # Masked first, since a diff would break up a secret of several lines.
        before, after = (
            context.masker.text(text, by_line=True).splitlines() for text in (old or "", new)
        )
        old_name = "/dev/null" if old is None else f"a/{path}"
        return "\n".join(difflib.unified_diff(before, after, old_name, f"b/{path}", lineterm=""))

    return await offload(compare)


async def _show_edits(
    context: ToolContext, path: str, edits: list[Edit] | None = None, **edit: Any
) -> str:
    request = _request(path, edits or [Edit(**edit)], dry_run=True)
    return str((await context.read(lambda sandbox: sandbox.edit_file(request))).diff)


@tool(Effect.CHANGES_SANDBOX, preview=_show_write)
async def write_file(context: ToolContext, path: Path, content: str) -> Output:
    """Create a file, or replace all of one. Missing folders are made. A replaced file keeps its
    encoding and line ends. To change part of a file, use edit_file."""
    if MASK in content or placeholders.LINE_CUT in content:
        old = await _text_of(context, path, MAX_CHECKED_BYTES) or ""
        placeholders.refuse_placeholders(
            old, content, has_secrets=await _has_secrets(context, path)
        )
    replaced = await _replaced_text(context, path, content)
    pieces = source_of(content.encode(errors="replace"))
    request = sandbox_pb.WriteFileRequest(path=path, operation_id=context.key, keep_format=True)
    written = await context.change(lambda sandbox: sandbox.write_file(request, pieces), path)
    verb = "Created" if written.created else "Replaced"
    kept = f" It keeps its {written.kept_format}." if written.kept_format else ""
    diff = "" if replaced is None else await _diff(context, path, replaced, content)
    return Output(f"{verb} {path} ({written.size_bytes} bytes).{kept}", diff=diff)


@tool(Effect.CHANGES_SANDBOX, preview=_show_edits)
async def edit_file(
    context: ToolContext,
    path: Path,
    old_string: OldString,
    new_string: str,
    replace_all: ReplaceAll = False,
) -> Output:
    """Replace text in a file, and get the diff. Read the file first, and copy old_string without
    the line numbers. It must match in exactly one place, so include a few lines around the change.
    Line endings and all other bytes are kept."""
    edit = Edit(old_string=old_string, new_string=new_string, replace_all=replace_all)
    return await _edit(context, path, [edit])


@tool(Effect.CHANGES_SANDBOX, preview=_show_edits)
async def multi_edit(
    context: ToolContext, path: Path, edits: Annotated[list[Edit], Field(min_length=1)]
) -> Output:
    """Make several edits to one file, as edit_file would. Each sees the result of those before
    it. If one fails, none is made."""
    return await _edit(context, path, edits)


async def _edit(context: ToolContext, path: str, edits: list[Edit]) -> Output:
    # An old_string has to match the file, so each mask in one is real text.
    adds_mask = any(edit.new_string.count(MASK) > edit.old_string.count(MASK) for edit in edits)
    if adds_mask and await _has_secrets(context, path):
        raise ToolError(placeholders.MASK_WRITTEN)
    request = _request(path, edits, operation_id=context.key)
    try:
        edited = await context.change(lambda sandbox: sandbox.edit_file(request), path)
    except FailedPreconditionError as error:
        seeks_mask = error.reason == "NO_MATCH" and any(MASK in edit.old_string for edit in edits)
        if seeks_mask and await _has_secrets(context, path):
            raise ToolError(f"{error}\n{placeholders.MASK_NOT_FOUND}") from None
        raise
    places = "1 place" if edited.replacements == 1 else f"{edited.replacements} places"
    diff = await offload_if_long(context.masker.text, edited.diff)
    return Output(f"Edited {path} in {places}.\n{head_and_tail(diff, SHOWN_DIFF_CHARS)}", diff=diff)


def _request(path: str, edits: list[Edit], **fields: Any) -> sandbox_pb.EditFileRequest:
    return sandbox_pb.EditFileRequest(
        path=path, edits=[sandbox_pb.Edit(**dict(edit)) for edit in edits], **fields
    )
