"""An out-of-memory killer for gVisor, which has none: the host's would end the whole sandbox."""

import os
import signal
import time
from contextlib import suppress

from .gvisor import memory_and_threads

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# gVisor frees a dead process's memory a moment later. Until then, only growth costs another life.
_RELEASE_SECONDS = 0.5
_GROWTH_BYTES = 16 << 20


class MemoryLimit:
    """What is in use as the sandbox starts is not the commands', and doesn't count."""

    def __init__(self, limit: int) -> None:
        self.kills = 0
        self._limit = limit
        self._baseline, self._rough_baseline = _anonymous(), _with_mapped_files()
        self._tolerated, self._tolerated_until = 0, 0.0

    @property
    def used(self) -> int:
        return max(0, _anonymous() - self._baseline)

    def enforce(self) -> int:
        """Kills the largest processes until the rest fit. Gives the room that was left."""
        if (used := _with_mapped_files() - self._rough_baseline) > self._limit:
            used = self.used
        is_releasing = time.monotonic() < self._tolerated_until and used <= self._tolerated
        if used > self._limit and not is_releasing:
            self._kill_largest(used - self._limit)
            self._tolerated = self.used + _GROWTH_BYTES
            self._tolerated_until = time.monotonic() + _RELEASE_SECONDS
        return self._limit - used

    def _kill_largest(self, excess: int) -> None:
        for size, pid in sorted(_resident_sizes(), reverse=True):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                self.kills += 1
                if (excess := excess - size) <= 0:
                    return


def _anonymous() -> int:
    """With /dev/shm, and without files, whose pages the host can drop."""
    with open("/proc/meminfo", "rb") as table:
        return int(table.read().partition(b"AnonPages:")[2].split()[0]) << 10


def _with_mapped_files() -> int:
    """Forty times as quick, but only an upper bound: it has even the unread pages of a mapping."""
    return memory_and_threads()[0]


def _resident_sizes() -> list[tuple[int, int]]:
    """With their pids. The guest and its relay have no parent, and are left out."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if int(fields[1]) and (pages := int(fields[21])):
                found.append((pages * _PAGE_BYTES, int(pid)))
    return found
