"""Runs a command so that Ctrl-C and other signals stop it in good order."""

import asyncio
import math
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from workcell_cli.arguments import INTERRUPTED

# `timeout` and its like signal the process and then its group, which is still one request.
DEBOUNCE_SECONDS = 0.3


class Stop:
    """Ctrl-C, SIGTERM or a hang-up. It cancels the command, or first the tasks that it follows."""

    def __init__(self) -> None:
        self.requested = asyncio.Event()
        self.is_final = False  # Ctrl-C ends only a turn of a chat
        self._followers = 0
        self._command = asyncio.current_task()
        self._last_signal = -math.inf
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    def _on_signal(self, number: int) -> None:
        self.is_final |= number != signal.SIGINT
        if time.monotonic() - self._last_signal < DEBOUNCE_SECONDS:
            return
        self._last_signal = time.monotonic()
        if self._command and (self.requested.is_set() or not self._followers):
            self._command.cancel()
        self.requested.set()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._followers += 1
        try:
            yield
        finally:
            self._followers -= 1


def run_command(command: Callable[[Stop], Coroutine[Any, Any, int]]) -> int:
    async def with_stop() -> int:
        return await command(Stop())

    try:
        return asyncio.run(with_stop())
    except asyncio.CancelledError:
        return INTERRUPTED
