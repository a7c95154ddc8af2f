"""The usage ledger, on both databases."""

import asyncio
import math
from dataclasses import replace
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from agent_service.interruptions import FencedError, StoreUnavailableError
from agent_service.store import schema
from agent_service.store.events import Ending
from agent_service.store.usage import GROUPS, UsageQuery
from tests.integration.store.test_migrations import migrate_again
from tests.integration.store.test_store import draft, event
from workcell.agent import v1 as pb
from workcell.sandbox.v1 import SandboxUsage

MIDNIGHT = int(datetime(2027, 2, 1, tzinfo=UTC).timestamp())
EVE, DAY = {"seconds": MIDNIGHT - 1}, {"seconds": MIDNIGHT}
PAID = {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 40, "cost_usd": 0.25}
SUCCEEDED = {"result": {"status": pb.TASK_STATUS_SUCCEEDED, "verified": True, "usage": PAID}}
# Across midnight, with a failover, a summary, a paid tool, and a sub-agent that has the last word.
JOURNAL = [
    {"time": EVE, "model_retry": {"model": "first", "next_model": "second", "usage": PAID}},
    {"time": EVE, "model_turn": {"model": "second", "usage": PAID}},
    {"time": DAY, "compacted": {"model": "second", "usage": PAID}},
    {"time": DAY, "tool_result": {"usage": {"cost_usd": 1}}},
    *[
        {
            "time": DAY,
            "parent_call_id": "sub",
            "model_turn": {"model": "unpriced", "usage": {"prompt_tokens": 1}},
        }
    ]
    * 10,
    {"time": DAY, "finished": SUCCEEDED},
]


async def write(store, journal, tenant="ann"):
    await store.tasks.create(task := replace(draft(), tenant=tenant))
    claim = await store.tasks.claim(task.id)
    for sequence, fields in enumerate(journal, 2):
        ending = Ending(None, "", 0) if "finished" in fields else None
        await store.events.append(claim, event(task.id, sequence, **fields), ending)
    return claim


async def rows(store, *groups, tenant=None, start=-math.inf, end=math.inf, page_size=99):
    found, after = [], []
    while True:
        total, page = await store.usage.report(
            UsageQuery(tenant, start, end, groups), after, page_size
        )
        found += [row for row, _ in page]
        if len(page) < page_size:
            assert total.tokens == sum(row.tokens for row in found)
            return found
        after = page[-1][1]


async def test_each_call_counts_for_its_day_and_model_and_the_task_once(store):
    claim = await write(store, JOURNAL)
    found = await rows(store, "day", "model")

    assert [(r.day, r.model, r.tasks, r.tokens, r.unpriced_tokens, r.cost_usd) for r in found] == [
        ("2027-01-31", "first", 0, 110, 0, 0.25),
        ("2027-01-31", "second", 0, 110, 0, 0.25),
        ("2027-02-01", "", 0, 0, 0, 1),
        ("2027-02-01", "second", 1, 110, 0, 0.25),
        ("2027-02-01", "unpriced", 0, 10, 10, 0),
    ]
    assert (found[3].succeeded_tasks, found[3].verified_tasks, found[3].cached_tokens) == (1, 1, 40)
    assert await rows(store, "day", "model", end=MIDNIGHT) == found[:2]
    assert await rows(store, "day", "model", start=MIDNIGHT + 59, end=MIDNIGHT + 60) == found[2:]
    await store.deletion.delete(claim.task_id)
    assert await rows(store, "day", "model", page_size=2) == found


async def test_a_repeated_or_fenced_write_counts_nothing(store):
    claim = await write(store, JOURNAL[:1])
    with pytest.raises(StoreUnavailableError):
        await store.events.append(claim, event(claim.task_id, 2, **JOURNAL[0]), None)
    await store.tasks.claim(claim.task_id)
    with pytest.raises(FencedError):
        await store.events.append(claim, event(claim.task_id, 3, **JOURNAL[1]), None)

    assert [row.tokens for row in await rows(store)] == [110]


async def test_tasks_that_write_at_once_lose_nothing(store):
    await asyncio.gather(*(write(store, JOURNAL, name) for name in ("ann", "bob", "bob") * 6))

    found = await rows(store, "tenant")
    assert [(r.tenant, r.tasks, r.tokens) for r in found] == [("ann", 6, 2040), ("bob", 12, 4080)]
    assert await rows(store, tenant="bob") == found[1:]


async def test_a_step_takes_one_commit(store, database):
    claim, commits = await write(store, []), []
    sa.event.listen(database._engine, "commit", commits.append)
    await store.events.append(claim, event(claim.task_id, 2, **JOURNAL[1]), None)

    assert len(commits) == 1
    assert [row.tokens for row in await rows(store)] == [110]


async def test_a_meters_count_is_taken_once_in_any_order(store):
    def hour(meter_id, seconds):
        return [SandboxUsage(tenant="ann", start_time=DAY, seconds=seconds, meter_id=meter_id)]

    reports = [hour("one", 5), hour("one", 9), hour("one", 9), hour("one", 7), hour("two", 100)]
    await asyncio.gather(*map(store.usage.record_sandbox_time, reports))

    assert [(r.day, r.sandbox_seconds) for r in await rows(store, "day")] == [("2027-02-01", 109)]


async def test_the_migration_finds_what_was_recorded_and_passes_over_damage(store, database):
    failed = {"time": DAY, "finished": {"result": {"status": pb.TASK_STATUS_FAILED}}}
    for number in range(15):  # more events than one read takes
        await write(store, JOURNAL, f"tenant-{number % 3}")
    for journal in (JOURNAL[:2], [JOURNAL[0], failed], [failed]):
        await write(store, journal)
    damaged = await write(store, [{"tool_result": {}}])
    own = schema.events.c.task_id == damaged.task_id
    await database.change(sa.update(schema.events).where(own).values(event=b"\xff"))
    recorded = await rows(store, *GROUPS)

    await migrate_again(database, "0006", schema.usage, schema.replicas)

    assert await rows(store, *GROUPS) == recorded
    assert sum(row.tasks for row in recorded) == 17
