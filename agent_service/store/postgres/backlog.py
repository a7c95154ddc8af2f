"""What the dispatcher asks of the tasks' table."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Row, exists, func, select, update

from agent_service.store.database import Database
from agent_service.store.inboxes import CANCEL_KEY
from agent_service.store.schema import inbox, tasks
from workcell.agent import v1 as pb

_UNFINISHED = tasks.c.finished_at.is_(None)
_CANCELLED = exists().where(inbox.c.task_id == tasks.c.id, inbox.c.key == CANCEL_KEY)


class Backlog:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def status(self, task_id: str) -> int | None:
        row = await self._database.first(select(tasks.c.status).where(tasks.c.id == task_id))
        return row.status if row else None

    async def count_active(self, tenant: str, apart_from: Collection[str]) -> int:
        """The tenant's tasks that have a slot, or are queued for one."""
        own = (tasks.c.tenant == tenant) & tasks.c.id.not_in(apart_from)
        is_active = tasks.c.status != pb.TASK_STATUS_WAITING
        return await self._database.count(tasks, _UNFINISHED, own, is_active)

    async def is_out_of_turn(self, task_id: str) -> bool:
        """Whether a tenant with fewer tasks running than this one's has a task queued."""
        running = func.count().filter(tasks.c.status == pb.TASK_STATUS_RUNNING)
        rows = await self._database.all(
            select(running.label("running"), func.bool_or(tasks.c.id == task_id).label("is_own"))
            .where(_UNFINISHED)
            .group_by(tasks.c.tenant)
            .having(func.bool_or(tasks.c.status == pb.TASK_STATUS_QUEUED))
        )
        return any(row.is_own and row.running > min(r.running for r in rows) for row in rows)

    async def count_queued(self, apart_from: Collection[str]) -> int:
        queued = (tasks.c.status == pb.TASK_STATUS_QUEUED) & tasks.c.id.not_in(apart_from)
        return await self._database.count(tasks, _UNFINISHED, queued)

    async def unsignalled(self, before: float, limit: int) -> Sequence[Row[Any]]:
        """Tasks that no worker has claimed since they were stored, or since their last message."""
        return await self._database.all(
            select(tasks.c.id, tasks.c.news_at, _CANCELLED.label("cancelled"))
            .where(_UNFINISHED, tasks.c.news_at < before)
            .order_by(func.random())  # so that replicas share the work
            .limit(limit)
        )

    async def mark_signalled(self, task: Row[Any]) -> None:
        unchanged = (tasks.c.id == task.id) & (tasks.c.news_at == task.news_at)
        await self._database.change(update(tasks).where(unchanged).values(news_at=None))
