"""The tools that look at the workspace, and at the libraries that are installed outside it."""

import codecs
from collections.abc import AsyncIterator
from typing import Annotated

from pydantic import Field

from agent_service.model.image_headers import image_type
from agent_service.model.images import MAX_IMAGE_BYTES
from agent_service.model.protocol import Image
from agent_service.model.stack import Models
from agent_service.text import MAX_OUTPUT_CHARS
from agent_service.tools.builtin.placeholders import LINE_CUT
from agent_service.tools.context import ToolContext
from agent_service.tools.tool import Effect, Output, ToolError, tool
from workcell._server.masking import StreamMasker
from workcell._server.offloading import offload, offload_if_long
from workcell.sandbox import v1 as sandbox_pb

DEFAULT_LINES = 2000
MAX_LINE_CHARS = 2000
PAGE_CHARS = MAX_OUTPUT_CHARS - 500
MAX_LISTED = 500
MAX_MATCHES = 100

_UTF8 = "utf-8-sig"
_UNDECODED = "[\ufffd can stand for a byte that is not UTF-8: leave it out of an edit]"

Path = Annotated[str, Field(description="Relative to the workspace, or absolute within it.")]
ReadablePath = Annotated[
    str, Field(description="In the workspace, or the absolute path of an installed library.")
]


@tool(Effect.READS)
async def read_file(
    context: ToolContext,
    path: ReadablePath,
    offset: Annotated[int, Field(ge=0, description="The first line to show, from 1.")] = 1,
    limit: Annotated[int, Field(ge=1, description="How many lines to show.")] = DEFAULT_LINES,
    *,
    models: Models,
) -> Output:
    """Read a text file, or look at an image. Each line comes after its number and a tab, which
    are not part of the file. If there is more, the end says which offset comes next."""

    async def show(pieces: AsyncIterator[bytes]) -> Output:
        first = await anext(pieces, b"")
        if media_type := image_type(first):
            if not await models.can_see(context.model):
                raise ToolError(f"{path} is an image, and your model can't see images.")
            return await _image(path, media_type, first, pieces)
        if encoding_of(first) == _UTF8 and b"\0" in first[:8000]:
            raise ToolError(f"{path} is a binary file. Inspect it with a command.")
        page = await _page(_lines(context, first, pieces), offset, limit)
        return Output(f"{page}\n{_UNDECODED}" if "\ufffd" in page else page)

    if stored := context.stored_output(path):
        return Output(await _page(_folded_lines(stored), offset, limit))
    request = sandbox_pb.ReadFileRequest(path=path, allow_libraries=True)
    return await context.read(
        lambda sandbox: sandbox.read_file(
            request, lambda replies: show(reply.data async for reply in replies)
        )
    )


async def _image(path: str, media_type: str, data: bytes, rest: AsyncIterator[bytes]) -> Output:
    async for piece in rest:
        if len(data := data + piece) > MAX_IMAGE_BYTES:
            raise ToolError(f"{path} is over {MAX_IMAGE_BYTES:,} bytes. Scale it down first.")
    return Output(f"The image {path} is attached.", (Image(media_type, data),))


