"""How PostgreSQL's own failures reach the service."""

import asyncio
import threading

import pytest
from sqlalchemy import text

from agent_service.cluster.postgres import Postgres
from agent_service.interruptions import StoreUnavailableError
from agent_service.store.database import allow_long, take_turns
from tests.store.test_store import claimed, race
from tests.support.servers import sql
from tests.support.services import WAIT_SECONDS
from workcell.errors import ConfigurationError

pytestmark = pytest.mark.slow


@pytest.fixture
def address(postgres):
    return postgres.new_database()


async def test_a_worker_that_freezes_in_a_transaction_loses_its_lock_and_its_write(store, database):
    old = await claimed(store)
    locked, thawed = threading.Event(), threading.Event()

    def freezing(connection):
        old.guard(connection, last_sequence=99)
        locked.set()
        thawed.wait(WAIT_SECONDS)

    stuck = asyncio.create_task(database.run(freezing))
    await asyncio.to_thread(locked.wait)
    new = await store.tasks.claim(old.task_id)
    thawed.set()

    assert await race(stuck) == [StoreUnavailableError]
    task = await store.tasks.get(new.tenant, new.task_id)
    assert (task.epoch, task.last_sequence) == (new.epoch, 1)


async def test_a_deadlock_is_worth_another_try(database):
    both = threading.Barrier(2)

    def crossing(first, second):
        def transaction(connection):
            take_turns(connection, first)
            both.wait(WAIT_SECONDS)
            take_turns(connection, second)

        return database.run(transaction)

    outcomes = await race(crossing("a", "b"), crossing("b", "a"))

    assert set(outcomes) == {type(None), StoreUnavailableError}


async def test_dropped_connections_cost_one_call(database, address):
    await asyncio.gather(*(database.first(text("SELECT pg_sleep(0.1)")) for _ in range(4)))
    ours = "datname = current_database() AND application_name = 'workcell'"
    sql(address, f"SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE {ours}")

    assert await race(database.first(text("SELECT 1"))) == [StoreUnavailableError]
    assert await database.first(text("SELECT 1")) == (1,)


async def test_only_a_transaction_that_asks_may_run_long(database):
    def sleeping(prepare):
        def transaction(connection):
            connection.exec_driver_sql("SET LOCAL transaction_timeout = 0")
            connection.exec_driver_sql("SET LOCAL transaction_timeout = '1s'")
            prepare(connection)
            connection.exec_driver_sql("SELECT pg_sleep(1.5)")

        return database.run(transaction)

    assert await database.first(text("SHOW transaction_timeout")) == ("15s",)
    assert await race(sleeping(id), sleeping(allow_long)) == [StoreUnavailableError, type(None)]


async def test_a_database_that_would_garble_text_is_refused(postgres):
    options = "ENCODING 'LATIN1' LOCALE 'C' LOCALE_PROVIDER libc TEMPLATE template0"
    database = Postgres(postgres.new_database(options), 1)

    with pytest.raises(ConfigurationError, match="Create it with UTF8"):
        await database.migrate()
    await database.close()
