"""Deletes a task: at once for callers, and then row by row, so that nobody waits for it."""

from functools import partial
from typing import Any

from sqlalchemy import Column, Connection, delete, func, select, update

from agent_service.store import schema
from agent_service.store.accounts import refund
from agent_service.store.artifacts import (
    CHUNK_BYTES,
    CHUNKS_A_DELETION,
    ROWS_A_DELETION,
    Artifacts,
    mark_deleted_if_unused,
)
from agent_service.store.continuations import Continuations
from agent_service.store.database import Database
from agent_service.store.schema import artifact_uses, events, inbox, passages, requests, tasks
from agent_service.store.shared_chunks import lock_storage
from workcell.errors import FailedPreconditionError

# For each table: the key of a task's rows, and the columns that its tenant was charged for.
_ROWS: list[tuple[Column[Any], ...]] = [
    (passages.c.id, passages.c.text),
    (events.c.sequence, events.c.event, events.c.detail),
    (inbox.c.position, inbox.c.body),
    (requests.c.task_id, requests.c.request),
]


class TaskDeletion:
    def __init__(
        self, database: Database, artifacts: Artifacts, continuations: Continuations
    ) -> None:
        self._database = database
        self._artifacts = artifacts
        self._continuations = continuations

    async def delete(self, task_id: str) -> None:
        if tenant := await self._database.run_essential(partial(_mark_deleted, task_id)):
            await self._purge(tenant, task_id)

    async def finish_deletions(self) -> None:
        """For those that a crash or an outage cut short."""
        marked = select(tasks.c.tenant, tasks.c.id).where(tasks.c.deleted)
        for row in await self._database.all(marked):
            await self._purge(row.tenant, row.id)

    async def _purge(self, tenant: str, task_id: str) -> None:
        await self._database.delete_in_steps(partial(self._purge_some, tenant, task_id))
        await self._artifacts.purge(tenant)

    def _purge_some(self, tenant: str, task_id: str, connection: Connection) -> bool:
        """True if there is more. A small task goes in one transaction."""
        lock_storage(connection, tenant)
        if self._continuations.detach_a_child(connection, tenant, task_id):
            return True
        own = schema.continuations.c.task_id == task_id
        connection.execute(delete(schema.continuations).where(own))
        if _release_some_artifacts(connection, task_id):
            return True
        freed, more = 0, False
        for key, *charged in _ROWS:
            size, more = _delete_last_rows(connection, task_id, key, charged)
            freed += size
            if more:
                break
        else:
            connection.execute(delete(tasks).where(tasks.c.id == task_id))
        refund(connection, [(tenant, freed)])
        return more


def _mark_deleted(task_id: str, connection: Connection) -> str | None:
    """Gives its tenant, unless somebody else was quicker."""
    this = tasks.c.id == task_id
    if not (task := connection.execute(select(tasks).where(this)).first()):
        return None
    if not task.finished_at:
        raise FailedPreconditionError(
            "TASK_NOT_FINISHED", "The task has not finished. Cancel it first."
        )
    lock_storage(connection, task.tenant)
    connection.execute(update(tasks).where(this).values(deleted=True, request_id=None))
    kept = schema.sandboxes
    connection.execute(update(kept).where(kept.c.task_id == task_id).values(keep_until=0))
    return str(task.tenant)


def _release_some_artifacts(connection: Connection, task_id: str) -> bool:
    own = artifact_uses.c.task_id == task_id
    some = select(artifact_uses.c.artifact_id).where(own).limit(ROWS_A_DELETION)
    if ids := connection.scalars(some).all():
        connection.execute(delete(artifact_uses).where(own, artifact_uses.c.artifact_id.in_(ids)))
        mark_deleted_if_unused(connection, ids)
    return len(ids) == ROWS_A_DELETION


def _delete_last_rows(
    connection: Connection, task_id: str, key: Column[Any], charged: list[Column[Any]]
) -> tuple[int, bool]:
    """From the end, so that a reader sees no gap. Gives their size, and True if more is left."""
    own = key.table.c.task_id == task_id
    last = select(key, *map(func.length, charged)).where(own).order_by(key.desc())
    keys, size = [], 0
    for value, *lengths in connection.execute(last.limit(ROWS_A_DELETION)).all():
        keys.append(value)
        if (size := size + sum(lengths)) >= CHUNKS_A_DELETION * CHUNK_BYTES:
            break
    if keys:
        connection.execute(delete(key.table).where(own, key.in_(keys)))
    return size, len(keys) == ROWS_A_DELETION or size >= CHUNKS_A_DELETION * CHUNK_BYTES
