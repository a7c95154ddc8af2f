"""Finds the lines that two versions of a text share, with bounded work.

difflib alone takes minutes on some long files. So lines that occur once on each side are matched
first, as in patience diff, and difflib gets only the short stretches between them.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

MAX_STRETCH_PAIRS = 10_000
MAX_WORK = 2_000_000


class Replacement(NamedTuple):
    old: range
    new: range


class LineMatcher:
    """Once its work is used up, its answers are still right, but they replace more lines."""

    def __init__(self) -> None:
        self._work_left = MAX_WORK

    def replacements(self, old: Sequence[bytes], new: Sequence[bytes]) -> list[Replacement]:
        found, pending = [], [Replacement(range(len(old)), range(len(new)))]
        while pending:
            a, b = _trimmed(old, new, *pending.pop())
            if shared := self._shared(old[a.start : a.stop], new[b.start : b.stop]):
                edges = [(-1, -1), *shared, (len(a), len(b))]
                for (i, j), (next_i, next_j) in pairwise(edges):
                    if next_i > i + 1 or next_j > j + 1:
                        pending.append(Replacement(a[i + 1 : next_i], b[j + 1 : next_j]))
            elif a or b:
                found.append(Replacement(a, b))
        return sorted(found, key=lambda each: each.old.start)

    def _shared(self, old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
        if not old or not new or self._work_left <= 0:
            return []
        self._work_left -= len(old) + len(new)
        if unique := _longest_rising(_unique_pairs(old, new)):
            return unique
        if (pairs := len(old) * len(new)) > MAX_STRETCH_PAIRS:
            return _longest_rising(_pairs_in_turn(old, new))
        self._work_left -= pairs
        matcher = SequenceMatcher(None, old, new, autojunk=False)
        i, j, size = matcher.find_longest_match()
        return [(i + step, j + step) for step in range(size)]


def _trimmed(old: Sequence[bytes], new: Sequence[bytes], a: range, b: range) -> Replacement:
    most, head, tail = min(len(a), len(b)), 0, 0
    while head < most and old[a[head]] == new[b[head]]:
        head += 1
    while head + tail < most and old[a[-1 - tail]] == new[b[-1 - tail]]:
        tail += 1
    return Replacement(a[head : len(a) - tail], b[head : len(b) - tail])


def _unique_pairs(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    return [(i, places[line]) for i, line in enumerate(old) if line in places]


def _pairs_in_turn(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    """A line's first occurrence on one side with its first on the other, and so on."""
    places: dict[bytes, list[int]] = {}
    for j in reversed(range(len(new))):
        places.setdefault(new[j], []).append(j)
    return [(i, places[line].pop()) for i, line in enumerate(old) if places.get(line)]


def _longest_rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The most pairs that are in the same order on both sides."""
    ends: list[int] = []
    lengths = []
    for _, j in pairs:
        length = bisect_left(ends, j)
        ends[length : length + 1] = [j]
        lengths.append(length)
    chosen: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(chosen) - 1:
            chosen.append(pair)
    return chosen[::-1]
