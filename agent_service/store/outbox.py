"""Events that wait for the webhook. Each is added in the transaction that journals it."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from agent_service.store.database import Database
from agent_service.store.schema import labels, outbox
from workcell.agent import v1 as pb

_INSERT = insert(outbox)
_LABELS = select(labels.c.name, labels.c.value).where(labels.c.task_id == bindparam("task"))


class Outbox:
    def __init__(self, database: Database, kinds: Collection[str]) -> None:
        self._database = database
        self._kinds = kinds

    def add(self, connection: Connection, tenant: str, event: pb.Event) -> None:
        """A copy, since the task may be deleted before the receiver is back."""
        if event.WhichOneof("kind") in self._kinds:
            row = {"tenant": tenant, "event": event.SerializeToString(), "failures": 0}
            labelled = dict(connection.execute(_LABELS, {"task": event.task_id}).all())
            connection.execute(_INSERT, row | {"due_at": time.time(), "labels": labelled})

    async def take(self, most: int, seconds: float) -> Sequence[Row[Any]]:
        """No other replica gets these for so long. If this one dies, they are then due again."""
        now = time.time()
        due = outbox.c.due_at <= now
        first = select(outbox.c.id).where(due).order_by(outbox.c.due_at).limit(most)

        def transaction(connection: Connection) -> Sequence[Row[Any]]:
            if not (ids := connection.scalars(first.with_for_update(skip_locked=True)).all()):
                return []
            taking = update(outbox).where(outbox.c.id.in_(ids)).values(due_at=now + seconds)
            return connection.execute(taking.returning(outbox)).all()

        return await self._database.run(transaction)

    async def settle(self, done: Collection[int], due_again: Mapping[int, float]) -> None:
        def transaction(connection: Connection) -> None:
            connection.execute(delete(outbox).where(outbox.c.id.in_(done)))
            for key, due_at in due_again.items():
                failed = update(outbox).where(outbox.c.id == key)
                connection.execute(failed.values(due_at=due_at, failures=outbox.c.failures + 1))

        await self._database.run_essential(transaction)

    async def size(self) -> int:
        return await self._database.count(outbox)

    async def drop_oldest(self, kept: int) -> int:
        last = select(outbox.c.id).order_by(outbox.c.id.desc()).offset(kept).limit(1)
        oldest = delete(outbox).where(outbox.c.id <= last.scalar_subquery())
        return await self._database.change(oldest, essential=True)
