"""How long one call may keep us waiting."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from agent_service.model.failures import CallError, Reason

T = TypeVar("T")


@dataclass(frozen=True)
class Patience:
    first_seconds: float
    stall_seconds: float
    call_seconds: float


class StallTimer:
    """Runs between data events: keep-alives would hold off a socket's own timeout for ever."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._allowed = patience.first_seconds
        self._stall = time.monotonic() + patience.first_seconds
        self._end = time.monotonic() + patience.call_seconds

    def heard_output(self) -> None:
        self._allowed = self._patience.stall_seconds
        self._stall = time.monotonic() + self._allowed

    async def wait(self, step: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(min(self._stall, self._end) - time.monotonic()):
                return await step
        except TimeoutError:
            if self._end < self._stall:
                cause = f"the reply took over {self._patience.call_seconds:g} s"
            else:
                cause = f"it stalled, with no data for {self._allowed:g} s"
            raise CallError(Reason.STALLED, cause) from None
