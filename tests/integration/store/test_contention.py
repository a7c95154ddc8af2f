"""The rows that all of a tenant's tasks share, on PostgreSQL."""

import asyncio

import psycopg
import pytest

from agent_service.store.events import Ending
from tests.integration.store.test_store import SPACE, TENANT, claimed, event
from tests.support.servers import sql
from tests.support.services import eventually
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow


@pytest.fixture
def address(postgres):
    return postgres.new_database()


async def test_an_event_does_not_wait_for_the_row_that_admissions_lock(store, address):
    claim = await claimed(store)
    before = await store.accounts.of(TENANT)
    said = event(claim.task_id, 2, user_message={})

    with psycopg.connect(address) as admission:
        admission.execute("SELECT FROM accounts WHERE tenant = %s FOR UPDATE", [TENANT])
        await store.events.append(claim, said, None)

    after = await store.accounts.of(TENANT)
    assert (after.stored_bytes, after.running_tasks) == (before.stored_bytes + said.size, 1)


async def test_an_ending_that_writes_memory_locks_the_account_after_the_usage(store, address):
    """Every other event takes them in that order, so the other one would deadlock."""
    claim = await claimed(store)
    last = event(claim.task_id, 2, finished={"result": {"status": pb.TASK_STATUS_SUCCEEDED}})
    ending = Ending(None, "", 0, lambda c: store.memories.write(c, SPACE, claim.task_id, [], ["a"]))

    with psycopg.connect(address) as other:
        other.execute("LOCK TABLE usage IN EXCLUSIVE MODE")
        finishing = asyncio.create_task(store.events.append(claim, last, ending))
        await eventually(lambda: sql(address, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        other.execute("LOCK TABLE accounts IN EXCLUSIVE MODE NOWAIT")
    await finishing
