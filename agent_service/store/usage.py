"""What each tenant has used, by the hour and the model.

An event's share is added in the transaction that stores the event, so it counts exactly once and
costs no commit. A continued task has none of its parent's events, so it counts only its own.
"""

import math
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from google.protobuf.message import DecodeError
from sqlalchemy import Connection, Row, Select, bindparam, func, literal_column, select, tuple_

from agent_service.proto_values import model_in, usage_in
from agent_service.store.database import Database, Filter, read_at_one_instant
from agent_service.store.schema import events, usage
from workcell._server.filters import HOUR_SECONDS
from workcell.agent import v1 as pb
from workcell.sandbox.v1 import SandboxUsage

GROUPS = ("tenant", "day", "model")
MAX_MODEL_CHARS = 200
HOURS_A_WRITE = 500
EVENTS_A_READ = 8
# A row is locked until its commit is on disk, so a cluster's tasks must not all add to one.
SHARDS = 16

_KEY = [column.name for column in usage.primary_key]
_NOTHING = {column.name: 0 for column in usage.c if not column.primary_key}
_ENDINGS = {
    pb.TASK_STATUS_SUCCEEDED: "succeeded_tasks",
    pb.TASK_STATUS_FAILED: "failed_tasks",
    pb.TASK_STATUS_CANCELLED: "cancelled_tasks",
}
# With a parameter, PostgreSQL would not see that the selected day is the grouped one.
_DAY = usage.c.hour.op("/")(literal_column("24"))
_GROUP_COLUMNS = {"tenant": usage.c.tenant, "day": _DAY, "model": usage.c.model}
_LATEST_OF_KIND = (
    select(events.c.sequence, events.c.event)
    .where(events.c.task_id == bindparam("task"), events.c.kind == bindparam("kind"))
    .where(events.c.sequence < bindparam("before"))
    .order_by(events.c.sequence.desc())
    .limit(EVENTS_A_READ)
)

Position = list[str | int]
"""A row's value for each group."""


@dataclass(frozen=True)
class UsageQuery:
    tenant: str | None
    start: float
    end: float
    groups: Sequence[str]

    def filters(self) -> Iterator[Filter]:
        if self.tenant:
            yield usage.c.tenant == self.tenant
        if math.isfinite(self.start):
            yield usage.c.hour >= math.floor(self.start / HOUR_SECONDS)
        if math.isfinite(self.end):
            yield usage.c.hour < math.ceil(self.end / HOUR_SECONDS)


