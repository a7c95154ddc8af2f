"""Sandbox services that belong to no replica, so that replicas can come and go without them."""

import asyncio
import random
import time
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial

import grpc

from agent_service.dispatch.cluster.links import PROBE_SECONDS, PeerLink, answers
from agent_service.interruptions import StoreUnavailableError, TaskFailedError
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.claims import TaskClaim
from agent_service.store.leases import SandboxRef
from agent_service.workspace.placement import CreateAt
from agent_service.workspace.sandbox_connection import SidecarSilentError
from workcell._common.channels import channel_credentials, open_channel
from workcell.errors import ResourceExhaustedError

ANNOUNCE_SECONDS = 10.0
POLL_SECONDS = 0.2
# Each service keeps its own count for weeks, and all asking all would grow with the square.
METERED_AT_ONCE = 4


class _SharedLink(PeerLink):
    """A task waits for this service to restart, since its sandboxes run on meanwhile."""

    def __init__(self, address: str, settings: AgentSettings, channel: grpc.aio.Channel) -> None:
        super().__init__(address, settings, channel)
        self._restart_seconds = settings.sandbox_restart_seconds
        self.timeout_seconds += self._restart_seconds  # so a task rebuilds before it would fail

    def watched(self, *, patient: bool = True) -> AbstractAsyncContextManager[None]:
        if not patient:
            return self.giving_up(0, avoid=False)
        is_given_up = self.is_avoided and not self.is_connected()
        return self.giving_up(0 if is_given_up else self._restart_seconds)

    def is_connected(self) -> bool:
        return self.channel.get_state(try_to_connect=True) is grpc.ChannelConnectivity.READY


class SharedPlacement:
    """Spreads new sandboxes over the listed services.

    One that has been taken off the list is draining: its sandboxes stay in reach while it answers.
    """

    def __init__(self, settings: AgentSettings, store: Store, *, plaintext: bool) -> None:
        self._listed = settings.sandbox_services
        self._settings = settings
        self._store = store
        credentials = None if plaintext else channel_credentials(settings)
        self._open = partial(
            open_channel, settings=settings, plaintext=plaintext, credentials=credentials
        )
        self._links: dict[str, _SharedLink] = {}
        self._first_round = asyncio.Event()

    @property
    def own_address(self) -> str:
        return random.choice(self._connected() or self._listed)

    def metered_addresses(self) -> list[str]:
        connected = [address for address, link in self._links.items() if link.is_connected()]
        return random.sample(connected, min(len(connected), METERED_AT_ONCE))

    def takes_new_sandboxes(self, address: str) -> bool:
        return address in self._listed

    def link(self, address: str) -> _SharedLink:
        address = address or self.own_address
        if address not in self._links:
            self._links[address] = _SharedLink(address, self._settings, self._open(address))
        return self._links[address]

    async def addresses(self) -> list[str]:
        await self._first_round.wait()  # or a time with no replica would look like silence
        silences = await self._store.sidecars.silences()
        limit = self._settings.sandbox_restart_seconds + 2 * ANNOUNCE_SECONDS
        recent = {address for address, seconds in silences.items() if seconds < limit}
        return sorted(recent.union(self._connected())) or self._listed

    async def choose_once(self, tenant: str, request_id: str, address: str) -> str:
        return await self._store.sidecars.choose_once(tenant, request_id, address)

    async def until_available(self) -> None:
        await self._until_connected(apart_from=())

    async def until_unavailable(self) -> None:
        """In time for tasks to wait in the queue, and not take their sandboxes for lost."""
        last_seen = time.monotonic()
        while time.monotonic() < last_seen + self._settings.sandbox_restart_seconds / 2:
            await asyncio.sleep(PROBE_SECONDS / 2)
            if self._connected():
                last_seen = time.monotonic()

    async def keep_announcing(self) -> None:
        """Whichever replica first finds a record getting old renews it."""
        while True:
            with suppress(StoreUnavailableError):
                silences = await self._store.sidecars.silences()
                fresh = {each for each in silences if silences[each] < ANNOUNCE_SECONDS}
                await asyncio.gather(*map(self._announce, {*self._listed, *silences} - fresh))
            self._first_round.set()
            await asyncio.sleep(ANNOUNCE_SECONDS / 2)

    async def place(self, claim: TaskClaim, create_at: CreateAt) -> SandboxRef:
        """A successor asks where its predecessor did, and so finds a setup or check under way."""
        address = await self._store.tasks.choose_sidecar(claim, self.own_address)
        tried: set[str] = set()
        while True:
            tried.add(address)
            try:
                return await create_at(address)
            except (ResourceExhaustedError, SidecarSilentError) as error:
                # Moving on would give a tenant its quotas once more at each service.
                if isinstance(error, ResourceExhaustedError) and (
                    error.reason.startswith("TENANT_") or not self._connected(apart_from=tried)
                ):
                    raise
            address = await self._another(tried)
            await self._store.tasks.choose_sidecar(claim, address, move=True)

    async def close(self) -> None:
        await asyncio.gather(*(link.channel.close() for link in self._links.values()))

    def _connected(self, apart_from: Collection[str] = ()) -> list[str]:
        others = (address for address in self._listed if address not in apart_from)
        return [address for address in others if self.link(address).is_connected()]

    async def _until_connected(self, apart_from: Collection[str]) -> list[str]:
        while not (connected := self._connected(apart_from)):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        return connected

    async def _another(self, tried: Collection[str]) -> str:
        try:
            async with asyncio.timeout(self._settings.sandbox_restart_seconds):
                return random.choice(await self._until_connected(tried))
        except TimeoutError:
            raise TaskFailedError(
                "SANDBOX_UNAVAILABLE",
                "No service in WORKCELL_SANDBOX_SERVICES answers and accepts this replica's "
                "token. Mend that, and continue the task.",
            ) from None

    async def _announce(self, address: str) -> None:
        if await answers(self.link(address)):
            await self._store.sidecars.note_answer(address)
