"""The guest's requests, its fencing epoch and its expiry."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import cached_property, partial

from . import kernel
from .commands import Commands
from .frames import TYPE_CHECKING, Refusal
from .launch import find_shell
from .layout import WORKSPACE
from .link import Link, Stream
from .loop import Loop
from .processes import Processes
from .watch import Watch

if TYPE_CHECKING:
    from .frames import Message
    from .operations import Operations
    from .tunnels import Tunnels

# A guest that no service has spoken to, because it died as the container started, exits after this.
_UNCLAIMED_SECONDS = 120
# These are the service's own doing, and keep no sandbox alive.
_NOT_USE = ("describe", "measured", "free_memory", "accept", "wait")


class Guest:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._processes = Processes(loop)
        self._epoch = 0
        self._record = ""
        self._ttl: float = _UNCLAIMED_SECONDS
        self._kept_until = 0.0
        self._last_used = time.monotonic()
        self._handlers: dict[str, Callable[[Stream, Message], None]] = {
            "prepare": self._prepare,
            "claim": self._claim,
            "touch": self._touch,
            "describe": self._describe,
        }
        self._expire()

    def dispatch(self, stream: Stream, request: Message) -> None:
        self._check_epoch(request)
        if request["op"] not in _NOT_USE:
            self._note_use()
        self._handlers[request["op"]](stream, request)

    def _check_epoch(self, request: Message) -> None:
        epoch = request.get("epoch", 0)
        if 0 < epoch < self._epoch:
            message = f"Epoch {epoch} is stale: this sandbox now belongs to epoch {self._epoch}."
            raise Refusal("FAILED_PRECONDITION", "STALE_EPOCH", message)
        self._epoch = max(self._epoch, epoch)

    def _prepare(self, stream: Stream, request: Message) -> None:
        shell = find_shell(request["env"])
        if not shell or not os.access(WORKSPACE, os.W_OK):
            lack = f"declares a VOLUME at {WORKSPACE}" if shell else "has no `sh`"
            message = f"The image {lack}, so it can't be a sandbox. Choose another."
            raise Refusal("INVALID_ARGUMENT", "IMAGE_UNUSABLE", message)
        self._disk_bytes: int = request["disk_bytes"]
        self._watch = Watch(self._loop, self._processes, request)
        commands = self._commands = Commands(
            self._loop, self._processes, self._watch, shell, self._note_use
        )
        commands.env = request["env"]
        self._handlers |= {
            "run": lambda stream, request: commands.run(stream, request, self._fence(request)),
            "attach": commands.attach,
            "wait": commands.wait,
            "signal": commands.signal,
            "write_stdin": commands.write_stdin,
            "resize": commands.resize,
            "perform": self._perform,
            "measured": self._measured,
            "free_memory": self._free_memory,
            "connect": lambda stream, request: self._tunnels.connect(stream, request["port"]),
            "accept": lambda stream, _: self._tunnels.accept(stream),
        }
        stream.end({})

    def _claim(self, stream: Stream, request: Message) -> None:
        self._commands.env |= request["env"]
        self._record, self._ttl = request["record"], request["ttl"]
        self._expire()
        self._watch.disk_share = request["disk_share"]
        stream.end({"has_room": self._watch.has_room()})

    def _touch(self, stream: Stream, request: Message) -> None:
        self._kept_until = max(self._kept_until, self._last_used + request.get("keep_alive", 0))
        stream.end({})

    def _describe(self, stream: Stream, request: Message) -> None:
        if "disk_share" in request:
            self._watch.disk_share = request["disk_share"]
            stream.end(self._watch.usage())
            return
        left = self._seconds_left()
        stream.end({"record": self._record, "seconds_left": left, "is_busy": self._is_busy})

    def _measured(self, stream: Stream, request: Message) -> None:
        self._watch.take_measurement(request["disk_bytes"])
        stream.end({})

    def _free_memory(self, stream: Stream, _: Message) -> None:
        self._watch.free_memory()
        stream.end({})

    def _perform(self, stream: Stream, request: Message) -> None:
        self._operations.perform(stream, request, self._fence(request))

    def _fence(self, request: Message) -> Callable[[], None]:
        """For a request that takes effect later, when a newer epoch may have come."""
        return partial(self._check_epoch, request)

    # These two import `socket`, which a sandbox that only runs commands never pays for.
    @cached_property
    def _operations(self) -> Operations:
        from .operations import Operations

        return Operations(self._loop, self._processes, self._watch, self._disk_bytes)

    @cached_property
    def _tunnels(self) -> Tunnels:
        from .tunnels import Tunnels

        return Tunnels(self._loop)

    def _note_use(self) -> None:
        self._last_used = time.monotonic()

    @property
    def _is_busy(self) -> bool:
        return "run" in self._handlers and self._commands.are_running_in_foreground

    def _seconds_left(self) -> float:
        if self._is_busy:
            self._note_use()
        return max(self._last_used + self._ttl, self._kept_until) - time.monotonic()

    def _expire(self) -> None:
        """The engine removes the container and its volumes when the guest exits."""
        seconds = self._seconds_left()
        if seconds <= 0:
            os._exit(0)
        self._loop.after(seconds, self._expire)


def main() -> None:
    loop = Loop()
    guest = Guest(loop)
    kernel.protect_guest()
    Link(loop, guest.dispatch)
    loop.run()
