"""Asks the same model again, where that can help."""

from asyncio import sleep
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from random import uniform

from agent_service.model.failures import TRANSIENT, CallError, Reason
from agent_service.model.outgoing import FRESH_START
from agent_service.model.protocol import (
    Model,
    ModelEvent,
    ModelRequest,
    Reply,
    Retry,
    without_reasoning,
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
        waited = 0.0
        for attempt in range(self.retries + 1):
            try:
                async with aclosing(self.inner.stream(request)) as events:
                    async for event in events:
                        yield event
                return
            except CallError as error:
                asked = error.retry_after or 0
                wait = max(self.first_wait_seconds * 2**attempt, asked) * uniform(1, 1 + JITTER)
                waited += wait
                if (
                    error.reason not in TRANSIENT
                    or attempt == self.retries
                    or asked > MAX_RETRY_AFTER_SECONDS
                    or self.better_elsewhere(error, waited)
                ):
                    raise
                yield Retry(request.model, request.model, error.message, wait, error.usage)
            await sleep(wait)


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
        bare = replace(request, messages=without_reasoning(request.messages))
        async with aclosing(self.inner.stream(bare)) as events:
            async for event in events:
                yield event.remembering(FRESH_START, True) if isinstance(event, Reply) else event
