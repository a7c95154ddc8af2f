"""The kernel's counts of this container's memory and limit hits, under cgroup v1 or v2."""

import os

# For each counter, its file under v2 and under v1, and the word before its value.
_OOM_KILLS = ("memory.events", "memory/memory.oom_control"), b"oom_kill"
_REFUSED_FORKS = ("pids.events", "pids/pids.events"), b"max"
_MEMORY = ("memory.stat", "memory/memory.stat")


class _Counter:
    def __init__(self, root: str, names: tuple[str, str], key: bytes) -> None:
        paths = [f"{root}/{name}" for name in names]
        self._fd = os.open(next(filter(os.path.exists, paths), os.devnull), os.O_RDONLY)
        self._key = key

    def __call__(self) -> int:
        """0 where the runtime shows no such counter."""
        words = os.pread(self._fd, 4096, 0).split()
        return int(words[words.index(self._key) + 1]) if self._key in words else 0


class Counters:
    def __init__(self, root: str = "/sys/fs/cgroup") -> None:
        self.oom_kills = _Counter(root, *_OOM_KILLS)
        self.refused_forks = _Counter(root, *_REFUSED_FORKS)
        # What the kernel can't drop, as it can cached files. v1 says `rss` for `anon`.
        self._memory = [_Counter(root, _MEMORY, key) for key in (b"anon", b"rss", b"shmem")]

    def memory_bytes(self) -> int:
        return sum(counter() for counter in self._memory)
