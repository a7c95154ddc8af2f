"""Tasks' rows: creating, finding and claiming them."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from sqlalchemy import Connection, Executable, Row, bindparam, case, func, insert, select, update

from agent_service.interruptions import FencedError
from agent_service.store.accounts import Accounts
from agent_service.store.artifacts import complete_drafts, use_artifacts
from agent_service.store.claims import TaskClaim
from agent_service.store.continuations import Continuation, Continuations
from agent_service.store.database import Database, Priority
from agent_service.store.events import StoredEvent, insert_event
from agent_service.store.outbox import Outbox
from agent_service.store.schema import labels, long_goals, requests, tasks
from agent_service.store.vault import Vault
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError

GOAL_PREVIEW_CHARS = 200
# A search may read this much of every task.
SEARCHED_GOAL_CHARS = 10_000

_INSERT_REQUEST, _INSERT_LABEL = insert(requests), insert(labels)
_TENANTS = select(tasks).where(tasks.c.tenant == bindparam("tenant"))
_BY_ID = _TENANTS.where(tasks.c.id == bindparam("task"), ~tasks.c.deleted)
_BY_REQUEST_ID = _TENANTS.where(tasks.c.request_id == bindparam("request_id"))
_REQUEST = select(requests).where(requests.c.task_id == bindparam("task"))
_IS_UNFINISHED = (tasks.c.id == bindparam("task")) & tasks.c.finished_at.is_(None)
_IS_QUEUED = tasks.c.status == pb.TASK_STATUS_QUEUED
_CLAIM = (
    update(tasks)
    .where(_IS_UNFINISHED, func.coalesce(tasks.c.dispatched_at, 0.0) <= bindparam("dispatched"))
    .values(
        epoch=tasks.c.epoch + 1,
        status=case((_IS_QUEUED, pb.TASK_STATUS_RUNNING), else_=tasks.c.status),
        status_at=case(
            (_IS_QUEUED, bindparam("now", type_=tasks.c.status_at.type)), else_=tasks.c.status_at
        ),
        dispatched_at=bindparam("dispatched"),
        news_at=None,
    )
    .returning(tasks.c.tenant, tasks.c.epoch, tasks.c.generation)
)


@dataclass(frozen=True)
class NewTask:
    id: str
    tenant: str
    request: pb.RunTaskRequest
    request_hash: str
    sealed: bool
    labels: Mapping[str, str]
    started: StoredEvent
    artifact_ids: Collection[str]
    epoch: int
    continuation: Continuation | None = None
    """With one, `artifact_ids` are all the parent's."""
    draft_ids: Collection[str] = ()
    """Those of `artifact_ids` that were stored as drafts."""


def task_not_found(task_id: str) -> NotFoundError:
    return NotFoundError("TASK_NOT_FOUND", f"There is no task {task_id[:80]!r}. Check the id.")


