"""A small event loop: descriptors and timers."""

import os
import select
import sys
import time
from collections import deque
from collections.abc import Callable

Callback = Callable[[], object]


def nothing() -> None:
    """A callback for what nobody waits for."""


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: dict[Callback, float] = {}

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        self._set(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        self._set(self._writers, fd, callback)

    def close(self, fd: int) -> None:
        self.on_readable(fd, None)
        self.on_writable(fd, None)
        os.close(fd)

    def after(self, seconds: float, callback: Callback) -> None:
        """A callback has one timer: setting it again moves it."""
        self._timers[callback] = time.monotonic() + seconds

    def cancel(self, callback: Callback) -> None:
        self._timers.pop(callback, None)

    def is_scheduled(self, callback: Callback) -> bool:
        return callback in self._timers

    def run(self) -> None:
        while True:
            try:
                self._turn()
            except Exception:  # One stream's fault must not end the sandbox. The service logs it.
                sys.excepthook(*sys.exc_info())

    def _turn(self) -> None:
        wait = min(self._timers.values(), default=float("inf")) - time.monotonic()
        for fd, events in self._poll.poll(min(max(wait, 0), 3600) * 1000):
            if events & ~select.POLLOUT:
                self._readers.get(fd, nothing)()
            if events & ~select.POLLIN:
                self._writers.get(fd, nothing)()
        now = time.monotonic()
        for callback in [callback for callback, due in self._timers.items() if due <= now]:
            if self._timers.get(callback, float("inf")) <= now:
                del self._timers[callback]
                callback()

    def _set(self, callbacks: dict[int, Callback], fd: int, callback: Callback | None) -> None:
        if callback:
            callbacks[fd] = callback
        elif callbacks.pop(fd, None) is None:
            return
        events = select.POLLIN * (fd in self._readers) | select.POLLOUT * (fd in self._writers)
        if events:
            self._poll.register(fd, events)
        else:
            self._poll.unregister(fd)


def read(fd: int, size: int) -> bytes | None:
    """None if nothing is there yet. A reset connection or a closed terminal reads as the end."""
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return None
    except OSError:
        return b""


class Writer:
    """Writes in order without blocking. Its users bound the queue, with credits."""

    def __init__(self, loop: Loop, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.broken = False
        self._loop = loop
        self._queue: deque[tuple[memoryview, Callback]] = deque()
        self._flushing = False

    def write(self, data: bytes, then: Callback = nothing) -> None:
        """Calls `then` once the data is written, or dropped because the reader has gone."""
        self._queue.append((memoryview(data), then))
        if len(self._queue) == 1 and not self._flushing:
            self._flush()

    def clear(self) -> None:
        self._queue.clear()

    def abandon(self) -> None:
        """Drops what is queued and all that comes later."""
        self.broken = True
        if not self._flushing:
            self._flush()

    def close(self) -> None:
        """After what is queued. Later data is dropped, as the number may be another file's."""

        def close_descriptor() -> None:
            self._loop.close(self.fd)
            self.broken, self.fd = True, -1

        self.write(b"", close_descriptor)

    def _flush(self) -> None:
        self._flushing = True
        while self._queue:
            data, then = self._queue[0]
            try:
                written = len(data) if self.broken or not data else os.write(self.fd, data)
            except BlockingIOError:
                break
            except OSError:
                self.broken = True
                continue
            if written < len(data):
                self._queue[0] = (data[written:], then)
                break
            self._queue.popleft()
            then()
        self._flushing = False
        self._loop.on_writable(self.fd, self._flush if self._queue else None)
