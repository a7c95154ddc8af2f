"""The store's database in a cluster."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import create_engine

from agent_service.cluster import memory_search
from agent_service.store.database import Database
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


class Postgres(Database):
    memory_search = memory_search

    def __init__(self, url: str, connections: int) -> None:
        try:
            if not url.startswith(("postgresql://", "postgres://")):
                raise psycopg.ProgrammingError
            given = conninfo_to_dict(url)
        except psycopg.ProgrammingError:  # its message may quote the password
            raise ConfigurationError(
                "WORKCELL_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST:5432/NAME, "
                "with special characters percent-encoded."
            ) from None
        self.parameters: dict[str, Any] = _CONNECTION_DEFAULTS | given | {"client_encoding": "utf8"}
        self.name = f"{given.get('dbname', '')} at {given.get('host', 'localhost')}"
        self._engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            pool_size=connections,
            hide_parameters=True,
        )
        self._threads = self._searchers = ThreadPoolExecutor(connections, "store")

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
