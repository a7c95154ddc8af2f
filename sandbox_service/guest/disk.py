"""Measures what a sandbox stores, on a file system that has no quotas."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress

from .layout import WORKSPACE

# The least that a name is charged, so that empty files can't use up the host's inodes.
_ENTRY_BYTES = 4096
# A neighbour's deletions can hide this sandbox's writes from statvfs, so any change at all earns a
# walk, within this share of the time.
_ROUTINE_WALK_SHARE = 0.02
_OWNER_CAN_LIST = stat.S_IRUSR | stat.S_IXUSR


class DiskMeter:
    """Polls the host's free space, which is cheap, and walks the files only when that has moved."""

    def __init__(self, folders: list[str]) -> None:
        self.used = 0
        self.free = 0
        self._folders = folders
        self._born = time.time()
        self._free_inodes = 0
        self._fallen = self._fallen_before_walk = 0
        self._moved = True
        self._routine_walk_time = 0.0
        self._walk: Iterator[int] | None = None
        self._walk_total = 0
        self._walk_seconds = 0.0
        self.poll()

    @property
    def estimate(self) -> int:
        """As if all that the host has lost since the last walk had been written here."""
        return self.used + self._fallen

    @property
    def is_walking(self) -> bool:
        return self._walk is not None

    @property
    def wants_routine_walk(self) -> bool:
        return self._moved and time.monotonic() >= self._routine_walk_time

    def poll(self) -> None:
        disk = os.statvfs(WORKSPACE)
        free = disk.f_bavail * disk.f_frsize
        self._fallen += max(0, self.free - free, (self._free_inodes - disk.f_ffree) * _ENTRY_BYTES)
        self._moved |= (free, disk.f_ffree) != (self.free, self._free_inodes)
        self.free, self._free_inodes = free, disk.f_ffree

    def walk(self, seconds: float) -> bool:
        """Starts or continues a walk, for about this long. True if it ended, and set `used`."""
        if self._walk is None:
            self._walk, self._walk_total, self._walk_seconds = self._sizes(), 0, 0.0
            self._fallen_before_walk, self._moved = self._fallen, False
        started = time.monotonic()
        for size in self._walk:
            self._walk_total += size
            if time.monotonic() - started > seconds:
                self._walk_seconds += seconds
                return False
        now = time.monotonic()
        self._routine_walk_time = now + (self._walk_seconds + now - started) / _ROUTINE_WALK_SHARE
        self._walk, self.used = None, self._walk_total
        self._fallen -= self._fallen_before_walk
        return True

    def _sizes(self) -> Iterator[int]:
        seen: set[tuple[int, int]] = set()
        for folder in self._folders:
            # Under a writable root, the image's own files are not the sandbox's doing.
            since = self._born if folder == "/" else 0
            for info in _entries(folder):
                yield _charge(info, seen) if info.st_ctime >= since else 0
        devices = {os.stat(folder).st_dev for folder in self._folders}
        for info in _open_files():
            yield _charge(info, seen) if info.st_nlink == 0 and info.st_dev in devices else 0


def _charge(info: os.stat_result, seen: set[tuple[int, int]]) -> int:
    if info.st_nlink != 1 and not stat.S_ISDIR(info.st_mode):
        if (info.st_dev, info.st_ino) in seen:
            return 0
        seen.add((info.st_dev, info.st_ino))
    return max(info.st_blocks * 512, _ENTRY_BYTES)


def _entries(root: str) -> Iterator[os.stat_result]:
    """Stays on the root's mount. A folder that was closed to its owner is opened for the walk."""
    top = os.stat(root)
    pending, unlocked = [(root, top.st_mode)], []
    while pending:
        folder, mode = pending.pop()
        with suppress(OSError):
            if mode & _OWNER_CAN_LIST != _OWNER_CAN_LIST:
                os.chmod(folder, mode | _OWNER_CAN_LIST)
                unlocked.append((folder, mode))
            with os.scandir(folder) as entries:
                for entry in entries:
                    try:
                        info = entry.stat(follow_symlinks=False)
                    except OSError:
                        continue
                    if stat.S_ISDIR(info.st_mode) and info.st_dev == top.st_dev:
                        pending.append((entry.path, info.st_mode))
                    yield info
    for folder, mode in reversed(unlocked):
        with suppress(OSError):
            os.chmod(folder, mode)


def _open_files() -> Iterator[os.stat_result]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if int(pid) == os.getpid():  # The guest's spools have a bound of their own.
            continue
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    yield os.stat(f"/proc/{pid}/fd/{fd}")
