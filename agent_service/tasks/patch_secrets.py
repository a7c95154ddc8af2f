"""What a patch does with secrets: whether it shows one, or puts a mask in place of one."""

import base64
import re
import zlib
from collections import Counter
from contextlib import suppress

from workcell.masking import MASK, Masker

MAX_INFLATED_BYTES = 1024 * 1024

_SECTION = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_BINARY_HUNK = re.compile(rb"^(?:literal|delta) \d+\n((?:[A-Za-z][!-~]+\n)+)", re.MULTILINE)


def shows_secret(diff: bytes, masker: Masker) -> bool:
    texts = (diff, *_binary_hunks(diff))
    return any(masker.spans(text.decode(errors="replace")) for text in texts)


def overwrites_secret(diff: bytes, masker: Masker) -> bool:
    """Whether a secret is gone, and a mask has appeared: in its file, or one it was moved to."""
    if MASK.encode() not in diff and b"\nGIT binary patch\n" not in diff:
        return False
    removed, added = (text.replace("\0", "") for text in _sides(diff))
    if added.count(MASK) <= removed.count(MASK):
        return False
    return bool(_secret_lines(removed, masker) - _secret_lines(added, masker))


def _secret_lines(text: str, masker: Masker) -> Counter[str]:
    return Counter(word for start, end in masker.spans(text) for word in text[start:end].split())


def _sides(diff: bytes) -> tuple[str, str]:
    """What the patch removes, and what it adds."""
    sides: dict[bytes, list[bytes]] = {b"-": [], b"+": []}
    for section in _SECTION.split(diff):
        for sign, content in zip((b"+", b"-"), _binary_hunks(section), strict=False):
            sides[sign].append(content)
        for line in section.partition(b"\n@@")[2].split(b"\n"):
            if line[:1] in sides:
                sides[line[:1]].append(line[1:])
    removed, added = (b"\n".join(lines).decode(errors="replace") for lines in sides.values())
    return removed, added


def _binary_hunks(diff: bytes) -> list[bytes]:
    """Git takes UTF-16 for binary, and writes it deflated, in base 85 after a letter of length."""
    contents, room = [], MAX_INFLATED_BYTES
    for hunk in _BINARY_HUNK.findall(diff):
        with suppress(ValueError, zlib.error):
            deflated = b"".join(base64.b85decode(line[1:]) for line in hunk.split())
            contents.append(zlib.decompressobj().decompress(deflated, max(room, 1)))
            room -= len(contents[-1])
    return contents
