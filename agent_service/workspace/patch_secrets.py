"""What a patch does with secrets: whether it shows one, or puts a mask in place of one."""

import base64
import re
import zlib
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from workcell._server.masking import MASK, Masker

MAX_INFLATED_BYTES = 1024 * 1024

_SECTION = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_BINARY_HUNK = re.compile(rb"^(?:literal|delta) \d+\n((?:[A-Za-z][!-~]+\n)+)", re.MULTILINE)


def shows_secret(diff: bytes, masker: Masker) -> bool:
    texts = (diff, *_binary_hunks(diff))
    return any(masker.spans(text.decode(errors="replace")) for text in texts)


def adds_mask(diff: bytes) -> bool:
    if MASK.encode() not in diff and b"\nGIT binary patch\n" not in diff:
        return False
    return any(each.added.count(MASK) > each.removed.count(MASK) for each in _changes(diff))


class LostSecrets:
    """Reads a patch, some files at a time, for secrets that leave it and come back nowhere."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._added: Counter[str] = Counter()
        self._removed: dict[str, Counter[str]] = {}

    def read(self, diff: bytes) -> None:
        for change in _changes(diff):
            self._added += _secrets_in(change.added, self._masker)
            if removed := _secrets_in(change.removed, self._masker):
                self._removed[change.path] = self._removed.get(change.path, Counter()) + removed

    def paths(self) -> list[str]:
        lost = sum(self._removed.values(), Counter()) - self._added
        return [path for path, secrets in self._removed.items() if secrets & lost]


def _changes(diff: bytes) -> list["_Change"]:
    return [_Change.of(section) for section in _SECTION.split(diff) if section]


def _secrets_in(text: str, masker: Masker) -> Counter[str]:
    return Counter(word for start, end in masker.spans(text) for word in text[start:end].split())


class _Change(NamedTuple):
    path: str
    added: str
    removed: str

    @classmethod
    def of(cls, section: bytes) -> "_Change":
        names = section.partition(b"\n")[0].removeprefix(b"diff --git ").decode(errors="replace")
        lines = section.partition(b"\n@@")[2].split(b"\n")
        sides = _binary_hunks(section) or [
            b"\n".join(line[1:] for line in lines if line.startswith(sign)) for sign in (b"+", b"-")
        ]
        added, removed, *_ = (s.replace(b"\0", b"").decode(errors="replace") for s in [*sides, b""])
        return cls(names[: len(names) // 2].strip('"').removeprefix("a/"), added, removed)


def _binary_hunks(diff: bytes) -> list[bytes]:
    """Git takes UTF-16 for binary, and writes it deflated, in base 85 after a letter of length."""
    contents, room = [], MAX_INFLATED_BYTES
    for hunk in _BINARY_HUNK.findall(diff):
        with suppress(ValueError, zlib.error):
            deflated = b"".join(base64.b85decode(line[1:]) for line in hunk.split())
            contents.append(zlib.decompressobj().decompress(deflated, max(room, 1)))
            room -= len(contents[-1])
    return contents
