"""The room on the disk that holds a SQLite file. All of this runs on the database's thread.

Two things keep a full disk from wedging the service. New work is refused while less than a
*reserve* is free, which leaves room for the journals of tasks that are under way. And since other
programs can fill the disk too, and even a deletion must be written to the log first, a *ballast*
file holds space that is given up for just such a write.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workcell._server.disk_reserve import default_reserve

MIB = 1024 * 1024
BALLAST_FILE = "ballast"
MAX_LOG_BYTES = 4 * MIB
MAX_BALLAST_BYTES = 8 * MIB
PAGE_BYTES = 4096
# A file that an earlier release made can shrink only once it has been rewritten, in memory.
MAX_REWRITTEN_BYTES = 64 * MIB

_INCREMENTAL = 2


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


def ask_to_shrink(connection: sqlite3.Connection) -> None:
    """Takes effect in a new file, and in the next one that VACUUM writes."""
    if _pragma(connection, "auto_vacuum") != _INCREMENTAL:
        connection.execute(f"PRAGMA auto_vacuum={_INCREMENTAL}")


class Disk:
    def __init__(self, path: Path, reserve_bytes: int | None) -> None:
        self._path = path
        self._ballast = path.with_name(BALLAST_FILE)
        usual = default_reserve(shutil.disk_usage(path.parent).total)
        self.reserve_bytes = reserve_bytes or usual
        self.log_bytes = min(usual // 8, MAX_LOG_BYTES)
        # Enough to copy a whole log into the file, and then to write.
        self._ballast_bytes = min(usual // 2, MAX_BALLAST_BYTES)

    def prepare(self, connection: sqlite3.Connection) -> None:
        if not _pragma(connection, "page_count"):
            ask_to_shrink(connection)
        connection.execute(f"PRAGMA wal_autocheckpoint={self.log_bytes // PAGE_BYTES}")
        connection.execute(f"PRAGMA journal_size_limit={self.log_bytes}")
        # Zeroing freed pages would need as much room as was deleted. Shrinking drops them anyway.
        connection.execute("PRAGMA secure_delete=FAST")

    def room(self, connection: sqlite3.Connection) -> int:
        """How much more can be stored, once the log has been copied into the file."""
        free = shutil.disk_usage(self._path.parent).free
        free -= max(self._ballast_bytes - _size(self._ballast), 0)
        within_file = _size(self._path) - used_bytes(connection)
        can_log = free + _size(Path(f"{self._path}-wal")) >= self._ballast_bytes
        return free + (within_file if can_log else min(within_file, 0))

    def has_ballast_to_spare(self) -> bool:
        return _size(self._ballast) > self._ballast_bytes * 3 // 4

    @contextmanager
    def ballast_released(self) -> Iterator[None]:
        with suppress(FileNotFoundError):
            os.truncate(self._ballast, 0)
        try:
            yield
        finally:
            self.fill_ballast()

    def fill_ballast(self) -> None:
        """As far as there is room."""
        if (missing := self._ballast_bytes - _size(self._ballast)) > 0:
            with suppress(OSError), self._ballast.open("ab", buffering=0) as file:
                file.write(os.urandom(missing))  # which no file system can compress

    def empty_log(self, connection: sqlite3.Connection) -> None:
        """Gives the log's space back, unless a reader such as a backup still needs it."""
        waiting = _pragma(connection, "busy_timeout")
        connection.execute("PRAGMA busy_timeout=0")
        with suppress(sqlite3.OperationalError):
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        connection.execute(f"PRAGMA busy_timeout={waiting}")

    def shrink(self, connection: sqlite3.Connection) -> bool:
        """Gives some of the file's free pages back to the disk. True if there may be more."""
        if not _pragma(connection, "freelist_count"):
            return False
        if _pragma(connection, "auto_vacuum") == _INCREMENTAL:
            # Only a script runs this pragma to its end.
            connection.executescript(f"PRAGMA incremental_vacuum({self.log_bytes // PAGE_BYTES})")
            if _pragma(connection, "freelist_count"):
                return True
        else:
            self._rewrite(connection)
        self.empty_log(connection)
        return False

    def _rewrite(self, connection: sqlite3.Connection) -> None:
        used = used_bytes(connection)
        if used <= MAX_REWRITTEN_BYTES and 2 * used < shutil.disk_usage(self._path.parent).free:
            ask_to_shrink(connection)
            connection.executescript("PRAGMA temp_store=MEMORY; VACUUM; PRAGMA temp_store=DEFAULT")