class UsageLedger:
    def __init__(self, database: Database) -> None:
        self._database = database
        adding = database.upsert(usage)
        old, new = usage.c, adding.excluded
        self._add = adding.on_conflict_do_update(
            index_elements=_KEY, set_={name: old[name] + new[name] for name in _NOTHING}
        )
        self._keep_largest = adding.on_conflict_do_update(
            index_elements=_KEY,
            set_={"sandbox_seconds": new.sandbox_seconds},
            where=new.sandbox_seconds > old.sandbox_seconds,
        )

    def record(self, connection: Connection, tenant: str, event: pb.Event) -> None:
        """It locks one row, which must come before the tenant's account."""
        amounts: dict[str, float]
        if event.HasField("finished"):
            result, model = event.finished.result, _last_model(connection, event)
            amounts = {_ENDINGS[result.status]: 1, "verified_tasks": int(result.verified)}
        elif spent := usage_in(event):
            amounts, model = _amounts(spent), model_in(event)
        else:
            return
        if any(amounts.values()):
            model = model[:MAX_MODEL_CHARS].replace("\0", " ")
            hour = event.time.seconds // HOUR_SECONDS
            shard = zlib.crc32(event.task_id.encode()) % SHARDS if self._database.is_shared else 0
            key = {"tenant": tenant, "hour": hour, "model": model, "source": str(shard)}
            connection.execute(self._add, key | _NOTHING | amounts)

    async def record_sandbox_time(self, hours: Collection[SandboxUsage]) -> None:
        """Safe to repeat, from any replica and in any order, since a meter's count only grows."""
        keyed = {(h.tenant, h.start_time.seconds // HOUR_SECONDS, "", h.meter_id): h for h in hours}
        rows = [
            dict(zip(_KEY, key, strict=True)) | _NOTHING | {"sandbox_seconds": keyed[key].seconds}
            for key in sorted(keyed)  # so that two replicas lock them in one order
        ]
        for start in range(0, len(rows), HOURS_A_WRITE):
            await self._keep(rows[start : start + HOURS_A_WRITE])

    async def _keep(self, rows: list[dict[str, Any]]) -> None:
        await self._database.run(lambda c: c.execute(self._keep_largest, rows).close())

    async def report(
        self, asked: UsageQuery, after: Position, limit: int
    ) -> tuple[pb.UsageRow, list[tuple[pb.UsageRow, Position]]]:
        """The total, and a page of the groups. With no groups, the total is its only row."""
        key = [_GROUP_COLUMNS[name] for name in asked.groups]
        grouped = _sums(asked).add_columns(*(_GROUP_COLUMNS[n].label(n) for n in asked.groups))
        if after:
            grouped = grouped.where(tuple_(*key) > tuple(after))
        grouped = grouped.group_by(*key).order_by(*key).limit(limit)

        def read(connection: Connection) -> tuple[pb.UsageRow, list[tuple[pb.UsageRow, Position]]]:
            read_at_one_instant(connection)
            total = connection.execute(_sums(asked)).one()
            return _described(asked, total), [
                (_described(asked, row), [getattr(row, name) for name in asked.groups])
                for row in (connection.execute(grouped) if key else [total])
            ]

        return await self._database.search(read)


def _amounts(spent: pb.Usage) -> dict[str, float]:
    tokens = spent.prompt_tokens + spent.completion_tokens
    return {
        "prompt_tokens": spent.prompt_tokens,
        "completion_tokens": spent.completion_tokens,
        "cached_tokens": spent.cached_tokens,
        "unpriced_tokens": 0 if spent.HasField("cost_usd") else tokens,
        "cost_usd": spent.cost_usd,
    }


def _last_model(connection: Connection, finished: pb.Event) -> str:
    """The last one that answered the task's own agent, or else the last that it tried."""
    for kind in ("model_turn", "model_retry"):
        for event in _last_first(connection, finished, kind):
            if not event.parent_call_id:
                return model_in(event)
    return ""


def _last_first(connection: Connection, finished: pb.Event, kind: str) -> Iterator[pb.Event]:
    wanted = {"task": finished.task_id, "kind": kind, "before": finished.sequence}
    while rows := connection.execute(_LATEST_OF_KIND, wanted).all():
        for row in rows:
            with suppress(DecodeError):  # a damaged task must still be able to end
                yield pb.Event.FromString(row.event)
        wanted["before"] = rows[-1].sequence


def _sums(asked: UsageQuery) -> Select[Any]:
    sums = (func.coalesce(func.sum(usage.c[name]), 0).label(name) for name in _NOTHING)
    return select(*sums).where(*asked.filters())


def _described(asked: UsageQuery, row: Row[Any]) -> pb.UsageRow:
    values = row._asdict()
    described = pb.UsageRow(
        tenant=values.pop("tenant", asked.tenant),
        model=values.pop("model", ""),
        # Rounded, since a sum of floats depends on their order.
        cost_usd=round(values.pop("cost_usd"), 9),
        sandbox_seconds=round(values.pop("sandbox_seconds"), 3),
    )
    if "day" in values:
        described.day = (date(1970, 1, 1) + timedelta(days=values.pop("day"))).isoformat()
    for name, count in values.items():
        setattr(described, name, int(count))
    described.tasks = sum(getattr(described, name) for name in _ENDINGS.values())
    described.tokens = described.prompt_tokens + described.completion_tokens
    return described
