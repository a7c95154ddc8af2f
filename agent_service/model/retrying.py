"""Asks the same model again, where that can help."""

from asyncio import sleep
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

import tenacity

from agent_service.model.failures import TRANSIENT, CallError, Reason
from agent_service.model.outgoing import FRESH_START
from agent_service.model.protocol import (
    AssistantMessage,
    Model,
    ModelEvent,
    ModelRequest,
    Reply,
    Retry,
)

JITTER = 0.2
MAX_RETRY_AFTER_SECONDS = 120


@dataclass(frozen=True)
class Retrying:
    inner: Model
    retries: int
    first_wait_seconds: float
    better_elsewhere: Callable[[CallError, float], bool] = lambda error, total_wait: False
    """Whether to leave a failure to another model, given what all the waits would add up to."""

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        notices: list[Retry] = []

        def announce(state: tenacity.RetryCallState) -> None:
            error, wait = _error(state), state.upcoming_sleep
            notices.append(Retry(request.model, request.model, error.message, wait, error.usage))

        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, CallError) and error.reason in TRANSIENT
            ),
            wait=self._wait,
            stop=self._stop,
            before_sleep=announce,
            sleep=lambda _: None,  # the wait comes below, once the caller has been told of it
            reraise=True,
        ):
            if notices:
                yield notices[-1]
                await sleep(notices[-1].wait_seconds)
            with attempt:
                async with aclosing(self.inner.stream(request)) as events:
                    async for event in events:
                        yield event

    def _wait(self, state: tenacity.RetryCallState) -> float:
        backoff = tenacity.wait_exponential(self.first_wait_seconds)(state)
        jitter = tenacity.wait_random(1, 1 + JITTER)(state)
        return max(backoff, _error(state).retry_after or 0) * jitter

    def _stop(self, state: tenacity.RetryCallState) -> bool:
        error = _error(state)
        return (
            state.attempt_number > self.retries
            or (error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS
            or self.better_elsewhere(error, state.idle_for + state.upcoming_sleep)
        )


def _error(state: tenacity.RetryCallState) -> CallError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, CallError)
    return error


@dataclass(frozen=True)
class DroppingStaleReasoning:
    """If the provider no longer accepts its own signed reasoning, asks once more without any."""

    inner: Model

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        try:
            async with aclosing(self.inner.stream(request)) as events:
                async for event in events:
                    yield event
            return
        except CallError as error:
            if error.reason != Reason.STALE_REASONING:
                raise
            yield Retry(request.model, request.model, error.message, usage=error.usage)
        bare = [
            replace(message, private={}) if isinstance(message, AssistantMessage) else message
            for message in request.messages
        ]
        async with aclosing(self.inner.stream(replace(request, messages=bare))) as events:
            async for event in events:
                yield event.remembering(FRESH_START, True) if isinstance(event, Reply) else event
