"""Keeps a prepared workspace as a checkpoint, so that its setup runs once for all branches."""

from contextlib import suppress

from agent_service.interruptions import Interruption
from agent_service.journal.metadata import ForkSource
from agent_service.request_rules import has_setup
from agent_service.workspace.sandbox_connection import SandboxLostError
from agent_service.workspace.workspace import Prepared, Workspace
from workcell._server.logs import log
from workcell.errors import FailedPreconditionError, WorkcellError


async def checkpoint_for_forks(workspace: Workspace) -> ForkSource | None:
    """None if each branch is to build its sandbox as any task does."""
    await workspace.ready()
    await workspace.save(everything=True)
    if workspace.state.cached_setup and not workspace.state.patched_setup:
        return None  # that is a fork already, of the setup cache's checkpoint
    try:
        # A service's files are no use without its process, and may keep it from starting again.
        if not workspace.request.services and (source := await _of_own_sandbox(workspace)):
            return source
        return await _of_new_sandbox(workspace) if has_setup(workspace.request) else None
    except Interruption:
        raise
    except WorkcellError as error:  # such as the tenant's quota of checkpoints
        log.warning("no_checkpoint_for_forks", reason=error.reason, message=error.message)
        return None


async def _of_own_sandbox(workspace: Workspace) -> ForkSource | None:
    sandbox, attached = workspace.current(), workspace.state.sandbox
    if sandbox and attached:
        prepared = Prepared(sandbox, attached.base, attached.snapshot, attached.patched_setup)
        with suppress(SandboxLostError):  # the first branch finds that out
            return await _checkpoint(workspace, prepared)
    return None


async def _of_new_sandbox(workspace: Workspace) -> ForkSource | None:
    """It has no process but the setup's own: none of a service, a check or an earlier turn."""
    source = None

    async def keep(prepared: Prepared) -> None:
        nonlocal source
        try:
            source = await _checkpoint(workspace, prepared)
        finally:
            await workspace.provisioner.release(prepared.sandbox)

    purpose = f"forks-{workspace.state.attempt}"
    await workspace.with_prepared(purpose, keep, offline=True, services=False)
    return source


async def _checkpoint(workspace: Workspace, prepared: Prepared) -> ForkSource | None:
    try:
        checkpoint_id = await workspace.provisioner.leased_checkpoint(prepared.sandbox)
    except FailedPreconditionError as error:
        if error.reason != "PROCESSES_RUNNING":
            raise
        return None
    return ForkSource(
        checkpoint_id=checkpoint_id,
        base=prepared.base,
        snapshot=prepared.snapshot,
        patched_setup=prepared.patched_setup,
        is_untouched=not workspace.state.files and not prepared.patched_setup,
    )