def encoding_of(start: bytes) -> str:
    """The codec that reads a file and drops its byte-order mark."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else _UTF8


async def _lines(
    context: ToolContext, piece: bytes, rest: AsyncIterator[bytes]
) -> AsyncIterator[str]:
    """Masking comes first, since a secret can span lines."""
    decoder = codecs.getincrementaldecoder(encoding_of(piece))("replace")
    masker, pending = StreamMasker(context.masker, by_line=True), ""
    while piece:
        text = await offload_if_long(masker.feed, decoder.decode(piece))
        *whole, pending = (pending + text).split("\n")
        for line in whole:
            yield line.removesuffix("\r")
        pending, piece = pending[: MAX_LINE_CHARS + 1], await anext(rest, b"")
    if pending := pending + masker.feed(decoder.decode(b"", final=True)) + masker.flush():
        for line in pending.removesuffix("\n").split("\n"):
            yield line.removesuffix("\r")


async def _page(lines: AsyncIterator[str], offset: int, limit: int) -> str:
    shown: list[str] = []
    size = number = 0
    async for line in lines:
        if (number := number + 1) < offset:
            continue
        if len(line) > MAX_LINE_CHARS:
            line = f"{line[:MAX_LINE_CHARS]} {LINE_CUT}"
        size += len(row := f"{number}\t{line}") + 1
        if len(shown) == limit or size > PAGE_CHARS:
            return "\n".join([*shown, f"[there is more: go on with offset {number}]"])
        shown.append(row)
    return "\n".join(shown) or f"[the file has {number} lines]"


async def _folded_lines(pieces: AsyncIterator[bytes]) -> AsyncIterator[str]:
    """No command can reach a stored output, so its long lines are broken, and not cut."""
    for line in b"".join([piece async for piece in pieces]).decode().split("\n"):
        for start in range(0, len(line) or 1, MAX_LINE_CHARS):
            yield line[start : start + MAX_LINE_CHARS]


@tool(Effect.READS)
async def list_dir(context: ToolContext, path: ReadablePath = ".") -> str:
    """List one folder, hidden entries included. Folders end in a slash, files show their size in
    bytes, and links their target."""
    request = sandbox_pb.ListDirectoryRequest(path=path, page_size=MAX_LISTED, allow_libraries=True)
    listing = await context.read(lambda sandbox: sandbox.list_directory(request))
    lines = [
        {
            sandbox_pb.FILE_KIND_DIRECTORY: f"{entry.name}/",
            sandbox_pb.FILE_KIND_SYMLINK: f"{entry.name} -> {entry.link_target}",
            sandbox_pb.FILE_KIND_FILE: f"{entry.name} ({entry.size_bytes})",
        }.get(entry.kind, entry.name)
        for entry in listing.entries
    ]
    return _listing(lines, bool(listing.next_page_token), "[the folder is empty]")


@tool(Effect.READS)
async def glob(
    context: ToolContext,
    pattern: Annotated[str, Field(min_length=1, description="Such as *.py or src/**/test_*.ts.")],
    path: ReadablePath = ".",
) -> str:
    """Find files by name. A pattern with no slash matches at any depth. Skips .git and what
    .gitignore names."""
    request = sandbox_pb.GlobRequest(
        pattern=pattern, path=path, max_results=MAX_LISTED, allow_libraries=True
    )
    found = await context.read(lambda sandbox: sandbox.glob(request))
    return _listing(list(found.paths), found.truncated, "[no file matches]")


@tool(Effect.READS)
async def grep(
    context: ToolContext,
    pattern: Annotated[str, Field(min_length=1, description="A regular expression (ripgrep's).")],
    path: ReadablePath = ".",
    glob: Annotated[str, Field(description="Only files that match this, such as *.py.")] = "",
    ignore_case: bool = False,
) -> str:
    """Search the contents of files, and get path:line:text for each match. Skips binary files,
    .git and what .gitignore names. Escape ( [ { . + * ? | to match them literally."""
    request = sandbox_pb.GrepRequest(
        pattern=pattern,
        path=path,
        glob=glob,
        ignore_case=ignore_case,
        max_results=MAX_MATCHES,
        allow_libraries=True,
    )
    found = await context.read(lambda sandbox: sandbox.grep(request))
    # A search must not show what a rule keeps from `read_file`.
    paths = {match.path for match in found.matches}
    readable = await offload(
        lambda: {path: context.permits(read_file, {"path": path}) for path in paths}
    )
    lines = [f"{m.path}:{m.line_number}:{m.text}" for m in found.matches if readable[m.path]]
    return _listing(lines, found.truncated, "[no match]")


def _listing(lines: list[str], truncated: bool, if_empty: str) -> str:
    more = ["[there are more: narrow the search]"] if truncated else []
    return "\n".join([*lines, *more]) or if_empty
