"""Commands from start to exit, kept by id so that a repeated request never runs twice."""

from __future__ import annotations

import errno
import io
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from . import frames
from .channel import Stream
from .frames import TYPE_CHECKING, RpcError
from .launch import Launch, resize_terminal
from .layout import WORKSPACE
from .ledger import Ledger
from .loop import Callback, Loop, Writer, read
from .monitor import Monitor
from .output import OutputLog, unnamed_file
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
# Enough to empty the largest pipe that a command can ask for.
_MAX_DRAIN_READS = 17
# Past any of these, the oldest finished commands lose their output, and keep their exit.
_MAX_KEPT_DISK_BYTES = 256 << 20
_MAX_KEPT_MEMORY_BYTES = 4 << 20
# The least that one output counts for, which bounds their number and their descriptors.
_MIN_DISK_CHARGE_BYTES, _MIN_MEMORY_CHARGE_BYTES = 2 << 20, 4096
_MAX_REMEMBERED_EXITS = 20_000
_MAX_REMEMBERED_WRITES = 256
_KILLED_CODE = 128 + signal.SIGKILL
_END_OF_TERMINAL_INPUT = b"\x04"
_TERMINAL_ENV = {"TERM": "xterm-256color"}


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
            self._feed_readers()
        return bool(data)

    def _feed_readers(self) -> None:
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
            stream.send(kind, data)
            offset += len(data)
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