@dataclass(frozen=True)
class Tasks:
    _database: Database
    _vault: Vault
    _accounts: Accounts
    _outbox: Outbox
    _continuations: Continuations

    @cached_property
    def _add(self) -> Executable:
        return self._database.upsert(tasks).on_conflict_do_nothing().returning(tasks.c.id)

    async def create(self, task: NewTask) -> bool:
        """False if the tenant has a task with this request id already."""
        goal = task.started.event.started.goal[:SEARCHED_GOAL_CHARS].replace("\0", " ")
        size = task.request.ByteSize() + task.started.size

        def transaction(drafts: list[str], connection: Connection) -> bool:
            self._database.require_room(connection, Priority.NEW_WORK, size)
            row = {
                "id": task.id,
                "tenant": task.tenant,
                "request_id": task.request.request_id or None,
                "request_hash": task.request_hash,
                "goal": goal[:GOAL_PREVIEW_CHARS],
                "status": pb.TASK_STATUS_QUEUED,
                "epoch": task.epoch,
                "last_sequence": 1,
                "created_at": time.time(),
                "status_at": time.time(),
                "news_at": time.time(),
            }
            if not connection.scalar(self._add, row):
                return False
            request = task.request.SerializeToString()
            request = self._vault.seal(request) if task.sealed else request
            connection.execute(
                _INSERT_REQUEST, {"task_id": task.id, "request": request, "sealed": task.sealed}
            )
            if len(goal) > GOAL_PREVIEW_CHARS:
                connection.execute(insert(long_goals), {"task_id": task.id, "goal": goal})
            for name, value in task.labels.items():
                connection.execute(
                    _INSERT_LABEL, {"task_id": task.id, "name": name, "value": value}
                )
            insert_event(connection, task.started)
            own_ids = task.artifact_ids
            if task.continuation:
                parent_id = task.continuation.parent_id
                self._continuations.add(connection, task.tenant, task.id, parent_id, drafts)
                # Its parent keeps the other artifacts alive, but the workspace may be a new one.
                own_ids = {task.request.workspace.artifact_id} - {""}
            complete_drafts(connection, task.draft_ids)
            use_artifacts(connection, task.tenant, task.id, own_ids)
            self._outbox.add(connection, task.tenant, task.started.event)
            self._accounts.admit(connection, task.tenant, len(request) + task.started.size)
            return True

        if not task.continuation:
            return await self._database.run_grouped(partial(transaction, []), size)
        drafting = self._continuations.drafted(task.tenant, task.continuation, task.artifact_ids)
        async with drafting as drafts:
            return await self._database.run(partial(transaction, drafts))

    async def get(self, tenant: str, task_id: str) -> Row[Any]:
        key = {"tenant": tenant, "task": task_id}
        if task_id.isprintable() and (row := await self._database.first(_BY_ID, key)):
            return row
        raise task_not_found(task_id)

    async def find(self, tenant: str, request_id: str) -> Row[Any] | None:
        key = {"tenant": tenant, "request_id": request_id}
        return await self._database.first(_BY_REQUEST_ID, key)

    async def request(self, task_id: str) -> pb.RunTaskRequest:
        row = await self._database.first(_REQUEST, {"task": task_id})
        if not row:
            raise task_not_found(task_id)
        return pb.RunTaskRequest.FromString(
            self._vault.unseal(row.request) if row.sealed else row.request
        )

    async def labels(self, task_id: str) -> dict[str, str]:
        rows = await self._database.all(select(labels).where(labels.c.task_id == task_id))
        return {row.name: row.value for row in rows}

    async def unfinished(self) -> Sequence[Row[Any]]:
        return await self._database.all(
            select(tasks).where(tasks.c.finished_at.is_(None)).order_by(tasks.c.id)
        )

    async def finished_before(self, moment: float, after: str, limit: int) -> list[str]:
        old = select(tasks.c.id).where(tasks.c.finished_at < moment, tasks.c.id > after)
        return [row.id for row in await self._database.all(old.order_by(tasks.c.id).limit(limit))]

    async def claim(self, task_id: str, dispatched_at: float = 0) -> TaskClaim | None:
        """Fences out every earlier worker. None if the task has finished, or does not exist.

        A worker that froze before it could claim the task is refused by its `dispatched_at`.
        """

        def transaction(connection: Connection) -> TaskClaim | None:
            claiming = {"task": task_id, "dispatched": dispatched_at, "now": time.time()}
            if row := connection.execute(_CLAIM, claiming).one_or_none():
                return TaskClaim(task_id, row.tenant, row.epoch, row.generation)
            if connection.scalar(select(tasks.c.id).where(_IS_UNFINISHED), {"task": task_id}):
                raise FencedError
            return None

        return await self._database.run_grouped(transaction, ending=True)

    async def confirm(self, claim: TaskClaim) -> None:
        await self._database.run_grouped(claim.guard)

    async def choose_sidecar(self, claim: TaskClaim, own: str, *, move: bool = False) -> str:
        """The sidecar that the task has used so far, unless there is none or it is to `move`."""

        def transaction(connection: Connection) -> str:
            claim.guard(connection)
            choice = own if move else func.coalesce(tasks.c.sidecar, own)
            choosing = update(tasks).where(tasks.c.id == claim.task_id).values(sidecar=choice)
            return str(connection.scalar(choosing.returning(tasks.c.sidecar)))

        return await self._database.run(transaction)

    async def mark_waiting(self, claim: TaskClaim) -> None:
        await self._database.run_grouped(lambda c: claim.guard(c, status=pb.TASK_STATUS_WAITING))
