"""Keeps one machine's service from starting under another key than its data was stored under."""

import sqlite3
from contextlib import closing, suppress

from sqlalchemy import Connection, delete, insert, select

from agent_service.settings import AgentSettings
from agent_service.store.database import Database
from agent_service.store.schema import artifact_chunks, artifacts, requests, secret_key
from agent_service.store.sqlite.database import DATABASE_FILE
from agent_service.store.vault import KEY_FILE, Vault
from workcell.errors import ConfigurationError, FailedPreconditionError

_IF_LOST = (
    "If it is lost for good, start once with WORKCELL_ACCEPT_NEW_SECRET_KEY=true: uploads, and "
    "tasks that hold secrets, then can't be read."
)
# Shared chunks are sealed only for a task whose request is.
_SEALED_SAMPLES = (
    select(requests.c.request).where(requests.c.sealed).order_by(requests.c.task_id.desc()),
    select(artifact_chunks.c.data).join(artifacts).where(artifacts.c.sealed),
)


def load_key(settings: AgentSettings) -> str:
    """A key is made only for a data folder that never had one."""
    path = settings.data_dir / KEY_FILE
    is_missing = not (settings.secret_key or settings.accept_new_secret_key or path.exists())
    if is_missing and _had_a_key(settings):
        raise ConfigurationError(
            f"The database in {settings.data_dir} was stored under a key, and {path} is missing. "
            f"Restore that file, or set WORKCELL_SECRET_KEY to the key. {_IF_LOST}"
        )
    return settings.kept_secret(settings.secret_key, KEY_FILE)


def _had_a_key(settings: AgentSettings) -> bool:
    if not (path := settings.data_dir / DATABASE_FILE).exists():
        return False
    for table in ("secret_key", "tasks"):  # the first release had only the second
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as connection:
            if connection.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone():
                return True
    return False


async def check_key(database: Database, vault: Vault, *, accept_new: bool) -> None:
    """Another key is harmless, and is taken, while nothing is encrypted."""
    fingerprint = vault.digest(b"fingerprint")

    def transaction(connection: Connection) -> None:
        if connection.scalar(select(secret_key.c.fingerprint)) == fingerprint:
            return
        try:
            for sample in () if accept_new else _SEALED_SAMPLES:
                if sealed := connection.scalar(sample.limit(1)):
                    vault.unseal(sealed)
        except FailedPreconditionError:
            raise ConfigurationError(
                f"The database {database.name} was stored under another key than the one in "
                f"WORKCELL_SECRET_KEY or the file {KEY_FILE}. Restore that key. {_IF_LOST}"
            ) from None
        connection.execute(delete(secret_key))
        connection.execute(insert(secret_key), {"fingerprint": fingerprint})

    await database.run_essential(transaction)
