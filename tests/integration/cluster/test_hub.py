"""Which replicas hear of an event, on a real PostgreSQL."""

import asyncio
import time
from contextlib import AsyncExitStack

import psycopg
import pytest

from agent_service.dispatch.cluster import hub as hub_module
from agent_service.dispatch.cluster.hub import ClusterHub
from tests.support.services import WAIT_SECONDS
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow
TASK = "task_1"


@pytest.fixture
async def join(postgres):
    """Gives a new replica's hub. Its `url` is the database's."""
    async with AsyncExitStack() as stack:

        async def join():
            return await stack.enter_async_context(ClusterHub({"conninfo": join.url}).connected())

        join.url = postgres.new_database()
        yield join


def say(hub, text, task_id=TASK):
    event = pb.Event(task_id=task_id, text_delta=pb.TextDelta(text=text))
    event.time.FromNanoseconds(time.time_ns())
    hub.publish(event, after=1)


async def heard(subscription, last):
    texts = []
    async with asyncio.timeout(WAIT_SECONDS):
        while last not in texts:
            if pushed := await subscription.next():
                texts.append(pushed[0].text_delta.text)
    return texts


async def test_an_event_goes_only_to_the_replicas_that_watch_its_task(join):
    async with await psycopg.AsyncConnection.connect(join.url, autocommit=True) as bystander:
        await bystander.execute("LISTEN workcell")
        worker, watcher = await join(), await join()
        with watcher.subscribe(TASK) as subscription:
            say(worker, text := "word " * 10_000)
            assert await heard(subscription, text) == [text]

        overheard = [each.payload async for each in bystander.notifies(timeout=0.2)]
    assert TASK in "".join(overheard) and sum(map(len, overheard)) < 1000


async def test_a_watcher_gets_all_since_it_began_and_nothing_twice(join):
    worker, watcher = await join(), await join()
    say(worker, "before")
    with watcher.subscribe(TASK) as subscription:
        say(worker, "while the worker has not heard of the watcher")
        assert len(await heard(subscription, "while the worker has not heard of the watcher")) == 1
    with watcher.subscribe(TASK) as subscription:
        say(worker, "after")
        assert await heard(subscription, "after") == ["after"]


async def test_a_replica_that_joins_later_and_takes_the_task_over_knows_its_watchers(
    join, monkeypatch
):
    monkeypatch.setattr(hub_module, "RENEW_SECONDS", 10 * WAIT_SECONDS)
    with (await join()).subscribe(TASK) as subscription:
        await asyncio.sleep(0.2)  # for its request to be gone by then
        successor = await join()

        async def keep_talking():
            while True:
                say(successor, "taken over")
                await asyncio.sleep(0.05)

        talking = asyncio.create_task(keep_talking())
        try:
            assert await heard(subscription, "taken over")
        finally:
            talking.cancel()


async def test_a_recap_comes_from_the_replica_that_runs_the_task(join):
    worker, watcher = await join(), await join()
    with worker.offering_recap(TASK, lambda: say(worker, "so far")):
        for _ in ("the replica's first watcher", "a later one"):
            with watcher.subscribe(TASK) as subscription:
                watcher.ask_for_recaps(TASK)
                assert await heard(subscription, "so far") == ["so far"]


async def test_a_watch_is_renewed_for_as_long_as_it_lasts(join, monkeypatch):
    monkeypatch.setattr(hub_module, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(hub_module, "WATCH_SECONDS", 1)
    worker, watcher = await join(), await join()
    with watcher.subscribe(TASK) as subscription:
        await asyncio.sleep(1.5)
        say(worker, "late")
        assert await heard(subscription, "late") == ["late"]


@pytest.mark.parametrize(
    "typed", ["x 1\nwatch x y\n", "\0", "🦉" * 9000], ids=["lines", "NUL", "long"]
)
async def test_a_callers_task_id_makes_no_line(join, typed):
    worker, watcher = await join(), await join()
    with watcher.subscribe(typed), watcher.subscribe(TASK) as subscription:
        say(worker, "unharmed")
        assert await heard(subscription, "unharmed") == ["unharmed"]
