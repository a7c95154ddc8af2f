"""The requests that start commands, attach to them, signal them and write to them."""

from __future__ import annotations

import io
import os
from functools import partial

from . import frames
from .channel import Stream
from .execution import Command
from .frames import TYPE_CHECKING, RpcError
from .history import History
from .launch import Launch, resize_terminal
from .layout import WORKSPACE
from .loop import Callback, Loop
from .monitor import Monitor
from .output import unnamed_file
from .processes import Processes

if TYPE_CHECKING:
    from sandbox_service import messages

_END_OF_TERMINAL_INPUT = b"\x04"
_TERMINAL_ENV = {"TERM": "xterm-256color"}


class Commands:
    def __init__(
        self,
        loop: Loop,
        processes: Processes,
        monitor: Monitor,
        history: History,
        shell: str,
        on_exit: Callback,
    ) -> None:
        self.env: dict[str, str] = {}
        self._loop = loop
        self._processes = processes
        self._monitor = monitor
        self._shell = shell
        self._history = history
        self._on_exit = on_exit
        self._running: dict[str, Command] = {}
        monitor.on_disk_full.append(self._stop_foreground)

    @property
    def are_running_in_foreground(self) -> bool:
        return any(not command.is_background for command in self._running.values())

    def run(self, stream: Stream, request: messages.Exec, may_start: Callback) -> None:
        """Input is gathered first, so a caller that vanishes midway has started nothing."""
        if not request["has_stdin"] or request["id"] in self._history:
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
            self._history.require(name)
        if request["announce"] and name in self._running:
            stream.send(frames.STARTED)
        if request["background"]:
            stream.end({})
        elif command := self._running.get(name) or self._history.with_output(name):
            stream.on_cancel = partial(command.detach, stream)
            command.attach(stream, request["offset"])
        else:
            stream.end(self._history.exit_without_output(name, request["offset"]))

    def wait(self, stream: Stream, request: messages.Wait) -> None:
        if command := self._running.get(request["id"]):
            command.on_exit.append(partial(stream.end, {}))
        else:
            stream.end({})

    def signal(self, stream: Stream, request: messages.Signal) -> None:
        name = request["id"]
        tag = self._history.require(name) if name else None
        for command in self._running.values():
            command.was_signalled |= tag in (None, command.tag)
        self._processes.signal(tag, request["signal"])
        stream.end({})

    def write_stdin(self, stream: Stream, request: messages.WriteStdin) -> None:
        command = self._running.get(request["id"])
        self._history.require(request["id"])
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
        self._history.require(request["id"])
        if not (command and command.has_terminal and command.stdin):
            message = "The command has no terminal: it has ended, or was started without one."
            raise RpcError("FAILED_PRECONDITION", "NO_TERMINAL", message)
        resize_terminal(command.stdin.fd, request["size"])
        stream.end({})

    def _run(self, stream: Stream, request: messages.Exec, stdin: io.FileIO | None) -> None:
        name, fingerprint = request["id"], request["fingerprint"]
        if name in self._history:
            self._history.check_repeat(name, fingerprint)
            self.attach(stream, request)
            return
        start = partial(self._start, request, stdin)
        command = self._history.start(name, fingerprint, start) if fingerprint else start()
        self._running[name] = command
        self.attach(stream, request)
        if not fingerprint:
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
        if name in self._history:
            self._history.retire(name)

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
