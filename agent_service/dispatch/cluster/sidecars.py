"""Every replica's sandbox service. A task keeps to one, wherever it runs, while that answers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from agent_service.interruptions import StoreUnavailableError
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.claims import TaskClaim
from agent_service.store.leases import SandboxRef
from agent_service.workspace.sandbox_connection import Link, SidecarSilentError
from agent_service.workspace.sandbox_services import CreateAt
from workcell import errors
from workcell._common.channels import channel_credentials, open_channel

PROBE_SECONDS = 2.0
# Several, since the probe that is under way when this process freezes fails too.
MAX_MISSED_PROBES = 3
AVOID_SECONDS = 30.0
"""For this long after a silence, a sidecar is not asked for new sandboxes."""
ANNOUNCE_SECONDS = 10.0
GONE_SECONDS = 60.0
"""After this long with no answer, callers are told that a sidecar's sandboxes are gone."""


async def _answers(link: Link) -> bool:
    health: Any = health_pb2_grpc.HealthStub(link.channel)
    try:
        await health.Check(
            health_pb2.HealthCheckRequest(), timeout=PROBE_SECONDS, wait_for_ready=True
        )
    except grpc.aio.AioRpcError:
        return False
    return True


async def _until_silent(link: Link) -> None:
    missed = 0
    while missed < MAX_MISSED_PROBES:
        if not missed:
            await asyncio.sleep(PROBE_SECONDS / 2)
        missed = 0 if await _answers(link) else missed + 1


class PeerLink(Link):
    """Another replica's sidecar. It may never come back, so calls give up on its silence."""

    avoid_until = 0.0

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
            self.avoid_until = time.monotonic() + AVOID_SECONDS
            raise SidecarSilentError(f"{self.address} does not answer") from None
        except errors.UnauthenticatedError:
            # As while a new token is rolled out: the task goes on without that sandbox.
            raise SidecarSilentError(f"{self.address} has another token") from None

    async def _expire_when_silent(self, limit: asyncio.Timeout) -> None:
        await _until_silent(self)
        limit.reschedule(0)


class SidecarPlacement:
    def __init__(
        self, address: str, settings: AgentSettings, store: Store, *, plaintext: bool
    ) -> None:
        self.own_address = address
        self._settings = settings
        self._store = store
        credentials = None if plaintext else channel_credentials(settings)
        self._open = partial(
            open_channel, settings=settings, plaintext=plaintext, credentials=credentials
        )
        self._own = Link(address, settings, self._open(address))
        self._peers: dict[str, PeerLink] = {}

    async def until_own_answers(self) -> None:
        while not await _answers(self._own):  # noqa: ASYNC110
            await asyncio.sleep(PROBE_SECONDS / 2)

    async def until_own_is_silent(self) -> None:
        await _until_silent(self._own)

    def link(self, address: str) -> Link:
        return self._own if address in ("", self.own_address) else self._peer(address)

    async def addresses(self) -> list[str]:
        silences = await self._store.sidecars.silences()
        recent = [address for address, seconds in silences.items() if seconds < GONE_SECONDS]
        return recent or [self.own_address]

    async def choose_once(self, tenant: str, request_id: str, address: str) -> str:
        return await self._store.sidecars.choose_once(tenant, request_id, address)

    async def keep_announcing(self) -> None:
        """A sidecar can outlive its replica, so the others vouch for one that nobody announces."""
        while True:
            is_announced = False
            with suppress(StoreUnavailableError):
                is_announced = await self._announce(self.own_address)
                silences = await self._store.sidecars.silences()
                quiet = [each for each in silences if silences[each] > 2 * ANNOUNCE_SECONDS]
                await asyncio.gather(*map(self._announce, quiet))
            await asyncio.sleep(ANNOUNCE_SECONDS if is_announced else PROBE_SECONDS / 2)

    async def _announce(self, address: str) -> bool:
        if answers := await _answers(self.link(address)):
            await self._store.sidecars.note_answer(address)
        return answers

    async def place(self, claim: TaskClaim, create_at: CreateAt) -> SandboxRef:
        """A successor asks where its predecessor did, and so finds a setup or check under way."""
        own = self.own_address
        if (chosen := await self._store.tasks.choose_sidecar(claim, own)) != own:
            if time.monotonic() > self._peer(chosen).avoid_until:
                with suppress(SidecarSilentError, errors.ResourceExhaustedError):
                    return await create_at(chosen)
            await self._store.tasks.choose_sidecar(claim, own, move=True)
        return await create_at(own)

    async def close(self) -> None:
        await asyncio.gather(*(link.channel.close() for link in (self._own, *self._peers.values())))

    def _peer(self, address: str) -> PeerLink:
        if address not in self._peers:
            self._peers[address] = PeerLink(address, self._settings, self._open(address))
        return self._peers[address]
