"""On SQLite, transactions that wait at the same time share a commit, and not their failures."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
import sqlalchemy as sa

from agent_service.interruptions import FencedError, StoreUnavailableError
from agent_service.store.database import LARGE_WRITE_BYTES
from agent_service.store.events import Ending, UnreadInboxError
from tests.integration.store.test_store import TENANT, claimed, event, race

NONE = type(None)


@pytest.fixture
def address(tmp_path):
    return tmp_path / "workcell.sqlite"


@pytest.fixture
def commits(database):
    sa.event.listen(database._engine, "commit", (made := []).append)
    return made


@asynccontextmanager
async def busy(database):
    """What is started within waits behind one commit."""
    over = threading.Event()
    first = asyncio.create_task(database.run_grouped(lambda _: over.wait()))
    await asyncio.sleep(0)
    try:
        yield
        await asyncio.sleep(0)
    finally:
        over.set()
    await first


def say(store, claim, text="", ending=None):
    said = event(claim.task_id, 2, user_message={"text": text})
    return asyncio.create_task(store.events.append(claim, said, ending))


async def lengths(store, claims):
    return [len(await store.events.page(claim.task_id, 0)) for claim in claims]


@pytest.mark.parametrize(("size", "groups"), [(10, 1), (LARGE_WRITE_BYTES // 5, 3)])
async def test_events_of_many_tasks_share_commits_of_a_bounded_size(
    store, database, commits, size, groups
):
    claims = [await claimed(store) for _ in range(12)]
    commits.clear()
    async with busy(database):
        saying = [say(store, claim, "x" * size) for claim in claims]
    await asyncio.gather(*saying)

    assert len(commits) == 1 + groups
    assert await lengths(store, claims) == [2] * 12


async def test_a_transaction_that_fails_leaves_nothing_and_harms_no_other(store, database):
    first, fenced, repeated, unread, last = claims = [await claimed(store) for _ in range(5)]
    await store.tasks.claim(fenced.task_id)
    await say(store, repeated)
    before = await store.accounts.of(TENANT)
    async with busy(database):
        saying = [say(store, c, ending=Ending(1, "", 0) if c is unread else None) for c in claims]

    assert await race(*saying) == [NONE, FencedError, StoreUnavailableError, UnreadInboxError, NONE]
    assert await lengths(store, claims) == [2, 1, 2, 1, 2]
    added = sum(event(c.task_id, 2, user_message={"text": ""}).size for c in (first, last))
    assert (await store.accounts.of(TENANT)).stored_bytes == before.stored_bytes + added


async def test_a_commit_that_fails_is_not_finished_by_the_next_one(store, database):
    claims = [await claimed(store) for _ in range(2)]

    def fail(_):
        raise OSError

    sa.event.listen(database._engine, "commit", fail, once=True)

    assert await race(*(say(store, claim) for claim in claims)) == [OSError, NONE]
    assert await lengths(store, claims) == [1, 2]


async def test_a_transaction_that_is_cancelled_while_it_waits_never_runs(store, database):
    claims = [await claimed(store) for _ in range(2)]
    async with busy(database):
        cancelled, kept = (say(store, claim) for claim in claims)
        await asyncio.sleep(0)
        cancelled.cancel()
    await kept

    assert await lengths(store, claims) == [1, 2]
