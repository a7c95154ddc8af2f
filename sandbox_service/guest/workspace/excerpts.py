"""Parts of a file to show after an edit: what changed, or what nearly matched. All are bounded."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher

from .context import clipped, shown

CONTEXT_LINES = 3
WINDOW_LINES = 200
MAX_DIFF_BYTES = 8 * 1024
# The excerpt goes into an error's message, which is cut at 1,500 bytes.
MAX_EXCERPT_BYTES = 1000
MAX_LINE_BYTES = 200
MAX_VOTES_A_LINE = 100  # a line as common as `}` says little about the place
MIN_LIKENESS = 0.5
SEARCH_SECONDS = 0.5


def line_number(text: bytes, offset: int) -> int:
    return text.count(b"\n", 0, offset) + 1


def unified_diff(name: str, before: bytes, after: bytes) -> str:
    text = f"--- a/{shown(name)}\n+++ b/{shown(name)}\n"
    for hunk in _hunks(before.splitlines(keepends=True), after.splitlines(keepends=True)):
        text += "".join(shown(line[:MAX_DIFF_BYTES].rstrip(b"\r\n")) + "\n" for line in hunk)
        if len(text) > MAX_DIFF_BYTES:
            break
    return clipped(text, MAX_DIFF_BYTES, "\n(the rest of the diff is left out)\n")


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[list[bytes]]:
    """difflib can take minutes over a whole file, so it sees a window at each difference."""
    old_at = new_at = 0
    while True:
        same, most = 0, min(len(old) - old_at, len(new) - new_at)
        while same < most and old[old_at + same] == new[new_at + same]:
            same += 1
        old_at, new_at = (at + max(same - CONTEXT_LINES, 0) for at in (old_at, new_at))
        olds, news = old[old_at : old_at + WINDOW_LINES], new[new_at : new_at + WINDOW_LINES]
        if olds == news:
            return
        steps = next(iter(SequenceMatcher(None, olds, news).get_grouped_opcodes(CONTEXT_LINES)))
        _, _, old_count, _, new_count = steps[-1]
        lines = [b"@@ -%d,%d +%d,%d @@" % (old_at + 1, old_count, new_at + 1, new_count)]
        for tag, old_from, old_to, new_from, new_to in steps:
            lines += [(b" " if tag == "equal" else b"-") + line for line in olds[old_from:old_to]]
            lines += [b"+" + line for line in news[new_from:new_to] if tag != "equal"]
        yield lines
        old_at, new_at = old_at + old_count, new_at + new_count


def nearest_match(text: bytes, needle: bytes) -> str:
    """Why the needle isn't in the text, for whoever will try again. Lines end in newlines."""
    if b"\0" in text:
        return "The file is binary, or UTF-16 with no byte-order mark. Change it with a command."
    lines, wanted = text.split(b"\n"), needle.strip(b"\n").split(b"\n")
    start = _by_equal_lines(lines, wanted)
    if start is None and (start := _by_likeness(lines, wanted)) is None:
        return "Nothing in the file is like it. Read the file again."
    found = lines[start : start + len(wanted)]
    # The needle may begin and end in mid-line.
    pairs = enumerate(zip(found, wanted, strict=False))
    first = next((n for n, (a, b) in pairs if a != b and not _is_edge(a, b, n, len(wanted))), 0)
    only_spaces = b"".join(needle.split()) in b"".join(b"".join(found).split())
    how = "only in whitespace (tabs, spaces or line breaks)" if only_spaces else "from it"
    rows = [
        f"{index + 1}\t{clipped(shown(lines[index]), MAX_LINE_BYTES)}"
        for index in range(start + max(first - CONTEXT_LINES, 0), start + len(found))
    ]
    excerpt = clipped("\n".join(rows), MAX_EXCERPT_BYTES)
    return f"The nearest text differs {how}, first at line {start + first + 1}:\n{excerpt}"


def _is_edge(line: bytes, wanted: bytes, index: int, count: int) -> bool:
    return (index == 0 and line.endswith(wanted)) or (
        index == count - 1 and line.startswith(wanted)
    )


def _by_equal_lines(lines: list[bytes], wanted: list[bytes]) -> int | None:
    """Each line that is there, whitespace aside, votes for where the needle would start."""
    offsets = defaultdict(list)
    for offset, line in enumerate(wanted[:WINDOW_LINES]):
        offsets[b"".join(line.split())].append(offset)
    offsets.pop(b"", None)
    votes: Counter[int] = Counter()
    seen: Counter[bytes] = Counter()
    for index, line in enumerate(lines):
        if (key := b"".join(line.split())) in offsets and seen[key] < MAX_VOTES_A_LINE:
            seen[key] += 1
            for offset in offsets[key]:
                votes[max(index - offset, 0)] += len(key)
    if not votes:
        return None
    start, score = votes.most_common(1)[0]
    # A lone `}` or `else:` in common is chance.
    return start if score * 4 >= sum(len(key) * len(at) for key, at in offsets.items()) else None


def _by_likeness(lines: list[bytes], wanted: list[bytes]) -> int | None:
    """Looks for the line that is most like the needle's longest."""
    offset, longest = max(enumerate(wanted), key=lambda pair: len(pair[1].strip()))
    matcher = SequenceMatcher(None, b"", longest.strip()[:MAX_LINE_BYTES], autojunk=False)
    best, start, deadline = MIN_LIKENESS, None, time.monotonic() + SEARCH_SECONDS
    for index, line in enumerate(lines):
        if time.monotonic() > deadline:
            break
        matcher.set_seq1(line.strip()[:MAX_LINE_BYTES])
        if matcher.quick_ratio() > best and (likeness := matcher.ratio()) > best:
            best, start = likeness, max(index - offset, 0)
    return start
