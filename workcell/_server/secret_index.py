"""Searches text for all the forms of some secrets at once."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ahocorasick_rs import AhoCorasick, Implementation, MatchKind

from workcell._server import secret_forms
from workcell._server.offloading import time_sliced

# Past this, fragments are taken end to end and not at every position, which bounds their number.
MAX_FINELY_INDEXED_CHARS = 8192
MAX_ENCODED_VALUES = 512
AUTOMATON_CHARS = 25_000
# An automaton takes many bytes for each character, so a longer form is found by its start.
MAX_INDEXED_CHARS = 256
# A stream does not wait for the end of a longer form, whose lines and fragments are masked anyway.
MAX_AWAITED_CHARS = 8192
# How much of a value's start or end is looked for. Fragments cover what is longer.
MIN_CUT_CHARS, MAX_CUT_CHARS = 6, 512
MIN_HELD_FRAGMENT_CHARS, MAX_HELD_FRAGMENT_CHARS = 4, 512

Span = tuple[int, int]

_CUT_MARKS = ("...", "…")


class SecretIndex:
    """Finds thousands of forms in time that grows only with the text."""

    def __init__(self, values: list[str]) -> None:
        forms: set[str] = set()
        fragments: set[str] = set()
        size = 0
        for number, value in enumerate(time_sliced(values)):
            forms.update(*map(secret_forms.plain, [value, *secret_forms.lines(value)]))
            if number < MAX_ENCODED_VALUES:
                forms |= secret_forms.escaped(value) | secret_forms.in_base64(value)
            size += len(value)
            step = 1 if size <= MAX_FINELY_INDEXED_CHARS else secret_forms.FRAGMENT_CHARS
            fragments.update(secret_forms.fragments(value, step))
        unbroken = [value for value in values if len(value.split()) == 1]
        self._forms = _Prefixes(forms)
        self.most_awaited = max(self._forms.longest, MAX_HELD_FRAGMENT_CHARS)
        self._whole = _Search({form[:MAX_INDEXED_CHARS] for form in forms}, overlapping=False)
        self._longest = max(map(len, forms), default=0)
        self._fragments = _Search(fragments, overlapping=True)
        self._heads = _Prefixes(values)
        self._tails = _Prefixes(value[::-1] for value in unbroken)
        self._fragment_sources = " ".join([*unbroken, *fragments])
        parts = {each[:MIN_CUT_CHARS] for each in time_sliced([*forms, *fragments, *values])}
        parts |= {value[-MIN_CUT_CHARS:] for value in unbroken}
        self._parts = _Search(parts, overlapping=False)

    def may_find(self, text: str) -> bool:
        """One search in place of four. If not, `find` finds nothing in any part of the text."""
        return bool(self._parts.find(text))

    def find(self, text: str) -> Iterator[Span]:
        if not self.may_find(text):
            return
        done = 0
        for start, end in self._whole.find(text):
            if end - start == MAX_INDEXED_CHARS and end > done:
                done = end = start + self._forms.nearest(text[start : start + self._longest])[0]
            yield start, end
        yield from self._fragments.find(text)
        for start, end, value in self._heads.find(text):
            if _reveals(text[start:end], value, text.startswith(_CUT_MARKS, end)):
                yield start, end
        for after, before, value in self._tails.find(text[::-1]):
            start, end = len(text) - before, len(text) - after
            if _reveals(text[start:end], value[::-1], text.endswith(_CUT_MARKS, 0, start)):
                yield start, end

    def unfinished(self, text: str) -> int:
        ends = {len(text) - dots for dots in range(3) if text.endswith("." * dots)}
        cut = min(
            (at for end in ends if (at := self._forms.unfinished(text[:end])) < end),
            default=len(text),
        )
        # Nearly any letter could start a fragment, and holding each back would delay all output.
        start = len(text) - MIN_HELD_FRAGMENT_CHARS
        if start < 0 or not self._could_be_fragment(text[start:]):
            return cut  # as nearly always, after one pass over the secrets and not ten
        starts = range(max(start - MAX_HELD_FRAGMENT_CHARS, 0), start)
        at = bisect_left(starts, True, key=lambda at: self._could_be_fragment(text[at:]))
        return min(cut, starts.start + at)

    def _could_be_fragment(self, text: str) -> bool:
        return " " not in text and text in self._fragment_sources


def _reveals(part: str, value: str, is_marked_as_cut: bool) -> bool:
    """Whether a value's start or end is more than what its kind shares, as in `sk-or-v1-...`."""
    is_long = len(part) >= secret_forms.LONG_VALUE_CHARS
    if is_marked_as_cut and (is_long or part[-1].isalnum()):
        return True
    if not is_long or len(part) * 2 <= len(value) or secret_forms.is_counting(part):
        return False
    return not re.search(r"[\s:=]", value.rstrip("="))  # most of a URL or a setting is no secret


class _Prefixes:
    """Finds the starts of some strings in a text, however much of each is there."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(strings)
        self.longest = min(max(map(len, self._sorted), default=0), MAX_AWAITED_CHARS)
        seeds = {each[:MIN_CUT_CHARS] for each in self._sorted if len(each) >= MIN_CUT_CHARS}
        self._seeds = _Search(seeds, overlapping=True)

    def find(self, text: str) -> Iterator[tuple[int, int, str]]:
        end = 0
        for start, _ in self._seeds.find(text):
            if start >= end:
                length, value = self.nearest(text[start : start + min(self.longest, MAX_CUT_CHARS)])
                yield start, (end := start + length), value

    def nearest(self, text: str) -> tuple[int, str]:
        """The string that has the longest start in common with `text`, after that length."""
        at = bisect_left(self._sorted, text)
        return max((_shared_length(text, s), s) for s in self._sorted[max(at - 1, 0) : at + 1])

    def unfinished(self, text: str) -> int:
        """Where the longest end of `text` starts that is a proper prefix of one of the strings."""
        first = max(len(text) - self.longest, 0)
        seeded = self._seeds.find(text[first:])
        short = range(max(len(text) - MIN_CUT_CHARS + 1, 0), len(text))
        for start in [*(first + start for start, _ in seeded), *short]:
            at = bisect_right(self._sorted, rest := text[start:])
            if at < len(self._sorted) and self._sorted[at].startswith(rest):
                return start
        return len(text)


class _Search:
    """Building an automaton holds the interpreter's lock, so many patterns make several."""

    def __init__(self, patterns: Iterable[str], *, overlapping: bool) -> None:
        self._overlapping = overlapping
        groups: defaultdict[int, list[str]] = defaultdict(list)
        size = 0
        for pattern in sorted(patterns):
            groups[size // AUTOMATON_CHARS].append(pattern)
            size += len(pattern)
        kind = MatchKind.Standard if overlapping else MatchKind.LeftmostLongest
        # The default for few patterns is a DFA, which takes up to a kilobyte for each character.
        self._automata = [
            AhoCorasick(group, kind, False, Implementation.ContiguousNFA)
            for group in time_sliced(groups.values())
        ]

    def find(self, text: str) -> list[Span]:
        spans: list[Span] = []
        for automaton in time_sliced(self._automata):
            spans += [m[1:] for m in automaton.find_matches_as_indexes(text, self._overlapping)]
        return sorted(spans)


def _shared_length(one: str, other: str) -> int:
    return bisect_left(range(len(one)), True, key=lambda at: not other.startswith(one[: at + 1]))
