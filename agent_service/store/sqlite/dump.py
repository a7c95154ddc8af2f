"""Backs up and restores one machine's database."""

import asyncio
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from agent_service.store.backup import prepare_restored, private_copy
from agent_service.store.sqlite.database import (
    BUSY_SECONDS,
    DATABASE_FILE,
    MIB,
    SqliteDatabase,
    enable_shrinking,
    used_bytes,
)
from workcell.errors import ConfigurationError


class SqliteDumper:
    file_name = DATABASE_FILE

    def __init__(self, data_dir: Path, reserve_bytes: int | None) -> None:
        self._path = data_dir.absolute() / DATABASE_FILE
        self._reserve_bytes = reserve_bytes

    def dump(self, path: Path) -> None:
        if not self._path.exists():
            raise ConfigurationError(
                f"There is no database {self._path}. Run this as the service's user, with its "
                "WORKCELL_DATA_DIR."
            )
        with closing(sqlite3.connect(self._path, BUSY_SECONDS)) as connection:
            self._require_room(path.parent, used_bytes(connection))
            enable_shrinking(connection)
            # One read transaction, so it sees the log too and no writer waits. It leaves out
            # whatever was deleted.
            connection.execute("VACUUM INTO ?", [str(path.absolute())])

    def _require_room(self, folder: Path, needed: int) -> None:
        if folder.stat().st_dev == self._path.stat().st_dev:
            needed += SqliteDatabase(self._path, self._reserve_bytes).reserve_bytes
        if (free := shutil.disk_usage(folder).free) < needed:
            raise ConfigurationError(
                f"The backup needs {needed / MIB:,.1f} MiB there, and {free / MIB:,.1f} MiB are "
                "free. Choose another disk."
            )

    def require_empty(self) -> None:
        # SQLite would replay a log that another database left.
        for path in (self._path, Path(f"{self._path}-wal")):
            if path.exists():
                raise ConfigurationError(
                    f"{path} exists, and a restore replaces nothing. Stop the service and move "
                    "its data folder away, or name an empty WORKCELL_DATA_DIR."
                )

    def load(self, path: Path) -> None:
        with private_copy(path, self._path) as draft:
            asyncio.run(prepare_restored(SqliteDatabase(draft, self._reserve_bytes)))
            if Path(f"{draft}-wal").exists():  # closing would have copied it, given room
                raise ConfigurationError(f"There is no room for the database in {self._path}.")
            self.require_empty()  # a service may have been started meanwhile
