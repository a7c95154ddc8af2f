"""Runs a program in the probe's place, and lets the probe read its output on the way through."""

import os
import selectors
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from .record import without_probes

Filter = Callable[[bytes], bytes]
"""Is given each line, and gives what to print for it."""

_MAX_LINE_BYTES = 1 << 20
# How soon the program's end is noticed, if something that it left running holds its output open.
_POLL_SECONDS = 0.1
_MAX_READS_AFTER_EXIT = 4
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def environment() -> dict[str, str]:
    """As this process was given it: Python adds to `os.environ` in the C locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in entries if name}


def hand_over(command: Sequence[str]) -> NoReturn:
    """For a command that runs no tests."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], [*command], environment())


def ask(command: Sequence[str]) -> str:
    """Its output. If it fails, so will the check's own command, which then says why."""
    env = without_probes(environment())
    return os.fsdecode(
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env).stdout
    )


def relay(command: Sequence[str], stdout: Filter, stderr: Filter | None = None) -> int:
    """Gives the exit code. With no `stderr`, `stdout` gets both streams if they go to one place."""
    is_merged = os.path.samestat(os.fstat(1), os.fstat(2))
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if is_merged else stderr and subprocess.PIPE,
        env=without_probes(environment()),
        close_fds=False,  # make's job server
    )
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: process.send_signal(number))

    def both(line: bytes) -> bytes:
        return stdout(stderr(line) if stderr else line)

    selector = selectors.DefaultSelector()
    streams = [(process.stdout, 1, both if is_merged else stdout), (process.stderr, 2, stderr)]
    for pipe, target, change in streams:
        if pipe and change:
            selector.register(pipe, selectors.EVENT_READ, _Stream(target, change))
    reads_left = _MAX_READS_AFTER_EXIT
    while selector.get_map() and reads_left:
        reads_left -= process.poll() is not None
        for key, _ in selector.select(_POLL_SECONDS):
            if data := os.read(key.fd, _MAX_LINE_BYTES):
                key.data.feed(data)
            else:
                selector.unregister(key.fd).data.flush()
    for key in selector.get_map().values():
        key.data.flush()
    return process.wait()


def exit_like(code: int) -> int:
    """Dies of the signal that the program died of."""
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code


class _Stream:
    def __init__(self, target: int, change: Filter) -> None:
        self._target, self._change, self._rest = target, change, b""

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        self._print(b"".join(self._change(line + b"\n") for line in lines))
        if len(self._rest) > _MAX_LINE_BYTES:
            self.flush()

    def flush(self) -> None:
        rest, self._rest = self._rest, b""
        self._print(rest and self._change(rest))

    def _print(self, data: bytes) -> None:
        with suppress(BrokenPipeError):  # as in `cargo test | head`
            while data:
                data = data[os.write(self._target, data) :]
