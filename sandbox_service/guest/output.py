"""A command's output, kept so that any caller can read it from any offset."""

import io
import os
from array import array
from bisect import bisect_right

from . import frames
from .layout import STATE

_MAX_IN_MEMORY_BYTES = 32 * 1024
# The tail waits in memory until the command ends or a reader makes room: till then it may be cut.
_MAX_TAIL_BYTES = 1024 * 1024
_MAX_CONTINUATION_BYTES = 3


def _continues_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80


class OutputLog:
    """Stdout and stderr in one sequence. Over the cap, the middle is cut out between characters.

    In an endless one the cap counts only what no reader has had, and the file is a ring that also
    holds as much again of what was read, for a reader that has to reconnect.
    """

    def __init__(self, cap: int, folder: str = STATE, *, is_endless: bool = False) -> None:
        self.size = 0
        self.dropped = 0
        self._is_endless = is_endless
        self._delivered = 0
        self._ring_bytes = 2 * cap
        self._is_tail_cut = False
        self._cap = cap
        self._folder = folder
        self._head_room = cap - min(cap // 2, _MAX_TAIL_BYTES)
        self._memory = bytearray()
        self._file: io.FileIO | None = None  # Holds what follows `_memory`.
        self._switches = array("Q")  # The offsets at which stdout turns to stderr, or back.
        self._tail = bytearray()
        self._tail_kinds = bytearray()  # The frame kind of each byte of the tail.

    @property
    def memory_bytes(self) -> int:
        return len(self._memory) + len(self._switches) * self._switches.itemsize

    @property
    def disk_bytes(self) -> int:
        return min(self.size - len(self._memory), self._ring_bytes)

    @property
    def start(self) -> int:
        """The lowest offset that can still be read."""
        has_wrapped = self.size - len(self._memory) > self._ring_bytes
        return self.size - self._ring_bytes if has_wrapped else 0

    @property
    def awaits_reader(self) -> bool:
        """Whether more would soon be cut, which a reader can prevent by catching up."""
        return self._is_endless and bool(self._tail)

    def note_delivered(self, offset: int) -> bool:
        """Whether that made room."""
        if not self._is_endless or not self._delivered < offset <= self.size:
            return False
        self._head_room += offset - self._delivered
        self._delivered = offset
        if self._head_room >= len(self._tail):
            self._head_room -= len(self._tail)
            self.keep_tail()
        return True

    def append(self, kind: int, data: bytes) -> None:
        cut = 0 if self._tail else min(len(data), self._head_room)
        self._head_room -= cut
        for _ in range(_MAX_CONTINUATION_BYTES):
            if 0 < cut < len(data) and _continues_character(data[cut]):
                cut -= 1
        self._keep(kind, data[:cut])
        if rest := data[cut:]:
            self._tail += rest
            self._tail_kinds += bytes([kind]) * len(rest)
            self._drop(self.size - self._delivered + len(self._tail) - self._cap)
            self._drop(len(self._tail) - _MAX_TAIL_BYTES - _MAX_CONTINUATION_BYTES)

    def keep_tail(self) -> None:
        for _ in range(_MAX_CONTINUATION_BYTES):
            if self._is_tail_cut and self._tail and _continues_character(self._tail[0]):
                self._drop(1)
        self._is_tail_cut = False
        tail, kinds, at = self._tail, self._tail_kinds, 0
        self._tail, self._tail_kinds = bytearray(), bytearray()
        while at < len(tail):
            switch = kinds.find(frames.DATA + frames.STDERR - kinds[at], at)
            end = len(tail) if switch < 0 else switch
            self._keep(kinds[at], bytes(tail[at:end]))
            at = end

    def read(self, offset: int) -> tuple[int, bytes]:
        """A frame's kind and payload, for an offset from `start` and below `size`."""
        run = bisect_right(self._switches, offset)
        end = self._switches[run] if run < len(self._switches) else self.size
        length = min(end - offset, frames.MAX_PAYLOAD_BYTES)
        kind = frames.STDERR if run % 2 else frames.DATA
        if self._file and offset >= len(self._memory):
            position = (offset - len(self._memory)) % self._ring_bytes
            return kind, os.pread(self._file.fileno(), length, position)
        return kind, bytes(self._memory[offset : offset + length])

    def _drop(self, count: int) -> None:
        if count > 0:
            self.dropped += count
            self._is_tail_cut = True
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
            while data:
                position = (self.size - len(self._memory)) % self._ring_bytes
                kept = os.pwrite(self._file.fileno(), data[: self._ring_bytes - position], position)
                self.size, data = self.size + kept, data[kept:]
        except OSError:  # The host's disk is full.
            self.dropped += len(data)
        # In pairs, since a switch's place in the list says which way it turns.
        del self._switches[: bisect_right(self._switches, self.start) // 2 * 2]


def unnamed_file(folder: str = STATE) -> io.FileIO:
    path = f"{folder}/spool-{os.urandom(8).hex()}"
    file = io.FileIO(path, "x+")
    os.unlink(path)
    return file
