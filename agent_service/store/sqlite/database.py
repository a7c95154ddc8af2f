"""The store's database on one machine: a SQLite file.

Two things keep a full disk from wedging the service. New work is refused while less than a
*reserve* is free, which leaves room for the journals of tasks that are under way. And since other
programs can fill the disk too, and even a deletion must be written to the log first, a *ballast*
file holds space that is given up for just such a write.
"""

import errno
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from sqlalchemy import URL, Connection, create_engine, event

from agent_service.interruptions import DiskFullError
from agent_service.store.database import Database, Priority, T, Transaction, in_thread
from agent_service.store.sqlite import memory_search
from agent_service.store.sqlite.group_commit import GroupCommit
from workcell.settings import default_reserve

DATABASE_FILE = "workcell.sqlite"
BUSY_SECONDS = 10
SEARCH_THREADS = 2
MIB = 1024 * 1024
BALLAST_FILE = "ballast"
MAX_LOG_BYTES = 4 * MIB
MAX_BALLAST_BYTES = 8 * MIB
PAGE_BYTES = 4096
# A file that an earlier release made can shrink only once it has been rewritten, in memory.
MAX_REWRITTEN_BYTES = 64 * MIB

_INCREMENTAL = 2


class SqliteDatabase(Database):
    is_shared = False
    memory_search = memory_search

    def __init__(self, path: Path, reserve_bytes: int | None = None) -> None:
        self.name = str(path)
        self._path = path
        self._ballast = path.with_name(BALLAST_FILE)
        usual = default_reserve(shutil.disk_usage(path.parent).total)
        self.reserve_bytes = reserve_bytes or usual
        self._log_bytes = min(usual // 8, MAX_LOG_BYTES)
        # Enough to copy a whole log into the file, and then to write.
        self._ballast_bytes = min(usual // 2, MAX_BALLAST_BYTES)
        self._engine = create_engine(
            URL.create("sqlite", database=self.name),
            connect_args={"timeout": BUSY_SECONDS},
            hide_parameters=True,
        )
        event.listen(self._engine, "connect", self._prepare)
        # SQLite has one writer at a time, so more threads would only wait for each other.
        self._writers = ThreadPoolExecutor(1, "store")
        self._readers = ThreadPoolExecutor(1, "read")
        self._searchers = ThreadPoolExecutor(SEARCH_THREADS, "search")
        self._connections: dict[int, Connection] = {}  # by thread
        self._writes = GroupCommit(self._writers, self._commit)
        self._reads = GroupCommit(self._readers, self._commit)

    async def run_grouped(
        self, transaction: Transaction[T], size: int = 0, *, ending: bool = False
    ) -> T:
        alone = partial(self._commit_using_ballast, sparing=True) if ending else self._commit
        return await self._writes.run(transaction, size, alone)

    def require_room(self, connection: Connection, priority: Priority, size: int = 0) -> None:
        """What a transaction adds goes to the log and to the file, so it counts twice."""
        if self._room(_driver(connection)) < priority.value * self.reserve_bytes + 2 * size:
            raise DiskFullError

    async def shrink(self) -> None:
        await self._release_pages()
        await in_thread(self._writers, self._fill_ballast)

    async def delete_in_steps(self, step: Transaction[bool]) -> None:
        while await self.run_essential(step):
            # Now, since SQLite searches all free pages for each one that it gives back.
            await self._release_pages()

    async def _release_pages(self) -> None:
        with suppress(DiskFullError):  # new rows can use that space all the same
            while await self.run_essential(lambda c: self._release_some_pages(_driver(c))):
                pass

    async def _read(self, reading: Transaction[T]) -> T:
        return await self._reads.run(reading, 0, self._commit)

    @contextmanager
    def _begin(self) -> Iterator[Connection]:
        """Each thread keeps its connection, which saves a trip through the pool."""
        thread = threading.get_ident()
        connection = self._connections.pop(thread, None) or self._engine.connect()
        try:
            with connection.begin():
                yield connection
        except BaseException:
            connection.close()  # the pool rolls back what a failed commit has left open
            raise
        self._connections[thread] = connection

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
        super()._disconnect()

    def _commit_using_ballast(self, transaction: Transaction[T], sparing: bool) -> T:
        try:
            return self._commit(transaction)
        except (DiskFullError, OSError) as error:
            no_space = not isinstance(error, OSError) or error.errno == errno.ENOSPC
            if not no_space or (sparing and _size(self._ballast) <= self._ballast_bytes * 3 // 4):
                raise
        with suppress(FileNotFoundError):
            os.truncate(self._ballast, 0)
        with ExitStack() as afterwards:
            afterwards.callback(self._fill_ballast)
            self._commit(lambda connection: _empty_log(_driver(connection)))
            afterwards.callback(self._commit, lambda connection: _empty_log(_driver(connection)))
            return self._commit(transaction)

    def _prepare(self, connection: sqlite3.Connection, _record: Any) -> None:
        if not _pragma(connection, "page_count"):
            enable_shrinking(connection)
        connection.execute(f"PRAGMA wal_autocheckpoint={self._log_bytes // PAGE_BYTES}")
        connection.execute(f"PRAGMA journal_size_limit={self._log_bytes}")
        # Zeroing freed pages would need as much room as was deleted. Shrinking drops them anyway.
        connection.execute("PRAGMA secure_delete=FAST")
        # FULL makes a commit survive a power cut too, and not only a killed process.
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    def _room(self, connection: sqlite3.Connection) -> int:
        """How much more can be stored, once the log has been copied into the file."""
        free = shutil.disk_usage(self._path.parent).free
        free -= max(self._ballast_bytes - _size(self._ballast), 0)
        within_file = _size(self._path) - used_bytes(connection)
        can_log = free + _size(Path(f"{self._path}-wal")) >= self._ballast_bytes
        return free + (within_file if can_log else min(within_file, 0))

    def _fill_ballast(self) -> None:
        """As far as there is room."""
        if (missing := self._ballast_bytes - _size(self._ballast)) > 0:
            with suppress(OSError), self._ballast.open("ab", buffering=0) as file:
                file.write(os.urandom(missing))  # which no file system can compress

    def _release_some_pages(self, connection: sqlite3.Connection) -> bool:
        """Gives some of the file's free pages back to the disk. True if there may be more."""
        if not _pragma(connection, "freelist_count"):
            return False
        if _pragma(connection, "auto_vacuum") == _INCREMENTAL:
            # Only a script runs this pragma to its end.
            connection.executescript(f"PRAGMA incremental_vacuum({self._log_bytes // PAGE_BYTES})")
            if _pragma(connection, "freelist_count"):
                return True
        else:
            self._rewrite(connection)
        _empty_log(connection)
        return False

    def _rewrite(self, connection: sqlite3.Connection) -> None:
        used = used_bytes(connection)
        if used <= MAX_REWRITTEN_BYTES and 2 * used < shutil.disk_usage(self._path.parent).free:
            enable_shrinking(connection)
            connection.executescript("PRAGMA temp_store=MEMORY; VACUUM; PRAGMA temp_store=DEFAULT")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


def used_bytes(connection: sqlite3.Connection) -> int:
    pages = _pragma(connection, "page_count") - _pragma(connection, "freelist_count")
    return pages * _pragma(connection, "page_size")


def enable_shrinking(connection: sqlite3.Connection) -> None:
    """Takes effect in a new file, and in the next one that VACUUM writes."""
    if _pragma(connection, "auto_vacuum") != _INCREMENTAL:
        connection.execute(f"PRAGMA auto_vacuum={_INCREMENTAL}")


def _driver(connection: Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)


def _empty_log(connection: sqlite3.Connection) -> None:
    """Gives the log's space back, unless a reader such as a backup still needs it."""
    waiting = _pragma(connection, "busy_timeout")
    connection.execute("PRAGMA busy_timeout=0")
    with suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    connection.execute(f"PRAGMA busy_timeout={waiting}")
