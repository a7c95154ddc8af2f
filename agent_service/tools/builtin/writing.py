"""The tools that change files."""

import asyncio
import difflib
from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from agent_service.request_rules import secrets_of
from agent_service.text import head_and_tail
from agent_service.tools.builtin import placeholders
from agent_service.tools.builtin.reading import Path, encoding_of
from agent_service.tools.context import ToolContext
from agent_service.tools.tool import Effect, ToolError, tool
from workcell._common.retries import source_of
from workcell._server.masking import MASK
from workcell._server.offloading import offload_if_long
from workcell.errors import FailedPreconditionError, NotFoundError
from workcell.sandbox import v1 as sandbox_pb

MAX_PREVIEWED_BYTES = 256 * 1024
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


async def _text_of(context: ToolContext, path: str, max_bytes: int) -> str | None:
    async def text(replies: AsyncIterator[sandbox_pb.ReadFileResponse]) -> str:
        data = b"".join([reply.data async for reply in replies])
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
    old = await _text_of(context, path, MAX_PREVIEWED_BYTES)
    old_name = "/dev/null" if old is None else f"a/{path}"
    diff = difflib.unified_diff(
        (old or "").splitlines(), content.splitlines(), old_name, f"b/{path}", lineterm=""
    )
    return await asyncio.to_thread("\n".join, diff)


async def _show_edits(
    context: ToolContext, path: str, edits: list[Edit] | None = None, **edit: Any
) -> str:
    request = _request(path, edits or [Edit(**edit)], dry_run=True)
    return str((await context.read(lambda sandbox: sandbox.edit_file(request))).diff)


@tool(Effect.CHANGES_SANDBOX, preview=_show_write)
async def write_file(context: ToolContext, path: Path, content: str) -> str:
    """Create a file, or replace all of one. Missing folders are made. A replaced file keeps its
    encoding and line ends. To change part of a file, use edit_file."""
    if MASK in content or placeholders.LINE_CUT in content:
        old = await _text_of(context, path, MAX_CHECKED_BYTES) or ""
        placeholders.refuse_placeholders(
            old, content, has_secrets=await _has_secrets(context, path)
        )
    pieces = source_of(content.encode(errors="replace"))
    request = sandbox_pb.WriteFileRequest(path=path, operation_id=context.key, keep_format=True)
    written = await context.change(lambda sandbox: sandbox.write_file(request, pieces), path)
    verb = "Created" if written.created else "Replaced"
    kept = f" It keeps its {written.kept_format}." if written.kept_format else ""
    return f"{verb} {path} ({written.size_bytes} bytes).{kept}"


@tool(Effect.CHANGES_SANDBOX, preview=_show_edits)
async def edit_file(
    context: ToolContext,
    path: Path,
    old_string: OldString,
    new_string: str,
    replace_all: ReplaceAll = False,
) -> str:
    """Replace text in a file, and get the diff. Read the file first, and copy old_string without
    the line numbers. It must match in exactly one place, so include a few lines around the change.
    Line endings and all other bytes are kept."""
    edit = Edit(old_string=old_string, new_string=new_string, replace_all=replace_all)
    return await _edit(context, path, [edit])


@tool(Effect.CHANGES_SANDBOX, preview=_show_edits)
async def multi_edit(
    context: ToolContext, path: Path, edits: Annotated[list[Edit], Field(min_length=1)]
) -> str:
    """Make several edits to one file, as edit_file would. Each sees the result of those before
    it. If one fails, none is made."""
    return await _edit(context, path, edits)


async def _edit(context: ToolContext, path: str, edits: list[Edit]) -> str:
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
    return f"Edited {path} in {places}.\n{head_and_tail(diff, SHOWN_DIFF_CHARS)}"


def _request(path: str, edits: list[Edit], **fields: Any) -> sandbox_pb.EditFileRequest:
    return sandbox_pb.EditFileRequest(
        path=path, edits=[sandbox_pb.Edit(**dict(edit)) for edit in edits], **fields
    )
