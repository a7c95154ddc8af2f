"""The .gitignore and .gitattributes rules that a folder inherits, rewritten for it as the top."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec


def outer_ignores(folder: Path, prefix: str) -> str:
    """`prefix` is the folder's path in its repository."""
    rules = []
    for line, below in _lines_above(folder, prefix, ".gitignore"):
        sign, pattern = "!" * line.startswith("!"), re.sub(r"(?<!\\) +$", "", line)
        rules += [f"{sign}{each}\n" for each in _rebased(pattern.removeprefix("!"), below)]
    return "".join(rules)


def outer_attributes(folder: Path, prefix: str) -> str:
    rules = []
    for line, below in _lines_above(folder, prefix, ".gitattributes"):
        if found := re.fullmatch(r'\s*(?:(")(.*?)"|([^#\s]\S*))(\s.*)', line):
            quote, pattern = found[1] or "", found[2] or found[3] or ""
            rules += [f"{quote}{each}{quote}{found[4]}\n" for each in _rebased(pattern, below)]
    return "".join(rules)


def _lines_above(folder: Path, prefix: str, name: str) -> Iterator[tuple[str, list[str]]]:
    """From the top down, as later rules win. Each has the names that lead on to the folder."""
    names = prefix.split("/")[:-1]
    for level in range(len(names)):
        path = folder.parents[len(names) - level - 1] / name
        if path.is_file() and not path.is_symlink():
            text = os.fsdecode(path.read_bytes()).removeprefix("\ufeff")
            for line in re.split(r"\r?\n", text):
                if line.strip() and not line.startswith("#"):
                    yield line, names[level:]


def _rebased(pattern: str, below: Sequence[str]) -> list[str]:
    body = pattern.removesuffix("/")
    if "/" not in body:  # it holds at any depth
        return [pattern]
    rests = {tuple(body.removeprefix("/").split("/"))}
    for name in below:
        rests = {after for rest in rests for after in _after(rest, name)}
    return sorted("/" + "/".join(rest) + pattern[len(body) :] for rest in rests if rest)


def _after(parts: tuple[str, ...], name: str) -> Iterator[tuple[str, ...]]:
    """What may be left of a pattern once it has matched one folder's name."""
    if parts[:1] == ("**",):
        yield parts
        yield from _after(parts[1:], name)
    elif parts and _matches(parts[0], name):
        yield parts[1:]


def _matches(part: str, name: str) -> bool:
    try:
        return bool(part) and GitIgnoreSpec.from_lines([f"/{part}"]).match_file(name)
    except (ValueError, re.error):  # to git, a malformed pattern matches nothing
        return False
