"""Whether a service can take work, for gRPC's health service and every other way of asking."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from grpc_health.v1 import health, health_pb2

CAUSE_TRAILER = "workcell-cause"
"""The health protocol has no field for why a service is not serving, so this trailer says it."""
CHECK_SECONDS = 5.0
WATCH_SECONDS = 2.0

Check = Callable[[], Awaitable[str]]
"""Gives the problem, in words that anybody may see, or an empty string."""


class Health:
    def __init__(self, check: Check | None = None) -> None:
        self._check = check
        self._checking: asyncio.Future[str] | None = None

    async def problem(self) -> str:
        """Callers need no token, so all who ask at once share one check."""
        if not self._check:
            return ""
        if not self._checking or self._checking.done():
            self._checking = asyncio.ensure_future(self._check())
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                return await asyncio.shield(self._checking)
        except TimeoutError:
            return "its own check does not answer"


class HealthServicer(health.aio.HealthServicer):
    def __init__(self, service_names: Sequence[str], source: Health) -> None:
        super().__init__()
        self._names = ("", *service_names)
        self._source = source
        self._published: int | None = None

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Any) -> Any:
        if problem := await self.refresh():
            context.set_trailing_metadata([(CAUSE_TRAILER, problem)])
        return await super().Check(request, context)

    async def refresh(self) -> str:
        problem = await self._source.problem()
        reply = health_pb2.HealthCheckResponse
        if (status := reply.NOT_SERVING if problem else reply.SERVING) != self._published:
            self._published = status
            for name in self._names:
                await self.set(name, status)
        return problem

    async def keep_fresh(self) -> None:
        """For callers of `Watch`."""
        while True:
            await self.refresh()
            await asyncio.sleep(WATCH_SECONDS)
