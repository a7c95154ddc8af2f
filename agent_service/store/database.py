"""What SQLite and PostgreSQL both provide: transactions, run off the event loop.

A whole transaction is one function on one thread. An async driver would change threads, or wake
the loop, several times for each statement.

Statements on every task's path are built once, with `bindparam`: building one costs several times
as much as running it.
"""

import asyncio
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, Protocol, TypeVar

import alembic.command
import alembic.config
from alembic.util import CommandError
from sqlalchemy import ColumnElement, Connection, Engine, Executable, Row, Table, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, InterfaceError, InternalError, OperationalError

from agent_service.interruptions import DiskFullError, StoreUnavailableError
from workcell.errors import ConfigurationError

T = TypeVar("T")
Transaction = Callable[[Connection], T]
Filter = ColumnElement[bool]
Parameters = Mapping[str, Any] | None
Vector = Sequence[float]
"""Of length 1."""
Scores = dict[int, float]
"""By row id."""

# A larger write could leave the log with more than a full disk can take from it.
LARGE_WRITE_BYTES = 256 * 1024

_SQLITE_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
_POSTGRES_FULL = "53100"


class Priority(Enum):
    """Who gives way as the disk fills: the share of the reserve that a write must leave free."""

    NEW_WORK = 1.0
    WORK_UNDER_WAY = 0.5
    TASK_OUTPUT = 0.25
    JOURNAL = 0.0


class MemorySearch(Protocol):
    def matching(
        self, connection: Connection, rows: Table, among: Filter, words: Sequence[str], limit: int
    ) -> Scores: ...
    def nearest(
        self, connection: Connection, among: Filter, vector: Vector, limit: int
    ) -> Scores: ...
    def vector_columns(self, vector: Vector) -> dict[str, Any]: ...


