"""Backs up and restores a cluster's database, with PostgreSQL's own programs."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

from agent_service.store.backup import prepare_restored
from agent_service.store.postgres.database import PostgresDatabase
from workcell.errors import ConfigurationError

_SECRET_PARAMETERS = ("password", "sslpassword")


@contextmanager
def _secrets_as_variables(parameters: dict[str, Any]) -> Iterator[dict[str, str]]:
    variables = {"PGPASSWORD": parameters["password"]} if "password" in parameters else {}
    if "sslpassword" not in parameters:
        yield variables
        return
    # libpq has no variable for a key's password, but reads it from a file of services.
    with tempfile.NamedTemporaryFile("w") as services:
        services.write(f"[workcell]\nsslpassword={parameters['sslpassword']}\n")
        services.flush()
        yield variables | {"PGSERVICEFILE": services.name, "PGSERVICE": "workcell"}


class PostgresDumper:
    file_name = "workcell.dump"

    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database

    def dump(self, path: Path) -> None:
        if not self._has_tasks_table():
            raise ConfigurationError(
                f"The database {self._database.name} is empty. Check WORKCELL_DATABASE_URL."
            )
        self._run("pg_dump", "--format=custom", "--exclude-table-data=ballast", f"--file={path}")

    def require_empty(self) -> None:
        if self._has_tasks_table():
            raise ConfigurationError(
                f"The database {self._database.name} is in use, and a restore replaces nothing. "
                "Create a new one, and name that in WORKCELL_DATABASE_URL."
            )

    def load(self, path: Path) -> None:
        # Another user may own the new database, and need not own the extension in it.
        portable = ("--no-owner", "--no-privileges", "--no-comments")
        self._run("pg_restore", "--single-transaction", *portable, str(path.absolute()))
        asyncio.run(prepare_restored(self._database))

    def _has_tasks_table(self) -> bool:
        try:
            with psycopg.connect(**self._database.parameters) as connection:
                return connection.execute("SELECT to_regclass('tasks')").fetchall() != [(None,)]
        except psycopg.OperationalError as error:
            raise self._database.open_error(" ".join(str(error).split())) from None

    def _run(self, program: str, *arguments: str) -> None:
        parameters = self._database.parameters
        # Other users of the machine can read a command line.
        public = {key: parameters[key] for key in parameters if key not in _SECRET_PARAMETERS}
        command = [program, "--no-password", f"--dbname={make_conninfo(**public)}", *arguments]
        try:
            with _secrets_as_variables(parameters) as secrets:
                environment = os.environ | secrets
                subprocess.run(command, env=environment, stderr=subprocess.PIPE, check=True)
        except FileNotFoundError:
            raise ConfigurationError(
                f"Install PostgreSQL's {program}, of the server's version or a later one."
            ) from None
        except subprocess.CalledProcessError as error:
            said = error.stderr.decode(errors="replace").strip()
            raise ConfigurationError(f"{program} failed. {said}") from None
