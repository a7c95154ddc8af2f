"""Holds a sandbox still while its files are copied, so that they are all of one moment."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from functools import partial

from . import frames
from .channel import Stream
from .frames import RpcError
from .gvisor import IS_GVISOR
from .loop import Callback, Loop
from .processes import Processes

# A service that is copying speaks more often than this. A dead one must not leave it frozen.
_SILENCE_SECONDS = 60
# A sweep can miss a fresh child, but each leaves fewer processes that can make one.
_MAX_SWEEPS = 100
# For each process to stop, and for all. One that waits in the kernel stops when it comes out.
_STOP_SECONDS, _ALL_STOPS_SECONDS = 0.5, 5.0
_POLL_SECONDS = 0.001


class Freezer:
    def __init__(self, loop: Loop, processes: Processes) -> None:
        self._loop = loop
        self._processes = processes
        self._holder: Stream | None = None
        self._stopped: list[int] = []
        self._deferred: list[tuple[Stream, Callback]] = []

    def freeze(self, stream: Stream) -> None:
        """Sends the number of processes. They go on when the stream's input or the stream ends."""
        self._give_up()
        self._holder = stream
        stream.on_cancel = self._thaw
        stream.send(frames.DATA, b"%d" % self._stop_all())
        self.note_request()
        stream.consume(partial(self._finish, stream))

    def note_request(self) -> None:
        if self._holder:
            self._loop.after(_SILENCE_SECONDS, self._give_up)

    def defers(self, stream: Stream, action: Callback) -> bool:
        """While it is frozen, keeps the action for afterwards."""
        if self._holder:
            self._deferred.append((stream, action))
        return bool(self._holder)

    def _stop_all(self) -> int:
        """Parents stop first and go on last, so that no shell sees its job stopped."""
        states: dict[int, bytes] = {}
        deadline = time.monotonic() + _ALL_STOPS_SECONDS
        for _ in range(_MAX_SWEEPS):
            if not (fresh := self._processes.tagged().keys() - states.keys()):
                break
            states |= {pid: _state_of(pid) for pid in fresh}
            # One that is stopped already must stay so afterwards.
            for pid, target in _targets({pid: states[pid] == b"T" for pid in sorted(fresh)}):
                self._stopped.append(target)
                _stop(pid, target, min(deadline, time.monotonic() + _STOP_SECONDS))
        return sum(state != b"Z" for state in states.values())

    def _finish(self, stream: Stream, _: bytes) -> None:
        stream.end({})
        self._thaw()

    def _give_up(self) -> None:
        if holder := self._holder:
            message = "The sandbox went on before its files had been copied. Try again."
            holder.end(RpcError("FAILED_PRECONDITION", "CHECKPOINT_FAILED", message).result)
            self._thaw()

    def _thaw(self) -> None:
        self._holder = None
        self._loop.cancel(self._give_up)
        while self._stopped:
            with suppress(ProcessLookupError):
                os.kill(self._stopped.pop(), signal.SIGCONT)
        deferred, self._deferred = self._deferred, []
        for stream, action in deferred:
            if not stream.ended:
                with suppress(Exception):  # Its stream has been told, and the others must run.
                    stream.attempt(action)


def _targets(is_stopped: dict[int, bool]) -> list[tuple[int, int]]:
    """The processes that run, each with what to signal: itself, or its group as a negative number.

    gVisor hangs up on a daemon's whole group if one member is reaped while another is stopped. So
    there a group stops and goes on as one.
    """
    groups = {pid: _group_of(pid) if IS_GVISOR else 0 for pid in is_stopped}
    singly = {0, _group_of(os.getpid()), *(groups[pid] for pid in groups if is_stopped[pid])}
    return [
        (pid, pid if group in singly else -group)
        for pid, group in groups.items()
        if not is_stopped[pid]
    ]


def _group_of(pid: int) -> int:
    with suppress(ProcessLookupError):
        return os.getpgid(pid)
    return 0


def _stop(pid: int, target: int, deadline: float) -> None:
    """Until the signal has taken effect, it could still write, or notice that a child stops."""
    with suppress(ProcessLookupError):
        os.kill(target, signal.SIGSTOP)
    while _state_of(pid) not in (b"T", b"t", b"Z") and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _state_of(pid: int) -> bytes:
    with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0]
    return b"Z"
