"""A unified diff's hunks as numbered, coloured lines, with the changed words marked."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice, takewhile

from markupsafe import Markup

from agent_service.frontends.console.task.highlight import Highlighter, Spans, language_of, to_html
from agent_service.frontends.console.text import literal

MAX_LINE_CHARS = 2000

_HUNK = re.compile(r"@@ -(\d{1,10})(?:,\d+)? \+(\d{1,10})(?:,\d+)? @@")
_WORDS = re.compile(r"\w+|\W")
_KINDS = {"+": "added", "-": "removed", " ": "same"}


@dataclass
class Line:
    kind: str
    """`added`, `removed` or `same`; `hunk` for a header, and `note` for any other remark."""
    text: str
    old: int | None = None
    new: int | None = None
    cut_chars: int = 0
    html: Markup = field(default_factory=Markup)


@dataclass(frozen=True)
class Diff:
    runs: list[list[Line]]
    """Removed lines share a run with those that replace them, so that they can stand abreast."""
    next_start: int | None
    """Where the lines that did not fit begin."""


def parse(diff: str) -> Iterator[Line]:
    """Of one file. Its header is skipped, and any other stray line is a note."""
    old = new = -1
    for text in diff.removesuffix("\n").split("\n"):
        if header := _HUNK.match(text):
            old, new = int(header[1]), int(header[2])
            yield Line("hunk", text)
        elif old < 0:
            continue
        elif kind := _KINDS.get(text[:1]):
            line = Line(kind, text[1:])
            if kind != "added":
                line.old, old = old, old + 1
            if kind != "removed":
                line.new, new = new, new + 1
            yield line
        else:
            yield Line("note", text.removeprefix("\\ "))


def is_crlf(diff: str) -> bool:
    """Whether every line of the file that the diff shows ends in CRLF."""
    ended_in_lf = re.search(r"^[-+ ](?:.*[^\r\n])?$(?!\n\\ )", diff, re.MULTILINE)
    return "\r" in diff and not ended_in_lf


def render(
    diff: str, path: str, highlighter: Highlighter, start: int = 0, count: int | None = None
) -> Diff:
    """With no `count`, nothing is left out, not even of a long line."""
    lines = list(islice(parse(diff), start, None if count is None else start + count + 1))
    has_more = count is not None and len(lines) > count
    lines, crlf = lines[:count], is_crlf(diff)
    for line in lines:
        line.text = line.text.removesuffix("\r") if crlf else line.text
        if count is not None and len(line.text) > MAX_LINE_CHARS:
            line.text, line.cut_chars = line.text[:MAX_LINE_CHARS], len(line.text) - MAX_LINE_CHARS
    runs = []
    for is_header, group in groupby(lines, lambda line: line.kind == "hunk"):
        hunk = list(group)
        spans = {} if is_header else _coloured(hunk, language_of(path), highlighter)
        for run in _runs(hunk):
            _mark_changed_words(run, spans)
            for line in run:
                line.html = to_html(spans[id(line)]) if id(line) in spans else literal(line.text)
            runs.append(run)
    return Diff(runs, start + len(lines) if has_more else None)


def as_added(content: str) -> str:
    """The diff that makes a file with this content."""
    lines = content.removesuffix("\n").split("\n") if content else []
    return "\n+".join([f"@@ -0,0 +1,{len(lines)} @@", *lines])


def _runs(hunk: list[Line]) -> Iterator[list[Line]]:
    for _, run in groupby(hunk, lambda line: line.kind in ("same", "hunk")):
        yield list(run)


def _coloured(hunk: list[Line], language: str, highlighter: Highlighter) -> dict[int, Spans]:
    """Each side is lexed by itself, since the two mixed are not a program."""
    spans: dict[int, Spans] = {}
    for changed in ("removed", "added"):
        side = [line for line in hunk if line.kind in (changed, "same")]
        if changed == "added" or any(line.kind == changed for line in side):
            texts = [line.text for line in side]
            is_excerpt = not any(1 in (line.old, line.new) for line in side[:1])
            coloured = highlighter.lines(texts, language, is_excerpt=is_excerpt)
            spans |= dict(zip(map(id, side), coloured, strict=True))
    return spans


def _mark_changed_words(run: list[Line], spans: dict[int, Spans]) -> None:
    removed, added = ([line for line in run if line.kind == kind] for kind in ("removed", "added"))
    if len(removed) != len(added):
        return
    for old, new in zip(removed, added, strict=True):
        old_words, new_words = _WORDS.findall(old.text), _WORDS.findall(new.text)
        head = _shared_start(old_words, new_words)
        tail = _shared_start(old_words[len(head) :][::-1], new_words[len(head) :][::-1])
        if "".join([*head, *tail]).strip():  # or the whole line is new, which its colour says
            before, after = len("".join(head)), len("".join(tail))
            for line in (old, new):
                spans[id(line)] = _marked(spans[id(line)], before, len(line.text) - after)


def _shared_start(old: list[str], new: list[str]) -> list[str]:
    pairs = zip(old, new, strict=False)
    return [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _marked(spans: Spans, start: int, end: int) -> Spans:
    marked, at = [], 0
    for style, text in spans:
        first, last = max(start - at, 0), max(end - at, 0)
        pieces = [(style, text[:first]), (f"{style} word", text[first:last]), (style, text[last:])]
        marked += [piece for piece in pieces if piece[1]]
        at += len(text)
    return marked
