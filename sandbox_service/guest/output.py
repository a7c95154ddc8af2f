"""A command's output, kept so that any caller can read it from any offset."""

from __future__ import annotations

import io
import os
from array import array
from bisect import bisect_right

from . import frames
from .layout import STATE

_MAX_IN_MEMORY_BYTES = 32 * 1024
# The tail waits in memory until the command ends, since only then is it known to be the tail.
_MAX_TAIL_BYTES = 1024 * 1024
_MAX_CONTINUATION_BYTES = 3


def _continues_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80


class Output:
    """Stdout and stderr in one sequence. Over the cap, the middle is cut out between characters."""

    def __init__(self, cap: int, folder: str = STATE) -> None:
        self.size = 0
        self.dropped = 0
        self._cap = cap
        self._folder = folder
        self._head_room = cap - min(cap // 2, _MAX_TAIL_BYTES)
        self._memory = bytearray()
        self._file: io.FileIO | None = None  # Holds what follows `_memory`.
        self._switches = array("I")  # The offsets at which stdout turns to stderr, or back.
        self._tail = bytearray()
        self._tail_kinds = bytearray()  # The frame kind of each byte of the tail.

    @property
    def memory_bytes(self) -> int:
        return len(self._memory) + len(self._switches) * self._switches.itemsize

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None

    def append(self, kind: int, data: bytes) -> None:
        cut = min(len(data), self._head_room)
        self._head_room -= cut
        for _ in range(_MAX_CONTINUATION_BYTES):
            if 0 < cut < len(data) and _continues_character(data[cut]):
                cut -= 1
        self._keep(kind, data[:cut])
        if rest := data[cut:]:
            self._tail += rest
            self._tail_kinds += bytes([kind]) * len(rest)
            self._drop(self.size + len(self._tail) - self._cap)
            self._drop(len(self._tail) - _MAX_TAIL_BYTES - _MAX_CONTINUATION_BYTES)

    def close(self) -> None:
        for _ in range(_MAX_CONTINUATION_BYTES):
            if self.dropped and self._tail and _continues_character(self._tail[0]):
                self._drop(1)
        tail, kinds, at = self._tail, self._tail_kinds, 0
        self._tail, self._tail_kinds = bytearray(), bytearray()
        while at < len(tail):
            switch = kinds.find(frames.DATA + frames.STDERR - kinds[at], at)
            end = len(tail) if switch < 0 else switch
            self._keep(kinds[at], bytes(tail[at:end]))
            at = end

    def read(self, offset: int) -> tuple[int, bytes]:
        """A frame's kind and payload, for an offset below `size`."""
        run = bisect_right(self._switches, offset)
        end = self._switches[run] if run < len(self._switches) else self.size
        length = min(end - offset, frames.MAX_PAYLOAD_BYTES)
        kind = frames.STDERR if run % 2 else frames.DATA
        if self._file and offset >= len(self._memory):
            return kind, os.pread(self._file.fileno(), length, offset - len(self._memory))
        return kind, bytes(self._memory[offset : offset + length])

    def _drop(self, count: int) -> None:
        if count > 0:
            self.dropped += count
            del self._tail[:count], self._tail_kinds[:count]

    def _keep(self, kind: int, data: bytes) -> None:
        if not data:
            return
        if (kind == frames.STDERR) != len(self._switches) % 2:
            self._switches.append(self.size)
        if not self._file and self.size + len(data) <= _MAX_IN_MEMORY_BYTES:
            self._memory += data
            self.size += len(data)
            return
        try:
            self._file = self._file or unnamed_file(self._folder)
            kept = self._file.write(data)
        except OSError:  # The host's disk is full.
            kept = 0
        self.size += kept
        self.dropped += len(data) - kept


def unnamed_file(folder: str = STATE) -> io.FileIO:
    path = f"{folder}/spool-{os.urandom(8).hex()}"
    file = io.FileIO(path, "x+")
    os.unlink(path)
    return file
