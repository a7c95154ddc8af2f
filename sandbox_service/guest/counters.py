"""What the kernel counts of memory and processes, and what the guest adds on gVisor."""

import os
from contextlib import AbstractContextManager, nullcontext

from . import gvisor
from .layout import SPARE_PROCESSES
from .memory import MemoryLimit

# For each counter, its file under v2 and under v1, and the word before its value.
_OOM_KILLS = ("memory.events", "memory/memory.oom_control"), b"oom_kill"
_REFUSED_FORKS = ("pids.events", "pids/pids.events"), b"max"
_MEMORY = ("memory.stat", "memory/memory.stat")
_PROCESSES, _MAX_PROCESSES = ("pids.current", "pids/pids.current"), ("pids.max", "pids/pids.max")


class _Counter:
    def __init__(self, root: str, names: tuple[str, str], key: bytes = b"") -> None:
        paths = [f"{root}/{name}" for name in names]
        self._fd = os.open(next(filter(os.path.exists, paths), os.devnull), os.O_RDONLY)
        self._key = key

    def __call__(self) -> int:
        """0 where the runtime shows no such counter."""
        words = os.pread(self._fd, 4096, 0).split()
        if not self._key:
            return int(words[0]) if words and words[0].isdigit() else 0
        return int(words[words.index(self._key) + 1]) if self._key in words else 0


class Counters:
    """Those of the sandbox's cgroup on Linux."""

    counts_refused_forks = True

    def __init__(self, root: str = "/sys/fs/cgroup") -> None:
        self.refused_forks = _Counter(root, *_REFUSED_FORKS)
        self.max_processes = _Counter(root, _MAX_PROCESSES)
        self._oom_kills = _Counter(root, *_OOM_KILLS)
        self._processes = _Counter(root, _PROCESSES)
        # What the kernel can't drop, as it can cached files. v1 says `rss` for `anon`.
        self._memory = [_Counter(root, _MEMORY, key) for key in (b"anon", b"rss", b"shmem")]

    def oom_kills(self) -> int:
        return self._oom_kills()

    def processes(self) -> int:
        return self._processes()

    def memory_bytes(self) -> int:
        return sum(counter() for counter in self._memory)

    def enforce_memory(self) -> float:
        """Gives the bytes that may be taken before the guest must look again."""
        return float("inf")

    def guest_first(self) -> AbstractContextManager[None]:
        """Commands can't starve the guest inside. Here their low priority sees to that."""
        return nullcontext()


class GvisorCounters(Counters):
    """gVisor has no out-of-memory killer, no count of refused forks, and no priorities."""

    counts_refused_forks = False

    def __init__(self, memory_limit: int, process_limit: int) -> None:
        super().__init__()
        self._memory_limit = MemoryLimit(memory_limit)
        gvisor.limit_processes(process_limit + SPARE_PROCESSES)

    def oom_kills(self) -> int:
        return self._memory_limit.kills

    def processes(self) -> int:
        return gvisor.memory_and_threads()[1]

    def memory_bytes(self) -> int:
        return self._memory_limit.used

    def enforce_memory(self) -> float:
        return self._memory_limit.enforce()

    def guest_first(self) -> AbstractContextManager[None]:
        return gvisor.busy_crowd_stopped()


def open_counters(memory_limit: int, process_limit: int) -> Counters:
    return GvisorCounters(memory_limit, process_limit) if gvisor.IS_GVISOR else Counters()
