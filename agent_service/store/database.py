"""Transactions, off the event loop.

A whole transaction is one function on one thread. An async driver would change threads, or wake
the loop, several times for each statement.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import alembic.command
import alembic.config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Executable, Row, Table, create_engine, event, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, InterfaceError, InternalError, OperationalError

from agent_service.interruptions import StoreUnavailableError
from agent_service.store import memory_search
from workcell.errors import ConfigurationError

T = TypeVar("T")

DATABASE_FILE = "workcell.sqlite"
SQLITE_BUSY_SECONDS = 10
SEARCH_THREADS = 2


class Database:
    """SQLite. `cluster.postgres` has the other kind."""

    memory_search: Any = memory_search
    """The module that searches memory in this kind of database."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._engine = create_engine(
            URL.create("sqlite", database=self.name),
            connect_args={"timeout": SQLITE_BUSY_SECONDS},
            hide_parameters=True,
            pool_use_lifo=True,  # the last connection to write has the warm cache
        )
        event.listen(self._engine, "connect", _prepare_sqlite)
        # SQLite has one writer at a time, so more threads would only wait for each other.
        self._threads = ThreadPoolExecutor(1, "store")
        self._searchers = ThreadPoolExecutor(SEARCH_THREADS, "search")

    async def run(self, transaction: Callable[[Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._commit, transaction
        )

    async def search(self, reading: Callable[[Connection], T]) -> T:
        """For slow reads, which must not hold up the journals."""
        return await asyncio.get_running_loop().run_in_executor(
            self._searchers, self._commit, reading
        )

    async def first(self, query: Executable) -> Row[Any] | None:
        return await self.run(lambda connection: connection.execute(query).first())

    async def all(self, query: Executable) -> Sequence[Row[Any]]:
        return await self.run(lambda connection: connection.execute(query).all())

    async def change(self, statement: Executable) -> int:
        """Gives the number of rows changed."""
        return await self.run(lambda connection: connection.execute(statement).rowcount)

    def _commit(self, transaction: Callable[[Connection], T]) -> T:
        try:
            with self._engine.begin() as connection:
                return transaction(connection)
        # Lost connections, deadlocks, full disks, and transactions that the server has ended.
        except (OperationalError, InternalError, InterfaceError) as error:
            raise StoreUnavailableError(
                "STORE_UNAVAILABLE", f"The database failed: {_cause(error)}. Try again."
            ) from error

    def upsert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that takes `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return (sqlite if self._engine.name == "sqlite" else postgresql).insert(table)  # type: ignore[no-any-return]

    async def migrate(self) -> None:
        try:
            await self.run(_upgrade)
        except CommandError as error:
            raise ConfigurationError(
                f"The database {self.name} was written by a newer release ({error}). "
                "Upgrade Workcell."
            ) from None
        except (DBAPIError, StoreUnavailableError) as error:
            cause = _cause(error if isinstance(error, DBAPIError) else error.__cause__)
            raise ConfigurationError(f"Can't open the database {self.name}: {cause}") from None

    async def close(self) -> None:
        await asyncio.to_thread(self._searchers.shutdown)
        await asyncio.to_thread(self._threads.shutdown)
        await asyncio.to_thread(self._engine.dispose)


def take_turns(connection: Connection, name: str) -> None:
    """Until this transaction ends, others that ask for the name wait. In SQLite, all do."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(func.hashtextextended(name, 0))))


def allow_long(connection: Connection) -> None:
    """Frees a transaction whose work has no bound from PostgreSQL's limit on its length."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(
            "SELECT set_config(name, '0', true) FROM pg_settings WHERE name = 'transaction_timeout'"
        )


def _cause(error: Any) -> str:
    return " ".join(str(error.orig).split()).rstrip(".")


def _prepare_sqlite(connection: sqlite3.Connection, _record: Any) -> None:
    # FULL makes a commit survive a power cut too, and not only a killed process.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _upgrade(connection: Connection) -> None:
    if connection.dialect.name == "sqlite":
        # The sqlite3 module begins no transaction for DDL, and a kill would leave half a schema.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        # Alembic reads its scripts between two statements, which a busy machine does slowly.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '1min'")
    allow_long(connection)
    take_turns(connection, "migration")
    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", "agent_service.store:migrations")
    alembic.command.upgrade(config, "head")
