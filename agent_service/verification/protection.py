"""Refuses a change to a protected path, or undoes it as soon as a command has made it."""

from collections.abc import Collection
from contextlib import suppress

from agent_service.path_patterns import workspace_path
from agent_service.workspace.changes import changes_between, undo
from agent_service.workspace.patches import PathRules
from agent_service.workspace.sandbox_connection import SandboxLostError
from agent_service.workspace.workspace import Workspace
from workcell._server.workdir import workdir_of
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, ResourceExhaustedError

MAX_NAMED_FILES = 20


def refusal_of(request: pb.RunTaskRequest, path: str) -> str:
    if not PathRules(request).is_protected(workspace_path(path, workdir_of(request.sandbox))):
        return ""
    patterns = ", ".join(request.protected_paths)
    return f"{path} is protected, so it was not changed. Protected: {patterns}."


async def revert_protected(workspace: Workspace, key: str) -> str:
    """Gives a note for the agent, if it had changed any. A repeat gives the same one."""
    request, sandbox, attached = workspace.request, workspace.current(), workspace.state.sandbox
    if not (sandbox and attached):
        return ""
    # What this misses, as when the disk is full, is found when the agent answers.
    with suppress(SandboxLostError, ResourceExhaustedError, FailedPreconditionError):
        now = (await sandbox.snapshot(operation_id=f"{key}-after")).snapshot_id
        changes = await changes_between(sandbox, attached.snapshot, now)
        if protected := set(filter(PathRules(request).is_protected, changes.kinds)):
            await undo(sandbox, now, attached.base, protected, f"{key}-revert")
            return describe_revert(request, protected)
    return ""


def describe_revert(request: pb.RunTaskRequest, paths: Collection[str]) -> str:
    return (
        f"You changed protected files, and they were put back as they were: {listed(paths)}. "
        f"Protected: {', '.join(request.protected_paths)}."
    )


def listed(paths: Collection[str]) -> str:
    more = len(paths) - MAX_NAMED_FILES
    return ", ".join(sorted(paths)[:MAX_NAMED_FILES]) + (f" and {more} more" if more > 0 else "")
