"""Relays file operations to the worker, and remembers their results by operation_id."""

from __future__ import annotations

import os
import signal
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from . import frames, worker
from .channel import Stream
from .frames import TYPE_CHECKING, RpcError
from .ledger import Ledger
from .loop import Callback, Loop, Writer, read
from .monitor import Monitor
from .processes import Processes

if TYPE_CHECKING:
    from typing import Any

    from sandbox_service import messages

_WORKER_IDLE_SECONDS = 300
# Past this, the oldest results are forgotten.
_MAX_REMEMBERED_BYTES = 8 << 20
_MIN_RESULT_CHARGE_BYTES = 400

_DISK_FULL = RpcError(
    "RESOURCE_EXHAUSTED",
    "DISK_LIMIT",
    "The sandbox's disk is full. Delete files, or ask for a larger limits.disk_bytes.",
)
_WORKER_DIED = RpcError(
    "RESOURCE_EXHAUSTED",
    "OPERATION_KILLED",
    "The operation was killed, by the sandbox's memory or process limit or by a command. "
    "Try again, or raise the limit.",
)


class Operation:
    """One call to the worker, over a socket of its own."""

    def __init__(
        self,
        loop: Loop,
        stream: Stream,
        request: messages.Perform,
        connection: socket.socket,
        may_finish: Callback,
        on_result: Callable[[Operation, dict[str, Any]], None],
    ) -> None:
        self.key = operation_key(request)
        self.is_upload: bool = request["has_source"]
        self.waiting: list[Callback] = []  # Repeats that came while it ran.
        self.retry: Callback | None = None
        self._loop = loop
        self._stream = stream
        self._connection = connection
        self._may_finish = may_finish
        self._on_result = on_result
        self._reader = frames.FrameReader()
        self._unsent: deque[tuple[int, int, bytes]] = deque()
        self._writer = Writer(loop, connection.fileno())
        self._has_all_input = not self.is_upload
        self._writer.write(frames.encode_message(frames.OPEN, 0, request))
        stream.on_credit = self._resume
        stream.on_cancel = self._abandon
        self._resume()

    def refuse_input(self, error: RpcError) -> None:
        if not self._has_all_input:
            self._stream.end(error.result)
            self._abandon()

    def _write(self, chunk: bytes) -> None:
        if not chunk:
            try:
                self._may_finish()
            except RpcError as error:
                self.refuse_input(error)
                return
            self._has_all_input = True
        frame = frames.encode(frames.DATA if chunk else frames.EOF, 0, chunk)
        self._writer.write(frame, partial(self._stream.acknowledge, chunk))

    def _abandon(self) -> None:
        """With an id and all of its input it runs on, for the repeat that will ask after it."""
        if not (self.key and self._has_all_input):
            self._writer.abandon()
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR if self.key else socket.SHUT_RDWR)
        self._resume()

    def _resume(self) -> None:
        """Passes on the worker's frames as credit allows, and reads more only when all are gone."""
        while self._unsent and (self._stream.ended or self._stream.has_credit):
            kind, _, payload = self._unsent.popleft()
            if kind == frames.END:
                self._finish(frames.decode_message(payload))
                return
            if kind == frames.STARTED:
                self.retry = None
                self._stream.consume(self._write)
            else:
                self._stream.send(frames.DATA, payload)
        self._loop.on_readable(self._writer.fd, None if self._unsent else self._read)

    def _read(self) -> None:
        data = read(self._writer.fd, frames.READ_BYTES)
        if data == b"":
            self._finish(_WORKER_DIED.result)
        elif data:
            self._unsent += self._reader.feed(data)
            self._resume()

    def _finish(self, result: dict[str, Any]) -> None:
        self._connection.detach()
        self._writer.abandon()
        self._writer.close()
        if self.retry:
            self.waiting.insert(0, self.retry)
        else:
            self._stream.end(result)
        self._on_result(self, result)


