"""Every replica's sandbox service. A task keeps to one, wherever it runs, while that answers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.claims import TaskClaim
from agent_service.store.leases import SandboxRef
from agent_service.workspace.sandbox_connection import Confirm, Link, SidecarSilentError
from agent_service.workspace.sandbox_services import SandboxClients
from workcell._common.channels import channel_credentials, open_channel
from workcell.errors import (
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
)
from workcell.sandbox import v1 as sandbox_pb

PROBE_SECONDS = 2.0
# Several, since the probe that is under way when this process freezes fails too.
MAX_MISSED_PROBES = 3
SHUN_SECONDS = 30.0
"""For this long after a silence, a sidecar is not asked for new sandboxes."""
UNANSWERED = "request/"
"""With a request's id, stands in the leases for a sandbox that a sidecar may have made."""
MAX_LOOKS = 5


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


class Neighbour(Link):
    """Another replica's sidecar. It may never come back, so calls give up on its silence."""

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
        await _until_silent(self)
        limit.reschedule(0)


class Sidecars(SandboxClients):
    def __init__(
        self, address: str, settings: AgentSettings, store: Store, *, plaintext: bool
    ) -> None:
        super().__init__(address, settings, store.leases, plaintext=plaintext)
        self.own_address = address
        self._settings = settings
        credentials = None if plaintext else channel_credentials(settings)
        self._open = partial(
            open_channel, settings=settings, plaintext=plaintext, credentials=credentials
        )
        self._store = store
        self._neighbours: dict[str, Neighbour] = {}

    async def until_own_answers(self) -> None:
        while not await _answers(self._own):  # noqa: ASYNC110
            await asyncio.sleep(PROBE_SECONDS / 2)

    async def until_own_is_silent(self) -> None:
        await _until_silent(self._own)

    async def create(
        self, claim: TaskClaim, request: sandbox_pb.CreateSandboxRequest, confirm: Confirm
    ) -> SandboxRef:
        """A successor asks where its predecessor did, and so finds a set-up or check under way."""
        own, tasks = self.own_address, self._store.tasks
        if (chosen := await tasks.choose_sidecar(claim, own)) != own:
            if time.monotonic() > self._neighbour(chosen).shunned_until:
                with suppress(SidecarSilentError, ResourceExhaustedError):
                    return await self._create_at(chosen, claim, request, confirm)
            await tasks.choose_sidecar(claim, own, move=True)
        return await self._create_at(own, claim, request, confirm)

    async def _create_at(
        self,
        address: str,
        claim: TaskClaim,
        request: sandbox_pb.CreateSandboxRequest,
        confirm: Confirm,
    ) -> SandboxRef:
        """Notes the request first: if this worker dies, its successor may never repeat it."""
        leases, asked = self._store.leases, SandboxRef(UNANSWERED + request.request_id, address)
        await leases.hold(claim, asked)
        try:
            made = await super()._create_at(address, claim, request, confirm)
        except (InvalidArgumentError, PermissionDeniedError, ResourceExhaustedError):
            await leases.drop(claim, asked)
            raise
        await leases.hold(claim, made)
        await leases.drop(claim, asked)
        return made

    async def delete(self, tenant: str, ref: SandboxRef) -> None:
        if not ref.id.startswith(UNANSWERED):
            return await super().delete(tenant, ref)
        for _ in range(MAX_LOOKS):  # a sidecar that has just thawed may still be making it
            if sandbox_id := await self._find(tenant, ref):
                return await super().delete(tenant, SandboxRef(sandbox_id, ref.address))
            await asyncio.sleep(PROBE_SECONDS)
        return None

    async def _find(self, tenant: str, unanswered: SandboxRef) -> str:
        service = self.service(tenant, unanswered.address)
        request = sandbox_pb.ListSandboxesRequest()
        while True:
            page = await service.call(service.link.stub.ListSandboxes, request)
            for sandbox in page.sandboxes:
                if UNANSWERED + sandbox.request_id == unanswered.id:
                    return str(sandbox.id)
            if not page.next_page_token:
                return ""
            request.page_token = page.next_page_token

    async def close(self) -> None:
        await super().close()
        await asyncio.gather(*(each.channel.close() for each in self._neighbours.values()))

    def _link(self, address: str) -> Link:
        return self._own if address in ("", self.own_address) else self._neighbour(address)

    def _neighbour(self, address: str) -> Neighbour:
        if address not in self._neighbours:
            self._neighbours[address] = Neighbour(address, self._settings, self._open(address))
        return self._neighbours[address]
