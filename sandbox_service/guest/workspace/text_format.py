"""A file's encoding, byte-order mark and line ends, which a change to its text must keep.

Only a byte-order mark names an encoding. Any other file that is not UTF-8 takes ASCII alone, since
a wrong guess between cp1252, cp1251 and Shift JIS would store damage.
"""

import codecs
import re
from collections import Counter, defaultdict, deque

from ..frames import RpcError
from .context import shown

# UTF-32's little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = ("UTF-32LE", "UTF-32BE", "UTF-16LE", "UTF-16BE")
_DECLARATION = re.compile(
    rb"""(?i)(?:(?:#.*\n)?#.*?coding[:=][ \t]*|<\?xml[^>]*?encoding=["'])([\w.-]+)"""
)
_DECLARATION_BYTES = 512
_ENDING_NAMES = {b"\r\n": "CRLF", b"\r": "CR"}


class Text:
    """A file's content, as UTF-8 if it was UTF-16 or UTF-32, and otherwise as it is."""

    def __init__(self, stored: bytes, path: str, *, is_whole: bool = True) -> None:
        self.content = stored
        self._path, self._is_whole = path, is_whole
        self._wide = next((e for e in _WIDE_ENCODINGS if stored.startswith("\ufeff".encode(e))), "")
        if self._wide:
            try:
                self.content = self._decoded(self._wide).encode()
            except UnicodeDecodeError as error:
                cause = f"starts as {self._wide}, but is damaged at byte {error.start}"
                raise self._refusal(cause, "Change it with a command.") from None

    def stored(self, content: bytes) -> bytes:
        return content.decode().encode(self._wide) if self._wide else content

    def require_storable(self, characters: set[str], result: bytes) -> None:
        """Refuses characters that would leave the file in two encodings, or in the wrong one."""
        if not (foreign := sorted(each for each in characters if not each.isascii())):
            return
        if self.content.startswith(codecs.BOM_UTF8):
            return
        if self.content.isascii():
            declared = _DECLARATION.match(result[:_DECLARATION_BYTES])
            if not declared or re.match(rb"(?i)utf[-_]?8", declared[1]):
                return
            cause = f"declares the encoding {shown(declared[1])}"
        elif not (cause := self._why_not_utf8()):
            return
        raise self._refusal(
            f"{cause}, so {foreign[0]!r} can't be matched or stored in it",
            "Use only ASCII in the change, or convert with a command such as iconv, and back.",
        )

    def rewritten(self, new: bytes) -> tuple[bytes, str]:
        """What to store for a whole new text, and a description of the format that it keeps."""
        if b"\0" in self.content and not self._wide:
            return new, ""
        try:
            self.require_storable(set(new.decode()), new)
        except UnicodeDecodeError:
            raise RpcError("INVALID_ARGUMENT", "BAD_TEXT", "keep_format takes UTF-8.") from None
        kept = [self._wide] if self._wide else []
        if self.content.startswith(codecs.BOM_UTF8):
            new = codecs.BOM_UTF8 + new.removeprefix(codecs.BOM_UTF8)
            kept.append("byte-order mark")
        if b"\r" in self.content and b"\r\n" not in new:  # a CRLF that was typed is meant
            new, endings = _with_endings_of(self.content, new)
            kept += [f"{name} line ends" for end, name in _ENDING_NAMES.items() if end in endings]
        return self.stored(new), ", ".join(kept)

    def _decoded(self, encoding: str) -> str:
        return codecs.getincrementaldecoder(encoding)().decode(self.content, self._is_whole)

    def _why_not_utf8(self) -> str:
        try:
            self._decoded("utf-8")
        except UnicodeDecodeError as error:
            line = self.content.count(b"\n", 0, error.start) + 1
            return f"is not UTF-8 (line {line} has the byte 0x{self.content[error.start]:02X})"
        return ""

    def _refusal(self, cause: str, cure: str) -> RpcError:
        message = f"{self._path} {cause}. Nothing was changed. {cure}"
        return RpcError("FAILED_PRECONDITION", "FILE_ENCODING", message)


def _with_endings_of(old: bytes, new: bytes) -> tuple[bytes, set[bytes]]:
    """A line that stays keeps its ending, and a new one gets the commonest."""
    crlf = old.count(b"\r\n")
    counts = Counter({b"\n": old.count(b"\n") - crlf, b"\r\n": crlf})
    usual = counts.most_common(1)[0][0] if counts.total() else b"\r"
    if not all(counts.values()):
        return new.replace(b"\n", usual), {usual}
    known: defaultdict[bytes, deque[bytes]] = defaultdict(deque)
    for line in old.split(b"\n")[:-1]:
        known[line.removesuffix(b"\r")].append(b"\r\n" if line.endswith(b"\r") else b"\n")
    *lines, last = new.split(b"\n")
    ended = (line + (known[line].popleft() if known.get(line) else usual) for line in lines)
    return b"".join([*ended, last]), set(counts)
