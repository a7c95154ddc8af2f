"""Enforces the sandbox's limits while anything runs, and costs nothing while nothing does."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

from .counters import open_counters
from .disk import TOO_DEEP_BYTES, DiskMeter
from .frames import TYPE_CHECKING
from .loop import Callback, Loop
from .processes import Processes

if TYPE_CHECKING:
    from sandbox_service import messages

# The nearer the disk limit, the shorter the tick: it is the time that the fastest writer needs.
_MIN_TICK_SECONDS, _MAX_TICK_SECONDS = 0.005, 0.1
_FASTEST_WRITE_BYTES_PER_SECOND = 4 << 30
# The same for the limits that the kernel doesn't enforce, which are much cheaper to look at.
_MAX_POLL_SECONDS = 0.02
_FASTEST_ALLOCATION_BYTES_PER_SECOND = 8 << 30
_WALK_SLICE_SECONDS = 0.02
# How long a command's start or exit waits for a walk that decides whether the disk is full.
_WALK_WAIT_SECONDS = 2.0
_FINAL_WALK_SECONDS = 10.0
# Writes that were under way when the disk filled may add this much.
_GROWTH_WHEN_FULL_BYTES = 4 << 20
_ROOM_WAIT_SECONDS = 2.0
# Parts of the process limit. A command that holds more than the first is killed when slots run out.
# A smaller one is killed only if all commands together hold more than the second: what is left of
# a killed command counts for a moment, and must cost no other its life.
_HOG_SHARE, _COMMANDS_SHARE = 0.25, 0.5
# A tenant may store this many times what is still free above the host's reserve. So the more that
# one has, the sooner it is stopped, and some is always left for the others.
_SHARE_RATIO = 4
# With a folder that can't be read, the service measures whenever the host's free space has moved
# by this part of the limit.
_MEASUREMENTS_PER_LIMIT = 16


class Monitor:
    def __init__(
        self, loop: Loop, processes: Processes, settings: messages.Prepare, start_time: float
    ) -> None:
        self.on_disk_full: list[Callback] = []
        self.is_uploading: Callable[[], bool] = lambda: False
        self.is_operating: Callable[[], bool] = lambda: False
        self.disk_is_full = False
        self.disk_share: messages.DiskShare | None = None
        self.disk = DiskMeter(settings["folders"], start_time, settings.get("used_bytes", 0))
        self._loop = loop
        self._processes = processes
        self._counters = open_counters(settings["memory_bytes"], settings["processes"])
        self._disk_limit: int = settings["disk_bytes"]
        self._host_reserve: int = settings["host_reserve_bytes"]
        self._process_limit: int = settings["processes"]
        self._refused_forks = 0
        self._disk_hits = self._memory_hits = self._process_hits = 0
        self._has_run = False
        self._idle_since = 0.0
        self._tolerated_use: int | None = None
        processes.limit_file_size(self._disk_limit)
        # Neither Kubernetes nor gVisor has the kernel keep to the sandbox's own process limit.
        self._counts_processes = self._counters.max_processes() != self._process_limit
        if not self._counters.counts_refused_forks:
            # A fork bomb's processes are orphans, and each counts until the guest reaps it. So
            # however briefly they live, their peak can't pass between two of these looks.
            processes.before_reaping = self._check_processes

    def begin(self) -> dict[str, int]:
        """Call before starting anything. Gives the counts to show to `limit_hit_since`."""
        self._has_run = True
        self._keep_ticking()
        self._check_processes()
        self.disk.poll()
        # Found full a moment later, it would cost the life of the `rm` that came to empty it.
        if self.disk_is_full or self.disk.estimate >= self._limit:
            self._tolerated_use = None
            self._check_disk(_WALK_WAIT_SECONDS, walk=True)
        return self._hits()

    def limit_hit_since(self, before: dict[str, int], *, walk: bool) -> str | None:
        if walk and self.disk.is_walking:  # That one may have passed a file before it grew.
            self._check_disk(_WALK_WAIT_SECONDS)
        self._check_disk(_WALK_WAIT_SECONDS, walk=walk)
        if self._is_past_process_limit():
            self.make_room()
        risen = (reason for reason, count in self._hits().items() if count > before[reason])
        return next(risen, "DISK_LIMIT" if self.disk_is_full else None)

    def has_room(self) -> bool:
        self.disk.poll()
        return self.disk.free >= self._host_reserve and self._limit > 0

    def usage(self) -> messages.UsageReport:
        disk, is_busy = self.disk, self._is_busy()
        if is_busy or self._has_run:
            self._has_run, self._idle_since = is_busy, time.monotonic()
        self._check_disk(_WALK_SLICE_SECONDS)
        if disk.is_walking:
            self._keep_ticking()
        is_current = not disk.is_walking and disk.is_current(self._idle_since)
        moved = 1 if self.disk_is_full else self._disk_limit // _MEASUREMENTS_PER_LIMIT
        return {
            "disk_bytes": self._reported_size,
            "memory_bytes": self._counters.memory_bytes(),
            "is_settled": is_current and not is_busy,
            "needs_measuring": disk.asks_for_measurement(moved),
        }

    def settled_size(self) -> tuple[int, bool]:
        """For when nothing runs any more. Also says whether that size may leave files out."""
        for _ in range(1 + self.disk.is_walking):
            self.disk.walk(_FINAL_WALK_SECONDS)
        return self._reported_size, self.disk.is_walking or self.disk.is_partial

    def take_measurement(self, size: int) -> None:
        self.disk.last_whole = size
        self._check_disk(_WALK_SLICE_SECONDS)

    def free_memory(self) -> None:
        self._memory_hits += 1
        self._processes.signal(None, signal.SIGKILL)

    @property
    def _reported_size(self) -> int:
        """What can't be measured fills this sandbox, and not its tenant's whole quota."""
        return self.disk.used if self.disk.used < TOO_DEEP_BYTES else self._disk_limit

    @property
    def _limit(self) -> int:
        if not self.disk_share:
            return self._disk_limit
        quota, elsewhere = self.disk_share["quota"], self.disk_share["elsewhere"]
        space = self.disk.free - self._host_reserve + self.disk.estimate
        share = (_SHARE_RATIO * space - elsewhere) // (_SHARE_RATIO + 1)
        return min(self._disk_limit, quota - elsewhere, share)

    def _is_busy(self) -> bool:
        return self.is_uploading() or self._processes.has_tagged()

    def _keep_ticking(self) -> None:
        if not self._loop.is_scheduled(self._tick):
            self._loop.after(self._tick_seconds(), self._tick)
        if self._counts_processes and not self._loop.is_scheduled(self._poll):
            self._loop.after(_MIN_TICK_SECONDS, self._poll)

    def _hits(self) -> dict[str, int]:
        return {
            "OUT_OF_MEMORY": self._counters.oom_kills() + self._memory_hits,
            "PROCESS_LIMIT": self._counters.refused_forks() + self._process_hits,
            "DISK_LIMIT": self._disk_hits,
        }

    def _tick_seconds(self) -> float:
        if self.disk.is_walking:  # Commands share the guest's CPU quota, and keep half of it.
            return _WALK_SLICE_SECONDS
        seconds = (self._limit - self.disk.estimate) / _FASTEST_WRITE_BYTES_PER_SECOND
        return min(max(seconds, _MIN_TICK_SECONDS), _MAX_TICK_SECONDS)

    def _tick(self) -> None:
        is_busy = self._is_busy()
        self._check_processes()
        self._check_disk(_WALK_SLICE_SECONDS)
        if is_busy or self.disk.is_walking:
            self._loop.after(self._tick_seconds(), self._tick)

    def _poll(self) -> None:
        """Enforces what the kernel doesn't. A file operation counts, as it may take memory too."""
        room = self._counters.enforce_memory()
        seconds = min(room / _FASTEST_ALLOCATION_BYTES_PER_SECOND, _MAX_POLL_SECONDS)
        self._check_processes()
        if self._loop.is_scheduled(self._tick) or self.is_operating():
            self._loop.after(max(seconds, _MIN_TICK_SECONDS), self._poll)

    def _check_processes(self) -> None:
        if self._counters.refused_forks() > self._refused_forks or self._is_past_process_limit():
            self.make_room()

    def _is_past_process_limit(self) -> bool:
        if not self._counts_processes:
            return False
        count = self._counters.processes()
        return (count or sum(self._processes.count_threads().values())) > self._process_limit

    def make_room(self) -> None:
        """Kills the command that has most of the process slots, even if its shell is long gone."""
        with self._counters.guest_first():
            counts = self._processes.count_threads()
            largest = max(counts, key=counts.__getitem__, default=0)
            is_commands_doing = sum(counts.values()) > self._process_limit * _COMMANDS_SHARE
            is_past_limit = is_commands_doing and self._is_past_process_limit()
            is_hog = counts.get(largest, 0) > self._process_limit * _HOG_SHARE
            if must_go := is_past_limit or is_hog:
                self._process_hits += 1
                self._processes.signal(largest, signal.SIGKILL)
        deadline = time.monotonic() + _ROOM_WAIT_SECONDS
        while must_go and self._processes.tagged(largest) and time.monotonic() < deadline:
            time.sleep(_MIN_TICK_SECONDS)
            self._processes.reap()
        self._refused_forks = self._counters.refused_forks()

    def _check_disk(self, seconds: float, *, walk: bool = False) -> None:
        disk = self.disk
        disk.poll()
        threshold = (self.disk_is_full and self._tolerated_use) or self._limit
        walk |= disk.is_walking or disk.wants_routine_walk or disk.estimate >= threshold
        measured = walk and disk.walk(seconds)
        is_full = disk.used >= self._limit or disk.free < self._host_reserve
        if is_full != self.disk_is_full:
            # At a size limit of 0 the kernel fails every write, and `rm` still works.
            self.disk_is_full, self._tolerated_use = is_full, None
            self._processes.limit_file_size(0 if is_full else self._disk_limit)
            if is_full:
                self._disk_hits += 1
                for callback in self.on_disk_full:
                    callback()
        elif is_full:
            self._stop_growth(measured)

    def _stop_growth(self, measured: bool) -> None:
        """For what gets round the size limit: empty files, or space that a walk can't see."""
        if measured and self._tolerated_use is None:
            self._tolerated_use = self.disk.used + _GROWTH_WHEN_FULL_BYTES
        has_grown = self._tolerated_use is not None and self.disk.used > self._tolerated_use
        if has_grown or self.disk.free < self._host_reserve // 2:
            self._tolerated_use = None
            self._disk_hits += 1
            self._processes.signal(None, signal.SIGKILL)
