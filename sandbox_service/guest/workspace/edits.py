"""Replaces text in a file, and shows what changed or what nearly matched.

Line endings match loosely, and no other byte is touched.
"""

import json
import re
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from ..frames import RpcError
from ..layout import WORKSPACE
from .context import Context, Json, clipped, lock, resolve, shown
from .files import MAX_TEXT_BYTES, open_regular, replacing, require_writable
from .text_format import Text

if TYPE_CHECKING:
    from workcell.sandbox import v1 as pb

MAX_REPLACEMENTS = 100_000
MAX_LISTED_LINES = 20
NEARBY_BYTES = 4096  # how far to look for the ending of an edited line

_LINE_BREAK = re.compile(rb"(\r\n|\n|\r)")
CONTEXT_LINES = 3
WINDOW_LINES = 200
MAX_DIFF_BYTES = 8 * 1024
# The excerpt goes into an error's message, which is cut at 1,500 bytes.
MAX_EXCERPT_BYTES = 1000
MAX_LINE_BYTES = 200
MAX_VOTES_A_LINE = 100  # a line as common as `}` says little about the place
MIN_LIKENESS = 0.5
SEARCH_SECONDS = 0.5


def edit_file(request: "pb.EditFileRequest", context: Context) -> Json:
    """The source is a JSON list of [old, new, replace_all]."""
    edits = json.load(context.source)
    path, real = request.path, resolve(request.path)
    with lock("edits"):  # two edits of one file must not both start from its old content
        with open_regular(real) as file:
            stored = file.read(MAX_TEXT_BYTES + 1)
        require_writable(real)
        _require_editable(len(stored), path)
        text = Text(stored, path)
        content, replacements = text.content, 0
        for number, (old, new, replace_all) in enumerate(edits, 1):
            try:
                content, count = _replace(content, old.encode(), new.encode(), replace_all, path)
            except RpcError as error:
                if error.reason == "NO_MATCH":  # the likelier cause, where it applies
                    text.require_storable(set(old), content)
                if len(edits) > 1:
                    which = f"Edit {number} of {len(edits)} failed, so none was made"
                    raise RpcError(error.code, error.reason, f"{which}: {error}") from None
                raise
            replacements += count
        # A character that matched is in the file as UTF-8 already.
        text.require_storable({c for old, new, _ in edits for c in set(new) - set(old)}, content)
        if not request.dry_run:
            with replacing(real) as draft:
                draft.write(text.stored(content))
    name = real.removeprefix(f"{WORKSPACE}/")
    return {"replacements": replacements, "diff": unified_diff(name, text.content, content)}


def _replace(
    content: bytes, old: bytes, new: bytes, replace_all: bool, path: str
) -> tuple[bytes, int]:
    if old == new:
        raise RpcError("INVALID_ARGUMENT", "BAD_EDIT", "old_string and new_string are the same.")
    if not old and content:
        message = "old_string is empty. To insert text, replace a line next to it with both."
        raise RpcError("INVALID_ARGUMENT", "BAD_EDIT", message)
    if not old:
        return new, 1
    text, needle = _with_newlines(content), _with_newlines(old)
    starts = _find(text, needle, replace_all, path)
    _require_editable(len(content) + len(starts) * (len(new) - len(old)), path)

    # Where `text` has a newline that stands for two bytes.
    pairs = [found.start() - index for index, found in enumerate(re.finditer(b"\r\n", content))]
    usual = _next_ending(content, 0, len(content)) or b"\r" * (b"\r" in content)
    pieces, done = [], 0
    for start in starts:
        begin, end = (at + bisect_left(pairs, at) for at in (start, start + len(needle)))
        ending = _next_ending(content, end - 1, end + NEARBY_BYTES) or usual
        pieces += [content[done:begin], _with_endings_of(content[begin:end], new, ending)]
        done = end
    return b"".join([*pieces, content[done:]]), len(starts)


def _find(text: bytes, needle: bytes, replace_all: bool, path: str) -> list[int]:
    # Matches that overlap are ambiguous too, but only those that don't can all be replaced.
    step, most = (len(needle), MAX_REPLACEMENTS) if replace_all else (1, MAX_LISTED_LINES)
    starts: list[int] = []
    while (
        len(starts) <= most and (at := text.find(needle, starts[-1] + step if starts else 0)) >= 0
    ):
        starts.append(at)
    if not starts:
        message = f"old_string was not found in {path}. {nearest_match(text, needle)}"
        raise RpcError("FAILED_PRECONDITION", "NO_MATCH", message)
    if replace_all and len(starts) > most:
        message = f"old_string matches more than {most:,} places. Use a command such as sed."
        raise RpcError("INVALID_ARGUMENT", "BAD_EDIT", message)
    if len(starts) > 1 and not replace_all:
        count = f"more than {most}" if len(starts) > most else len(starts)
        lines = ", ".join(map(str, sorted({line_number(text, at) for at in starts[:most]})))
        raise RpcError(
            "FAILED_PRECONDITION",
            "AMBIGUOUS_MATCH",
            f"old_string matches {count} places in {path}, at lines {lines}. "
            "Add the text around it to pick one, or set replace_all.",
        )
    return starts


def _with_newlines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _next_ending(content: bytes, start: int, end: int) -> bytes:
    if (found := content.find(b"\n", start, end)) < 0:
        return b""
    return b"\r\n" if content.endswith(b"\r", 0, found) else b"\n"


def _with_endings_of(matched: bytes, new: bytes, usual: bytes) -> bytes:
    """Lines that stay keep their own endings, even in a file that mixes them."""
    old_parts, parts = _LINE_BREAK.split(matched), _LINE_BREAK.split(new)  # text, break, … text
    most = min(len(old_parts), len(parts)) // 2
    same_head = next((n for n in range(most) if old_parts[2 * n] != parts[2 * n]), most)
    for index in range(1, len(parts), 2):
        from_end = index - len(parts)
        if parts[index] == b"\r":  # no way to type a line break, so it is meant as it stands
            continue
        if index < 2 * same_head:
            parts[index] = old_parts[index]
        elif -from_end < len(old_parts) and parts[from_end - 1] == old_parts[from_end - 1]:
            parts[index] = old_parts[from_end]
        elif len(parts) == len(old_parts):
            parts[index] = old_parts[index]
        else:
            parts[index] = usual or parts[index]
    return b"".join(parts)


def _require_editable(size: int, path: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise RpcError(
            "FAILED_PRECONDITION",
            "FILE_TOO_LARGE",
            f"An edit takes files of up to {MAX_TEXT_BYTES >> 20} MiB, before and after, and "
            f"{path} is larger. Use a command such as sed.",
        )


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
