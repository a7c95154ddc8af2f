"""One command from its start to its exit: its processes, its output and its exit reason."""

from __future__ import annotations

import errno
import os
import resource
import signal
import time
from collections.abc import Callable, Mapping
from functools import partial

from . import frames
from .channel import Stream
from .frames import TYPE_CHECKING, RpcError
from .launch import Launch
from .loop import Callback, Loop, Writer, read
from .monitor import Monitor
from .output import OutputLog
from .processes import Processes

if TYPE_CHECKING:
    from sandbox_service import messages

_TERM_GRACE_SECONDS = 0.5
# How long killed processes get to vanish before the exit is reported anyway.
_KILL_WAIT_SECONDS = 2.0
# How long output is awaited after the exit, from children that still hold the pipes.
_DRAIN_SECONDS = 0.05
_SETTLE_POLL_SECONDS = 0.005
_CPU_POLL_SECONDS = 0.02
# How long endless output waits for a reader that takes nothing, before its middle is cut.
_READER_WAIT_SECONDS = 5.0
_PIPE_BYTES = 64 * 1024
# A small read waits this long for more output or the exit, since each message costs far more to
# pass on than a line costs to print.
_GATHER_SECONDS, _MAX_GATHERED_READ_BYTES = 0.001, 16 * 1024
# Enough to empty the largest pipe that a command can ask for.
_MAX_DRAIN_READS = 17
_MAX_REMEMBERED_WRITES = 256


