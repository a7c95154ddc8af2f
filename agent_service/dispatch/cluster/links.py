"""Connections to sandbox services that may fall silent for good."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from agent_service.workspace.sandbox_connection import Link, SidecarSilentError
from workcell import errors

PROBE_SECONDS = 2.0
# Several, since the probe that is under way when this process freezes fails too.
MAX_MISSED_PROBES = 3
AVOID_SECONDS = 30.0
"""For this long after a silence, a service is not waited for again."""


async def answers(link: Link) -> bool:
    health: Any = health_pb2_grpc.HealthStub(link.channel)
    try:
        await health.Check(
            health_pb2.HealthCheckRequest(), timeout=PROBE_SECONDS, wait_for_ready=True
        )
    except grpc.aio.AioRpcError:
        return False
    return True


async def until_silent(link: Link, at_least_seconds: float = 0) -> None:
    missed, last_answer = 0, time.monotonic()
    while missed < MAX_MISSED_PROBES or time.monotonic() < last_answer + at_least_seconds:
        if not missed or missed >= MAX_MISSED_PROBES:  # a probe can also fail at once
            await asyncio.sleep(PROBE_SECONDS / 2)
        if await answers(link):
            missed, last_answer = 0, time.monotonic()
        else:
            missed += 1


class PeerLink(Link):
    """Another replica's sidecar. It may never come back, so calls give up on its silence."""

    _avoid_until = 0.0

    @property
    def is_avoided(self) -> bool:
        return time.monotonic() < self._avoid_until

    def watched(self, *, patient: bool = True) -> AbstractAsyncContextManager[None]:
        return self.giving_up(0)

    @asynccontextmanager
    async def giving_up(self, silent_seconds: float, *, avoid: bool = True) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(self._expire_when_silent(limit, silent_seconds))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not limit.expired():
                raise
            if avoid:
                self._avoid_until = time.monotonic() + AVOID_SECONDS
            raise SidecarSilentError(f"{self.address} does not answer") from None
        except errors.UnauthenticatedError:
            # As while a new token is rolled out: the task goes on without that sandbox.
            raise SidecarSilentError(f"{self.address} has another token") from None

    async def _expire_when_silent(self, limit: asyncio.Timeout, seconds: float) -> None:
        await until_silent(self, seconds)
        limit.reschedule(0)
