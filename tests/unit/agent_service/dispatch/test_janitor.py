"""What the janitor deletes, and when it forgets a lease."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from sqlalchemy import select, update

from agent_service.dispatch import janitor as janitors
from agent_service.settings import AgentSettings
from agent_service.store import schema
from agent_service.store.accounts import DAY_SECONDS
from agent_service.store.leases import SandboxRef
from agent_service.workspace.sandbox_connection import SandboxLostError, SidecarSilentError
from tests.support.services import eventually
from tests.unit.agent_service.dispatch.rows import create, finish


class FakeSandboxes:
    """A deletion succeeds, unless `outcomes` has an error, an event to wait for, or False."""

    own_address = ""

    def __init__(self, **outcomes):
        self.outcomes, self.asked = outcomes, []

    async def delete(self, tenant, ref):
        self.asked.append(ref.id)
        outcome = self.outcomes.get(ref.id, True)
        if isinstance(outcome, Exception):
            raise outcome
        return await outcome.wait() if isinstance(outcome, asyncio.Event) else outcome

    async def until_retried(self, sandbox_id):
        await eventually(lambda: self.asked.count(sandbox_id) > 2, 5)


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(janitors, "SWEEP_SECONDS", 0.01)
    monkeypatch.setattr(janitors, "LEAVE_SECONDS", 0.02)


@asynccontextmanager
async def sweeping(store, sandboxes, **settings):
    janitor = janitors.Janitor(store, sandboxes, AgentSettings(**settings))
    running = asyncio.create_task(janitor.run())
    try:
        yield janitor
    finally:
        running.cancel()
        await asyncio.wait([running])


async def lease(store, name, address="", keep_for=None):
    """Its task goes on, unless it is to keep the sandbox for so many seconds after its end."""
    await create(store, name)
    claim = await store.tasks.claim(name)
    await store.leases.acquire(claim, SandboxRef(name, address))
    if keep_for is not None:
        await finish(store, claim, name, time.time() + keep_for)


async def until_only(store, table, *ids):
    async def matches():
        return {row.id for row in await store.database.all(select(table))} == set(ids)

    await eventually(matches, 5)


async def test_only_sandboxes_whose_time_is_up_are_deleted(store):
    await lease(store, "in_use")
    await lease(store, "kept", keep_for=1000)
    await lease(store, "expired", keep_for=-1)

    async with sweeping(store, sandboxes := FakeSandboxes()):
        await until_only(store, schema.sandboxes, "in_use", "kept")

    assert sandboxes.asked == ["expired"]


async def test_kept_sandboxes_give_way_to_the_limit_and_then_to_a_running_task(store):
    await lease(store, "in_use")
    await lease(store, "older", keep_for=1000)
    await lease(store, "newer", keep_for=2000)

    async with sweeping(store, FakeSandboxes(), max_kept_sandboxes=1) as janitor:
        await until_only(store, schema.sandboxes, "in_use", "newer")
        janitor.make_room()
        await until_only(store, schema.sandboxes, "in_use")


async def test_a_failed_deletion_is_repeated_but_a_lost_sandbox_is_forgotten(store):
    for name in ("failing", "lost"):
        await lease(store, name, keep_for=0)
    sandboxes = FakeSandboxes(failing=OSError(), lost=SandboxLostError())

    async with sweeping(store, sandboxes):
        await sandboxes.until_retried("failing")
        await until_only(store, schema.sandboxes, "failing")
        sandboxes.outcomes.clear()
        await until_only(store, schema.sandboxes)


async def test_what_another_replica_released_is_left_to_it_unless_room_is_short(store, monkeypatch):
    monkeypatch.setattr(janitors, "LEAVE_SECONDS", 1000)
    await lease(store, "theirs", "peer", keep_for=0)
    await lease(store, "ours", "other_peer", keep_for=0)
    await lease(store, "near", keep_for=0)

    async with sweeping(store, sandboxes := FakeSandboxes(near=OSError())) as janitor:
        await sandboxes.until_retried("near")
        janitor.wake("ours")
        await until_only(store, schema.sandboxes, "near", "theirs")
        janitor.make_room()
        await until_only(store, schema.sandboxes, "near")


async def test_a_sidecar_that_hangs_holds_up_no_other(store):
    await lease(store, "far", "peer", keep_for=0)
    sandboxes = FakeSandboxes(far=asyncio.Event())

    async with sweeping(store, sandboxes):
        await eventually(lambda: sandboxes.asked, 5)
        await lease(store, "near", keep_for=0)
        await until_only(store, schema.sandboxes, "far")

    assert sandboxes.asked == ["far", "near"]


@pytest.mark.parametrize(
    ("outcome", "timeout"),
    [(SidecarSilentError(), "FORGET_SIDECAR_SECONDS"), (False, "FORGET_PENDING_SECONDS")],
)
async def test_a_sandbox_that_may_exist_is_looked_for_until_a_timeout(
    store, monkeypatch, outcome, timeout
):
    await lease(store, "unsure", "peer", keep_for=0)

    async with sweeping(store, sandboxes := FakeSandboxes(unsure=outcome)):
        await sandboxes.until_retried("unsure")
        await until_only(store, schema.sandboxes, "unsure")
        monkeypatch.setattr(janitors, timeout, 0)
        await until_only(store, schema.sandboxes)


async def test_retention_deletes_only_tasks_that_finished_long_ago(store):
    await lease(store, "old", keep_for=1000)
    long_ago = time.time() - 2 * DAY_SECONDS
    await store.database.change(update(schema.tasks).values(finished_at=long_ago))
    await lease(store, "recent", keep_for=1000)
    await lease(store, "running")

    async with sweeping(store, FakeSandboxes(), retention_days=1):
        await until_only(store, schema.tasks, "recent", "running")
        await until_only(store, schema.sandboxes, "recent", "running")


async def test_an_upload_that_an_earlier_process_left_unfinished_is_deleted(store):
    await store.artifacts.put("tenant", b"half", draft=True)
    whole = await store.artifacts.put("tenant", b"whole")

    async with sweeping(store, FakeSandboxes()):
        await until_only(store, schema.artifacts, whole)
