"""The sandbox's commands by id, so that a repeated request attaches and never runs twice."""

from __future__ import annotations

import io
import os
from functools import partial

from . import frames
from .command import Command
from .frames import TYPE_CHECKING, Refusal
from .launch import Launch, resize_terminal
from .layout import WORKSPACE
from .link import Stream
from .loop import Callback, Loop
from .output import unnamed_file
from .processes import Processes
from .watch import Watch

if TYPE_CHECKING:
    from .frames import Message

# Past any of these, the oldest finished commands lose their output, and keep their exit.
_MAX_KEPT_DISK_BYTES = 256 << 20
_MAX_KEPT_MEMORY_BYTES = 4 << 20
# The least that one output counts for, which bounds their number and their descriptors.
_MIN_DISK_CHARGE_BYTES, _MIN_MEMORY_CHARGE_BYTES = 2 << 20, 4096
_MAX_REMEMBERED_EXITS = 20_000
_END_OF_TERMINAL_INPUT = b"\x04"
_TERMINAL_ENV = {"TERM": "xterm-256color"}


class Commands:
    def __init__(
        self, loop: Loop, processes: Processes, watch: Watch, shell: str, on_exit: Callback
    ) -> None:
        self.env: dict[str, str] = {}
        self._loop = loop
        self._processes = processes
        self._watch = watch
        self._shell = shell
        self._on_exit = on_exit
        self._running: dict[str, Command] = {}
        self._finished: dict[str, Command] = {}
        self._exits: dict[str, Message] = {}  # Of the commands whose output is gone.
        self._known: dict[str, tuple[str, int]] = {}  # Each id's fingerprint and tag.
        self._kept_disk_bytes = self._kept_memory_bytes = 0
        watch.on_disk_full.append(self._stop_foreground)

    @property
    def are_running_in_foreground(self) -> bool:
        return any(not command.is_background for command in self._running.values())

    def run(self, stream: Stream, request: Message, may_start: Callback) -> None:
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

    def attach(self, stream: Stream, request: Message) -> None:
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
            ended = dict(self._exits[name])
            ended["dropped_bytes"] += max(0, ended.pop("size") - request["offset"])
            stream.end(ended)

    def wait(self, stream: Stream, request: Message) -> None:
        if command := self._running.get(request["id"]):
            command.on_exit.append(partial(stream.end, {}))
        else:
            stream.end({})

    def signal(self, stream: Stream, request: Message) -> None:
        name = request["id"]
        tag = self._check_known(name) if name else None
        for command in self._running.values():
            command.was_signalled |= tag in (None, command.tag)
        self._processes.signal(tag, request["signal"])
        stream.end({})

    def write_stdin(self, stream: Stream, request: Message) -> None:
        command = self._running.get(request["id"])
        self._check_known(request["id"])
        closed = Refusal(
            "FAILED_PRECONDITION",
            "STDIN_CLOSED",
            "The command's input is closed: it has ended, or was started without open_stdin.",
        )
        if not command or not (stdin := command.stdin):
            raise closed

        def written(chunk: bytes) -> None:
            stream.acknowledge(chunk)
            if stdin.broken:
                stream.end(closed.result)

        def write(chunk: bytes) -> None:
            if chunk:
                stdin.write(chunk, partial(written, chunk))
                return
            is_terminal = command.has_terminal
            ending = _END_OF_TERMINAL_INPUT if request["close"] and is_terminal else b""
            stdin.write(ending, partial(stream.end, {}))
            if request["close"] and not is_terminal:
                command.close_stdin()

        stream.consume(write)

    def resize(self, stream: Stream, request: Message) -> None:
        command = self._running.get(request["id"])
        self._check_known(request["id"])
        if not (command and command.has_terminal and command.stdin):
            raise Refusal(
                "FAILED_PRECONDITION",
                "NO_TERMINAL",
                "The command has no terminal: it has ended, or was started without one.",
            )
        resize_terminal(command.stdin.fd, request["size"])
        stream.end({})

    def _check_known(self, name: str) -> int:
        if name not in self._known:
            message = f"This sandbox has run no command with the exec_id {name!r}."
            raise Refusal("NOT_FOUND", "EXEC_NOT_FOUND", message)
        return self._known[name][1]

    def _run(self, stream: Stream, request: Message, stdin: io.FileIO | None) -> None:
        name = request["id"]
        if name in self._known:
            if self._known[name][0] != request["fingerprint"]:
                message = f"The exec_id {name!r} belongs to another command. Choose a new one."
                raise Refusal("ALREADY_EXISTS", "EXEC_ID_IN_USE", message)
            self.attach(stream, request)
            return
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

    def _start(self, request: Message, stdin: io.FileIO | None) -> Command:
        env = (_TERMINAL_ENV if request["terminal"] else {}) | self.env | request["env"]
        command = Command(self._loop, self._processes, self._watch, request)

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
        self._charge(command, 1)
        while len(self._finished) > 1 and (
            self._kept_disk_bytes > _MAX_KEPT_DISK_BYTES
            or self._kept_memory_bytes > _MAX_KEPT_MEMORY_BYTES
        ):
            oldest = next(iter(self._finished))
            evicted = self._finished.pop(oldest)
            self._charge(evicted, -1)
            self._exits[oldest] = {**(evicted.exit or {}), "size": evicted.output.size}
        while len(self._exits) > _MAX_REMEMBERED_EXITS:
            oldest = next(iter(self._exits))
            del self._exits[oldest], self._known[oldest]

    def _charge(self, command: Command, sign: int) -> None:
        output = command.output
        self._kept_memory_bytes += sign * max(output.memory_bytes, _MIN_MEMORY_CHARGE_BYTES)
        if output.disk_bytes:
            self._kept_disk_bytes += sign * max(output.disk_bytes, _MIN_DISK_CHARGE_BYTES)

    def _stop_foreground(self) -> None:
        for command in self._running.values():
            if not command.is_background:
                command.stop("DISK_LIMIT")


def _network_variables(request: Message, env: dict[str, str]) -> dict[str, str]:
    """Imports late, so that a sandbox with no network never pays for it."""
    if not request.get("has_network"):
        return {}
    from . import java

    changed = java.proxy_variables(env)
    if authorities := request["authorities"]:
        from . import trust

        folder = os.path.join(WORKSPACE, request["cwd"])
        changed |= trust.variables(env | changed, folder, authorities)
    return changed
