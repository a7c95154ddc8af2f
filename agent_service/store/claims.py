"""A worker's right to write for a task."""

import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, update

from agent_service.interruptions import FencedError
from agent_service.store.schema import tasks

_IF_STILL_OURS = update(tasks).where(
    tasks.c.id == bindparam("claimed"), tasks.c.epoch == bindparam("claimed_epoch")
)


@dataclass(frozen=True)
class TaskClaim:
    task_id: str
    tenant: str
    epoch: int
    generation: str = ""
    """Part of its sandboxes' request ids. Empty until the task is restored from a backup."""

    def guard(self, connection: Connection, **changes: Any) -> None:
        """Starts each of a worker's transactions. It locks the task's row until the commit."""
        values = {"claimed": self.task_id, "claimed_epoch": self.epoch, "epoch": self.epoch}
        if "status" in changes:
            changes["status_at"] = time.time()
        if not connection.execute(_IF_STILL_OURS, values | changes).rowcount:
            raise FencedError
