"""Every replica's sandbox service. A task keeps to one, wherever it runs, while that answers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from agent_service.sandboxes import Link, Sandboxes, SidecarSilentError
from agent_service.settings import AgentSettings
from agent_service.store.claims import Claim
from agent_service.store.holdings import SandboxRef
from agent_service.store.tasks import Tasks
from workcell.errors import ResourceExhaustedError, UnauthenticatedError
from workcell.sandbox import v1 as sandbox_pb

PROBE_SECONDS = 2.0
# Several, since the probe that is under way when this process freezes fails too.
MAX_MISSED_PROBES = 3
SHUN_SECONDS = 30.0
"""For this long after a silence, a sidecar is not asked for new sandboxes."""


class Neighbour(Link):
    """Another replica's sidecar. Unlike our own, it may never come back."""

    shunned_until = 0.0

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(self._expire_when_silent(limit))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not limit.expired():
                raise
            self.shunned_until = time.monotonic() + SHUN_SECONDS
            raise SidecarSilentError(f"{self.address} does not answer") from None
        except UnauthenticatedError:
            # As while a new token is rolled out: the task goes on without that sandbox.
            raise SidecarSilentError(f"{self.address} has another token") from None

    async def _expire_when_silent(self, limit: asyncio.Timeout) -> None:
        health: Any = health_pb2_grpc.HealthStub(self.channel)
        missed = 0
        while missed < MAX_MISSED_PROBES:
            if not missed:
                await asyncio.sleep(PROBE_SECONDS / 2)
            try:
                await health.Check(
                    health_pb2.HealthCheckRequest(), timeout=PROBE_SECONDS, wait_for_ready=True
                )
                missed = 0
            except grpc.aio.AioRpcError:
                missed += 1
        limit.reschedule(0)


class Sidecars(Sandboxes):
    def __init__(
        self, address: str, settings: AgentSettings, tasks: Tasks, *, plaintext: bool
    ) -> None:
        super().__init__(address, settings, plaintext=plaintext)
        self.own_address = address
        self._settings = settings
        self._plaintext = plaintext
        self._tasks = tasks
        self._neighbours: dict[str, Neighbour] = {}

    async def create(self, claim: Claim, request: sandbox_pb.CreateSandboxRequest) -> SandboxRef:
        """A successor asks where its predecessor did, and so finds a set-up or check under way."""
        own = self.own_address
        chosen = await self._tasks.choose_sidecar(claim, own)
        if chosen != own:
            if time.monotonic() > self._neighbour(chosen).shunned_until:
                with suppress(SidecarSilentError, ResourceExhaustedError):
                    return await self._create_at(chosen, claim, request)
            await self._tasks.choose_sidecar(claim, own, move=True)
        return await self._create_at(own, claim, request)

    async def close(self) -> None:
        await super().close()
        await asyncio.gather(*(each.channel.close() for each in self._neighbours.values()))

    def _link(self, address: str) -> Link:
        return self._own if address in ("", self.own_address) else self._neighbour(address)

    def _neighbour(self, address: str) -> Neighbour:
        if address not in self._neighbours:
            link = Neighbour(address, self._settings, plaintext=self._plaintext)
            self._neighbours[address] = link
        return self._neighbours[address]
