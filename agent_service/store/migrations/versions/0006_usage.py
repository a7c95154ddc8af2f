"""Usage by the hour, filled in from the stored journals, and the replicas' reports."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import sqlalchemy as sa
from alembic import op
from google.protobuf.message import DecodeError
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Text

from agent_service.store.column_types import Id
from workcell.agent import v1 as pb

revision = "0006"
down_revision = "0005"

# An event can have 1 MiB.
EVENTS_A_READ = 200
_ENDINGS = {
    pb.TASK_STATUS_SUCCEEDED: "succeeded_tasks",
    pb.TASK_STATUS_FAILED: "failed_tasks",
    pb.TASK_STATUS_CANCELLED: "cancelled_tasks",
}
_TOKENS = ("prompt_tokens", "completion_tokens", "cached_tokens")
_COUNTS = (*_ENDINGS.values(), "verified_tasks", *_TOKENS, "unpriced_tokens")
_AMOUNTS = (*_COUNTS, "cost_usd", "sandbox_seconds")
_EVENTS = sa.text("""
    SELECT task_id, sequence, event, (SELECT tenant FROM tasks WHERE id = task_id) AS tenant
    FROM events
    WHERE (task_id, sequence) > (:task_id, :sequence)
        AND kind IN ('model_turn', 'model_retry', 'compacted', 'tool_result', 'finished')
    ORDER BY task_id, sequence LIMIT :limit
""")


def upgrade() -> None:
    usage = op.create_table(
        "usage",
        Column("tenant", Id, primary_key=True),
        Column("hour", Integer, primary_key=True),
        Column("model", Id, primary_key=True),
        Column("source", Text, primary_key=True),
        *(Column(name, BigInteger, nullable=False) for name in _COUNTS),
        Column("cost_usd", Double, nullable=False),
        Column("sandbox_seconds", Double, nullable=False),
    )
    op.create_index("usage_by_hour", "usage", ["hour"])
    op.create_table(
        "replicas",
        Column("id", Text, primary_key=True),
        Column("seen_at", Double, nullable=False),
        Column("status", LargeBinary, nullable=False),
    )
    rows = [
        {"tenant": tenant, "hour": hour, "model": model, "source": "0"} | amounts
        for (tenant, hour, model), amounts in _stored_usage().items()
        if any(amounts.values())
    ]
    op.bulk_insert(usage, rows)


def _stored_usage() -> dict[tuple[str, int, str], dict[str, float]]:
    sums: dict[tuple[str, int, str], dict[str, float]]
    sums = defaultdict(lambda: dict.fromkeys(_AMOUNTS, 0))
    task_id = answered = tried = ""
    for tenant, event in _stored_events():
        if event.task_id != task_id:
            task_id, answered, tried = event.task_id, "", ""
        if not event.parent_call_id:
            answered, tried = event.model_turn.model or answered, event.model_retry.model or tried
        hour, body = event.time.seconds // 3600, getattr(event, event.WhichOneof("kind") or "")
        if event.HasField("finished"):
            row = sums[tenant, hour, _storable(answered or tried)]
            row[_ENDINGS.get(body.result.status, "failed_tasks")] += 1
            row["verified_tasks"] += body.result.verified
            continue
        row, spent = sums[tenant, hour, _storable(getattr(body, "model", ""))], body.usage
        for name in _TOKENS:
            row[name] += getattr(spent, name)
        row["cost_usd"] += spent.cost_usd
        if not spent.HasField("cost_usd"):
            row["unpriced_tokens"] += spent.prompt_tokens + spent.completion_tokens
    return sums


def _stored_events() -> Iterator[tuple[str, pb.Event]]:
    """A damaged one is left out, or one task would keep the whole service from starting."""
    after = {"task_id": "", "sequence": 0, "limit": EVENTS_A_READ}
    while rows := op.get_bind().execute(_EVENTS, after).all():
        for row in rows:
            with suppress(DecodeError):
                event = pb.Event.FromString(row.event)
                if event.WhichOneof("kind"):
                    yield row.tenant, event
        after |= {"task_id": rows[-1].task_id, "sequence": rows[-1].sequence}


def _storable(model: str) -> str:
    return model[:200].replace("\0", " ")
