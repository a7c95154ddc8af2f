"""The store's database in a cluster."""

import os
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, create_engine, text

from agent_service.interruptions import DiskFullError
from agent_service.store.database import Database, Priority, T, Transaction, in_thread
from agent_service.store.postgres import memory_search
from agent_service.store.schema import metadata
from workcell._common.channels import is_loopback
from workcell.errors import ConfigurationError

# libpq's own defaults would wait for hours on a server that has vanished.
_CONNECTION_DEFAULTS = {
    "application_name": "workcell",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,
    "target_session_attrs": "read-write",
}

# A frozen replica must not keep a task's row from its successor. PostgreSQL 17 added the second
# limit, which also ends a transaction that froze half way through sending a statement.
_SESSION = """
    SELECT set_config(name, value, false) FROM pg_settings JOIN (VALUES
        ('idle_in_transaction_session_timeout', '5s'),
        ('transaction_timeout', '15s'),
        ('default_transaction_isolation', 'read committed')
    ) AS wanted (name, value) USING (name)
"""

# About a megabyte, in rows too short to be compressed.
_TRIAL_WRITE = """
    CREATE TEMPORARY TABLE trial_write ON COMMIT DROP
    AS SELECT repeat('x', 1000) FROM generate_series(1, 1000)
"""
_NO_TRANSACTION_TIMEOUT = (
    "SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'transaction_timeout'"
)
# About 8 MiB. Even a deletion may need a new page, and the table `ballast` is emptied for that.
BALLAST_ROWS = 22_000


def _fill_ballast(connection: Connection) -> None:
    if not connection.scalar(text("SELECT pg_relation_size('ballast')")):
        # After this, a transaction that fails gives its pages back at once.
        connection.exec_driver_sql("TRUNCATE ballast")
        connection.exec_driver_sql(f"INSERT INTO ballast SELECT generate_series(1, {BALLAST_ROWS})")


def _is_this_machine(host: str) -> bool:
    return not host or is_loopback(host) or host.startswith(("/", "@"))  # or a Unix socket


def tls_parameters(given: dict[str, Any], ca: Path | None, *, plaintext: bool) -> dict[str, str]:
    """Unless told otherwise, libpq takes any certificate, and plain text if the server has none."""

    def chosen(name: str) -> str:
        return str(given.get(name) or os.environ.get(f"PG{name.upper()}", ""))

    hosts = (chosen("hostaddr") or chosen("host")).split(",")
    is_local = all(map(_is_this_machine, hosts)) and not chosen("service")
    if plaintext or is_local or chosen("sslmode"):
        return {}
    if chosen("sslrootcert") or (not ca and Path("~/.postgresql/root.crt").expanduser().exists()):
        return {"sslmode": "verify-full"}
    # Not `system`: the libpq in psycopg's wheel looks for that where the wheel was built.
    trusted = ca or ssl.get_default_verify_paths().cafile or "system"
    return {"sslmode": "verify-full", "sslrootcert": str(trusted)}


class PostgresDatabase(Database):
    is_shared = True
    memory_search = memory_search

    def __init__(
        self, url: str, connections: int, *, ca: Path | None = None, plaintext: bool = False
    ) -> None:
        try:
            if not url.startswith(("postgresql://", "postgres://")):
                raise psycopg.ProgrammingError
            given = conninfo_to_dict(url)
        except psycopg.ProgrammingError:  # its message may quote the password
            raise ConfigurationError(
                "WORKCELL_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST:5432/NAME, "
                "with special characters percent-encoded."
            ) from None
        self._tls = tls_parameters(given, ca, plaintext=plaintext)
        self.parameters: dict[str, Any] = (
            _CONNECTION_DEFAULTS | given | self._tls | {"client_encoding": "utf8"}
        )
        self._was_full = False
        self.name = f"{given.get('dbname', '')} at {given.get('host', 'localhost')}"
        self._engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            pool_size=connections,
            hide_parameters=True,
        )
        self._writers = self._readers = ThreadPoolExecutor(connections, "store")
        self._searchers = ThreadPoolExecutor(max(connections // 2, 1), "search")

    async def search(self, reading: Transaction[T]) -> T:
        """Searches get half of the connections at most, also once their callers have hung up."""
        return await in_thread(
            self._searchers, lambda: self._readers.submit(self._commit, reading).result()
        )

    def open_error(self, cause: str) -> ConfigurationError:
        if re.search("client certificate|alert (unknown ca|certificate|bad cert)", cause):
            cause += ". Name a certificate that the server accepts in the URL's sslcert and sslkey."
        elif "does not match host name" in cause:
            cause += ". In WORKCELL_DATABASE_URL, name the server as its certificate does."
        elif self._tls and re.search("SSL|certificate", cause):
            cause += (
                ". A database on another machine needs verified TLS. Name its CA in "
                "WORKCELL_TLS_CA or the URL's sslrootcert. On a network that you trust, pass "
                "--plaintext or add sslmode=disable to the URL."
            )
        return super().open_error(cause)

    def require_room(self, connection: Connection, priority: Priority, size: int = 0) -> None:
        """SQL can't see the server's free space. Once a write has found none, a trial tells."""
        if self._was_full and priority in (Priority.NEW_WORK, Priority.WORK_UNDER_WAY):
            connection.exec_driver_sql(_TRIAL_WRITE)
            self._was_full = False

    async def shrink(self) -> None:
        """Autovacuum frees pages too, but a full disk can't wait for it."""
        with suppress(DiskFullError):
            if self._was_full:
                await in_thread(self._writers, self._vacuum)
            await self.run(_fill_ballast)

    async def delete_in_steps(self, step: Transaction[bool]) -> None:
        """Only a vacuum frees pages, and that is too slow to run after each step."""
        while await self.run_essential(step):
            pass

    def _vacuum(self) -> None:
        with suppress(psycopg.OperationalError), self._connect() as connection:
            connection.autocommit = True
            connection.execute("SET statement_timeout = '1min'; " + _NO_TRANSACTION_TIMEOUT)
            connection.execute(f"VACUUM (SKIP_LOCKED) {', '.join(metadata.tables)}")

    def _commit(self, transaction: Transaction[T]) -> T:
        try:
            return super()._commit(transaction)
        except DiskFullError:
            self._was_full = True
            raise

    def _commit_using_ballast(self, transaction: Transaction[T], sparing: bool) -> T:
        try:
            return self._commit(transaction)
        except DiskFullError:
            self._commit(lambda connection: connection.exec_driver_sql("TRUNCATE ballast"))
            return self._commit(transaction)

    def _connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self.parameters)
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise ConfigurationError(
                f"The database {self.name} has the encoding {encoding}. Create it with UTF8."
            )
        connection.execute(_SESSION)
        connection.commit()
        return connection
