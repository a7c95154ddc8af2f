"""Splits git's patch into its files, in bounded memory, and finds the renamed ones."""

import codecs
import difflib
import re
from collections import Counter
from dataclasses import dataclass, replace

from agent_service.frontends.console.text import anchor
from workcell._server.masking import Masker

MAX_FILES = 3000
MAX_FILE_BYTES = 4 * 1024 * 1024
MAX_KEPT_BYTES = 32 * 1024 * 1024
HEADER_BYTES = 64 * 1024
# An edited file's rename is found by comparing each deleted file with each added one.
MAX_COMPARED_FILES = 20
MAX_COMPARED_LINES = 2000
MIN_LIKENESS = 0.5

SYMLINK = "120000"
_FILE_START = b"\ndiff --git "
_BODY_START = re.compile(rb"\n(?=@@ |GIT binary patch|Binary files )")


@dataclass(frozen=True)
class FileChange:
    path: str
    old_path: str
    old_mode: str
    """Empty if the file is new, as `new_mode` is if it was deleted."""
    new_mode: str
    old_blob: str
    new_blob: str
    is_binary: bool
    additions: int
    deletions: int
    hunks: str | None
    """None if they were too large to keep."""

    @property
    def anchor(self) -> str:
        """A file that becomes a link is in a patch twice, as deleted and as added."""
        return f"file-{anchor(self.path)}" + ("" if self.new_mode else "-deleted")

    @property
    def status(self) -> str:
        if self.old_path != self.path:
            return "renamed"
        return "added" if not self.old_mode else "modified" if self.new_mode else "deleted"

    def masked(self, masker: Masker) -> "FileChange":
        return replace(
            self,
            path=masker.text(self.path),
            old_path=masker.text(self.old_path),
            hunks=self.hunks and _masked_hunks(self.hunks, masker),
        )


def _masked_hunks(hunks: str, masker: Masker) -> str:
    """Without the lines' signs, which would break up a secret of several lines."""
    lines = hunks.split("\n")
    masked = masker.text("\n".join(line[1:] for line in lines), by_line=True).split("\n")
    return "\n".join(line[:1] + text for line, text in zip(lines, masked, strict=True))


class PatchReader:
    """Takes a patch in pieces, which may be cut anywhere."""

    def __init__(self) -> None:
        self.files_left_out = 0
        self._files: list[FileChange] = []
        self._room = MAX_KEPT_BYTES
        self._held = b"\n"
        self._kept = bytearray()
        self._size = self._additions = self._deletions = 0

    def feed(self, data: bytes) -> None:
        text = self._held + data
        # A line that may yet turn out to start a file waits for the next piece.
        cut = text.rfind(b"\n", -len(_FILE_START))
        text, self._held = (text, b"") if cut < 0 else (text[:cut], text[cut:])
        self._split(text)

    def finish(self) -> list[FileChange]:
        self._split(self._held.removesuffix(b"\n"))
        self._end_file()
        return _with_renames(self._files)

    def _split(self, text: bytes) -> None:
        for index, part in enumerate(text.split(_FILE_START)):
            if index:
                self._end_file()
            self._size += len(part)
            self._additions += part.count(b"\n+")
            self._deletions += part.count(b"\n-")
            self._kept += part[: MAX_FILE_BYTES - len(self._kept)]

    def _end_file(self) -> None:
        if self._kept and len(self._files) == MAX_FILES:
            self.files_left_out += 1
        elif self._kept:
            is_whole = self._size <= min(MAX_FILE_BYTES, self._room)
            kept = bytes(self._kept if is_whole else self._kept[:HEADER_BYTES])
            file = _file(kept, self._additions, self._deletions, is_whole)
            self._room -= len(file.hunks or "")
            self._files.append(file)
        self._kept.clear()
        self._size = self._additions = self._deletions = 0


