"""Every replica's sandbox service. A task keeps to one, wherever it runs, while that answers."""

import asyncio
from contextlib import suppress
from functools import partial

from agent_service.dispatch.cluster.links import PROBE_SECONDS, PeerLink, answers, until_silent
from agent_service.interruptions import StoreUnavailableError
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.claims import TaskClaim
from agent_service.store.leases import SandboxRef
from agent_service.workspace.placement import CreateAt
from agent_service.workspace.sandbox_connection import Link, SidecarSilentError
from workcell import errors
from workcell._common.channels import channel_credentials, open_channel

ANNOUNCE_SECONDS = 10.0
GONE_SECONDS = 60.0
"""After this long with no answer, callers are told that a sidecar's sandboxes are gone."""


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

    async def until_available(self) -> None:
        while not await answers(self._own):  # noqa: ASYNC110
            await asyncio.sleep(PROBE_SECONDS / 2)

    async def until_unavailable(self) -> None:
        await until_silent(self._own)

    def metered_addresses(self) -> list[str]:
        return [self.own_address]

    def takes_new_sandboxes(self, address: str) -> bool:
        return True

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
        if has_answered := await answers(self.link(address)):
            await self._store.sidecars.note_answer(address)
        return has_answered

    async def place(self, claim: TaskClaim, create_at: CreateAt) -> SandboxRef:
        """A successor asks where its predecessor did, and so finds a setup or check under way."""
        own = self.own_address
        if (chosen := await self._store.tasks.choose_sidecar(claim, own)) != own:
            if not self._peer(chosen).is_avoided:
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
