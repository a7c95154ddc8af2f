"""What each tenant uses: one row, changed in the same transaction as the thing that it counts.

The change locks the row until the commit, so a limit holds across replicas. It is a transaction's
last lock, which rules out deadlocks. The operator's tenant has no row, and pays for no statement.
"""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Row, case, select, update

from agent_service.proto_values import usage_in
from agent_service.store.database import Database
from agent_service.store.schema import accounts
from workcell._server.auth import OPERATOR_TENANT
from workcell._tenant_limits import LimitsOf
from workcell.agent import v1 as pb

DAY_SECONDS = 24 * 3600
_NOTHING = pb.Usage()
_FREE_SPACE = "Delete tasks, artifacts or memory entries"
_WAIT_A_DAY = "Wait for midnight UTC"


def _today() -> int:
    return int(time.time() // DAY_SECONDS)


def refund(connection: Connection, deleted: Iterable[tuple[str, int]]) -> None:
    """Takes the tenant and size of each thing. What they cost in money stays spent."""
    sizes: Counter[str] = Counter()
    for tenant, size in deleted:
        sizes[tenant] += size
    for tenant in sorted(sizes.keys() - {OPERATOR_TENANT}):
        less = accounts.c.stored_bytes - sizes[tenant]
        connection.execute(
            update(accounts).where(accounts.c.tenant == tenant).values(stored_bytes=less)
        )


class Accounts:
    def __init__(self, database: Database, limits_of: LimitsOf) -> None:
        self._database = database
        self._limits_of = limits_of
        adding = database.upsert(accounts)
        old, new = accounts.c, adding.excluded
        # A replica whose clock is behind adds to the later day, and does not start it anew.
        same_day = old.day >= new.day
        self._add = adding.on_conflict_do_update(
            index_elements=["tenant"],
            set_={name: old[name] + new[name] for name in ("running_tasks", "stored_bytes")}
            | {"day": case((same_day, old.day), else_=new.day)}
            | {
                name: case((same_day, old[name] + new[name]), else_=new[name])
                for name in ("usd", "unpriced_tokens")
            },
        ).returning(accounts)

    def admit(self, connection: Connection, tenant: str, size: int) -> None:
        """Counts a new task, or refuses it."""
        if account := self._charge(connection, tenant, stored_bytes=size, running_tasks=1):
            self._check(account)
            if account.running_tasks > (limits := self._limits_of(tenant)).running_tasks:
                raise limits.exceeded("running_tasks", "Wait for a task to finish, cancel one")

    def store(self, connection: Connection, tenant: str, size: int, *, refusable: bool) -> None:
        """A worker's writes are never refused: its task must be able to end, with its patch."""
        account = self._charge(connection, tenant, stored_bytes=size)
        if account and refusable:
            self._check_space(account)

    def record(self, connection: Connection, tenant: str, event: pb.Event, size: int) -> None:
        usage = usage_in(event) or _NOTHING
        tokens = usage.prompt_tokens + usage.completion_tokens
        self._charge(
            connection,
            tenant,
            stored_bytes=size,
            running_tasks=-event.HasField("finished"),
            usd=usage.cost_usd,
            unpriced_tokens=0 if usage.HasField("cost_usd") else tokens,
        )

    async def check(self, tenant: str) -> None:
        """Raises unless the tenant may pay for one more model call, and store its reply."""
        if tenant != OPERATOR_TENANT:
            query = select(accounts).where(accounts.c.tenant == tenant)
            if account := await self._database.first(query):
                self._check(account)

    def _charge(self, connection: Connection, tenant: str, **amounts: float) -> Row[Any] | None:
        if tenant == OPERATOR_TENANT:
            return None
        nothing = {"running_tasks": 0, "usd": 0.0, "unpriced_tokens": 0}
        row = {"tenant": tenant, "day": _today()} | nothing | amounts
        return connection.execute(self._add, row).one()

    def _check(self, account: Row[Any]) -> None:
        self._check_space(account)
        limits, is_today = self._limits_of(account.tenant), account.day >= _today()
        if account.usd * is_today >= limits.daily_usd:
            raise limits.exceeded("daily_usd", _WAIT_A_DAY)
        if account.unpriced_tokens * is_today > limits.daily_unpriced_tokens:
            raise limits.exceeded("daily_unpriced_tokens", _WAIT_A_DAY)

    def _check_space(self, account: Row[Any]) -> None:
        if account.stored_bytes > (limits := self._limits_of(account.tenant)).stored_bytes:
            raise limits.exceeded("stored_bytes", _FREE_SPACE)
