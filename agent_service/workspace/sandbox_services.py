"""Creates, reaches and deletes sandboxes, at whichever sandbox service each is placed."""

from contextlib import suppress

from agent_service.settings import AgentSettings
from agent_service.store.claims import TaskClaim
from agent_service.store.leases import SandboxLeases, SandboxRef
from agent_service.workspace.placement import Placement
from agent_service.workspace.reserved import has_reserved_label, reserved_checkpoint
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.sandbox_connection import (
    Confirm,
    SandboxLostError,
    SandboxService,
    SidecarSilentError,
)
from agent_service.workspace.sandbox_locator import SandboxLocator
from workcell import errors
from workcell._server.labels import LEASE_LABEL
from workcell._tenant_limits import TENANT_HEADER
from workcell.sandbox import v1 as sandbox_pb

PENDING = "request/"
"""With a request's id, stands in the leases for a sandbox that a service may have made."""
CHECKPOINT = "checkpoint/"
"""The same, for a checkpoint that must not outlast its task."""
_REFUSALS = (
    errors.FailedPreconditionError,
    errors.InvalidArgumentError,
    errors.NotFoundError,
    errors.PermissionDeniedError,
    errors.ResourceExhaustedError,
)


class SandboxClients:
    def __init__(
        self, placement: Placement, leases: SandboxLeases, settings: AgentSettings
    ) -> None:
        self.leases = leases
        self.locator = SandboxLocator(placement, self.service)
        self.timeout_seconds = settings.sandbox_patience_seconds
        self._placement = placement
        self._token = settings.sandbox_service_token()

    @property
    def own_address(self) -> str:
        return self._placement.own_address

    def service(
        self, tenant: str, address: str = "", confirm: Confirm | None = None
    ) -> SandboxService:
        metadata = (("authorization", f"Bearer {self._token}"), (TENANT_HEADER, tenant))
        return SandboxService(self._placement.link(address), metadata, confirm)

    def sandbox(
        self, tenant: str, ref: SandboxRef, epoch: int = 0, confirm: Confirm | None = None
    ) -> SandboxHandle:
        return SandboxHandle(self.service(tenant, ref.address, confirm), ref, epoch)

    async def create(
        self,
        claim: TaskClaim,
        request: sandbox_pb.CreateSandboxRequest,
        confirm: Confirm,
        *,
        is_callers_fork: bool = False,
    ) -> SandboxRef:
        """Leases the request first: if this worker dies, its successor may never repeat it."""

        async def create_at(address: str) -> SandboxRef:
            service = self.service(claim.tenant, address, confirm)
            if is_callers_fork:
                await _check_forkable(service, request.spec.checkpoint_id)
            pending = SandboxRef(PENDING + request.request_id, address)
            await self.leases.acquire(claim, pending)
            try:
                created = SandboxRef(await _create_running(service, request), address)
            except _REFUSALS:
                await self.leases.drop(claim, pending)
                raise
            await self.leases.acquire(claim, created, replacing=pending)
            return created

        try:
            return await self._placement.place(claim, create_at)
        except errors.NotFoundError:
            # In a cluster, a checkpoint that the caller names may be at any other service.
            if request.spec.checkpoint_id and self.own_address:
                with suppress(errors.UnavailableError, SidecarSilentError):
                    if address := await self.locator.holder_of(claim.tenant, request):
                        return await create_at(address)
            raise

    async def leased_checkpoint(
        self, claim: TaskClaim, sandbox: SandboxHandle, request: sandbox_pb.CreateCheckpointRequest
    ) -> str:
        """It is deleted as the task's sandboxes are."""
        lease = SandboxRef(CHECKPOINT + request.request_id, sandbox.ref.address)
        request.labels[LEASE_LABEL] = lease.id
        await self.leases.acquire(claim, lease)
        try:
            return (await sandbox.checkpoint(request)).id
        except _REFUSALS:
            await self.leases.drop(claim, lease)
            raise

    async def delete(self, tenant: str, ref: SandboxRef) -> bool:
        """False for a pending lease that has no sandbox, though one may still be starting."""
        if ref.id.startswith(CHECKPOINT):
            return await self._delete_checkpoint(tenant, ref)
        sandbox_id = await self._find(tenant, ref) if ref.id.startswith(PENDING) else ref.id
        if sandbox_id:
            await self.sandbox(tenant, SandboxRef(sandbox_id, ref.address)).delete()
        return bool(sandbox_id)

    async def _delete_checkpoint(self, tenant: str, lease: SandboxRef) -> bool:
        handle = self.sandbox(tenant, SandboxRef("", lease.address))
        found = await handle.list_checkpoints({LEASE_LABEL: lease.id})
        for checkpoint in found:
            await handle.delete_checkpoint(checkpoint.id)
        return bool(found)

    async def _find(self, tenant: str, pending: SandboxRef) -> str:
        service = self.service(tenant, pending.address)
        request = sandbox_pb.ListSandboxesRequest()
        async for page in service.pages(service.link.stub.ListSandboxes, request):
            for sandbox in page.sandboxes:
                if PENDING + sandbox.request_id == pending.id:
                    return str(sandbox.id)
        return ""


async def _check_forkable(service: SandboxService, checkpoint_id: str) -> None:
    request = sandbox_pb.GetCheckpointRequest(checkpoint_id=checkpoint_id)
    with suppress(errors.NotFoundError):  # A repeat finds its sandbox even so.
        found = await service.call(service.link.stub.GetCheckpoint, request)
        if has_reserved_label(found.checkpoint.labels):
            raise reserved_checkpoint()


async def _create_running(service: SandboxService, request: sandbox_pb.CreateSandboxRequest) -> str:
    """A repeat after a reboot finds its sandbox paused, with some command cut short in it."""
    stub = service.link.stub
    sandbox = (await service.call(stub.CreateSandbox, request)).sandbox
    if sandbox.state == sandbox_pb.SANDBOX_STATE_PAUSED:
        with suppress(SandboxLostError):
            await service.call(
                stub.DeleteSandbox, sandbox_pb.DeleteSandboxRequest(sandbox_id=sandbox.id)
            )
        sandbox = (await service.call(stub.CreateSandbox, request)).sandbox
    return sandbox.id
