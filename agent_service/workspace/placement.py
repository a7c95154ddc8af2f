"""Which sandbox services there are, and which of them gets a new sandbox."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from agent_service.store.claims import TaskClaim
from agent_service.store.leases import SandboxRef
from agent_service.workspace.sandbox_connection import Link

CreateAt = Callable[[str], Awaitable[SandboxRef]]
"""Creates the sandbox at the service that has this address."""


class Placement(Protocol):
    """Chooses the sandbox service for each new sandbox."""

    @property
    def own_address(self) -> str:
        """As a `SandboxRef` names this process's sandbox service, or any of the shared ones."""

    def metered_addresses(self) -> list[str]:
        """Whose sandbox time to collect now: this process's service, or a few shared ones."""

    def takes_new_sandboxes(self, address: str) -> bool: ...
    def link(self, address: str) -> Link: ...
    async def addresses(self) -> list[str]:
        """Every sandbox service that may be running. There is always one."""

    async def choose_once(self, tenant: str, request_id: str, address: str) -> str:
        """The address for a caller's new sandbox: this one, unless the request has had another."""

    async def place(self, claim: TaskClaim, create_at: CreateAt) -> SandboxRef: ...


class LocalPlacement:
    own_address = ""

    def __init__(self, link: Link) -> None:
        self._link = link

    def metered_addresses(self) -> list[str]:
        return [self.own_address]

    def takes_new_sandboxes(self, address: str) -> bool:
        return True

    def link(self, address: str) -> Link:
        return self._link

    async def addresses(self) -> list[str]:
        return [self.own_address]

    async def choose_once(self, tenant: str, request_id: str, address: str) -> str:
        return address

    async def place(self, claim: TaskClaim, create_at: CreateAt) -> SandboxRef:
        return await create_at(self.own_address)
