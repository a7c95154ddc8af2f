"""Which task has a lease on which sandbox, so that no crash leaves one behind."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Double, Row, bindparam, delete, select, update

from agent_service.store.claims import TaskClaim
from agent_service.store.database import Database, Filter
from agent_service.store.schema import sandboxes

_UNTIL, _IS_HERE = sandboxes.c.keep_until, sandboxes.c.address == bindparam("here")
_DUE = _UNTIL == 0
_ALL_DUE = select(sandboxes).where(_DUE)
_FIRST_IN_EXCESS = (
    select(_UNTIL)
    .where(_IS_HERE, _UNTIL > 0)
    .order_by(_UNTIL.desc())
    .offset(bindparam("most_kept"))
    .limit(1)
)
_IS_OVER = (bindparam("now", type_=Double) >= _UNTIL) | (
    _IS_HERE & (bindparam("cutoff", type_=Double) >= _UNTIL)
)
_EXPIRE = update(sandboxes).where(_UNTIL > 0, _IS_OVER).values(keep_until=0)


@dataclass(frozen=True)
class SandboxRef:
    id: str
    address: str = ""
    """Its sandbox service; empty on one machine, where there is only one."""


def _is(sandbox: SandboxRef) -> Filter:
    return (sandboxes.c.id == sandbox.id) & (sandboxes.c.address == sandbox.address)


class SandboxLeases:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def acquire(
        self, claim: TaskClaim, sandbox: SandboxRef, replacing: SandboxRef | None = None
    ) -> None:
        holder = {"tenant": claim.tenant, "task_id": claim.task_id, "keep_until": None}
        await self._change(
            claim,
            self._database.upsert(sandboxes)
            .values(id=sandbox.id, address=sandbox.address, **holder)
            .on_conflict_do_update(index_elements=["id", "address"], set_=holder),
            *([delete(sandboxes).where(_is(replacing))] if replacing else []),
        )

    async def release(self, claim: TaskClaim, sandbox: SandboxRef) -> None:
        """Leaves the sandbox for the janitor to delete."""
        ours = _is(sandbox) & (sandboxes.c.task_id == claim.task_id)
        await self._change(claim, update(sandboxes).where(ours).values(keep_until=0))

    async def release_all_but(self, claim: TaskClaim, kept: SandboxRef | None) -> None:
        ours = (sandboxes.c.task_id == claim.task_id) & sandboxes.c.keep_until.is_(None)
        others = ours & ~_is(kept) if kept else ours
        await self._change(claim, update(sandboxes).where(others).values(keep_until=0))

    async def drop(self, claim: TaskClaim, sandbox: SandboxRef) -> None:
        """For a lease that stands for nothing to delete."""
        await self._change(claim, delete(sandboxes).where(_is(sandbox)))

    async def take(self, claim: TaskClaim, sandbox: SandboxRef, from_task_id: str) -> bool:
        """Only one of a task's continuations gets its sandbox."""
        kept = (sandboxes.c.task_id == from_task_id) & (sandboxes.c.keep_until > 0)
        ours = (sandboxes.c.task_id == claim.task_id) & sandboxes.c.keep_until.is_(None)
        return await self._change(
            claim,
            update(sandboxes)
            .where(_is(sandbox), kept | ours)
            .values(task_id=claim.task_id, keep_until=None),
        )

    async def due(self, address: str, most_kept: int) -> Sequence[Row[Any]]:
        """The sandboxes to delete now, with `most_kept` left at the address. None can be taken."""

        def transaction(connection: Connection) -> Sequence[Row[Any]]:
            cutoff = connection.scalar(_FIRST_IN_EXCESS, {"here": address, "most_kept": most_kept})
            connection.execute(
                _EXPIRE, {"here": address, "now": time.time(), "cutoff": cutoff or 0}
            )
            return connection.execute(_ALL_DUE).all()

        return await self._database.run_essential(transaction)

    async def forget(self, sandbox: SandboxRef) -> None:
        await self._database.change(delete(sandboxes).where(_is(sandbox), _DUE), essential=True)

    async def _change(self, claim: TaskClaim, *statements: Any) -> bool:
        def transaction(connection: Connection) -> bool:
            claim.guard(connection)
            return sum(connection.execute(each).rowcount for each in statements) > 0

        return await self._database.run_grouped(transaction)
