"""How long one call may keep us waiting."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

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
    """A socket's own timeout would not do, since keep-alives could hold it off for ever."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._now = asyncio.get_running_loop().time
        self._started = self._last_byte = self._last_output = self._now()
        self._has_output = self._is_finished = False
        self._waiting: asyncio.Timeout | None = None

    def heard_bytes(self) -> None:
        if not self._is_finished:
            self._last_byte = self._now()
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(self._deadline()[0])

    def heard_output(self, *, is_finished: bool) -> None:
        """Once a reply is finished, only its usage is to come, and keep-alives earn no time."""
        self._last_byte = self._last_output = self._now()
        self._has_output, self._is_finished = True, is_finished

    async def wait(self, step: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout_at(self._deadline()[0]) as self._waiting:
                return await step
        except TimeoutError:
            _, cause, seconds = self._deadline()
            raise CallError(Reason.STALLED, f"{cause} {seconds:g} s") from None
        finally:
            self._waiting = None

    def _deadline(self) -> tuple[float, str, float]:
        timeouts, phase = self._timeouts, self._has_output
        silence, quiet = timeouts.silence[phase], timeouts.quiet[phase]
        return min(
            (self._last_byte + silence, "it stalled, with no data for", silence),
            (self._last_output + quiet, "it stalled, with no output for", quiet),
            (self._started + timeouts.call_seconds, "the reply took over", timeouts.call_seconds),
        )
