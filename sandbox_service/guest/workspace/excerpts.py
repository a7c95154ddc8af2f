"""Parts of a file to show after an edit: what changed, or what nearly matched. All are bounded."""

import time
from collections import Counter, defaultdict
from difflib import SequenceMatcher

from .place import clipped, shown

CONTEXT_LINES = 3
MAX_COMPARED_LINES = 2000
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
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    head = _common_length(old, new)
    tail = _common_length(old[head:][::-1], new[head:][::-1])
    start, spare = max(head - CONTEXT_LINES, 0), max(tail - CONTEXT_LINES, 0)
    old, new = old[start : len(old) - spare], new[start : len(new) - spare]
    is_long = max(len(old), len(new)) > MAX_COMPARED_LINES
    matcher = SequenceMatcher(None, old[:MAX_COMPARED_LINES], new[:MAX_COMPARED_LINES])
    lines = []
    for hunk in matcher.get_grouped_opcodes(CONTEXT_LINES):
        (_, old_from, _, new_from, _), (_, _, old_to, _, new_to) = hunk[0], hunk[-1]
        spans = start + old_from + 1, old_to - old_from, start + new_from + 1, new_to - new_from
        lines.append(b"@@ -%d,%d +%d,%d @@" % spans)
        for tag, old_from, old_to, new_from, new_to in hunk:
            lines += [(b" " if tag == "equal" else b"-") + line for line in old[old_from:old_to]]
            lines += [b"+" + line for line in new[new_from:new_to] if tag != "equal"]
    if not lines:
        return ""
    body = shown(b"".join(line.rstrip(b"\r\n")[:MAX_DIFF_BYTES] + b"\n" for line in lines))
    text = f"--- a/{shown(name)}\n+++ b/{shown(name)}\n{body}"
    note = "(the rest of the diff is left out)\n"
    return clipped(text + note * is_long, MAX_DIFF_BYTES, f"\n{note}")


def _common_length(old: list[bytes], new: list[bytes]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))


def nearest_match(text: bytes, needle: bytes) -> str:
    """Why the needle isn't in the text, for whoever will try again. Lines end in newlines."""
    if b"\0" in text:
        return "The file is binary or UTF-16, and an edit matches UTF-8 text."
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
    for offset, line in enumerate(wanted[:MAX_COMPARED_LINES]):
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
