"""Keeps all tasks away from a model that is down, until a trial call shows that it is back."""

import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Hashable
from dataclasses import dataclass

from agent_service.model.failures import OUTAGES, CallError
from agent_service.model.protocol import Model, ModelEvent, ModelRequest, Reply
from agent_service.settings.model import ModelSettings

MAX_BREAKERS = 256


class Breaker:
    def __init__(
        self, settings: ModelSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings, self._clock = settings, clock
        self._failures = 0
        self._next_trial = self._paused_until = 0.0
        # A bad request can cause a plain 500: if one session had them all, only it is kept off.
        self._suspect: str | None = None

    def is_open(self, session: str) -> bool:
        tripped = self._failures >= self._settings.model_breaker_failures
        return (tripped and self._suspect in (None, session)) or self._clock() < self._paused_until

    def admit(self, session: str) -> bool:
        """Whether to call the model. While the breaker is open, a yes is the one trial."""
        if not self.is_open(session):
            return True
        if self._clock() < max(self._next_trial, self._paused_until):
            return False
        self._next_trial = self._clock() + self._settings.model_breaker_trial_seconds
        return True

    def seconds_to_trial(self) -> float | None:
        """None unless it is open to every session."""
        if not self.is_open(""):
            return None
        return max(0, max(self._next_trial, self._paused_until) - self._clock())

    def pause(self, seconds: float) -> None:
        self._paused_until = self._clock() + min(seconds, self._settings.model_breaker_open_seconds)

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self, session: str, error: CallError) -> None:
        if error.reason not in OUTAGES:
            return
        alone = error.status == 500 and (not self._failures or self._suspect == session)
        self._suspect = session if alone else None
        self._failures += 1
        if self._failures == self._settings.model_breaker_failures:
            self._next_trial = self._clock() + self._settings.model_breaker_open_seconds


class Breakers:
    """One for each model at each endpoint, of those that were asked for most recently."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._oldest_first: dict[tuple[Hashable, str], Breaker] = {}

    def use(self, endpoint: Hashable, name: str) -> Breaker:
        breaker = self._oldest_first.pop((endpoint, name), None) or Breaker(self._settings)
        self._oldest_first[endpoint, name] = breaker
        if len(self._oldest_first) > MAX_BREAKERS:
            del self._oldest_first[next(iter(self._oldest_first))]
        return breaker

    def find(self, endpoint: Hashable, name: str) -> Breaker | None:
        """Makes none, or a long list of models would push out the breakers in use."""
        return self._oldest_first.get((endpoint, name))


@dataclass(frozen=True)
class Watched:
    inner: Model
    breaker: Breaker

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        try:
            async with contextlib.aclosing(self.inner.stream(request)) as events:
                async for event in events:
                    if isinstance(event, Reply):
                        self.breaker.succeeded()
                    yield event
        except CallError as error:
            self.breaker.failed(request.session_id, error)
            raise
