"""How PostgreSQL's own failures reach the service."""

import asyncio
import random
import shutil
import threading

import alembic.command
import alembic.config
import psycopg
import pytest
import trustme
from sqlalchemy import text

from agent_service.interruptions import StoreUnavailableError
from agent_service.store import Store
from agent_service.store.database import advisory_lock, allow_long
from agent_service.store.postgres.database import PostgresDatabase
from agent_service.store.vault import Vault
from tests.integration.store.test_store import TENANT, claimed, finish, race
from tests.support.disks import MIB, fill, free, small_disk
from tests.support.servers import PostgresServer, sql
from tests.support.services import WAIT_SECONDS
from workcell.errors import ConfigurationError, WorkcellError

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
            advisory_lock(connection, first)
            both.wait(WAIT_SECONDS)
            advisory_lock(connection, second)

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
    database = PostgresDatabase(postgres.new_database(options), 1)

    with pytest.raises(ConfigurationError, match="Create it with UTF8"):
        await database.migrate()
    await database.close()


async def test_on_a_full_disk_it_says_so_and_still_deletes():
    async with PostgresServer() as server:
        with small_disk(server.folder / "disk", 48 * MIB) as disk:
            (space := disk / "space").mkdir()
            shutil.chown(space, server.user)
            sql(server.url("postgres"), f"CREATE TABLESPACE small LOCATION '{space}'")
            await (
                database := PostgresDatabase(server.new_database("TABLESPACE small"), 4)
            ).migrate()
            await database.shrink()
            store, noise, before = Store(database, Vault("key")), random.Random(1), free(disk)
            await finish(store, task := await claimed(store))

            with pytest.raises(WorkcellError, match="no room"):
                await store.artifacts.put(TENANT, noise.randbytes(40 * MIB))
            assert free(disk) > before - MIB and not await database.health_problem()

            artifact_id = await store.artifacts.put(TENANT, noise.randbytes(14 * MIB))
            fill(disk)
            with pytest.raises(WorkcellError, match="no room"):
                await store.artifacts.put(TENANT, noise.randbytes(MIB))
            fill(disk)
            assert await database.health_problem() == "its data disk is full"

            await store.deletion.delete(task.task_id)
            await store.artifacts.delete(TENANT, artifact_id)
            assert free(disk) > 13 * MIB and not await database.health_problem()
            await claimed(store)
            await database.close()


async def test_a_server_on_another_machine_must_prove_its_name(tmp_path):
    authorities = {name: trustme.CA() for name in ("own", "other")}
    for name, authority in authorities.items():
        authority.cert_pem.write_to_path(tmp_path / name)

    async def refusal(host, **options):
        # libpq would take this for another machine, by its name, and the link is on loopback.
        database = PostgresDatabase(url.replace("127.0.0.1", host), 1, **options)
        database.parameters["hostaddr"] = "127.0.0.1"
        try:
            await database.migrate()
        except ConfigurationError as error:
            return error.message
        finally:
            await database.close()
        return ""

    async with PostgresServer() as server:
        url = server.new_database()
        assert "needs verified TLS" in await refusal("db.test", ca=tmp_path / "own")
        assert not await refusal("db.test", plaintext=True)

        await server.crash()
        leaf = authorities["own"].issue_cert("db.test").private_key_and_cert_chain_pem
        for name in ("server.crt", "server.key"):
            leaf.write_to_path(path := server.folder / "data" / name)
            path.chmod(0o600)
            if server.user:
                shutil.chown(path, server.user)
        (server.folder / "data" / "postgresql.auto.conf").write_text("ssl = on")
        await server.start()

        assert not await refusal("db.test", ca=tmp_path / "own")
        assert "certificate verify failed" in await refusal("db.test", ca=tmp_path / "other")
        assert "certificate verify failed" in await refusal("db.test")
        assert "does not match host name" in await refusal("other.test", ca=tmp_path / "own")


async def test_the_first_releases_rows_are_migrated_once_its_replicas_have_stopped(
    connect, address
):
    def first_schema(connection):
        config = alembic.config.Config(attributes={"connection": connection})
        config.set_main_option("script_location", "agent_service.store:migrations")
        alembic.command.upgrade(config, "0001")

    await (database := connect()).run(first_schema)
    sql(
        address,
        "INSERT INTO tasks (id, tenant, request_hash, goal, status, epoch, last_sequence, "
        "created_at) VALUES ('task_1', 'tenant', '', '', 2, 1, 1, 1);"
        "INSERT INTO artifacts VALUES ('art_1', 'tenant', 4, true, false, 1);"
        "INSERT INTO artifact_chunks VALUES ('art_1', 0, 'data')",
    )
    with psycopg.connect(address, autocommit=True) as replica:
        replica.execute("SET tcp_user_timeout = '30s'; LISTEN workcell")
        with pytest.raises(ConfigurationError, match="Stop them all first"):
            await database.migrate()
        replica.execute("UNLISTEN *")

    await database.migrate()

    store = Store(database, Vault("key"))
    assert (await store.tasks.claim("task_1")).epoch == 2
    assert [piece async for piece in store.artifacts.read(TENANT, "art_1")] == [b"data"]