class Database(ABC):
    name: str
    is_shared: bool
    """Whether other agent services write to it too."""
    memory_search: MemorySearch
    _engine: Engine
    _writers: Executor
    _readers: Executor
    _searchers: Executor

    @abstractmethod
    def require_room(self, connection: Connection, priority: Priority, size: int = 0) -> None:
        """Comes before a transaction's writes. Raises `DiskFullError` if they must give way."""

    @abstractmethod
    async def shrink(self) -> None:
        """Gives the space of deleted rows back to the disk, and refills the ballast."""

    @abstractmethod
    async def delete_in_steps(self, step: Transaction[bool]) -> None:
        """For a large deletion. Each step gives True if there is more."""

    @abstractmethod
    def _commit_using_ballast(self, transaction: Transaction[T], sparing: bool) -> T:
        """If the disk is full, gives up the space that is set aside for this, and tries again."""

    async def run(self, transaction: Transaction[T]) -> T:
        return await in_thread(self._writers, self._commit, transaction)

    async def run_essential(self, transaction: Transaction[T]) -> T:
        """For a small write that must work on a full disk, such as a deletion."""
        return await in_thread(self._writers, self._commit_using_ballast, transaction, False)

    async def run_ending(self, transaction: Transaction[T]) -> T:
        """The same for the writes that end a task, which leave most of the ballast to deletions."""
        return await in_thread(self._writers, self._commit_using_ballast, transaction, True)

    async def run_grouped(
        self, transaction: Transaction[T], size: int = 0, *, ending: bool = False
    ) -> T:
        """As `run` or `run_ending`, for a quick transaction that writes about `size` bytes.

        It may share its commit with others, and may be rolled back and run again. PostgreSQL groups
        commits by itself, and one transaction for several tasks could deadlock there.
        """
        return await (self.run_ending if ending else self.run)(transaction)

    async def search(self, reading: Transaction[T]) -> T:
        """For slow reads, which must not hold up the journals."""
        return await in_thread(self._searchers, self._commit, reading)

    async def all(self, query: Executable, parameters: Parameters = None) -> Sequence[Row[Any]]:
        """A read does not wait for other tenants' writes."""
        run = self._read if query.is_select else self.run
        return await run(lambda connection: connection.execute(query, parameters).all())

    async def first(self, query: Executable, parameters: Parameters = None) -> Row[Any] | None:
        return next(iter(await self.all(query, parameters)), None)

    async def count(self, table: Table, *filters: Filter) -> int:
        return int((await self.all(select(func.count()).select_from(table).where(*filters)))[0][0])

    async def change(self, statement: Executable, *, essential: bool = False) -> int:
        """Gives the number of rows changed."""
        run = self.run_essential if essential else self.run
        return await run(lambda connection: connection.execute(statement).rowcount)

    async def has_room(self, priority: Priority) -> bool:
        try:
            await self.run_grouped(lambda connection: self.require_room(connection, priority))
        except DiskFullError:
            return False
        return True

    async def health_problem(self) -> str:
        """Why no new task could be stored, in words that anybody may see. Empty if one could."""
        try:
            await self.first(select(1))
            return "" if await self.has_room(Priority.NEW_WORK) else "its data disk is full"
        except (StoreUnavailableError, ConfigurationError):
            return "its database does not answer"

    def upsert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An insert that takes `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return (sqlite if self._engine.name == "sqlite" else postgresql).insert(table)  # type: ignore[no-any-return]

    def place_in(self, column: ColumnElement[bytes], part: bytes) -> ColumnElement[int]:
        """Where these bytes first come in the column, counted from 1, or else 0."""
        find = func.instr if self._engine.name == "sqlite" else func.pg_catalog.position
        return find(column, part)

    async def migrate(self) -> None:
        try:
            await self.run_essential(_upgrade)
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
            raise self.open_error(cause) from None

    def open_error(self, cause: str) -> ConfigurationError:
        return ConfigurationError(f"Can't open the database {self.name}: {cause}")

    async def close(self) -> None:
        for threads in (self._searchers, self._readers, self._writers):
            await asyncio.to_thread(threads.shutdown)
        await asyncio.to_thread(self._disconnect)

    def _disconnect(self) -> None:
        self._engine.dispose()

    async def _read(self, reading: Transaction[T]) -> T:
        return await in_thread(self._readers, self._commit, reading)

    def _begin(self) -> AbstractContextManager[Connection]:
        return self._engine.begin()

    def _commit(self, transaction: Transaction[T]) -> T:
        try:
            with self._begin() as connection:
                return transaction(connection)
        # Lost connections, deadlocks, full disks, and transactions that the server has ended.
        except (OperationalError, InternalError, InterfaceError, sqlite3.OperationalError) as error:
            if _is_full(error):
                raise DiskFullError from error
            raise StoreUnavailableError(
                "STORE_UNAVAILABLE", f"The database failed: {_cause(error)}. Try again."
            ) from error


async def in_thread(threads: Executor, work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


def advisory_lock(connection: Connection, name: str) -> None:
    """Until this transaction ends, others that ask for the name wait. In SQLite, all do."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(func.hashtextextended(name, 0))))


def allow_long(connection: Connection) -> None:
    """Frees a transaction whose work has no bound from PostgreSQL's limit on its length."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(
            "SELECT set_config(name, '0', true) FROM pg_settings WHERE name = 'transaction_timeout'"
        )


def read_at_one_instant(connection: Connection) -> None:
    """Comes first in a transaction whose queries must agree with each other."""
    is_sqlite = connection.dialect.name == "sqlite"
    connection.exec_driver_sql(
        "BEGIN" if is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
    )


def _cause(error: Any) -> str:
    return " ".join(str(getattr(error, "orig", error)).split()).rstrip(".")


def _is_full(error: Exception) -> bool:
    cause = getattr(error, "orig", error)
    return (
        getattr(cause, "sqlite_errorcode", None) in _SQLITE_FULL
        or getattr(cause, "sqlstate", None) == _POSTGRES_FULL
    )


def _upgrade(connection: Connection) -> None:
    if connection.dialect.name == "sqlite":
        # The sqlite3 module begins no transaction for DDL, and a kill would leave half a schema.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        # Alembic reads its scripts between two statements, which a busy machine does slowly.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '1min'")
    allow_long(connection)
    advisory_lock(connection, "migration")
    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", "agent_service.store:migrations")
    alembic.command.upgrade(config, "head")
