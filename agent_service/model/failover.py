"""Which of two models to ask, how often, and when to turn to the other."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from agent_service.model.breaker import Breaker
from agent_service.model.endpoint import Endpoint
from agent_service.model.failures import CallError, Reason, overflow
from agent_service.model.protocol import (
    ContextOverflowError,
    Model,
    ModelError,
    ModelEvent,
    ModelRequest,
    Retry,
)
from agent_service.model.retrying import Retrying
from agent_service.model.tokens import estimate_request

PRIMARY_RETRIES = 2
FALLBACK_RETRIES = 1
RETRIES_WITH_NO_FALLBACK = 3
# Waits of 1 and 2 s, with jitter, stay below this. A Retry-After that passes it is not waited for.
MAX_PRIMARY_WAIT_SECONDS = 4.0


@dataclass(frozen=True)
class Candidate:
    """One model at one endpoint."""

    name: str
    endpoint: Endpoint
    model: Model
    breaker: Breaker
    default_max_tokens: int

    async def room(self, request: ModelRequest) -> tuple[int, int]:
        """The window, parted into tokens for the prompt and for the reply."""
        info = await self.endpoint.catalog.info(self.name)
        reply = info.reply_cap(request.max_tokens, self.default_max_tokens)
        return info.window - reply, reply


@dataclass(frozen=True)
class Failover:
    primary: Candidate
    fallback: Candidate | None
    first_wait_seconds: float

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        (first, asking), *others = self._plan(request.session_id)
        try:
            async with aclosing(self._ask(first, asking, request)) as events:
                async for event in events:
                    yield event
            return
        except CallError as error:
            if not others or not _another_may_answer(error, first, others[0][0]):
                raise
            first_error = error
        second, asking = others[0]
        if first_error.retry_after:
            first.breaker.pause(first_error.retry_after)
        yield Retry(first.name, second.name, first_error.message, usage=first_error.usage)
        try:
            async with aclosing(self._ask(second, asking, request)) as events:
                async for event in events:
                    yield event
        except CallError as error:
            both = ModelError(
                Reason.BOTH_FAILED.value, f"Both models failed. {first_error} {error}"
            )
            both.usage, both.model = error.usage, error.model
            raise both from None
        except ContextOverflowError as error:  # the caller may yet compact, and ask again
            error.message = f"{first_error.message} {error.message}"
            raise

    def _plan(self, session: str) -> list[tuple[Candidate, Model]]:
        primary, fallback, wait = self.primary, self.fallback, self.first_wait_seconds
        if not fallback:
            return [(primary, Retrying(primary.model, RETRIES_WITH_NO_FALLBACK, wait))]
        backup = (fallback, Retrying(fallback.model, FALLBACK_RETRIES, wait))
        if not primary.breaker.admit(session):
            return [backup, (primary, primary.model)]  # better one more try than a failed task

        def better_elsewhere(error: CallError, total_wait: float) -> bool:
            return (
                error.reason == Reason.STALLED
                or primary.breaker.is_open(session)
                or total_wait > MAX_PRIMARY_WAIT_SECONDS * max(1, wait)
            )

        return [(primary, Retrying(primary.model, PRIMARY_RETRIES, wait, better_elsewhere)), backup]

    async def _ask(
        self, candidate: Candidate, model: Model, request: ModelRequest
    ) -> AsyncGenerator[ModelEvent, None]:
        prompt, reply = await candidate.room(request)
        # The caller has sized the prompt for the primary, and some servers cut one without a word.
        smaller = prompt < (await self.primary.room(request))[0]
        request = replace(request, model=candidate.name, max_tokens=reply)
        window = prompt + reply
        try:
            if smaller and estimate_request(request) > prompt:
                raise overflow(f"{candidate.name}: the prompt overflows its {window} tokens.", None)
            async with aclosing(model.stream(request)) as events:
                async for event in events:
                    yield event
        except ModelError as error:
            error.model = candidate.name
            if isinstance(error, ContextOverflowError):
                error.window = error.window or window
            raise


def _another_may_answer(error: CallError, failed: Candidate, other: Candidate) -> bool:
    if error.reason == Reason.UNAUTHENTICATED:
        return other.endpoint is not failed.endpoint
    return error.reason != Reason.REFUSED
