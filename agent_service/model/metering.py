"""The accounts of each call: its limits, its cost, its log line, and an error fit to be shown."""

import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

from agent_service.model.endpoint import Endpoint
from agent_service.model.failures import Reason
from agent_service.model.protocol import (
    ContextOverflowError,
    Model,
    ModelError,
    ModelEvent,
    ModelRequest,
    Reply,
    Usage,
)
from workcell._server.logs import log
from workcell._server.masking import Masker, mask_well_known_keys

MAX_CAUSE_CHARACTERS = 500


@dataclass(frozen=True)
class Metered:
    inner: Model
    endpoint: Endpoint
    masker: Masker

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        unfinished: list[Usage] = []
        asking = replace(request, on_cancel=lambda _, spent: unfinished.append(spent))
        async with self.endpoint.turn():
            started, usage, outcome = time.monotonic(), Usage(cost_usd=None), "cancelled"
            try:
                async with contextlib.aclosing(self.inner.stream(asking)) as events:
                    async for event in events:
                        if isinstance(event, Reply):
                            usage = await self._priced(request, event.usage)
                            outcome, event = "ok", replace(event, usage=usage)
                        yield event
            except ModelError as error:
                usage = error.usage = await self._priced(request, error.usage)
                outcome = error.message = self._describe(request, error)
                error.args = (error.reason, error.message)
                if isinstance(error, ContextOverflowError) and error.window:
                    self.endpoint.catalog.note_window(request.model, error.window)
                raise
            finally:
                if unfinished:
                    usage = await self._priced(request, unfinished[0])
                    request.on_cancel(request.model, usage)
                (log.info if outcome in ("ok", "cancelled") else log.warning)(
                    "model_call",
                    model=request.model,
                    session_id=request.session_id,
                    outcome=outcome,
                    seconds=round(time.monotonic() - started, 3),
                    **vars(usage),
                )

    async def _priced(self, request: ModelRequest, usage: Usage) -> Usage:
        if usage.cost_usd is not None:
            return usage
        return replace(usage, cost_usd=await self.endpoint.catalog.cost(request.model, usage))

    def _describe(self, request: ModelRequest, error: ModelError) -> str:
        # Providers echo keys. Masking comes first, since clipping could leave half of one.
        cause = mask_well_known_keys(self.masker.text(error.message))
        cause = "".join(
            c for c in " ".join(cause.split())[:MAX_CAUSE_CHARACTERS] if c.isprintable()
        )
        remedies: dict[str, str] = {
            Reason.UNAUTHENTICATED: f" Check {self.endpoint.key_variable}.",
            Reason.NO_CREDIT: " Add credit, raise the key's limit, or lower max_tokens.",
            Reason.NOT_FOUND: " Check the model's name and the base URL.",
        }
        return f"{request.model}: {cause.rstrip('.')}.{remedies.get(error.reason, '')}"
