"""Measures what a sandbox stores, on a file system that has no quotas."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .gvisor import IS_GVISOR
from .layout import WORKSPACE

# The least that a name is charged, so that empty files can't use up the host's inodes.
ENTRY_BYTES = 4096
# Another sandbox's deletions can hide this one's writes from statvfs, so any change at all starts a
# walk, within this share of the time.
_ROUTINE_WALK_SHARE = 0.02
# A longer path is followed in segments, each from an open folder. One more name fits PATH_MAX.
_SEGMENT_BYTES = 3800
_MAX_SEGMENTS = 32
TOO_DEEP_BYTES = 1 << 50
"""The charge for a folder beyond the last segment, which may hold anything."""


class DiskMeter:
    """Polls the host's free space, which is cheap, and walks the files only when that has moved."""

    def __init__(self, folders: list[str], start_time: float, used: int) -> None:
        self.free = 0
        self.last_whole = used
        """The latest total with nothing left out: a walk's, or one that the service measured."""
        self._visible = used
        self.is_partial = False  # The last walk met a folder that it could not read.
        self._unread: list[OSError] = []
        self._moved_since_whole = self._moved_before_walk = 0
        self._walk_time = 0.0
        self._folders = _outermost(folders)
        self._start_time = start_time
        self._free_inodes = 0
        self._fallen = self._fallen_before_walk = 0
        self._moved = True
        self._routine_walk_time = 0.0
        self._walk: Iterator[int] | None = None
        self._walk_total = 0
        self._walk_seconds = 0.0
        self.poll()

    @property
    def used(self) -> int:
        return max(self._visible, self.last_whole) if self.is_partial else self._visible

    def is_current(self, since: float) -> bool:
        return not self._moved or self._walk_time >= since

    def asks_for_measurement(self, moved_bytes: int) -> bool:
        """True once for each such move of the host's free space, while a folder can't be read."""
        if not self.is_partial or self._moved_since_whole < moved_bytes:
            return False
        self._moved_since_whole = self._moved_before_walk = 0
        return True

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
        falls = (self.free - free, (self._free_inodes - disk.f_ffree) * ENTRY_BYTES)
        self._fallen += max(0, *falls)
        self._moved_since_whole += max(map(abs, falls))
        self._moved |= (free, disk.f_ffree) != (self.free, self._free_inodes)
        self.free, self._free_inodes = free, disk.f_ffree

    def walk(self, seconds: float) -> bool:
        """Starts or continues a walk, for about this long. True if it ended, and set `used`."""
        if self._walk is None:
            self._walk, self._walk_total, self._walk_seconds = self._sizes(), 0, 0.0
            self._fallen_before_walk, self._moved = self._fallen, False
            self._moved_before_walk, self._walk_time = self._moved_since_whole, time.monotonic()
        started = time.monotonic()
        for size in self._walk:
            self._walk_total += size
            if time.monotonic() - started > seconds:
                self._walk_seconds += seconds
                return False
        now = time.monotonic()
        self._routine_walk_time = now + (self._walk_seconds + now - started) / _ROUTINE_WALK_SHARE
        self._walk, self._visible, self.is_partial = None, self._walk_total, bool(self._unread)
        if not self.is_partial:
            self.last_whole = self._visible
            self._moved_since_whole -= self._moved_before_walk
        self._fallen -= self._fallen_before_walk
        return True

    def _sizes(self) -> Iterator[int]:
        seen: set[tuple[int, int]] = set()
        self._unread.clear()
        for folder in self._folders:
            # Under a writable root, the image's own files are not the sandbox's doing.
            since = self._start_time if folder == "/" else 0
            yield from _charges(folder, since, seen, self._unread)
        devices = {os.stat(folder).st_dev for folder in self._folders}
        for info, is_deleted in _open_files():
            is_own = is_deleted and info.st_dev in devices
            yield _charge(info, seen, may_repeat=True) if is_own else 0


def total(folders: list[str]) -> int:
    """For the service, which runs it outside the sandbox, with the right to read every folder."""
    seen: set[tuple[int, int]] = set()
    return sum(size for folder in folders for size in _charges(folder, 0, seen, []))


def _outermost(folders: list[str]) -> list[str]:
    """A walk goes on into the volumes on its own device, which would then count twice."""
    devices = {folder: os.stat(folder).st_dev for folder in folders}
    return [
        inner
        for inner in folders
        if not any(inner.startswith(f"{f}/") and devices[f] == devices[inner] for f in folders)
    ]


def _charge(info: os.stat_result, seen: set[tuple[int, int]], may_repeat: bool = False) -> int:
    if (may_repeat or info.st_nlink != 1) and not stat.S_ISDIR(info.st_mode):
        if (info.st_dev, info.st_ino) in seen:
            return 0
        seen.add((info.st_dev, info.st_ino))
    return max(info.st_blocks * 512, ENTRY_BYTES)


def _charges(
    root: str, since: float, seen: set[tuple[int, int]], unread: list[OSError]
) -> Iterator[int]:
    """Of what has changed `since`, on the root's mount. `unread` tells of a closed folder there."""
    device = os.stat(root).st_dev

    def segment(start: int | None, pending: list[tuple[str, bool]], number: int) -> Iterator[int]:
        while pending:
            path, has_changed = pending.pop()
            try:
                with _opened(path, start) as folder:
                    if len(os.fsencode(path)) <= _SEGMENT_BYTES:
                        yield from listing(folder, path, pending)
                    elif number < _MAX_SEGMENTS:
                        yield from segment(folder, [(".", has_changed)], number + 1)
                    else:
                        yield TOO_DEEP_BYTES
            except PermissionError as error:
                if has_changed:
                    unread[:] = [error]
            except OSError:
                continue

    def listing(folder: int, path: str, pending: list[tuple[str, bool]]) -> Iterator[int]:
        with os.scandir(folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    info = entry.stat(follow_symlinks=False)
                    has_changed = info.st_ctime >= since
                    if stat.S_ISDIR(info.st_mode) and info.st_dev == device:
                        pending.append((f"{path}/{entry.name}", has_changed))
                    yield _charge(info, seen) if has_changed else 0

    return segment(None, [(root, True)], 1)


@contextmanager
def _opened(path: str, start: int | None) -> Iterator[int]:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=start)
    try:
        yield folder
    finally:
        os.close(folder)


def _open_files() -> Iterator[tuple[os.stat_result, bool]]:
    """With whether each has been deleted, after which gVisor still counts its last link."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if int(pid) == os.getpid():  # The guest's spools have a bound of their own.
            continue
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    info = os.stat(link := f"/proc/{pid}/fd/{fd}")
                    is_marked = IS_GVISOR and os.readlink(link).endswith(" (deleted)")
                    yield info, is_marked or info.st_nlink == 0