class Commands:
    def __init__(
        self,
        loop: Loop,
        processes: Processes,
        monitor: Monitor,
        ledger: Ledger,
        shell: str,
        on_exit: Callback,
        ended_by: str,
    ) -> None:
        """`ended_by` is the reason for the commands that were running when the last guest ended."""
        self.env: dict[str, str] = {}
        self._loop = loop
        self._processes = processes
        self._monitor = monitor
        self._shell = shell
        self._ended_by = ended_by
        self._on_exit = on_exit
        self._running: dict[str, Command] = {}
        self._finished: dict[str, Command] = {}
        self._exits: dict[str, tuple[messages.Exit, int]] = {}  # With the size of a lost output.
        self._known: dict[str, tuple[str, int]] = {}  # Each id's fingerprint and tag.
        self._kept_disk_bytes = self._kept_memory_bytes = 0
        monitor.on_disk_full.append(self._stop_foreground)
        self._ledger = ledger
        for name, noted in ledger.take("command", self._to_remember).items():
            with suppress(ValueError, TypeError):
                self._recall(name, *noted)

    @property
    def are_running_in_foreground(self) -> bool:
        return any(not command.is_background for command in self._running.values())

    def run(self, stream: Stream, request: messages.Exec, may_start: Callback) -> None:
        """Input is gathered first, so a caller that vanishes midway has started nothing."""
        if not request["has_stdin"] or request["id"] in self._known:
            self._run(stream, request, None)
            return
        stdin = unnamed_file()

        def gather(chunk: bytes) -> None:
            stdin.write(chunk)
            stream.acknowledge(chunk)
            if not chunk:
                with stdin:
                    may_start()
                    self._run(stream, request, stdin)

        stream.consume(gather)

    def attach(self, stream: Stream, request: messages.Attachment) -> None:
        name = request["id"]
        if name not in self._running:
            self._check_known(name)
        if request["announce"] and name in self._running:
            stream.send(frames.STARTED)
        if request["background"]:
            stream.end({})
        elif command := self._running.get(name) or self._finished.get(name):
            stream.on_cancel = partial(command.detach, stream)
            command.attach(stream, request["offset"])
        else:
            ended, size = self._exits[name]
            dropped = ended["dropped_bytes"] + max(0, size - request["offset"])
            stream.end({**ended, "dropped_bytes": dropped})

    def wait(self, stream: Stream, request: messages.Wait) -> None:
        if command := self._running.get(request["id"]):
            command.on_exit.append(partial(stream.end, {}))
        else:
            stream.end({})

    def signal(self, stream: Stream, request: messages.Signal) -> None:
        name = request["id"]
        tag = self._check_known(name) if name else None
        for command in self._running.values():
            command.was_signalled |= tag in (None, command.tag)
        self._processes.signal(tag, request["signal"])
        stream.end({})

    def write_stdin(self, stream: Stream, request: messages.WriteStdin) -> None:
        command = self._running.get(request["id"])
        self._check_known(request["id"])
        message = "The command's input is closed: it has ended, or was started without open_stdin."
        closed = RpcError("FAILED_PRECONDITION", "STDIN_CLOSED", message)
        if not command or not (stdin := command.stdin):
            raise closed

        def written(chunk: bytes) -> None:
            stream.acknowledge(chunk)
            if stdin.broken:
                stream.end(closed.result)

        offset = request.get("offset", 0)
        unwritten = partial(command.unwritten, request.get("operation_id", ""))

        def write(chunk: bytes) -> None:
            nonlocal offset
            if chunk:
                stdin.write(unwritten(offset, chunk), partial(written, chunk))
                offset += len(chunk)
                return
            is_terminal = command.has_terminal
            ending = _END_OF_TERMINAL_INPUT if request["close"] and is_terminal else b""
            stdin.write(unwritten(offset, ending), partial(stream.end, {}))
            if request["close"] and not is_terminal:
                command.close_stdin()

        stream.consume(write)

    def resize(self, stream: Stream, request: messages.Resize) -> None:
        command = self._running.get(request["id"])
        self._check_known(request["id"])
        if not (command and command.has_terminal and command.stdin):
            message = "The command has no terminal: it has ended, or was started without one."
            raise RpcError("FAILED_PRECONDITION", "NO_TERMINAL", message)
        resize_terminal(command.stdin.fd, request["size"])
        stream.end({})

    def _check_known(self, name: str) -> int:
        if name not in self._known:
            message = f"This sandbox has run no command with the exec_id {name!r}."
            raise RpcError("NOT_FOUND", "EXEC_NOT_FOUND", message)
        return self._known[name][1]

    def _run(self, stream: Stream, request: messages.Exec, stdin: io.FileIO | None) -> None:
        name = request["id"]
        if name in self._known:
            if self._known[name][0] != request["fingerprint"]:
                message = f"The exec_id {name!r} belongs to another command. Choose a new one."
                raise RpcError("ALREADY_EXISTS", "EXEC_ID_IN_USE", message)
            self.attach(stream, request)
            return
        if request["fingerprint"]:
            self._ledger.note("command", name, [request["fingerprint"]])
        command = self._start(request, stdin)
        self._running[name] = command
        if request["fingerprint"]:
            self._known[name] = request["fingerprint"], command.tag
        self.attach(stream, request)
        if not request["fingerprint"]:
            stream.on_cancel = partial(command.stop, "KILLED")
        if command.exit:
            self._retire(name)
        else:
            command.on_exit.append(partial(self._retire, name))

    def _start(self, request: messages.Exec, stdin: io.FileIO | None) -> Command:
        env = (_TERMINAL_ENV if request["terminal"] else {}) | self.env | request["env"]
        command = Command(self._loop, self._processes, self._monitor, request)

        def launch(tag: int) -> Launch:
            whole_env = env | _network_variables(request, env)
            return Launch(self._processes, tag, request, whole_env, self._shell, stdin)

        command.start(launch)
        if stdin and command.stdin:
            stdin.seek(0)
            command.stdin.write(stdin.readall())
        return command

    def _retire(self, name: str) -> None:
        command = self._running.pop(name)
        if not command.is_background:
            self._on_exit()
        if name not in self._known:
            return
        self._finished[name] = command
        self._ledger.note("command", name, self._summary(name))
        self._charge(command, 1)
        while len(self._finished) > 1 and (
            self._kept_disk_bytes > _MAX_KEPT_DISK_BYTES
            or self._kept_memory_bytes > _MAX_KEPT_MEMORY_BYTES
        ):
            oldest = next(iter(self._finished))
            evicted = self._finished.pop(oldest)
            self._charge(evicted, -1)
            assert evicted.exit
            self._exits[oldest] = evicted.exit, evicted.output.size
        while len(self._exits) > _MAX_REMEMBERED_EXITS:
            oldest = next(iter(self._exits))
            del self._exits[oldest], self._known[oldest]

    def _to_remember(self) -> Iterator[tuple[str, list[object]]]:
        return ((name, self._summary(name)) for name in self._known)

    def _summary(self, name: str) -> list[object]:
        """The arguments of `_recall`."""
        command = self._running.get(name) or self._finished.get(name)
        ended, size = (command.exit, command.output.size) if command else self._exits[name]
        ending = [ended["code"], ended["reason"], size + ended["dropped_bytes"]] if ended else []
        return [self._known[name][0], *ending]

    def _recall(
        self,
        name: str,
        fingerprint: str,
        code: int = _KILLED_CODE,
        reason: str = "",
        size: int = 0,
    ) -> None:
        """A command from before a pause, which ended it if nothing else had."""
        ended: messages.Exit = {
            "code": int(code),
            "reason": str(reason or self._ended_by),
            "seconds": 0.0,
            "cpu_seconds": 0.0,
            "peak_memory_bytes": 0,
            "dropped_bytes": 0,
        }
        self._exits[name] = ended, int(size)
        self._known[name] = fingerprint, self._processes.new_tag()

    def _charge(self, command: Command, sign: int) -> None:
        output = command.output
        self._kept_memory_bytes += sign * max(output.memory_bytes, _MIN_MEMORY_CHARGE_BYTES)
        if output.disk_bytes:
            self._kept_disk_bytes += sign * max(output.disk_bytes, _MIN_DISK_CHARGE_BYTES)

    def _stop_foreground(self) -> None:
        for command in self._running.values():
            if not command.is_background:
                command.stop("DISK_LIMIT")


def _network_variables(request: messages.Exec, env: dict[str, str]) -> dict[str, str]:
    """Imports late, so that a sandbox with no network never pays for it."""
    if request["authorities"] is None:
        return {}
    from . import java

    changed = java.proxy_variables(env)
    if authorities := request["authorities"]:
        from . import trust

        folder = os.path.join(WORKSPACE, request["cwd"])
        changed |= trust.variables(env | changed, folder, authorities)
    return changed
