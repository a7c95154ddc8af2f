"""When one machine runs each task. A task's id starts with its tenant's letter."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from structlog.testing import capture_logs

from agent_service.dispatch import local
from agent_service.settings import AgentSettings
from agent_service.store.inboxes import CANCEL_KEY, InboxMessage
from tests.support.services import eventually
from tests.unit.agent_service.dispatch.rows import create, finish
from workcell.errors import ResourceExhaustedError

LATER = time.time() + 24 * 3600


async def settle():
    """Lets the workers that are due start, and those that have ended free their slots."""
    for _ in range(5):
        await asyncio.sleep(0)


class Machine:
    """A dispatcher whose runs last until the test ends them."""

    def __init__(self, store, **limits):
        self.dispatcher = local.LocalDispatcher(store, AgentSettings(**limits), self._work_on)
        self.started, self.running = [], {}

    async def _work_on(self, task_id):
        self.started.append(task_id)
        self.running[task_id] = asyncio.get_running_loop().create_future()
        try:
            return await self.running[task_id]
        finally:
            del self.running[task_id]

    async def admit(self, *task_ids):
        for task_id in task_ids:
            async with self.dispatcher.admitting(task_id, task_id[0]):
                pass
        await settle()

    async def end_run(self, task_id, wait_until=None):
        self.running[task_id].set_result(wait_until)
        await settle()

    async def fail_run(self, task_id):
        self.running[task_id].set_exception(OSError("disk I/O error"))
        await settle()

    async def wake(self, task_id, **options):
        await self.dispatcher.wake(task_id, **options)
        await settle()


@asynccontextmanager
async def machine_with(store, slots, reserved=0, queued=100):
    machine = Machine(
        store, max_running_tasks=slots, reserved_tasks=reserved, max_queued_tasks=queued
    )
    async with machine.dispatcher.running():
        await settle()
        yield machine


async def test_tasks_beyond_the_slots_wait_and_then_start_in_order(store):
    async with machine_with(store, slots=2) as machine:
        await machine.admit("a1", "a2", "a3", "a4")
        assert machine.started == ["a1", "a2"]

        await machine.end_run("a2")
        assert list(machine.running) == ["a1", "a3"]


async def test_a_free_slot_goes_to_the_tenant_that_has_the_fewest(store):
    async with machine_with(store, slots=2) as machine:
        await machine.admit("a1", "a2", "a3", "b1", "b2")

        await machine.end_run("a1")
        await machine.end_run("b1")
        await machine.end_run("a2")

        assert machine.started[2:] == ["b1", "b2", "a3"]


async def test_only_a_tenant_with_no_running_task_gets_a_reserved_slot(store):
    async with machine_with(store, slots=1, reserved=1) as machine:
        await machine.admit("a1", "a2", "b1", "b2", "c1")

        assert machine.started == ["a1", "b1"]


async def test_a_full_queue_refuses_all_but_a_tenants_first_task(store):
    async with machine_with(store, slots=1, queued=1) as machine:
        await machine.admit("a1", "a2")
        with pytest.raises(ResourceExhaustedError) as refusal:
            await machine.admit("a3")
        await machine.admit("b1")
        for _ in range(3):
            await machine.end_run(*machine.running)

        assert refusal.value.reason == "QUEUE_FULL"
        assert sorted(machine.started) == ["a1", "a2", "b1"] and not machine.running


async def test_a_task_that_could_not_be_stored_never_runs_and_takes_no_room(store):
    async with machine_with(store, slots=1, queued=1) as machine:
        with pytest.raises(OSError):
            async with machine.dispatcher.admitting("a0", "a"):
                raise OSError
        await machine.wake("a0")
        await machine.admit("a1", "a2")

        assert machine.started == ["a1"]


async def test_a_waiting_task_frees_its_slot_and_resumes_ahead_of_the_queue(store):
    async with machine_with(store, slots=1) as machine:
        await machine.admit("a1", "a2", "a3")
        await machine.end_run("a1", LATER)
        await machine.wake("a1")
        assert list(machine.running) == ["a2"]

        await machine.end_run("a2")
        assert list(machine.running) == ["a1"]


async def test_an_answer_that_comes_as_a_run_ends_is_not_missed(store):
    async with machine_with(store, slots=1) as machine:
        await machine.admit("a1")
        await machine.wake("a1")
        assert machine.started == ["a1"]

        await machine.end_run("a1", LATER)
        assert machine.started == ["a1", "a1"]


async def test_a_task_runs_again_when_its_wait_expires(store):
    async with machine_with(store, slots=1) as machine:
        await machine.admit("a1")
        await machine.end_run("a1", time.time() + 0.01)

        await eventually(lambda: machine.started == ["a1", "a1"], 5)


async def test_a_cancelled_task_needs_no_slot_to_end_and_leaves_the_queue(store):
    async with machine_with(store, slots=1) as machine:
        await machine.admit("a1", "a2")
        await machine.wake("a2", cancelled=True)
        assert list(machine.running) == ["a1", "a2"]

        await machine.end_run("a2")
        await machine.end_run("a1")
        await machine.wake("a2", cancelled=True)
        assert machine.started == ["a1", "a2"]


async def test_a_run_that_keeps_failing_is_never_given_up(store, monkeypatch):
    monkeypatch.setattr(local, "RETRY_WAITS_SECONDS", (0, 0))
    async with machine_with(store, slots=1) as machine:
        await machine.admit("a1")
        with capture_logs() as logged:
            for _ in range(5):
                await machine.fail_run("a1")
                await eventually(lambda: machine.running, 5)

        assert [each["event"] for each in logged] == ["run_failed"] * 5


async def test_a_failed_run_frees_its_slot_and_a_cancellation_ends_its_pause(store, monkeypatch):
    monkeypatch.setattr(local, "RETRY_WAITS_SECONDS", (3600,))
    async with machine_with(store, slots=1) as machine:
        await machine.admit("a1", "a2")
        await machine.fail_run("a1")
        assert list(machine.running) == ["a2"]

        await machine.wake("a1", cancelled=True)
        assert list(machine.running) == ["a2", "a1"]


async def test_a_restart_resumes_begun_tasks_first_and_ends_cancelled_ones_at_once(store):
    for task_id in ("a1-finished", "a2-queued", "a3-begun", "a4-cancelled"):
        await create(store, task_id)
    await finish(store, await store.tasks.claim("a1-finished"))
    await store.tasks.claim("a3-begun")
    await store.inboxes.post("a4-cancelled", InboxMessage(CANCEL_KEY))

    async with machine_with(store, slots=1) as machine:
        for _ in range(3):
            await machine.end_run(*machine.running)

        assert machine.started == ["a4-cancelled", "a3-begun", "a2-queued"]
        assert not machine.running


async def test_stopping_interrupts_the_runs_and_starts_no_other(store):
    async with machine_with(store, slots=1) as machine:
        await machine.admit("a1", "a2")
    await settle()

    assert machine.started == ["a1"] and not machine.running
