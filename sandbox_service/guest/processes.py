"""Starts, finds, signals and reaps processes.

All that a command starts carries its tag: a value of a resource limit that children inherit and
the kernel doesn't enforce. Unlike a process group, it survives `setsid` and double forks.
"""

import os
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .frames import TYPE_CHECKING
from .gvisor import IS_GVISOR
from .loop import Callback, Loop, nothing

if TYPE_CHECKING:
    from typing import Any

_RLIMIT_LOCKS = 10
# With its line in /proc/PID/limits. gVisor lets nobody set the one that programs care least about.
_TAG_LIMIT, _TAG_LINE = (
    (resource.RLIMIT_RSS, b"Max resident set") if IS_GVISOR else (_RLIMIT_LOCKS, b"Max file locks")
)
_UNLIMITED = resource.RLIM_INFINITY
# Tags count down and a process can only lower its own, so none can pass for an older command's.
_FIRST_TAG = 1 << 40
# A fork bomb is out of process slots long before this many sweeps.
_MAX_KILL_SWEEPS = 100
# Engines give anything from 1,024 to a billion, and programs break at both ends.
_MAX_OPEN_FILES = 65536
_LOWEST_PRIORITY = 19
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

Reaped = Callable[[int, int, resource.struct_rusage], None]


class Processes:
    def __init__(self, loop: Loop) -> None:
        # By tag or by pid, which never overlap. Called with a pid, its status and its usage.
        self.on_reaped: dict[int, Reaped] = {}
        self.before_reaping: Callback = nothing
        self._last_tag = _FIRST_TAG
        self._file_size_limit = _UNLIMITED
        # These can't be opened once the guest is no longer dumpable.
        self._oom_score = _open_if_present("/proc/self/oom_score_adj", os.O_RDWR)
        self._peak_memory = _open_if_present("/proc/self/clear_refs", os.O_WRONLY)
        self._own_oom_score = os.read(self._oom_score, 16)
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # PID 1 gets only the signals that it handles, and Python handles this one by dying.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        open_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MAX_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
        loop.on_readable(self._wakeups, lambda: self.reap(self.before_reaping))

    def new_tag(self) -> int:
        self._last_tag -= 1
        return self._last_tag

    @contextmanager
    def expendable(self) -> Iterator[None]:
        """What is started inside is killed before the guest when memory runs out."""
        os.write(self._oom_score, b"1000")
        try:
            yield
        finally:
            os.write(self._oom_score, self._own_oom_score)

    def spawn(
        self,
        tag: int,
        program: str,
        argv: list[str],
        env: dict[str, str],
        file_actions: list[tuple[int | str, ...]],
        has_terminal: bool,
    ) -> int:
        """The guest takes on the child's limits for a moment, so the child never runs without."""
        # A new session's group is an orphan, which gVisor hangs up on once a member is stopped.
        apart: dict[str, Any] = (
            {"setpgroup": 0} if IS_GVISOR and not has_terminal else {"setsid": True}
        )
        os.write(self._peak_memory, b"5")  # A child's peak memory starts from its parent's.
        with self.expendable():  # First, since gVisor applies a size limit of 0 to /proc too.
            resource.setrlimit(_TAG_LIMIT, (tag, _UNLIMITED))
            resource.setrlimit(resource.RLIMIT_FSIZE, (self._file_size_limit, _UNLIMITED))
            try:
                pid = os.posix_spawn(
                    program,
                    argv,
                    env,
                    file_actions=file_actions,
                    setsigdef=_IGNORED_BY_PYTHON,
                    **apart,
                )
            finally:
                resource.setrlimit(_TAG_LIMIT, (_UNLIMITED, _UNLIMITED))
                resource.setrlimit(resource.RLIMIT_FSIZE, (_UNLIMITED, _UNLIMITED))
        with suppress(OSError):
            resource.prlimit(pid, _TAG_LIMIT, (tag, tag))
            if not self._file_size_limit:  # Or each new command could lift it, and add some more.
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))
            # However busy the commands are, the guest runs first.
            os.setpriority(os.PRIO_PGRP, pid, _LOWEST_PRIORITY)
        return pid

    def limit_file_size(self, size: int) -> None:
        """For the processes that run now, and for later ones."""
        self._file_size_limit = size
        for pid in self.tagged():
            with suppress(OSError, ValueError):
                _, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, hard))

    def tagged(self, tag: int | None = None) -> dict[int, int]:
        """The tags of one command's processes, or of every command's, by pid.

        A process that has changed its tag counts as everyone's.
        """
        tags = {pid: _tag_of(pid) for pid in _pids()}
        return {
            pid: found
            for pid, found in tags.items()
            if found != _UNLIMITED and (tag in (None, found) or found < self._last_tag)
        }

    def has_tagged(self) -> bool:
        """Stops at the first, since under a fork bomb each system call can take long."""
        return any(_tag_of(pid) != _UNLIMITED for pid in _pids())

    def signal(self, tag: int | None, number: int) -> None:
        """SIGKILL sweeps until it finds nothing new, since a sweep can miss a fresh child."""
        signalled: set[int] = set()
        for _ in range(_MAX_KILL_SWEEPS if number == signal.SIGKILL else 1):
            fresh = self.tagged(tag).keys() - signalled
            if not fresh:
                break
            signalled |= fresh
            for pid in sorted(fresh):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def count_threads(self) -> dict[int, int]:
        """By tag."""
        counts: dict[int, int] = {}
        for pid, tag in self.tagged().items():
            counts[tag] = counts.get(tag, 0) + _threads_of(pid)
        return counts

    def cpu_seconds(self, tag: int) -> float:
        """Of the living processes, with the children that they have waited for."""
        ticks = 0
        for pid in sorted(self.tagged(tag)):  # Parents first, or a child could be counted twice.
            with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
                ticks += sum(map(int, stat.read().rpartition(b")")[2].split()[11:15]))
        return ticks / _TICKS_PER_SECOND

    def reap(self, before_each: Callback = nothing) -> None:
        with suppress(BlockingIOError):
            os.read(self._wakeups, 4096)
        with suppress(ChildProcessError):
            while True:
                before_each()  # It may reap too, so it comes before a child is picked.
                if not (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                    return
                tag = _tag_of(dead.si_pid)
                pid, status, usage = os.wait4(dead.si_pid, 0)
                # A command's first process is known by its pid too, in case it changed its tag.
                if reaped := self.on_reaped.get(pid) or self.on_reaped.get(tag):
                    reaped(pid, status, usage)


def _pids() -> Iterator[int]:
    return map(int, filter(str.isdigit, os.listdir("/proc")))


def _threads_of(pid: int) -> int:
    """A zombie still holds a slot, though gVisor lists no thread for it."""
    with suppress(OSError):
        return len(os.listdir(f"/proc/{pid}/task")) or 1
    return 1


def _tag_of(pid: int) -> int:
    try:
        return resource.prlimit(pid, _TAG_LIMIT)[0]
    except PermissionError:  # It is another user's, or the guest, which the seccomp filter hides.
        return _UNLIMITED if pid == 1 else _tag_in_proc(pid)
    except OSError:  # It has gone.
        return _UNLIMITED


def _tag_in_proc(pid: int) -> int:
    """Slower than prlimit, but open to every user."""
    with suppress(OSError, ValueError, IndexError), open(f"/proc/{pid}/limits", "rb") as limits:
        return int(limits.read().partition(_TAG_LINE)[2].split()[0])
    return _UNLIMITED


def _open_if_present(path: str, flags: int) -> int:
    """gVisor lacks some of /proc."""
    return os.open(path if os.path.exists(path) else os.devnull, flags)
