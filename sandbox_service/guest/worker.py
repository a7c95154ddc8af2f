"""The process that does file operations, each on a thread.

It is apart from PID 1 so that an operation may block, start children or run out of memory without
harm to the sandbox.
"""

from __future__ import annotations

import _thread
import gc
import io
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import suppress

from . import frames
from .frames import TYPE_CHECKING, RpcError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

    from sandbox_service import messages


class CutOff(Exception):
    """The caller has gone. Not an OSError, which an operation might take for a file's fault."""


def start(disk_bytes: int) -> tuple[int, socket.socket]:
    """Gives the pid, and the socket that takes connections. Closing that ends the worker."""
    ours, theirs = socket.socketpair()
    with theirs:
        if (pid := os.fork()) == 0:
            try:
                _serve(theirs, disk_bytes)
            finally:
                os._exit(0)
    ours.setblocking(False)
    return pid, ours


def _serve(control: socket.socket, disk_bytes: int) -> None:
    gc.freeze()  # Collecting one of the guest's objects would close a descriptor that is now ours.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.closerange(3, control.fileno())
    os.closerange(control.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    while fds := socket.recv_fds(control, 1, 1)[1]:
        os.set_inheritable(fds[0], False)
        connection = socket.socket(fileno=fds[0])
        try:
            # `threading` would wait for it to start, and take the interpreter's lock from it.
            _thread.start_new_thread(_serve_operation, (connection, disk_bytes))
        except RuntimeError:  # The process limit.
            connection.close()


def _serve_operation(connection: socket.socket, disk_bytes: int) -> None:
    with connection, suppress(OSError):
        connection.sendall(frames.encode(frames.STARTED, 0))
        try:
            result = frames.encode_message(frames.END, 0, _perform(connection, disk_bytes))
        except Exception as error:
            result = frames.encode_message(frames.END, 0, _explain(error).result)
        connection.sendall(result)


def _perform(connection: socket.socket, disk_bytes: int) -> messages.Performed:
    from .workspace import perform
    from .workspace.context import Context

    payloads = _payloads(connection)
    call: messages.Perform = frames.decode_message(next(payloads))
    source = io.BufferedReader(_Source(payloads if call["has_source"] else None))
    with io.BufferedWriter(_Sink(connection), frames.MAX_PAYLOAD_BYTES) as sink:
        return {"result": perform(call["name"], call["request"], Context(source, sink, disk_bytes))}


def _explain(error: Exception) -> RpcError:
    if isinstance(error, RpcError):
        return error
    if isinstance(error, CutOff):
        return RpcError("CANCELLED", "CUT_OFF", "The call ended before the operation did.")
    return RpcError("INTERNAL", "OPERATION_FAILED", f"The operation failed: {error!r}")


def _payloads(connection: socket.socket) -> Iterator[bytes]:
    reader = frames.FrameReader()
    with suppress(OSError):
        while data := connection.recv(frames.MAX_PAYLOAD_BYTES):
            for _, _, payload in reader.feed(data):
                yield payload
    raise CutOff


class _Source(io.RawIOBase):
    def __init__(self, payloads: Iterator[bytes] | None) -> None:
        self._payloads = payloads
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        if not self._pending and self._payloads:
            payload = next(self._payloads, None)
            if payload is None:
                raise CutOff
            if not payload:
                self._payloads = None
            self._pending = memoryview(payload)
        target = memoryview(buffer)
        count = min(len(target), len(self._pending))
        target[:count], self._pending = self._pending[:count], self._pending[count:]
        return count


class _Sink(io.RawIOBase):
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer) -> int:
        payload = bytes(memoryview(data)[: frames.MAX_PAYLOAD_BYTES])
        try:
            self._connection.sendall(frames.encode(frames.DATA, 0, payload))
        except OSError:
            raise CutOff from None
        return len(payload)
