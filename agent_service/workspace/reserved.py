"""What only tasks may use. A caller inside these could read a setup's secrets, or forge a check."""

from collections.abc import Iterable

from agent_service.request_rules import TASK_ID
from workcell.errors import PermissionDeniedError

_LABEL_PREFIXES = ("workcell.", "workcell/")


def task_of_request(request_id: str) -> str:
    """The request id of each of a task's sandboxes starts with the task's id."""
    return found[0] if (found := TASK_ID.match(request_id)) else ""


def is_tasks_request(request_id: str) -> bool:
    return bool(task_of_request(request_id))


def has_reserved_label(labels: Iterable[str]) -> bool:
    """The setup cache's checkpoints have one, and so do those that branches start from."""
    return any(key.startswith(_LABEL_PREFIXES) for key in labels)


def reserved(what: str, cure: str) -> PermissionDeniedError:
    return PermissionDeniedError("RESERVED_FOR_TASKS", f"{what} is reserved for tasks. {cure}.")


def reserved_checkpoint() -> PermissionDeniedError:
    return reserved("That checkpoint", "Start from one that you made with CreateCheckpoint")
