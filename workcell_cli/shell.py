"""Connects the user's terminal to one in a sandbox."""

import asyncio
import itertools
import os
import signal
import sys
import termios
import tty
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Any

from workcell._client.commands import ABANDON_SECONDS, Command, Process
from workcell._client.connection import new_id
from workcell._client.sandbox import Sandbox
from workcell.errors import FailedPreconditionError, WorkcellError
from workcell.sandbox import v1 as pb
from workcell_cli.escapes import RESET, EscapeFilter

SHELL = 'exec "$(command -v bash || command -v sh)" -i'
READ_BYTES = 64 * 1024
MAX_WAITING_READS = 256
MAX_TOUCH_SECONDS = 60
_SIGHUP = 1  # Linux's, whatever this system is


async def run_on_terminal(sandbox: Sandbox, command: Command, **fields: Any) -> pb.Exit | None:
    """Gives None if the user left with `~.`. Leaving in any way hangs up the command."""
    ttl = (await sandbox.describe()).spec.ttl.ToMilliseconds() / 1000
    start = partial(sandbox.start, command, new_id(), terminal=_size(), **fields)
    process = await start()
    typed: asyncio.Queue[bytes] = asyncio.Queue(MAX_WAITING_READS)
    ending = None
    try:
        with _raw_terminal():
            jobs = [
                showing := asyncio.create_task(
                    _show(process, start if fields.get("allowed_hosts") else None)
                ),
                asyncio.create_task(_read_keys(typed)),
                asyncio.create_task(_send_keys(process, typed)),
                asyncio.create_task(_follow_size(process)),
                asyncio.create_task(_keep_alive(sandbox, min(ttl / 3, MAX_TOUCH_SECONDS))),
            ]
            try:
                done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
                ending = showing.result() if showing in done else done.pop().result()
            finally:
                for job in jobs:
                    job.cancel()
                await asyncio.gather(*jobs, return_exceptions=True)
    finally:
        if not ending:
            with suppress(WorkcellError, TimeoutError):
                async with asyncio.timeout(ABANDON_SECONDS):
                    await process.signal(_SIGHUP)
    return ending


class EscapeKeys:
    """As in ssh: at the start of a line, `~.` leaves, and `~~` types one `~`."""

    def __init__(self) -> None:
        self._at_line_start, self._holds_tilde = True, False

    def feed(self, keys: bytes) -> bytes | None:
        """What to send, or None to leave."""
        passed = bytearray()
        for key in keys:
            if self._holds_tilde:
                if key == ord("."):
                    return None
                passed += b"~" if key == ord("~") else bytes([ord("~"), key])
                self._holds_tilde = False
            elif self._at_line_start and key == ord("~"):
                self._holds_tilde = True
            else:
                passed.append(key)
            self._at_line_start = key in b"\r\n"
        return bytes(passed)


@contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSADRAIN)  # which keeps what was typed ahead
    try:
        yield
    finally:
        with suppress(OSError, termios.error):  # The terminal has been closed.
            _write(RESET)
            # Unread input may be the terminal's answer to the sandbox, so the user's own shell
            # must not get it.
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


async def _show(
    process: Process, regrant: Callable[[], Awaitable[object]] | None
) -> pb.Exit | None:
    """A restarted service has forgotten the command's hosts, until its request is repeated."""
    client, escapes, attempts = process.client, EscapeFilter(), itertools.count()
    request = pb.ExecRequest(sandbox_id=process.sandbox_id, exec_id=process.id)

    async def attach() -> AsyncGenerator[pb.ExecResponse]:
        if next(attempts) and regrant:
            await regrant()
        async with aclosing(client.replies(client.stub.Exec, request)) as replies:
            async for reply in replies:
                yield reply

    async with aclosing(client.resume(attach)) as replies:
        async for reply in replies:
            request.offset += len(reply.stdout) + len(reply.stderr)
            if reply.HasField("exit"):
                return reply.exit
            _write(escapes.feed(reply.stdout + reply.stderr))
    return None


async def _read_keys(typed: asyncio.Queue[bytes]) -> None:
    """Apart from the sending, so that `~.` works while the service does not answer."""
    loop, readable, escape = asyncio.get_running_loop(), asyncio.Event(), EscapeKeys()
    while True:
        loop.add_reader(sys.stdin, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(sys.stdin)
            readable.clear()
        keys = b""
        with suppress(OSError):
            keys = os.read(sys.stdin.fileno(), READ_BYTES)
        if not keys or (passed := escape.feed(keys)) is None:
            return
        await typed.put(passed)


async def _send_keys(process: Process, typed: asyncio.Queue[bytes]) -> None:
    while True:
        keys = await typed.get() + b"".join(typed.get_nowait() for _ in range(typed.qsize()))
        with suppress(FailedPreconditionError):  # It has ended, and its exit is on the way.
            await process.write(keys)


async def _follow_size(process: Process) -> None:
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGWINCH, changed.set)
    try:
        while True:  # once at first, since it may have changed while the command started
            with suppress(FailedPreconditionError):
                await process.resize(**_size())
            await changed.wait()
            changed.clear()
    finally:
        loop.remove_signal_handler(signal.SIGWINCH)


async def _keep_alive(sandbox: Sandbox, seconds: float) -> None:
    """A background command does not stop its sandbox from expiring."""
    while True:
        await asyncio.sleep(seconds)
        await sandbox.describe()


def _size() -> dict[str, int]:
    size = os.get_terminal_size(sys.stdout.fileno())
    return {"rows": size.lines, "columns": size.columns}


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()
