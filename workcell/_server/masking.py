"""Keeps secret values out of text that is shown, stored or sent on."""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

from workcell._server import secret_forms
from workcell._server.offloading import offload, time_sliced
from workcell._server.secret_index import SecretIndex, Span

MASK = "[secret]"
CONTEXT_CHARS = 32
MAX_CHARS_OF_COLOUR = 32

# What takes no room on a screen: colour codes, and the NULs between the letters of UTF-16.
_INVISIBLE = re.compile(r"(?:\x1b\[[0-9;:]{0,40}[mK]|\x1b\(B|\0)++")
_UNFINISHED_CODE = re.compile(r"\x1b(?:\[[0-9;:]{0,40}|\()?\Z")
_WORD = re.compile(r"[A-Za-z]{1,15}|.{1,7}")
_WELL_KNOWN_KEYS = re.compile(
    r"\b(?:sk-[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}"
    r"|(?:AKIA|ASIA)[0-9A-Z]{16}|AIza[\w-]{35}|hf_\w{30,}|npm_\w{30,}|vck_\w{20,}"
    r"|wct_[\w-]{43})"
    r"|(?<=Bearer )[\w.~+/=-]{16,}|(?<=://)[^\s/:@]+:[^\s/@]+(?=@)"
)


def mask_well_known_keys(text: str) -> str:
    return _WELL_KNOWN_KEYS.sub(MASK, text)


class Masker:
    """Finds each secret in every form of `secret_forms`, also if cut short or split by colours."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = {
            part for secret in time_sliced(secrets) for part in secret_forms.parts(secret)
        }

    async def including(self, secrets: Collection[str]) -> "Masker":
        """Indexes them at once, in a thread, since one private key takes tens of milliseconds."""
        return await offload(self._including, secrets) if secrets else self

    def _including(self, secrets: Collection[str]) -> "Masker":
        wider = Masker(secrets)
        wider.secrets |= self.secrets
        wider.spans(MASK)
        return wider

    def without_words(self) -> "Masker":
        """Masking a key such as `none` or `ollama` would damage the code that a model writes."""
        narrower = Masker()
        narrower.secrets = {secret for secret in self.secrets if not _WORD.fullmatch(secret)}
        return narrower

    def text(self, text: str, *, by_line: bool = False) -> str:
        """`by_line` gives each line of a secret a mask of its own, so that line numbers hold."""
        return _replaced(text, self.spans(text), by_line)

    def json(self, value: Any) -> Any:
        """Gives the value itself if it holds no secret, which one search can nearly always tell."""
        if not self.secrets:
            return value
        text = _valid("\n".join(_strings_in(value)))
        is_clean = not _INVISIBLE.search(text) and not self._index.may_find(text)
        return value if is_clean else self._masked_json(value)

    def _masked_json(self, value: Any) -> Any:
        match value:
            case str():
                return self.text(value)
            case dict():
                return {self._masked_json(k): self._masked_json(item) for k, item in value.items()}
            case list():
                return [self._masked_json(item) for item in value]
        return value

    def pieces(self, pieces: list[str]) -> list[str]:
        """Masks their concatenation, and puts each mask in the piece where its secret starts."""
        text = "".join(pieces)
        spans, masked, done, end = deque(self.spans(text)), [], 0, 0
        for piece in pieces:
            end += len(piece)
            shown = []
            while spans and spans[0][0] < end:
                start, after = spans.popleft()
                shown += [text[done:start], MASK]
                done = after
            masked.append("".join([*shown, text[done:end]]))
            done = max(done, end)
        return masked

    def spans(self, text: str) -> list[Span]:
        """Where the secrets are, in order. Those that overlap are one."""
        if not (self.secrets and text):
            return []
        text = _valid(text)
        found = list(self._index.find(text))
        if "\x1b" in text or "\0" in text:
            visible = _VisibleText(text)
            found += [
                (visible.offset(start), visible.offset(end - 1) + 1)
                for start, end in self._index.find(visible.text)
            ]
        spans: list[Span] = []
        for start, end in sorted(found):
            if spans and start < spans[-1][1]:
                spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            elif not start or text[start - 1 : end + 1] != MASK:  # masking twice changes nothing
                spans.append((start, end))
        return spans

    def unfinished(self, text: str) -> int:
        """Where the end of `text` starts that what follows could make part of a secret."""
        if not self.secrets:
            return len(text)
        visible = _VisibleText(_UNFINISHED_CODE.sub("", _valid(text)))
        return visible.offset(self._index.unfinished(visible.text))

    @property
    def max_pending(self) -> int:
        """Room for the longest form, with colour codes round each of its characters."""
        return self._index.most_awaited * MAX_CHARS_OF_COLOUR

    @cached_property
    def _index(self) -> SecretIndex:
        return SecretIndex(sorted(map(_valid, self.secrets), key=len))


class StreamMasker:
    """Masks text that comes in pieces, by holding back an end that could start a secret."""

    def __init__(self, masker: Masker, *, by_line: bool = False) -> None:
        self._masker = masker
        self._by_line = by_line
        self._context = self._pending = ""

    def feed(self, piece: str) -> str:
        text = self._context + self._pending + piece
        return self._release(text, self._masker.unfinished(text))

    def flush(self) -> str:
        text = self._context + self._pending
        rest = self._release(text, len(text))
        self._context = ""
        return rest

    def _release(self, text: str, cut: int) -> str:
        done, spans = len(self._context), self._masker.spans(text)
        earliest = max(done, len(text) - self._masker.max_pending)
        cut = max(cut, earliest)
        for start, end in spans:
            if start < cut < end:
                cut = max(start, done) if max(start, done) >= earliest else end
        due = [(max(start - done, 0), end - done) for start, end in spans if done < end <= cut]
        self._context, self._pending = text[max(cut - CONTEXT_CHARS, 0) : cut], text[cut:]
        return _replaced(text[done:cut], due, self._by_line)


class _VisibleText:
    """A text as it looks on a screen, and the way back to offsets in the original."""

    def __init__(self, original: str) -> None:
        self.text = _INVISIBLE.sub("", original)
        self._original = original

    def offset(self, index: int) -> int:
        offsets, skipped = self._gaps
        return index + skipped[bisect_right(offsets, index)]

    @cached_property
    def _gaps(self) -> tuple[list[int], list[int]]:
        offsets, skipped = [], [0]
        for gap in _INVISIBLE.finditer(self._original):
            offsets.append(gap.start() - skipped[-1])
            skipped.append(skipped[-1] + len(gap[0]))
        return offsets, skipped


def _strings_in(value: Any) -> Iterator[str]:
    left = [value]
    while left:
        each = left.pop()
        if isinstance(each, str):
            yield each
        elif isinstance(each, dict):
            left += [*each, *each.values()]
        elif isinstance(each, list):
            left += each


def _valid(text: str) -> str:
    """Of the same length, and without the half surrogate pairs that the search refuses."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _replaced(text: str, spans: Iterable[Span], by_line: bool) -> str:
    pieces, done = [], 0
    for start, end in spans:
        pieces += [
            text[done:start],
            re.sub(r"\S(?:.*\S)?", MASK, text[start:end]) if by_line else MASK,
        ]
        done = end
    return "".join([*pieces, text[done:]])