def _file(section: bytes, plus_lines: int, minus_lines: int, is_whole: bool) -> FileChange:
    header, *rest = _BODY_START.split(section, maxsplit=1)
    body = b"".join(rest)
    names, _, fields = header.partition(b"\n")

    def field(pattern: str) -> str:
        found = re.search(f"^{pattern}".encode(), fields, re.MULTILINE)
        return found[1].decode() if found else ""

    mode, path = field(r"index \S+ (\d+)"), _path(names)
    has_hunks = body.startswith(b"@@")
    hunks = body.decode(errors="surrogateescape") if is_whole else None
    return FileChange(
        path=path,
        old_path=path,
        old_mode=field(r"(?:old|deleted file) mode (\d+)") or mode,
        new_mode=field(r"new (?:file )?mode (\d+)") or mode,
        old_blob=field(r"index (\w+)"),
        new_blob=field(r"index \w+\.\.(\w+)"),
        is_binary=bool(body) and not has_hunks,
        # The header has one line of each kind.
        additions=plus_lines - 1 if has_hunks else 0,
        deletions=minus_lines - 1 if has_hunks else 0,
        hunks=hunks if has_hunks else "",
    )


def _path(names: bytes) -> str:
    """From `a/PATH b/PATH`. Workcell's patches have no renames, so the halves name one path."""
    second = names[len(names) // 2 + 1 :]
    if second.startswith(b'"'):
        second = codecs.decode(second[1:-1], "unicode_escape").encode("latin-1")
    return second.removeprefix(b"b/").decode(errors="surrogateescape")


def _with_renames(files: list[FileChange]) -> list[FileChange]:
    """Joins a deleted and an added file that are the same, or mostly so. Empty ones say nothing."""
    candidates = [file for file in files if file.is_binary or file.additions or file.deletions]
    deleted = {file.old_blob: file for file in candidates if file.status == "deleted"}
    renamed: dict[str, FileChange] = {}
    added = []
    for file in (file for file in candidates if file.status == "added"):
        if (old := deleted.get(file.new_blob)) and _may_be_renamed(old, file):
            renamed[file.anchor] = _renamed(deleted.pop(file.new_blob), file, [])
        else:
            added.append(file)
    olds = {old: _lines(old) for old in list(deleted.values())[:MAX_COMPARED_FILES]}
    for file in added[:MAX_COMPARED_FILES] if olds else []:
        lines = _lines(file)
        likeness = {o: _likeness(olds[o], lines) for o in olds if _may_be_renamed(o, file)}
        if max(likeness.values(), default=0) >= MIN_LIKENESS:
            old = max(likeness, key=likeness.__getitem__)
            diff = list(difflib.unified_diff(olds.pop(old), lines, lineterm=""))[2:]
            renamed[file.anchor] = _renamed(old, file, diff)
    gone = {file.old_path for file in renamed.values()}
    kept = (file for file in files if not (file.status == "deleted" and file.path in gone))
    return [renamed.get(file.anchor, file) for file in kept]


def _may_be_renamed(old: FileChange, new: FileChange) -> bool:
    return old.path != new.path and (old.old_mode == SYMLINK) == (new.new_mode == SYMLINK)


def _renamed(old: FileChange, new: FileChange, diff: list[str]) -> FileChange:
    return replace(
        new,
        old_path=old.path,
        old_mode=old.old_mode,
        old_blob=old.old_blob,
        additions=sum(line.startswith("+") for line in diff),
        deletions=sum(line.startswith("-") for line in diff),
        hunks="\n".join(diff),
    )


def _lines(file: FileChange) -> list[str]:
    """Of an added or a deleted file. The last one keeps git's note of a missing newline."""
    if not file.hunks or file.additions + file.deletions > MAX_COMPARED_LINES:
        return []
    return re.split(r"\n[+-]", file.hunks)[1:]


def _likeness(old: list[str], new: list[str]) -> float:
    shared = Counter(old) & Counter(new)
    size = max(sum(map(len, old)), sum(map(len, new)), 1)
    return sum(len(line) * count for line, count in shared.items()) / size
