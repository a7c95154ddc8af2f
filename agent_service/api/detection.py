"""The RPC that says what `detect_setup` would choose, so that a caller can ask its user first."""

import uuid
from contextlib import suppress
from functools import partial

from google.protobuf.duration_pb2 import Duration

from agent_service.request_rules import require
from agent_service.store.artifacts import Artifacts
from agent_service.store.leases import SandboxRef
from agent_service.workspace.detection.survey import choose_for, describe, programs_in
from agent_service.workspace.provision import Cleaner, with_room
from agent_service.workspace.sandbox_connection import SandboxLostError
from agent_service.workspace.sandbox_services import SandboxClients
from workcell._server.auth import Caller
from workcell.agent import v1 as pb
from workcell.errors import UnavailableError
from workcell.sandbox import v1 as sandbox_pb

# No lease names the sandbox, so after a crash it has to end by itself.
SANDBOX_TTL = Duration(seconds=60)
WAIT_FOR_ROOM_SECONDS = 30


class DetectionApi:
    def __init__(self, artifacts: Artifacts, sandboxes: SandboxClients, janitor: Cleaner) -> None:
        self._artifacts = artifacts
        self._sandboxes = sandboxes
        self._janitor = janitor

    async def detect_setup(
        self, request: pb.DetectSetupRequest, caller: Caller
    ) -> pb.DetectSetupResponse:
        """The archive is hostile, so only a sandbox unpacks it."""
        require(request.artifact_id, "artifact_id is empty. Upload the project's archive first.")
        archive = partial(self._artifacts.read, caller.tenant, request.artifact_id)
        creation = sandbox_pb.CreateSandboxRequest(
            request_id=f"detect-{uuid.uuid4().hex}", spec=request.sandbox
        )
        creation.spec.ttl.CopyFrom(SANDBOX_TTL)
        address = self._sandboxes.own_address
        if creation.spec.checkpoint_id:
            address = await self._sandboxes.locator.address_for(caller.tenant, creation)
        service = self._sandboxes.service(caller.tenant, address)
        create = partial(service.call, service.link.stub.CreateSandbox, creation)
        created = await with_room(create, self._janitor, WAIT_FOR_ROOM_SECONDS)
        sandbox = self._sandboxes.sandbox(caller.tenant, SandboxRef(created.sandbox.id, address))
        try:
            upload = sandbox_pb.UploadArchiveRequest(unwrap=True, operation_id="workspace")
            await sandbox.upload_archive(upload, archive)
            snapshot = (await sandbox.snapshot()).snapshot_id
            programs = await programs_in(sandbox)
            choice = await choose_for(sandbox, snapshot, programs, request.sandbox)
        except SandboxLostError:
            raise UnavailableError(
                "SANDBOX_UNAVAILABLE", "The sandbox that read the files was lost. Try again."
            ) from None
        finally:
            with suppress(SandboxLostError):
                await sandbox.delete()
        return pb.DetectSetupResponse(setup=describe(choice))
