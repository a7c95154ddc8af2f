"""Schedules as the database keeps them. Temporal knows only their ids and times."""

from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from agent_service.store.artifacts import pin_artifact
from agent_service.store.database import Database, advisory_lock
from agent_service.store.schema import schedules, tasks
from agent_service.store.vault import Vault
from workcell.agent import v1 as pb
from workcell.errors import ResourceExhaustedError

MAX_SCHEDULES = 100
"""Of one tenant."""

_SHOWN = select(*(column for column in schedules.c if column.name != "request"))


def _shown(row: Row[Any]) -> pb.Schedule:
    schedule = pb.Schedule.FromString(row.schedule)
    schedule.tenant, schedule.last_task_id = row.tenant, row.last_task_id
    if row.last_error:
        schedule.last_error.ParseFromString(row.last_error)
    return schedule


class ScheduleRows:
    def __init__(self, database: Database, vault: Vault) -> None:
        self._database = database
        self._vault = vault

    async def add(
        self, tenant: str, asked: pb.CreateScheduleRequest, digest: str, schedule: pb.Schedule
    ) -> bool:
        """False if the tenant has a schedule with this request id already."""
        own, artifact_id = schedules.c.tenant == tenant, asked.task.workspace.artifact_id
        row = {
            "id": schedule.id,
            "tenant": tenant,
            "request_id": asked.request_id or None,
            "request_hash": digest,
            "schedule": schedule.SerializeToString(),
            "request": self._vault.seal(asked.task.SerializeToString()),
            "artifact_id": artifact_id or None,
            "last_task_id": "",
            "last_error": b"",
        }

        def transaction(connection: Connection) -> bool:
            advisory_lock(connection, f"schedules/{tenant}")
            counting = select(func.count()).where(own)
            if connection.scalar(counting.where(schedules.c.request_id == asked.request_id)):
                return False
            if (connection.scalar(counting) or 0) >= MAX_SCHEDULES:
                raise ResourceExhaustedError(
                    "TOO_MANY_SCHEDULES", f"The limit is {MAX_SCHEDULES} schedules. Delete one."
                )
            if artifact_id:
                pin_artifact(connection, tenant, artifact_id)
            connection.execute(insert(schedules), row)
            return True

        return await self._database.run(transaction)

    async def find(self, tenant: str, request_id: str) -> tuple[pb.Schedule, str] | None:
        """The schedule that has this request id, and the hash of its request."""
        same = (schedules.c.tenant == tenant) & (schedules.c.request_id == request_id)
        row = await self._database.first(_SHOWN.where(same))
        return (_shown(row), row.request_hash) if row else None

    async def page(self, tenant: str | None, before: str, limit: int) -> list[pb.Schedule]:
        """One tenant's or everybody's, newest first."""
        query = _SHOWN.order_by(schedules.c.id.desc()).limit(limit)
        if tenant:
            query = query.where(schedules.c.tenant == tenant)
        if before:
            query = query.where(schedules.c.id < before)
        return [_shown(row) for row in await self._database.all(query)]

    async def all(self) -> list[pb.Schedule]:
        return [_shown(row) for row in await self._database.all(_SHOWN)]

    async def delete(self, tenant: str, schedule_id: str) -> bool:
        this = (schedules.c.tenant == tenant) & (schedules.c.id == schedule_id)
        return bool(await self._database.change(delete(schedules).where(this)))

    async def to_fire(self, schedule_id: str) -> tuple[str, pb.RunTaskRequest, bool] | None:
        """Its tenant, its request, and whether its last task is still under way."""
        busy = select(tasks).where(
            tasks.c.id == schedules.c.last_task_id, tasks.c.finished_at.is_(None)
        )
        row = await self._database.first(
            select(schedules.c.tenant, schedules.c.request, busy.exists().label("busy")).where(
                schedules.c.id == schedule_id
            )
        )
        if not row:
            return None
        return row.tenant, pb.RunTaskRequest.FromString(self._vault.unseal(row.request)), row.busy

    async def note_firing(self, schedule_id: str, outcome: str | pb.TaskError) -> None:
        this = update(schedules).where(schedules.c.id == schedule_id)
        if isinstance(outcome, str):
            await self._database.change(this.values(last_task_id=outcome, last_error=b""))
        else:
            await self._database.change(this.values(last_error=outcome.SerializeToString()))
