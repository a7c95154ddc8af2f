"""Transactions, off the event loop.

A whole transaction is one function on one thread. An async driver would change threads, or wake
the loop, several times for each statement.
"""

import asyncio
import errno
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar, cast

import alembic.command
import alembic.config
from alembic.util import CommandError
from sqlalchemy import (
    URL,
    Connection,
    CursorResult,
    Executable,
    Row,
    Table,
    create_engine,
    event,
    func,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, InterfaceError, InternalError, OperationalError

from agent_service.interruptions import DiskFullError, StoreUnavailableError
from agent_service.store import memory_search
from agent_service.store.disk import Disk
from workcell.errors import ConfigurationError

T = TypeVar("T")

DATABASE_FILE = "workcell.sqlite"
SQLITE_BUSY_SECONDS = 10
SEARCH_THREADS = 2
NO_ANSWER = "its database does not answer"

_SQLITE_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
_POSTGRES_FULL = "53100"


class Priority(Enum):
    """Who gives way as the disk fills: the share of the reserve that a write must leave free."""

    NEW_WORK = 1.0
    WORK_UNDER_WAY = 0.5
    TASK_OUTPUT = 0.25
    JOURNAL = 0.0


class Database:
    """SQLite. `cluster.postgres` has the other kind."""

    memory_search: Any = memory_search
    """The module that searches memory in this kind of database."""

    def __init__(self, path: Path, reserve_bytes: int | None = None) -> None:
        self.name = str(path)
        self._disk = Disk(path, reserve_bytes)
        self._engine = create_engine(
            URL.create("sqlite", database=self.name),
            connect_args={"timeout": SQLITE_BUSY_SECONDS},
            hide_parameters=True,
            pool_use_lifo=True,  # the last connection to write has the warm cache
        )
        event.listen(self._engine, "connect", self._prepare)
        # SQLite has one writer at a time, so more threads would only wait for each other.
        self._threads = ThreadPoolExecutor(1, "store")
        self._readers = ThreadPoolExecutor(1, "read")
        self._searchers = ThreadPoolExecutor(SEARCH_THREADS, "search")

    async def run(self, transaction: Callable[[Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._commit, transaction
        )

    async def free(self, transaction: Callable[[Connection], T]) -> T:
        """For a small write that must work on a full disk, such as a deletion."""
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._commit_on_full_disk, transaction, False
        )

    async def free_in_steps(self, step: Callable[[Connection], bool]) -> None:
        """For a large deletion. Each step gives True if there is more."""
        while await self.free(step):
            # Now, since SQLite searches all free pages for each one that it gives back.
            await self._release_pages()

    async def wind_down(self, transaction: Callable[[Connection], T]) -> T:
        """`free` for the writes that end a task, which leave most of the ballast to deletions."""
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._commit_on_full_disk, transaction, True
        )

    def require_room(self, connection: Connection, priority: Priority, size: int = 0) -> None:
        """Comes before a transaction's writes. What they add goes to the log and to the file."""
        if (
            self._disk.room(_driver(connection))
            < priority.value * self._disk.reserve_bytes + 2 * size
        ):
            raise DiskFullError

    async def has_room(self, priority: Priority) -> bool:
        try:
            await self.run(lambda connection: self.require_room(connection, priority))
        except DiskFullError:
            return False
        return True

    async def trouble(self) -> str:
        """Why no new task could be stored, in words that anybody may see. Empty if one could."""
        try:
            return "" if await self.has_room(Priority.NEW_WORK) else "its data disk is full"
        except StoreUnavailableError:
            return NO_ANSWER

    async def shrink(self) -> None:
        """Gives the space of deleted rows back to the disk, in pieces."""
        await self._release_pages()
        await asyncio.get_running_loop().run_in_executor(self._threads, self._disk.fill_ballast)

    async def _release_pages(self) -> None:
        with suppress(DiskFullError):  # new rows can use that space all the same
            while await self.free(lambda connection: self._disk.shrink(_driver(connection))):
                pass

    async def search(self, reading: Callable[[Connection], T]) -> T:
        """For slow reads, which must not hold up the journals."""
        return await asyncio.get_running_loop().run_in_executor(
            self._searchers, self._commit, reading
        )

    async def first(self, query: Executable) -> Row[Any] | None:
        return await self._fetch(query, CursorResult.first)

    async def all(self, query: Executable) -> Sequence[Row[Any]]:
        return await self._fetch(query, CursorResult.all)

    async def _fetch(self, query: Executable, rows: Callable[[CursorResult[Any]], T]) -> T:
        """A read does not wait for other tenants' writes."""
        return await asyncio.get_running_loop().run_in_executor(
            self._readers if query.is_select else self._threads,
            self._commit,
            lambda connection: rows(connection.execute(query)),
        )

    async def change(self, statement: Executable) -> int:
        """Gives the number of rows changed."""
        return await self.run(lambda connection: connection.execute(statement).rowcount)

    async def delete(self, statement: Executable) -> int:
        """The same for a change that must work on a full disk."""
        return await self.free(lambda connection: connection.execute(statement).rowcount)

    def _commit(self, transaction: Callable[[Connection], T]) -> T:
        try:
            with self._engine.begin() as connection:
                return transaction(connection)
        # Lost connections, deadlocks, full disks, and transactions that the server has ended.
        except (OperationalError, InternalError, InterfaceError, sqlite3.OperationalError) as error:
            if _is_full(error):
                raise DiskFullError from error
            raise StoreUnavailableError(
                "STORE_UNAVAILABLE", f"The database failed: {_cause(error)}. Try again."
            ) from error

    def _commit_on_full_disk(self, transaction: Callable[[Connection], T], sparing: bool) -> T:
        try:
            return self._commit(transaction)
        except (DiskFullError, OSError) as error:
            no_space = not isinstance(error, OSError) or error.errno == errno.ENOSPC
            if not no_space or (sparing and not self._disk.has_ballast_to_spare()):
                raise
        with self._disk.ballast_released():
            self._commit(lambda connection: self._disk.empty_log(_driver(connection)))
            try:
                return self._commit(transaction)
            finally:
                self._commit(lambda connection: self._disk.empty_log(_driver(connection)))

    def _prepare(self, connection: sqlite3.Connection, _record: Any) -> None:
        self._disk.prepare(connection)
        # FULL makes a commit survive a power cut too, and not only a killed process.
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    def upsert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that takes `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return (sqlite if self._engine.name == "sqlite" else postgresql).insert(table)  # type: ignore[no-any-return]

    async def migrate(self) -> None:
        try:
            await self.free(_upgrade)
        except DiskFullError:
            raise ConfigurationError(
                f"Can't open the database {self.name}: its disk is full. Free some room there, "
                "and start again. Nothing was changed."
            ) from None
        except CommandError as error:
            raise ConfigurationError(
                f"The database {self.name} was written by a newer release ({error}). "
                "Upgrade Workcell."
            ) from None
        except (DBAPIError, StoreUnavailableError) as error:
            cause = _cause(error if isinstance(error, DBAPIError) else error.__cause__)
            raise self.not_opened(cause) from None

    def not_opened(self, cause: str) -> ConfigurationError:
        return ConfigurationError(f"Can't open the database {self.name}: {cause}")

    async def close(self) -> None:
        for threads in (self._searchers, self._readers, self._threads):
            await asyncio.to_thread(threads.shutdown)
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
    return " ".join(str(getattr(error, "orig", error)).split()).rstrip(".")


def _is_full(error: Exception) -> bool:
    cause = getattr(error, "orig", error)
    return (
        getattr(cause, "sqlite_errorcode", None) in _SQLITE_FULL
        or getattr(cause, "sqlstate", None) == _POSTGRES_FULL
    )


def _driver(connection: Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)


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
