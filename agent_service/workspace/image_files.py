"""The project's files that a task's image brings. The sandboxes that merge and push lack them."""

from collections.abc import AsyncIterator
from functools import partial

from agent_service.journal.journal import Journal
from agent_service.journal.metadata import Files
from agent_service.workspace.patches import store_diff
from agent_service.workspace.provision import Provisioner, Untouched
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

_EMPTY_SNAPSHOT = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"


def _may_have_any(request: pb.RunTaskRequest) -> bool:
    return bool(request.sandbox.image or request.sandbox.workdir)


async def originals(
    journal: Journal, provisioner: Provisioner, request: pb.RunTaskRequest, changed: Files
) -> Files:
    """A patch that adds the image's versions of these files."""

    async def read(sandbox: SandboxHandle) -> Files:
        base = (await sandbox.snapshot(operation_id="untouched")).snapshot_id
        diff = sandbox_pb.DiffRequest(from_snapshot_id=_EMPTY_SNAPSHOT, to_snapshot_id=base)
        sections = await store_diff(journal, sandbox, diff, only=changed)
        await provisioner.release(sandbox)
        return {path: section for path, section in sections.items() if section}

    if not (changed and _may_have_any(request)):
        return {}
    return await provisioner.with_empty(f"image-{journal.claim.epoch}", request.sandbox, read)


async def beside_the_workspace(
    journal: Journal, provisioner: Provisioner, request: pb.RunTaskRequest
) -> set[bytes]:
    """Those that the stored workspace does not replace, apart from caches and ignored ones."""

    async def paths_in(sandbox: SandboxHandle, snapshot: str) -> set[bytes]:
        diff = sandbox_pb.DiffRequest(from_snapshot_id=_EMPTY_SNAPSHOT, to_snapshot_id=snapshot)
        paths = await sandbox.diff(diff, _paths)
        await provisioner.release(sandbox)
        return paths

    async def with_image(fresh: Untouched) -> set[bytes]:
        return await paths_in(fresh.sandbox, fresh.base)

    async def alone(sandbox: SandboxHandle) -> set[bytes]:
        upload = sandbox_pb.UploadArchiveRequest(unwrap=True, operation_id="workspace")
        archive = partial(journal.read_artifact, journal.state.workspace_artifact_id)
        await sandbox.upload_archive(upload, archive)
        snapshot = await sandbox.snapshot(operation_id="untouched")
        return await paths_in(sandbox, snapshot.snapshot_id)

    if not _may_have_any(request):
        return set()
    epoch, spec = journal.claim.epoch, sandbox_pb.SandboxSpec(limits=request.sandbox.limits)
    both = await provisioner.with_untouched(f"with-image-{epoch}", with_image, offline=True)
    return both - await provisioner.with_empty(f"without-image-{epoch}", spec, alone)


async def _paths(replies: AsyncIterator[sandbox_pb.DiffResponse]) -> set[bytes]:
    return {reply.path async for reply in replies}
