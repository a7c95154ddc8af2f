"""Callers' patterns for paths in the workspace, in .gitignore's syntax.

pathspec's expressions backtrack, so each wildcard multiplies their time. Here the text between two
wildcards is taken at its first occurrence and never tried again, which finds the same matches in
time that is linear in the path's length.
"""

import posixpath
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from workcell._server.workdir import DEFAULT_WORKDIR, is_within
from workcell.errors import InvalidArgumentError

# These bound one list of patterns, and so the time to compile it and to match one character.
MAX_CHARS = 32 * 1024
MAX_WILDCARDS = 1024
MAX_RANGE_CHARS = 100_000
CACHED_PATTERNS = 1024

_TOKEN = re.compile(r"\*+|\[[!^]?+\]?+[^]]*+\]|\\?.", re.DOTALL)
_RANGE = re.compile(r"(?=(.)-(.))", re.DOTALL)
_FOLDERS = "(?:[^/]*+/)*?"


class _Pattern(NamedTuple):
    expression: re.Pattern[str]
    """For a path with a slash added, so that every name ends in one."""
    is_negated: bool
    is_for_folders: bool


class PathPatterns:
    def __init__(self, patterns: Iterable[str], workdir: str = DEFAULT_WORKDIR) -> None:
        """A pattern may start with the workspace's path. /workspace always stands for that."""
        with_default = (
            DEFAULT_WORKDIR + each.removeprefix(workdir) if is_within(each, workdir) else each
            for each in patterns
        )
        try:
            self._patterns = list(filter(None, map(_compile, with_default)))
        except (ValueError, re.error) as error:
            raise _bad(f"A path pattern is not valid: {error}.") from None

    def match(self, path: str) -> bool:
        """The last pattern that matches counts, but `!folder` doesn't undo one for the file."""
        names = re.sub(r"^\.?/", "", path) + "/"
        is_matched = is_by_file = False
        for expression, is_negated, is_for_folders in self._patterns:
            if not (found := expression.match(names)):
                continue
            if not is_for_folders and expression.fullmatch(names):
                is_matched, is_by_file = not is_negated, True
            elif found.end() < len(names) and not (is_negated and is_by_file):
                is_matched, is_by_file = not is_negated, False
        return is_matched


def workspace_path(path: str, workdir: str) -> str:
    """A tool's path, as patterns see it."""
    return posixpath.relpath("/" + posixpath.join(workdir, path).lstrip("/"), workdir)


def check_size(name: str, globs: Collection[str]) -> None:
    """For any kind of glob that a caller sends, before it is compiled."""
    if sum(map(len, globs)) > MAX_CHARS:
        raise _bad(f"The patterns in {name} may have {MAX_CHARS:,} characters in all.")
    if sum(len(re.findall(r"\*+|\[", glob)) for glob in globs) > MAX_WILDCARDS:
        raise _bad(f"The patterns in {name} may have {MAX_WILDCARDS:,} of `*` and `[` in all.")
    ranges = (ends for glob in globs for ends in _RANGE.findall(glob.partition("[")[2]))
    if sum(abs(ord(last) - ord(first)) for first, last in ranges) > MAX_RANGE_CHARS:
        raise _bad(f"The ranges in {name} may span {MAX_RANGE_CHARS:,} characters in all.")


def _bad(message: str) -> InvalidArgumentError:
    return InvalidArgumentError("BAD_PATTERN", message)


@lru_cache(CACHED_PATTERNS)
def _compile(pattern: str) -> _Pattern | None:
    """None for a blank line, a comment or an unclosed `[`, which git passes over too."""
    line = re.sub(rf"^({DEFAULT_WORKDIR}|\.)(/|$)", "/", pattern)
    line = "*" if line == "/" else line if line.endswith("\\ ") else line.rstrip()
    if not line or line.startswith("#"):
        return None
    body = line.removeprefix("!")
    if not body:
        raise ValueError("nothing follows its `!`")
    names = body.removesuffix("/").split("/")
    names = ["**", *names] if len(names) == 1 else names if names[0] else names[1:]
    is_for_folders = body.endswith("/")
    if names[-1] == "**":
        is_for_folders &= set(names) == {"**"}  # `a/**/` is all that is in `a`
        names.append("*")
    runs = [""]
    for name in names:
        if name == "**":
            runs.append("")
        elif (translated := _translate(name)) is None:
            return None
        else:
            runs[-1] += f"{translated}/"
    return _Pattern(re.compile(_joined(runs, _FOLDERS)), body != line, is_for_folders)


def _translate(name: str) -> str | None:
    runs = [""]
    for token in _TOKEN.findall(name):
        if token == "[":
            return None
        if token == "\\":
            raise ValueError("a backslash has nothing to escape")
        if token[0] == "*":
            runs.append("")
        elif token[0] == "[":
            members = token[2:-1] if token[1] in "!^" else token[1:-1]
            escaped = re.sub(r"[\\\[\]^&~|]|(?<=-)-|^-", r"\\\g<0>", members)
            runs[-1] += f"(?!/)[{'^' * (token[1] in '!^')}{escaped}]"
        else:
            runs[-1] += "[^/]" if token == "?" else re.escape(token[-1])
    return "[^/]++" if runs == ["", ""] else _joined(runs, "[^/]*?")


def _joined(runs: list[str], gap: str) -> str:
    """Only the last run has to end at a given place, so only it is tried more than once."""
    middle = "".join(f"(?>{gap}{run})" for run in runs[1:-1] if run)
    return runs[0] + (f"{middle}{gap}{runs[-1]}" if runs[1:] else "")
