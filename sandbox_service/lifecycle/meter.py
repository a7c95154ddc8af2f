"""How long each tenant's sandboxes have run, hour by hour.

Only what is on disk is ever reported, so a count never goes down, whatever crashes. A reader can
therefore keep the largest that it has seen, and counts nothing twice however often it asks.
"""

import asyncio
import secrets
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from sandbox_service import metrics
from workcell._server.filters import HOUR_SECONDS
from workcell._server.logs import log
from workcell.errors import UnavailableError

T = TypeVar("T")

SAVE_SECONDS = 10
KEPT_HOURS = 35 * 24

_TABLES = """
    CREATE TABLE IF NOT EXISTS hours (
        hour INTEGER, tenant TEXT, seconds REAL NOT NULL, PRIMARY KEY (hour, tenant)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS running (sandbox_id TEXT NOT NULL, counted_until REAL NOT NULL);
    CREATE TABLE IF NOT EXISTS meter (id TEXT NOT NULL);
"""
_ADD = """
    INSERT INTO hours VALUES (?, ?, ?)
    ON CONFLICT (hour, tenant) DO UPDATE SET seconds = seconds + excluded.seconds
"""
_PAGE = """
    SELECT hour, tenant, seconds, meter.id FROM hours, meter
    WHERE (hour, tenant) > (:hour, :after) AND tenant = coalesce(:tenant, tenant)
    ORDER BY hour, tenant LIMIT :limit
"""


class MeteredHour(NamedTuple):
    hour: int
    """Since the Unix epoch."""
    tenant: str
    seconds: float
    meter_id: str


@dataclass
class _Running:
    tenant: str
    counted_until: float


class Meter:
    def __init__(self, path: Path, clock: Callable[[], float] = time.time) -> None:
        self._path = path
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "meter")
        self._saving = asyncio.Lock()
        self._running: dict[str, _Running] = {}
        self._unsaved: defaultdict[tuple[int, str], float] = defaultdict(float)
        self._left_running: dict[str, float] = {}

    async def open(self) -> None:
        """Learns up to when the last service counted the sandboxes that it left running."""
        with suppress(UnavailableError):
            rows = await self._transact(lambda c: c.execute("SELECT * FROM running").fetchall())
            self._left_running = dict(rows)

    def start(self, sandbox_id: str, tenant: str, *, is_adopted: bool = False) -> None:
        now, earlier = self._clock(), self._left_running.pop(sandbox_id, None)
        self._running[sandbox_id] = _Running(tenant, earlier if is_adopted and earlier else now)

    def stop(self, sandbox_id: str) -> None:
        self._count(self._running.pop(sandbox_id))

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            with suppress(UnavailableError):
                await self.save()

    async def save(self) -> None:
        """What can't be written now stays in memory for the next time."""
        await asyncio.shield(self._save())

    async def hours(
        self, tenant: str | None, after: tuple[int, str], limit: int
    ) -> list[MeteredHour]:
        """One tenant's or all, in order of hour and tenant."""
        with suppress(UnavailableError):  # a full disk can still be read
            await self.save()
        asked = {"hour": after[0], "after": after[1], "tenant": tenant, "limit": limit}
        rows = await self._transact(lambda c: c.execute(_PAGE, asked).fetchall())
        return [MeteredHour(*row) for row in rows]

    def _count(self, running: _Running) -> None:
        now = self._clock()
        while (start := running.counted_until) < now:
            hour = int(start // HOUR_SECONDS)
            running.counted_until = min(now, (hour + 1) * HOUR_SECONDS)
            self._unsaved[hour, running.tenant] += running.counted_until - start
            metrics.SECONDS.inc(running.counted_until - start)

    async def _save(self) -> None:
        async with self._saving:
            for running in self._running.values():
                self._count(running)
            if not self._unsaved:
                return
            added = [(*key, seconds) for key, seconds in self._unsaved.items()]
            still_running = [(name, each.counted_until) for name, each in self._running.items()]
            oldest = self._clock() // HOUR_SECONDS - KEPT_HOURS
            self._unsaved.clear()

            def write(connection: sqlite3.Connection) -> None:
                if not connection.execute("SELECT id FROM meter").fetchall():
                    connection.execute("INSERT INTO meter VALUES (?)", [secrets.token_hex(8)])
                connection.executemany(_ADD, added)
                connection.execute("DELETE FROM hours WHERE hour < ?", [oldest])
                connection.execute("DELETE FROM running")
                connection.executemany("INSERT INTO running VALUES (?, ?)", still_running)

            try:
                await self._transact(write)
            except UnavailableError:
                for hour, tenant, seconds in added:
                    self._unsaved[hour, tenant] += seconds
                raise

    async def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._commit, work))
        except (sqlite3.Error, OSError) as error:
            log.warning("meter_failed", path=str(self._path), cause=str(error))
            raise UnavailableError(
                "STORE_UNAVAILABLE",
                f"The sandbox service can't use its count of sandbox time: {error}. Try again.",
            ) from None

    def _commit(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with closing(sqlite3.connect(self._path)) as connection, connection:
                connection.executescript(_TABLES)
                return work(connection)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                self._path.replace(self._path.with_suffix(".damaged"))  # a new meter takes over
            raise
