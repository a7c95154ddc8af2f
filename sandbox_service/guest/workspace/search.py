"""Finding files by name and lines by content, with ripgrep."""

import json
import os
import re
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from ..frames import RpcError
from ..layout import DRAFT_PREFIX, WORKSPACE, tool
from .context import Context, Json, clipped, is_in_workspace, shown
from .files import MAX_LISTING_BYTES, open_regular
from .libraries import CLOSED_NAMES, is_library, resolve_for_reading
from .programs import Program, ProgramError, running

if TYPE_CHECKING:
    from workcell.sandbox import v1 as pb

DEFAULT_PATHS = 1000
DEFAULT_LINES = 200
MAX_LINE_BYTES = 500
SEARCH_SECONDS = 60
# Of the links that one pattern names. Each to a folder costs two more runs of rg.
MAX_LINKS = 64

# Only .gitignore files count, in a repository or not. Unreadable files are passed over.
_OPTIONS = (
    *("--no-config", "--hidden", "--no-require-git", "--null", "--no-messages"),
    *("--no-ignore-dot", "--no-ignore-global", "--no-ignore-exclude", "--no-ignore-messages"),
)
# What rg prints in place of a file's lines, or after them, on finding a NUL.
_BINARY_NOTE = re.compile(rb"(?s).*?: (WARNING: stopped searching binary|binary file matches).*?\n")

Item = TypeVar("Item")


def glob(request: "pb.GlobRequest", context: Context) -> Json:
    folder = resolve_for_reading(request.path, request.allow_libraries)
    pattern = _from_folder(folder, request.pattern)
    paths = _matching(folder, pattern)
    links = list(islice(_links(folder, pattern), MAX_LINKS + 1))
    for link, real, rest in links[:MAX_LINKS]:
        below = _matching(real, f"/{rest}") if rest else {b"."}
        paths |= {os.fsencode(link) + path.removeprefix(b".") for path in below}
    found = (_from_top(folder, path) for path in sorted(paths))
    kept, truncated = _first(found, request.max_results or DEFAULT_PATHS)
    return context.long_reply({"paths": kept, "truncated": truncated or len(links) > MAX_LINKS})


def grep(request: "pb.GrepRequest", context: Context) -> Json:
    real = resolve_for_reading(request.path, request.allow_libraries)
    places, has_more_links = [(real, "")], False
    if request.glob and os.path.isdir(real):
        pattern = _from_folder(real, request.glob)
        links = list(islice(_links(real, pattern), MAX_LINKS + 1))
        # A match has its real path, since the caller may keep some files from its reader.
        linked = ((target, rest and f"/{rest}") for _, target, rest in links[:MAX_LINKS])
        places, has_more_links = [(real, pattern), *linked], len(links) > MAX_LINKS
    with closing(_matches(request, places)) as found:
        kept, truncated = _first(found, request.max_results or DEFAULT_LINES)
    kept.sort(key=lambda match: match["path"])
    return context.long_reply({"matches": kept, "truncated": truncated or has_more_links})


def _matches(
    request: "pb.GrepRequest", places: list[tuple[str, str]]
) -> Generator[Json, None, None]:
    """Each place is a file, or a folder and any glob. A file that several cover counts once."""
    searched: set[str] = set()
    for folder, pattern in places:
        options = [
            *("--line-number", "--with-filename", "--no-heading", "--crlf", "--sort=path"),
            *("--max-columns-preview", f"--max-columns={MAX_LINE_BYTES * 2}"),
            "--ignore-case" if request.ignore_case else "--case-sensitive",
            f"--regexp={request.pattern}",
        ]
        target, only, earlier = ".", None, frozenset(searched)
        if not os.path.isdir(folder):
            open_regular(folder).close()
            folder, target = os.path.dirname(folder), f"./{os.path.basename(folder)}"
        elif pattern:
            only = _matching(folder, pattern)
            options.append(f"--glob={pattern}")
        with _rg(folder, options, target) as program:
            for path, number, text in _read_matches(program):
                name = _from_top(folder, path)
                if (only is None or path in only) and name not in earlier:
                    searched.add(name)
                    yield {"path": name, "line_number": number, "text": text}


def _links(folder: str, pattern: str) -> Iterator[tuple[str, str, str]]:
    """The links within the workspace that the pattern names before any `**`, as a shell would.

    Each comes with its real path and the rest of the pattern. rg's own --follow would also follow
    links out of the workspace.
    """
    if "/" not in pattern.rstrip("/"):  # It matches at any depth, and so finds the real files.
        return
    pending = deque([(".", folder, pattern.strip("/"))])
    while pending:
        spelt, real, rest = pending.popleft()
        name, _, rest = rest.partition("/")
        entries: list[os.DirEntry[str]] = []
        with suppress(OSError):
            entries = [] if name == "**" else sorted(os.scandir(real), key=lambda each: each.name)
        for entry in entries:
            if entry.name == ".git" or not fnmatchcase(entry.name, name):
                continue
            path, target = f"{spelt}/{entry.name}", entry.path
            if entry.is_symlink():
                target = os.path.realpath(target)
                is_wanted = os.path.isdir(target) if rest else os.path.isfile(target)
                if not (is_wanted and is_in_workspace(target)):
                    continue
                yield path, target, rest
            if rest and os.path.isdir(target):
                pending.append((path, target, rest))


def _matching(folder: str, pattern: str) -> set[bytes]:
    """rg lets a glob bring ignored files back, so a listing without the glob has its say too."""
    listings = []
    for options in (["--files", f"--glob={pattern}"], ["--files"]):
        with _rg(folder, options, ".") as program:
            listings.append(set(program.output.read().split(b"\0")[:-1]))
    return listings[0] & listings[1]


def _from_folder(folder: str, pattern: str) -> str:
    """A glob with a slash starts at the folder, which people also spell out or write as `./`."""
    if pattern.startswith((f"{folder}/", "./")):
        pattern = pattern.removeprefix(".").removeprefix(folder)
    return pattern


@contextmanager
def _rg(folder: str, options: list[str], target: str) -> Iterator[Program]:
    if is_library(folder):  # A virtual environment has a .gitignore that names all of it.
        options = [*options, "--no-ignore"]
    if not is_in_workspace(folder):
        options = [*options, *(f"--glob=!{name}" for name in CLOSED_NAMES)]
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
