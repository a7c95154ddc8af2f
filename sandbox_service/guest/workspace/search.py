"""Finding files by name and lines by content, with ripgrep."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from ..frames import RpcError
from ..layout import DRAFT_PREFIX, WORKSPACE, tool
from .context import Context, Json, clipped, resolve, shown
from .files import MAX_LISTING_BYTES, open_regular
from .programs import Program, ProgramError, running

if TYPE_CHECKING:
    from workcell.sandbox import v1 as pb

DEFAULT_PATHS = 1000
DEFAULT_LINES = 200
MAX_LINE_BYTES = 500
SEARCH_SECONDS = 60

# Only .gitignore files count, in a repository or not. Unreadable files are passed over.
_OPTIONS = (
    *("--no-config", "--hidden", "--no-require-git", "--null", "--no-messages"),
    *("--no-ignore-dot", "--no-ignore-global", "--no-ignore-exclude", "--no-ignore-messages"),
)
# What rg prints in place of a file's lines, or after them, on finding a NUL.
_BINARY_NOTE = re.compile(rb"(?s).*?: (WARNING: stopped searching binary|binary file matches).*?\n")

Item = TypeVar("Item")


def glob(request: "pb.GlobRequest", context: Context) -> Json:
    folder = resolve(request.path)
    paths = sorted(_matching(folder, request.pattern))
    found = (_from_top(folder, path) for path in paths)
    kept, truncated = _first(found, request.max_results or DEFAULT_PATHS)
    return context.long_reply({"paths": kept, "truncated": truncated})


def grep(request: "pb.GrepRequest", context: Context) -> Json:
    folder, target = resolve(request.path), "."
    options = [
        *("--line-number", "--with-filename", "--no-heading", "--crlf", "--sort=path"),
        *("--max-columns-preview", f"--max-columns={MAX_LINE_BYTES * 2}"),
        "--ignore-case" if request.ignore_case else "--case-sensitive",
        f"--regexp={request.pattern}",
    ]
    only = None
    if not os.path.isdir(folder):
        open_regular(folder).close()
        folder, target = os.path.dirname(folder), f"./{os.path.basename(folder)}"
    elif pattern := request.glob:
        only = _matching(folder, pattern)
        options.append(_glob_option(folder, pattern))
    with _rg(folder, options, target) as program:
        found: Iterator[Json] = (
            {"path": _from_top(folder, path), "line_number": number, "text": text}
            for path, number, text in _read_matches(program)
            if only is None or path in only
        )
        kept, truncated = _first(found, request.max_results or DEFAULT_LINES)
        if truncated:
            program.stop()
    kept.sort(key=lambda match: match["path"])
    return context.long_reply({"matches": kept, "truncated": truncated})


def _matching(folder: str, pattern: str) -> set[bytes]:
    """rg lets a glob bring ignored files back, so a listing without the glob has its say too."""
    listings = []
    for options in (["--files", _glob_option(folder, pattern)], ["--files"]):
        with _rg(folder, options, ".") as program:
            listings.append(set(program.output.read().split(b"\0")[:-1]))
    return listings[0] & listings[1]


def _glob_option(folder: str, pattern: str) -> str:
    """A glob with a slash starts at the folder, which people also spell out or write as `./`."""
    if pattern.startswith((f"{folder}/", "./")):
        pattern = pattern.removeprefix(".").removeprefix(folder)
    return f"--glob={pattern}"


@contextmanager
def _rg(folder: str, options: list[str], target: str) -> Iterator[Program]:
    argv = [*tool("rg"), *_OPTIONS, *options, "--glob=!.git", f"--glob=!{DRAFT_PREFIX}*", target]
    try:
        with running(argv, folder, SEARCH_SECONDS, good_codes=(0, 1)) as program:
            yield program
    except ProgramError as error:
        if error.status != 2:
            raise
        if error.stderr:  # with none, some file was unreadable
            message = f"The pattern is not valid: {error.stderr}"
            raise RpcError("INVALID_ARGUMENT", "BAD_PATTERN", message) from None


def _read_matches(program: Program) -> Iterator[tuple[bytes, int, str]]:
    while path := program.read_field():
        while note := _BINARY_NOTE.match(path):
            path = path[note.end() :]
        if line := program.output.readline():
            number, _, text = line.rstrip(b"\r\n").partition(b":")
            yield path, int(number), clipped(shown(text), MAX_LINE_BYTES)


def _from_top(folder: str, path: bytes) -> str:
    whole = os.path.normpath(os.path.join(folder, os.fsdecode(path)))
    return shown(whole.removeprefix(f"{WORKSPACE}/"))


def _first(found: Iterator[Item], most: int) -> tuple[list[Item], bool]:
    """As many as are wanted and fit in a reply, and whether there were more."""
    kept: list[Item] = []
    size = 0
    for item in found:
        size += len(json.dumps(item)) + 2
        if len(kept) == most or size > MAX_LISTING_BYTES:
            return kept, True
        kept.append(item)
    return kept, False
