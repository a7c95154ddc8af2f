"""A three-way merge that has no conflicts.

Git's own would report one for edits to neighbouring lines, and there is nobody to resolve it.
"""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

# Comparing takes quadratic time at worst, so longer stretches count as replaced whole.
MAX_COMPARED_UNITS = 100_000

_WORD = re.compile(rb"[\w\x80-\xff]+|.", re.DOTALL)


class _Hunk(NamedTuple):
    """Replaces the base's units from `start` to `end`."""

    start: int
    end: int
    units: list[bytes]


def merge(base: bytes, ours: bytes, theirs: bytes) -> bytes:
    """Makes both sides' changes. Where they change the same word, or a binary file, theirs wins."""
    if theirs == base:
        return ours
    if ours == base or any(b"\0" in each for each in (base, ours, theirs)):
        return theirs
    lines = base.splitlines(keepends=True)
    our_hunks = _line_hunks(lines, ours)
    their_hunks = _follow_moves(lines, our_hunks, _line_hunks(lines, theirs))
    merged: list[_Hunk] = []
    for start, end, ours_here, theirs_here in _overlaps(our_hunks, their_hunks):
        if not (ours_here and theirs_here):
            merged += ours_here + theirs_here
        elif any(hunk.units for hunk in theirs_here) or not _covers(theirs_here, start, end):
            versions = (_apply(lines, hunks, start, end) for hunks in ([], ours_here, theirs_here))
            merged.append(_Hunk(start, end, [_merge_words(*versions)]))
        else:
            merged.append(_Hunk(start, end, []))
    return _apply(lines, merged, 0, len(lines))


def _merge_words(base: bytes, ours: bytes, theirs: bytes) -> bytes:
    words = _WORD.findall(base)
    our_hunks, their_hunks = (_hunks(words, _WORD.findall(each)) for each in (ours, theirs))
    kept = [hunk for hunk in our_hunks if not _covers(their_hunks, hunk.start, hunk.end)]
    return _apply(words, kept + their_hunks, 0, len(words))


def _hunks(old: list[bytes], new: list[bytes]) -> list[_Hunk]:
    head = tail = 0
    shortest = min(len(old), len(new))
    while head < shortest and old[head] == new[head]:
        head += 1
    while tail < shortest - head and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    if max(len(old), len(new)) > MAX_COMPARED_UNITS:
        return [_Hunk(head, head + len(old), new)]
    return [
        _Hunk(head + start, head + end, new[first:last])
        for kind, start, end, first, last in SequenceMatcher(None, old, new).get_opcodes()
        if kind != "equal"
    ]


def _line_hunks(lines: list[bytes], version: bytes) -> list[_Hunk]:
    """As many lines as they replace are taken to be edits of one line each."""
    hunks: list[_Hunk] = []
    for hunk in _hunks(lines, version.splitlines(keepends=True)):
        if hunk.end - hunk.start == len(hunk.units):
            hunks += (_Hunk(at, at + 1, [line]) for at, line in enumerate(hunk.units, hunk.start))
        else:
            hunks.append(hunk)
    return hunks


def _follow_moves(lines: list[bytes], ours: list[_Hunk], theirs: list[_Hunk]) -> list[_Hunk]:
    """Our edit of a line goes with that line where they moved it."""
    gone = {at for hunk in theirs for at in range(hunk.start, hunk.end)}
    edited = {
        lines[hunk.start]: hunk.units[0]
        for hunk in ours
        if hunk.end - hunk.start == len(hunk.units) == 1 and hunk.start in gone
    }
    return [hunk._replace(units=[edited.get(u, u) for u in hunk.units]) for hunk in theirs]


def _overlaps(
    ours: list[_Hunk], theirs: list[_Hunk]
) -> list[tuple[int, int, list[_Hunk], list[_Hunk]]]:
    """Stretches of the base, each with both sides' hunks in it. They don't overlap."""
    groups: list[tuple[int, int, list[_Hunk], list[_Hunk]]] = []
    sided = [(hunk, 0) for hunk in ours] + [(hunk, 1) for hunk in theirs]
    for hunk, side in sorted(sided, key=lambda each: each[0][:2]):
        if not groups or hunk.start >= groups[-1][1]:
            groups.append((hunk.start, hunk.end, [], []))
        start, end, *sides = groups[-1]
        sides[side].append(hunk)
        groups[-1] = (start, max(end, hunk.end), sides[0], sides[1])
    return groups


def _covers(hunks: list[_Hunk], start: int, end: int) -> bool:
    covered = sum(max(0, min(end, hunk.end) - max(start, hunk.start)) for hunk in hunks)
    return 0 < covered == end - start


def _apply(units: list[bytes], hunks: list[_Hunk], start: int, end: int) -> bytes:
    """A unit that any hunk replaces is gone, so hunks may overlap."""
    pieces: list[bytes] = []
    for hunk in sorted(hunks, key=lambda hunk: hunk[:2]):
        pieces += units[start : hunk.start] + hunk.units
        start = max(start, hunk.end)
    return b"".join(pieces + units[start:end])
