"""The guest's requests, its fencing epoch and its expiry."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial

from . import gvisor, kernel
from .channel import Channel, Stream
from .commands import Commands
from .frames import TYPE_CHECKING, VERSION, RpcError
from .freezer import Freezer
from .history import History
from .launch import find_shell
from .layout import EXPIRED_MARK, IMAGE_MARK, STATE, TOOLCHAINS, WORKSPACE
from .ledger import Ledger
from .loop import Loop
from .monitor import Monitor
from .processes import Processes

if TYPE_CHECKING:
    from sandbox_service import messages

    from .operations import Operations
    from .tunnels import Tunnels

# A guest that no service has spoken to, because it died as the container started, exits after this.
_UNCLAIMED_SECONDS = 120
# These are the service's own doing, and keep no sandbox alive.
_HOUSEKEEPING = ("describe", "usage", "measured", "free_memory", "accept", "wait")
# These wait while a checkpoint is made.
_DEFERRED = ("run", "attach", "wait", "signal", "write_stdin", "resize", "perform")
# The clock that files' times come from, which runs a few milliseconds behind the exact one.
_CLOCK_REALTIME_COARSE = 5
_GLIBC_LOADERS = ("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1")


class Guest:
    def __init__(self, loop: Loop) -> None:
        # Told whether its files outlast its expiry, and how far off that can be.
        self.on_terms: Callable[[bool, float], object] = lambda *_: None
        self._loop = loop
        self._processes = Processes(loop)
        self._freezer = Freezer(loop, self._processes)
        self._ledger = Ledger()
        self._start_time = time.clock_gettime(_CLOCK_REALTIME_COARSE)
        self._folders: list[str] = []
        self._keeps_files = False
        self._epoch = 0
        self._record = ""
        self._ttl: float = _UNCLAIMED_SECONDS
        self._kept_until = 0.0
        self._last_used = time.monotonic()
        self._expire()

    def dispatch(self, stream: Stream, request: messages.Request) -> None:
        self._freezer.note_request()
        may_wait = request["op"] in _DEFERRED and request.get("name") != "pack_files"
        if may_wait and self._freezer.defers(stream, partial(self.dispatch, stream, request)):
            return
        self._check_epoch(request)
        if request["op"] not in _HOUSEKEEPING:
            self._note_use()
        # For a request that takes effect later, when a newer epoch may have come.
        fence = partial(self._check_epoch, request)
        match request["op"]:
            case "run":
                self._commands.run(stream, request, fence)
            case "attach":
                self._commands.attach(stream, request)
            case "wait":
                self._commands.wait(stream, request)
            case "signal":
                self._commands.signal(stream, request)
            case "write_stdin":
                self._commands.write_stdin(stream, request)
            case "resize":
                self._commands.resize(stream, request)
            case "perform":
                self._operations.perform(stream, request, fence)
            case "connect":
                self._tunnels.connect(stream, request["port"])
            case "accept":
                self._tunnels.accept(stream)
            case "freeze":
                self._freezer.freeze(stream)
            case _:
                stream.end(self._answer(request) or {})

    def _answer(self, request: messages.Request) -> Mapping[str, object] | None:
        """For the requests that end at once."""
        match request["op"]:
            case "prepare":
                return self._prepare(request)
            case "claim":
                return self._claim(request)
            case "describe":
                return self._describe()
            case "halt":
                return self._halt()
            case "touch":
                kept_until = self._last_used + request.get("keep_alive", 0)
                self._kept_until = max(self._kept_until, kept_until)
                self._keeps_files = request.get("keeps_files", self._keeps_files)
                self.on_terms(self._keeps_files, self._seconds_left())
            case "usage":
                self._monitor.disk_share = request["disk_share"]
                return self._monitor.usage()
            case "measured":
                self._monitor.take_measurement(request["disk_bytes"])
            case "free_memory":
                self._monitor.free_memory()
            case unknown:
                raise RpcError("INTERNAL", "GUEST_FAILED", f"The guest has no request {unknown}.")
        return None

    def _check_epoch(self, request: messages.Request) -> None:
        epoch = request.get("epoch", 0)
        assert isinstance(epoch, int)
        if 0 < epoch < self._epoch:
            message = f"Epoch {epoch} is stale: this sandbox now belongs to epoch {self._epoch}."
            raise RpcError("FAILED_PRECONDITION", "STALE_EPOCH", message)
        if epoch > self._epoch:
            self._epoch = epoch
            self._ledger.note("epoch", "", epoch)

    def _prepare(self, request: messages.Prepare) -> messages.Prepared:
        shell = find_shell(request["env"])
        flaw = _flaw_of_image(is_new=request.get("files") != "own") if shell else "has no `sh`"
        if flaw or not shell:
            message = f"The image {flaw}, so it can't be this sandbox. Choose another."
            raise RpcError("INVALID_ARGUMENT", "IMAGE_UNUSABLE", message)
        if gvisor.IS_GVISOR:
            gvisor.check_storage(request["folders"])
        self._take_over_files(request)
        self._folders = request["folders"]
        self._disk_bytes: int = request["disk_bytes"]
        self._monitor = Monitor(self._loop, self._processes, request, self._start_time)
        history = History(self._ledger, self._processes.new_tag, request.get("ended_by", "KILLED"))
        self._commands = Commands(
            self._loop, self._processes, self._monitor, history, shell, self._note_use
        )
        self._commands.env = request["env"]
        return {"version": VERSION, "start_time": self._start_time, "is_gvisor": gvisor.IS_GVISOR}

    def _take_over_files(self, request: messages.Prepare) -> None:
        match request.get("files", "image"):
            case "image" if os.listdir(WORKSPACE):
                os.close(os.open(IMAGE_MARK, os.O_CREAT))
            case "layer":
                from .lifetime import finish_layered_start

                finish_layered_start()
            case "own" if os.path.lexists(EXPIRED_MARK):
                message = "The sandbox had expired, and has given up its files. Make a new one."
                raise RpcError("FAILED_PRECONDITION", "FILES_LOST", message)
            case "own":
                self._start_time, self._keeps_files = request["start_time"], True
                self._ledger.load()
        noted = self._ledger.take("epoch", lambda: [("", self._epoch)]).get("")
        self._epoch = noted if isinstance(noted, int) else 0

    def _halt(self) -> messages.Halted:
        self._processes.signal(None, signal.SIGKILL)
        with suppress(OSError):  # A command may have closed the folder.
            kernel.sync_file_system(STATE)
        size, is_partial = self._monitor.settled_size()
        return {"epoch": self._epoch, "disk_bytes": size, "needs_measuring": is_partial}

    def _claim(self, request: messages.Claim) -> messages.Claimed:
        self._commands.env |= request["env"]
        self._record, self._ttl = request["record"], request["ttl"]
        self._keeps_files = request.get("keeps_files", False)
        self._expire()
        self.on_terms(self._keeps_files, self._seconds_left())
        self._monitor.disk_share = request["disk_share"]
        return {"has_room": self._monitor.has_room()}

    def _describe(self) -> messages.Description:
        return {
            "version": VERSION,
            "record": self._record,
            "seconds_left": self._seconds_left(),
            "is_busy": self._is_busy,
            "start_time": self._start_time,
            "folders": self._folders,
            "is_gvisor": gvisor.IS_GVISOR,
        }

    # These two import `socket`, which a sandbox that only runs commands never pays for.
    @cached_property
    def _operations(self) -> Operations:
        from .operations import Operations

        return Operations(
            self._loop, self._processes, self._monitor, self._ledger, self._disk_bytes
        )

    @cached_property
    def _tunnels(self) -> Tunnels:
        from .tunnels import Tunnels

        return Tunnels(self._loop)

    def _note_use(self) -> None:
        self._last_used = time.monotonic()

    @property
    def _is_busy(self) -> bool:
        return hasattr(self, "_commands") and self._commands.are_running_in_foreground

    def _seconds_left(self) -> float:
        if self._is_busy:
            self._note_use()
        return max(self._last_used + self._ttl, self._kept_until) - time.monotonic()

    def _expire(self) -> None:
        """The container ends when the guest exits."""
        seconds = self._seconds_left()
        if seconds <= 0:
            try:
                self._discard_files()
            finally:
                os._exit(0)
        self._loop.after(seconds, self._expire)

    def _discard_files(self) -> None:
        from .lifetime import discard_files

        self._processes.signal(None, signal.SIGKILL)
        if not self._keeps_files:
            discard_files([folder for folder in self._folders if folder != "/"])


def _flaw_of_image(*, is_new: bool) -> str | None:
    if is_new and not os.access(WORKSPACE, os.W_OK):
        return f"doesn't let its user write to {WORKSPACE}"
    if os.path.realpath(WORKSPACE) != WORKSPACE:
        return f"has a link on the way to {WORKSPACE}"
    if os.path.isdir(TOOLCHAINS) and not any(map(os.path.exists, _GLIBC_LOADERS)):
        return "has no glibc, which toolchains need"
    return None


def main(key_hash: str | None = None, has_keeper: bool = False) -> None:
    loop = Loop()
    guest = Guest(loop)
    kernel.protect_guest()
    if has_keeper:
        from .lifeline import Lifeline

        guest.on_terms = Lifeline(loop).report
    channel = Channel(loop, guest.dispatch)
    if key_hash:
        kernel.drop_relay_capability()
        channel.listen(key_hash)
    loop.run()