class Command:
    def __init__(
        self, loop: Loop, processes: Processes, monitor: Monitor, request: messages.Exec
    ) -> None:
        self.tag = processes.new_tag()
        self.is_background: bool = request["background"]
        self.has_terminal = bool(request["terminal"])
        self.output = OutputLog(request["max_output_bytes"], is_endless=request["is_endless"])
        self.stdin: Writer | None = None
        self.exit: messages.Exit | None = None
        self.on_exit: list[Callback] = []
        self.was_signalled = False
        self._loop = loop
        self._processes = processes
        self._monitor = monitor
        self._timeout: float | None = request["timeout"]
        self._cpu_limit: float | None = request["cpu_limit"]
        self._kills_descendants: bool = request["kill_descendants"]
        # An answer to input goes at once, and so does output that is cut if its reader is behind.
        is_prompt = request["open_stdin"] or self.has_terminal or request["is_endless"]
        self._gathers_output = not is_prompt
        self._readers: dict[Stream, int] = {}  # Each one's offset.
        self._pipes: dict[int, int] = {}
        self._written: dict[str, int] = {}  # The bytes of input that each operation has given.
        self._is_paused = self._are_readers_stalled = False
        self._hits_before = monitor.begin()
        self._started = self._ended = time.monotonic()
        self._pid = self._status = 0
        self._has_ended = self._left_processes = False
        self._stop_reason: str | None = None
        self._kill_time = 0.0
        self._cpu_seconds = self._polled_cpu_seconds = 0.0
        self._peak_memory_bytes = 0

    def start(self, launch: Callable[[int], Launch]) -> None:
        try:
            try:
                launched = launch(self.tag)
            except BlockingIOError:
                self._monitor.make_room()
                hits, launched = self._monitor.begin(), launch(self.tag)
                self._hits_before = hits
        except OSError as error:
            cause = f"{error.filename or 'Starting the command'}: {error.strerror}\n"
            self.output.append(frames.STDERR, cause.encode(errors="replace"))
            self._finish(127 if error.errno == errno.ENOENT else 126)
            return
        self._pid, self._pipes = launched.pid, launched.outputs
        self._processes.on_reaped |= {self._pid: self._reaped, self.tag: self._reaped}
        if launched.input is not None:
            self.stdin = Writer(self._loop, launched.input)
        for fd in self._pipes:
            os.set_blocking(fd, False)
            self._loop.on_readable(fd, partial(self._read, fd))
        if self._timeout:
            self._loop.after(self._timeout, self._time_out)
        if self._cpu_limit:
            self._loop.after(_CPU_POLL_SECONDS, self._check_cpu)

    def attach(self, stream: Stream, offset: int) -> None:
        self._readers[stream] = offset
        stream.on_credit = self._feed_readers
        self._feed_readers()

    def detach(self, stream: Stream) -> None:
        self._readers.pop(stream, None)
        self._pace()

    def unwritten(self, operation_id: str, offset: int, data: bytes) -> bytes:
        """Cuts from `data` what an earlier try of the operation gave. The rest counts as given."""
        if not operation_id:
            return data
        written = self._written.pop(operation_id, 0)
        self._written[operation_id] = max(written, offset + len(data))
        if len(self._written) > _MAX_REMEMBERED_WRITES:
            del self._written[next(iter(self._written))]
        return data[max(0, written - offset) :]

    def close_stdin(self) -> None:
        if stdin := self.stdin:
            self.stdin = None
            stdin.close()

    def stop(self, reason: str, grace: float = 0) -> None:
        """Ends all that the command started."""
        if not self._has_ended and self._stop_reason is None:
            self._stop_reason = reason
            self._kill_time = time.monotonic() + grace
            self._processes.signal(self.tag, signal.SIGTERM if grace else signal.SIGKILL)
            self._loop.after(grace, self._kill)

    def _kill(self) -> None:
        self._processes.signal(self.tag, signal.SIGKILL)
        if not self._has_ended:
            os.kill(self._pid, signal.SIGKILL)

    def _time_out(self) -> None:
        self.stop("TIMEOUT", _TERM_GRACE_SECONDS)

    def _check_cpu(self) -> None:
        self._polled_cpu_seconds = self._cpu_seconds + self._processes.cpu_seconds(self.tag)
        if self._cpu_limit and self._polled_cpu_seconds >= self._cpu_limit:
            self.stop("CPU_LIMIT")
        else:
            self._loop.after(_CPU_POLL_SECONDS, self._check_cpu)

    def _read(self, fd: int) -> bool:
        """After the exit it discards, so that a child left running neither blocks nor dies."""
        data = read(fd, _PIPE_BYTES)
        if data == b"":
            del self._pipes[fd]
            self._loop.close(fd)
        elif data and self.exit is None:
            self.output.append(self._pipes[fd], data)
            if not self._gathers_output or len(data) > _MAX_GATHERED_READ_BYTES:
                self._feed_readers()
            elif not self._loop.is_scheduled(self._feed_readers):
                self._loop.after(_GATHER_SECONDS, self._feed_readers)
        return bool(data)

    def _feed_readers(self) -> None:
        self._loop.cancel(self._feed_readers)
        for stream in list(self._readers):
            self._feed(stream)
        self._pace()

    def _feed(self, stream: Stream) -> None:
        offset = self._readers[stream]
        if offset < self.output.start:
            del self._readers[stream]
            stream.end(self._ending_for_reader_at(offset))
            return
        while offset < self.output.size and stream.has_credit:
            kind, data = self.output.read(offset)
            offset += len(data)
            stream.send(kind, data, more=bool(self.exit) and offset >= self.output.size)
            if self.output.note_delivered(offset):
                self._are_readers_stalled = False
                if self._is_paused:
                    self._loop.after(_READER_WAIT_SECONDS, self._stop_waiting)
        self._readers[stream] = offset
        if self.exit and offset >= self.output.size:
            del self._readers[stream]
            stream.end(self.exit)

    def _ending_for_reader_at(self, offset: int) -> Mapping[str, object]:
        """Skipping ahead would put the reader's count of bytes, and so its next offset, out."""
        if self.exit:
            return {**self.exit, "dropped_bytes": self.output.dropped + self.output.size - offset}
        message = (
            f"The output before offset {self.output.start} has been read, and is no longer kept. "
            f"Attach from a later one; the present end is {self.output.size}."
        )
        return RpcError("FAILED_PRECONDITION", "OUTPUT_EXPIRED", message).result

    def _pace(self) -> None:
        """Holds the command back, as a pipe would, while a reader is catching up."""
        can_wait = bool(self._readers) and not (self._are_readers_stalled or self._has_ended)
        if (must_pause := can_wait and self.output.awaits_reader) == self._is_paused:
            return
        self._is_paused = must_pause
        for fd in self._pipes:
            self._loop.on_readable(fd, None if must_pause else partial(self._read, fd))
        if must_pause:
            self._loop.after(_READER_WAIT_SECONDS, self._stop_waiting)
        else:
            self._loop.cancel(self._stop_waiting)

    def _stop_waiting(self) -> None:
        self._are_readers_stalled = True
        self._pace()

    def _reaped(self, pid: int, status: int, usage: resource.struct_rusage) -> None:
        self._cpu_seconds += usage.ru_utime + usage.ru_stime
        self._peak_memory_bytes = max(self._peak_memory_bytes, usage.ru_maxrss * 1024)
        if pid == self._pid and not self._has_ended:
            del self._processes.on_reaped[pid]
            self._has_ended, self._status, self._ended = True, status, time.monotonic()
            self._loop.cancel(self._time_out)
            self._loop.cancel(self._check_cpu)
            self._loop.after(0, self._settle)

    def _settle(self) -> None:
        """Runs after the first process has ended, until there is nothing more to wait for."""
        now = time.monotonic()
        is_dying = False
        if (self._stop_reason or self._kills_descendants) and self._processes.tagged(self.tag):
            self._left_processes = True
            if now >= self._kill_time:
                self._kill()
            is_dying = now < self._ended + _KILL_WAIT_SECONDS
        for fd in list(self._pipes):
            for _ in range(_MAX_DRAIN_READS):
                if not self._read(fd):
                    break
        if is_dying or (self._pipes and now < self._ended + _DRAIN_SECONDS):
            self._loop.after(_SETTLE_POLL_SECONDS, self._settle)
        else:
            self._finish(os.waitstatus_to_exitcode(self._status))

    def _reason(self, code: int) -> str:
        """A negative code is the signal that ended the first process."""
        if self._stop_reason not in (None, "TIMEOUT"):
            return str(self._stop_reason)
        if code < 0 and self.was_signalled and not self._stop_reason:
            return "KILLED"
        if code or self._stop_reason:
            wrote_too_much = code in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ)
            if hit := self._monitor.limit_hit_since(self._hits_before, walk=wrote_too_much):
                return hit
        if code == -signal.SIGXFSZ:
            return "DISK_LIMIT"
        return self._stop_reason or ("KILLED" if code < 0 else "EXITED")

    def _finish(self, code: int) -> None:
        self._processes.on_reaped.pop(self.tag, None)
        self._has_ended = True
        self.output.keep_tail()
        self.exit = {
            "code": code if code >= 0 else 128 - code,
            "reason": self._reason(code),
            "seconds": self._ended - self._started,
            "cpu_seconds": max(self._cpu_seconds, self._polled_cpu_seconds),
            "peak_memory_bytes": self._peak_memory_bytes,
            "dropped_bytes": self.output.dropped,
            "killed_descendants": self._kills_descendants and self._left_processes,
        }
        self._loop.cancel(self._kill)
        if self.stdin:
            self.stdin.abandon()
            self.close_stdin()
        while self.on_exit:
            self.on_exit.pop()()
        self._feed_readers()
