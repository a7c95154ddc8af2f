"""Follows a task to its end, and turns Ctrl-C into its cancellation."""

import asyncio
import math
import signal
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from workcell._client.client import Client
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError
from workcell_cli.arguments import COULD_NOT_START, FAILED, INTERRUPTED
from workcell_cli.display import never_began
from workcell_cli.terminal import discard_output

# `timeout` and its like signal the process and then its group, which is still one request.
ECHO_SECONDS = 0.3

Handler = Callable[[pb.Event], Awaitable[None]]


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
        if time.monotonic() - self._last_signal < ECHO_SECONDS:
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


async def follow(
    client: Client, events: AsyncGenerator[pb.Event], handle: Handler, stop: Stop
) -> pb.Event:
    """Returns the `finished` event, which after a stop has the patch so far."""

    async def cancel_on_request(task_id: str) -> None:
        await stop.requested.wait()
        with suppress(WorkcellError):  # the stream meets the same outage, and reports it
            await client.cancel(task_id)

    with stop.deferred():
        async with aclosing(events):
            event = await anext(events)
            canceller = asyncio.create_task(cancel_on_request(event.task_id))
            try:
                while True:
                    try:
                        await handle(event)
                    except OSError:  # the pipe or the terminal is gone, but the patch is still due
                        discard_output()
                        stop.requested.set()
                    if event.HasField("finished"):
                        return event
                    event = await anext(events)
            finally:
                canceller.cancel()


def exit_code(result: pb.Result) -> int:
    if result.status == pb.TASK_STATUS_SUCCEEDED:
        return 0
    return COULD_NOT_START if never_began(result) else FAILED
