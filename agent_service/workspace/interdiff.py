"""What a step did to a file, from the file's stored patches before and after that step.

Both patches are against the untouched file. A line that neither quotes is the same in both
versions, so the patches hold all that the comparison needs, and it takes no sandbox.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from agent_service.workspace.line_matching import LineMatcher, Replacement
from workcell._server.masking import Masker
from workcell.agent import v1 as pb

CONTEXT_LINES = 3
MAX_HUNKS_BYTES = 512 * 1024

_NO_NEWLINE = "\n\\ No newline at end of file\n"
_HUNK = re.compile(rb"@@ -(\d{1,10})(?:,(\d+))? ")
_MODE = re.compile(rb"(old|deleted file|new|new file|index \S+)(?: mode)? (\d{6})\n")


@dataclass
class _Hunk:
    start: int
    """How many of the untouched file's lines come before it."""
    old: list[bytes] = field(default_factory=list)
    new: list[bytes] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.old)


@dataclass
class _Patch:
    old_mode: str = ""
    new_mode: str = ""
    is_binary: bool = False
    hunks: list[_Hunk] = field(default_factory=list)


def interdiff(before: bytes, after: bytes, masker: Masker) -> pb.FileDiff:
    """An empty patch stands for the untouched file."""
    first, second = _parse(before), _parse(after)
    diff = pb.FileDiff(
        old_mode=first.new_mode if before else second.old_mode,
        new_mode=second.new_mode if after else first.old_mode,
        binary=first.is_binary or second.is_binary,
    )
    if diff.binary:
        return diff
    lines: list[str] = []
    matcher = LineMatcher()
    for old, new in _regions(first.hunks, second.hunks):
        if changes := _changes(old.lines, new.lines, matcher):
            diff.deletions += sum(len(change.old) for change in changes)
            diff.additions += sum(len(change.new) for change in changes)
            lines += _unified(old, new, changes, masker)
    hunks = "".join(lines).encode()
    if len(hunks) > MAX_HUNKS_BYTES:
        hunks, diff.truncated = hunks[: hunks.rfind(b"\n", 0, MAX_HUNKS_BYTES) + 1], True
    diff.hunks = hunks.decode()
    return diff


def _parse(section: bytes) -> _Patch:
    """A file that changes its type is there twice: as deleted, and then as added."""
    patch, hunk = _Patch(), None
    sides: list[list[bytes]] = []
    for line in io.BytesIO(section):
        if header := _HUNK.match(line):
            start = int(header[1]) - (header[2] != b"0")
            if start or not patch.hunks:
                patch.hunks.append(_Hunk(start))
            hunk = patch.hunks[-1]
        elif line.startswith(b"diff --git "):
            hunk = None
        elif hunk and line.startswith(b"\\"):  # the line before has no newline
            for side in sides:
                side[-1] = side[-1].removesuffix(b"\n")
        elif hunk:
            sign = line[:1]
            sides = (
                [hunk.new] if sign == b"+" else [hunk.old] if sign == b"-" else [hunk.old, hunk.new]
            )
            for side in sides:
                side.append(line[1:])
        elif mode := _MODE.fullmatch(line):
            if not mode[1].startswith(b"new"):
                patch.old_mode = mode[2].decode()
            if not mode[1].startswith((b"old", b"deleted")):
                patch.new_mode = mode[2].decode()
        elif line == b"GIT binary patch\n":
            patch.is_binary = True
    return patch


@dataclass(frozen=True)
class _Excerpt:
    start: int
    """How many of its version's lines come before it."""
    lines: list[bytes]

    def shown(self, masker: Masker) -> list[str]:
        """Masked whole, since a diff would break up a secret of several lines."""
        joined = b"\n".join(line.removesuffix(b"\n") for line in self.lines)
        text = joined.decode(errors="backslashreplace")  # two such bytes must not look the same
        return [
            masked + ("\n" if line.endswith(b"\n") else _NO_NEWLINE)
            for line, masked in zip(
                self.lines, masker.text(text, by_line=True).split("\n"), strict=False
            )
        ]


def _regions(first: list[_Hunk], second: list[_Hunk]) -> Iterator[list[_Excerpt]]:
    """Both versions of each unbroken run of lines that the patches quote."""
    hunks = [(hunk, side) for side, patch in enumerate((first, second)) for hunk in patch]
    hunks.sort(key=lambda each: each[0].start, reverse=True)
    growth = [0, 0]
    while hunks:
        start = hunks[-1][0].start
        untouched: list[bytes] = []
        within: list[list[_Hunk]] = [[], []]
        while hunks and hunks[-1][0].start <= start + len(untouched):
            hunk, side = hunks.pop()
            untouched += hunk.old[start + len(untouched) - hunk.start :]
            within[side].append(hunk)
        versions = []
        for side in (0, 1):
            lines, done = [], 0
            for hunk in within[side]:
                lines += untouched[done : hunk.start - start] + hunk.new
                done = hunk.end - start
            versions.append(_Excerpt(start + growth[side], lines + untouched[done:]))
            growth[side] += len(versions[side].lines) - len(untouched)
        yield versions


def _changes(old: list[bytes], new: list[bytes], matcher: LineMatcher) -> list[Replacement]:
    """The last lines are kept out, or among lines that repeat, a change could slide past them."""
    most, kept = min(CONTEXT_LINES, len(old), len(new)), 0
    while kept < most and old[-1 - kept] == new[-1 - kept]:
        kept += 1
    return matcher.replacements(old[: len(old) - kept], new[: len(new) - kept])


def _unified(
    old: _Excerpt, new: _Excerpt, changes: list[Replacement], masker: Masker
) -> Iterator[str]:
    old_text, new_text = old.shown(masker), new.shown(masker)

    def quoted(sign: str, text: list[str], numbers: range) -> Iterator[str]:
        return (sign + text[number] for number in numbers)

    for group in _grouped(changes):
        lead = min(CONTEXT_LINES, group[0].old.start)
        trail = min(CONTEXT_LINES, len(old.lines) - group[-1].old.stop)
        a = range(group[0].old.start - lead, group[-1].old.stop + trail)
        b = range(group[0].new.start - lead, group[-1].new.stop + trail)
        yield f"@@ -{_place(old, a)} +{_place(new, b)} @@\n"
        done = a.start
        for change in group:
            yield from quoted(" ", old_text, range(done, change.old.start))
            yield from quoted("-", old_text, change.old)
            yield from quoted("+", new_text, change.new)
            done = change.old.stop
        yield from quoted(" ", old_text, range(done, a.stop))


def _grouped(changes: list[Replacement]) -> list[list[Replacement]]:
    groups = [[changes[0]]]
    for change in changes[1:]:
        if change.old.start - groups[-1][-1].old.stop > 2 * CONTEXT_LINES:
            groups.append([])
        groups[-1].append(change)
    return groups


def _place(excerpt: _Excerpt, lines: range) -> str:
    """An empty range goes by the line before it."""
    return f"{excerpt.start + lines.start + bool(lines)},{len(lines)}"
