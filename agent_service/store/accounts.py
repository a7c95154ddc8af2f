"""What each tenant uses, changed in the same transaction as the thing that it counts.

A change locks its row until the commit. It is a transaction's last lock, which rules out deadlocks.
All that can be refused changes the tenant's main row, so a limit holds across replicas. In a
cluster, workers change further rows, `TENANT/SHARD`, or all of a tenant's events would take turns
to commit. The account is the sum of its rows. The operator's tenant has none, and pays for none.
"""

import secrets
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from sqlalchemy import (
    Connection,
    Row,
    Select,
    Text,
    bindparam,
    case,
    func,
    literal_column,
    select,
    update,
)

from agent_service.proto_values import usage_in
from agent_service.store.database import Database
from agent_service.store.schema import accounts
from workcell._server.auth import OPERATOR_TENANT
from workcell._tenant_limits import LimitsOf
from workcell.agent import v1 as pb

DAY_SECONDS = 24 * 3600
SHARDS = 32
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


def _select_account() -> Select[Any]:
    """One row, which has only today's spending."""
    tenant = bindparam("tenant", type_=Text)
    own = [tenant, *(tenant + literal_column(f"'/{shard}'", Text) for shard in range(SHARDS))]
    columns, is_today = accounts.c, accounts.c.day >= bindparam("today")
    sums = {name: func.sum(columns[name]) for name in ("running_tasks", "stored_bytes")}
    sums |= {name: func.sum(case((is_today, columns[name]))) for name in ("usd", "unpriced_tokens")}
    labelled = (func.coalesce(total, 0).label(name) for name, total in sums.items())
    return select(*labelled).where(columns.tenant.in_(own))


_ACCOUNT = _select_account()


class Accounts:
    def __init__(self, database: Database, limits_of: LimitsOf) -> None:
        self._database = database
        self._limits_of = limits_of
        self._shard = f"/{secrets.randbelow(SHARDS)}" if database.is_shared else ""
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
        )

    def admit(self, connection: Connection, tenant: str, size: int) -> None:
        """Counts a new task, or refuses it."""
        if account := self._reserve(connection, tenant, stored_bytes=size, running_tasks=1):
            self._check(tenant, account)
            if account.running_tasks > (limits := self._limits_of(tenant)).running_tasks:
                raise limits.exceeded("running_tasks", "Wait for a task to finish, cancel one")

    def store(self, connection: Connection, tenant: str, size: int, *, refusable: bool) -> None:
        """A worker's writes are never refused: its task must be able to end, with its patch."""
        if not refusable:
            self._charge(connection, tenant, self._shard, stored_bytes=size)
        elif account := self._reserve(connection, tenant, stored_bytes=size):
            self._check_space(tenant, account)

    def record(self, connection: Connection, tenant: str, event: pb.Event, size: int) -> None:
        usage = usage_in(event) or _NOTHING
        tokens = usage.prompt_tokens + usage.completion_tokens
        self._charge(
            connection,
            tenant,
            self._shard,
            stored_bytes=size,
            running_tasks=-event.HasField("finished"),
            usd=usage.cost_usd,
            unpriced_tokens=0 if usage.HasField("cost_usd") else tokens,
        )

    async def check(self, tenant: str) -> None:
        """Raises unless the tenant may pay for one more model call, and store its reply."""
        if tenant != OPERATOR_TENANT:
            self._check(tenant, await self.of(tenant))

    async def of(self, tenant: str) -> Row[Any]:
        [account] = await self._database.all(_ACCOUNT, {"tenant": tenant, "today": _today()})
        return account

    def _reserve(self, connection: Connection, tenant: str, **amounts: float) -> Row[Any] | None:
        """Gives the account after the change, which no other refusable change can then pass."""
        if tenant == OPERATOR_TENANT:
            return None
        self._charge(connection, tenant, "", **amounts)
        return connection.execute(_ACCOUNT, {"tenant": tenant, "today": _today()}).one()

    def _charge(self, connection: Connection, tenant: str, shard: str, **amounts: float) -> None:
        if tenant != OPERATOR_TENANT:
            nothing = {"running_tasks": 0, "usd": 0.0, "unpriced_tokens": 0}
            row = {"tenant": tenant + shard, "day": _today()} | nothing | amounts
            connection.execute(self._add, row)

    def _check(self, tenant: str, account: Row[Any]) -> None:
        self._check_space(tenant, account)
        limits = self._limits_of(tenant)
        if account.usd >= limits.daily_usd:
            raise limits.exceeded("daily_usd", _WAIT_A_DAY)
        if account.unpriced_tokens > limits.daily_unpriced_tokens:
            raise limits.exceeded("daily_unpriced_tokens", _WAIT_A_DAY)

    def _check_space(self, tenant: str, account: Row[Any]) -> None:
        if account.stored_bytes > (limits := self._limits_of(tenant)).stored_bytes:
            raise limits.exceeded("stored_bytes", _FREE_SPACE)
