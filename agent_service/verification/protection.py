"""Undoes a change to a protected path as soon as a command has made it."""

from collections.abc import Collection

from agent_service.journal.metadata import AttachedSandbox
from agent_service.workspace.changes import changes_between, undo
from agent_service.workspace.path_rules import PathRules
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell.agent import v1 as pb

MAX_NAMED_FILES = 20


async def revert_protected(
    request: pb.RunTaskRequest, sandbox: SandboxHandle, held: AttachedSandbox, key: str
) -> str:
    """Gives a note for the agent, if it had changed any. A repeat gives the same one."""
    now = (await sandbox.snapshot(operation_id=f"{key}-after")).snapshot_id
    changes = await changes_between(sandbox, held.snapshot, now)
    if not (protected := set(filter(PathRules(request).is_protected, changes.kinds))):
        return ""
    await undo(sandbox, now, held.base, protected, f"{key}-revert")
    return describe_revert(request, protected)


def describe_revert(request: pb.RunTaskRequest, paths: Collection[str]) -> str:
    return (
        f"You changed protected files, and they were put back as they were: {listed(paths)}. "
        f"Protected: {', '.join(request.protected_paths)}."
    )


def listed(paths: Collection[str]) -> str:
    more = len(paths) - MAX_NAMED_FILES
    return ", ".join(sorted(paths)[:MAX_NAMED_FILES]) + (f" and {more} more" if more > 0 else "")
