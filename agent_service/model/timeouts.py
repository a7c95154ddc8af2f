"""How long one call may keep us waiting."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from agent_service.model.failures import CallError, Reason

T = TypeVar("T")


class Gaps(NamedTuple):
    """In seconds: before a reply's first output, and after it."""

    first: float
    later: float


@dataclass(frozen=True)
class Timeouts:
    silence: Gaps
    """With no byte at all."""
    quiet: Gaps
    """With no output. Many servers send only keep-alives while the model writes a tool call."""
    call_seconds: float


class StallTimer:
    """A socket's own timeout would not do, since keep-alives could hold it off for ever.

    It has one alarm, which looks at the deadline when it rings, and not one for each token.
    """

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._loop = asyncio.get_running_loop()
        self._started = self._last_byte = self._last_output = self._loop.time()
        self._has_output = self._is_finished = False
        self._waiting: asyncio.Timeout | None = None
        self._alarm: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancel_alarm()

    def heard_bytes(self) -> None:
        if not self._is_finished:
            self._last_byte = self._loop.time()

    def heard_output(self, *, is_finished: bool) -> None:
        """Once a reply is finished, only its usage is to come, and keep-alives earn no time."""
        if not self._has_output:  # only now can the deadline come nearer
            self._cancel_alarm()
        self._last_byte = self._last_output = self._loop.time()
        self._has_output, self._is_finished = True, is_finished

    async def wait(self, step: Awaitable[T]) -> T:
        self._alarm = self._alarm or self._loop.call_at(self._deadline()[0], self._ring)
        try:
            async with asyncio.timeout(None) as self._waiting:
                return await step
        except TimeoutError:
            _, cause, seconds = self._deadline()
            raise CallError(Reason.STALLED, f"{cause} {seconds:g} s") from None
        finally:
            self._waiting = None

    def _ring(self) -> None:
        self._alarm, deadline = None, self._deadline()[0]
        if deadline > self._loop.time():
            self._alarm = self._loop.call_at(deadline, self._ring)
        elif self._waiting:
            self._waiting.reschedule(deadline)

    def _cancel_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None

    def _deadline(self) -> tuple[float, str, float]:
        timeouts, phase = self._timeouts, self._has_output
        silence, quiet = timeouts.silence[phase], timeouts.quiet[phase]
        return min(
            (self._last_byte + silence, "it stalled, with no data for", silence),
            (self._last_output + quiet, "it stalled, with no output for", quiet),
            (self._started + timeouts.call_seconds, "the reply took over", timeouts.call_seconds),
        )
