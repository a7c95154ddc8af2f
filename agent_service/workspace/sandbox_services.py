"""Chooses the sandbox service for each sandbox, and creates and deletes sandboxes there."""

from agent_service.settings import AgentSettings
from agent_service.store.claims import TaskClaim
from agent_service.store.leases import SandboxLeases, SandboxRef
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.sandbox_connection import Confirm, Link, SandboxService
from workcell._common.channels import open_channel
from workcell._server.auth import TENANT_HEADER
from workcell.sandbox import v1 as sandbox_pb


class SandboxClients:
    own_address = ""
    """As a `SandboxRef` names this process's sandbox service."""

    def __init__(
        self, address: str, settings: AgentSettings, leases: SandboxLeases, *, plaintext: bool
    ) -> None:
        self.leases = leases
        self.timeout_seconds = settings.sandbox_patience_seconds
        self._own = Link(address, settings, open_channel(address, settings, plaintext=plaintext))
        self._token = settings.sandbox_service_token()

    def service(
        self, tenant: str, address: str = "", confirm: Confirm | None = None
    ) -> SandboxService:
        metadata = (("authorization", f"Bearer {self._token}"), (TENANT_HEADER, tenant))
        return SandboxService(self._link(address), metadata, confirm)

    def sandbox(
        self, tenant: str, ref: SandboxRef, epoch: int = 0, confirm: Confirm | None = None
    ) -> SandboxHandle:
        return SandboxHandle(self.service(tenant, ref.address, confirm), ref, epoch)

    async def create(
        self, claim: TaskClaim, request: sandbox_pb.CreateSandboxRequest, confirm: Confirm
    ) -> SandboxRef:
        return await self._create_at(self.own_address, claim, request, confirm)

    async def delete(self, tenant: str, ref: SandboxRef) -> None:
        await self.sandbox(tenant, ref).delete()

    async def close(self) -> None:
        await self._own.channel.close()

    def _link(self, address: str) -> Link:
        return self._own

    async def _create_at(
        self,
        address: str,
        claim: TaskClaim,
        request: sandbox_pb.CreateSandboxRequest,
        confirm: Confirm,
    ) -> SandboxRef:
        service = self.service(claim.tenant, address, confirm)
        created = await service.call(service.link.stub.CreateSandbox, request)
        return SandboxRef(created.sandbox.id, address)