def operation_key(request: messages.Perform) -> str:
    operation_id = request["request"].get("operation_id")
    return f"{request['name']} {operation_id}" if operation_id else ""


class Operations:
    def __init__(
        self, loop: Loop, processes: Processes, monitor: Monitor, ledger: Ledger, disk_bytes: int
    ) -> None:
        self._loop = loop
        self._processes = processes
        self._monitor = monitor
        self._disk_bytes = disk_bytes
        self._worker: socket.socket | None = None
        self._worker_pid = 0
        self._running: set[Operation] = set()
        self._results: dict[str, tuple[dict[str, Any], int]] = {}
        self._remembered_bytes = 0
        monitor.is_uploading = lambda: any(operation.is_upload for operation in self._running)
        monitor.is_operating = lambda: bool(self._running)
        monitor.on_disk_full.append(self._stop_uploads)
        self._ledger = ledger
        for key, result in ledger.take("operation", self._to_remember).items():
            if isinstance(key, str) and isinstance(result, dict):
                self._remember(key, result)

    def perform(
        self,
        stream: Stream,
        request: messages.Perform,
        may_proceed: Callback,
        is_retry: bool = False,
    ) -> None:
        if stream.ended:
            return
        may_proceed()
        again = partial(stream.attempt, partial(self.perform, stream, request, may_proceed, True))
        key = operation_key(request)
        if key in self._results:
            stream.end(self._results[key][0])
        elif first := next((other for other in self._running if key and other.key == key), None):
            first.waiting.append(again)
        else:
            self._monitor.begin()
            if request["has_source"] and self._monitor.disk_is_full:
                raise _DISK_FULL.with_traceback(None)
            connection = self._connect()
            operation = Operation(self._loop, stream, request, connection, may_proceed, self._done)
            # A command may have killed the worker just before it could take this.
            operation.retry = None if is_retry else again
            self._running.add(operation)

    def _connect(self) -> socket.socket:
        """Starts a worker if there is none, or if the last one was killed."""
        ours, theirs = socket.socketpair()
        with theirs:
            if self._worker:
                with suppress(OSError):
                    socket.send_fds(self._worker, [b"."], [theirs.fileno()])
                    os.kill(self._worker_pid, signal.SIGCONT)  # In case a command stopped it.
                    return ours
            try:
                with self._processes.expendable():
                    self._worker_pid, self._worker = worker.start(self._disk_bytes)
                socket.send_fds(self._worker, [b"."], [theirs.fileno()])
            except OSError:
                raise _WORKER_DIED.with_traceback(None) from None
        return ours

    def _done(self, operation: Operation, result: dict[str, Any]) -> None:
        self._running.remove(operation)
        # One that was cut off, or was short of room, has not happened yet.
        code = result.get("refusal", [""])[0]
        if operation.key and code not in ("CANCELLED", "RESOURCE_EXHAUSTED", "INTERNAL"):
            self._remember(operation.key, result)
            self._ledger.note("operation", operation.key, result)
        self._loop.after(_WORKER_IDLE_SECONDS, self._stop_idle_worker)
        for again in operation.waiting:
            again()

    def _remember(self, key: str, result: dict[str, Any]) -> None:
        charge = _MIN_RESULT_CHARGE_BYTES + len(key) + len(repr(result))
        self._results[key] = result, charge
        self._remembered_bytes += charge
        while self._remembered_bytes > _MAX_REMEMBERED_BYTES:
            self._remembered_bytes -= self._results.pop(next(iter(self._results)))[1]

    def _to_remember(self) -> list[tuple[str, dict[str, Any]]]:
        return [(key, result) for key, (result, _) in self._results.items()]

    def _stop_idle_worker(self) -> None:
        if self._worker and not self._running:
            self._worker.close()
            self._worker = None

    def _stop_uploads(self) -> None:
        for operation in list(self._running):
            operation.refuse_input(_DISK_FULL)
