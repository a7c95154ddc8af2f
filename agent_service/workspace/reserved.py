"""What only tasks may use. A caller inside these could read a setup's secrets, or forge a check."""

import re
from collections.abc import Iterable

from workcell.errors import PermissionDeniedError

# The request id of each of a task's sandboxes starts with the task's id.
_TASK_ID = re.compile(r"task_[0-9a-f]{26}")
_LABEL_PREFIXES = ("workcell.", "workcell/")


def is_tasks_request(request_id: str) -> bool:
    return bool(_TASK_ID.match(request_id))


def has_reserved_label(labels: Iterable[str]) -> bool:
    """The setup cache's checkpoints have one, and so do those that branches start from."""
    return any(key.startswith(_LABEL_PREFIXES) for key in labels)


def reserved(what: str, cure: str) -> PermissionDeniedError:
    return PermissionDeniedError("RESERVED_FOR_TASKS", f"{what} is reserved for tasks. {cure}.")


def reserved_checkpoint() -> PermissionDeniedError:
    return reserved("That checkpoint", "Start from one that you made with CreateCheckpoint")
