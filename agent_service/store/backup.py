"""A backup is a folder: a dump of the database, the generated keys, and their checksums.

All of this blocks, and is for the command line.
"""

import hashlib
import os
import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from sqlalchemy import Connection, delete, update

from agent_service.store.database import Database, allow_long
from agent_service.store.schema import console_sessions, sandboxes, tasks
from agent_service.store.vault import KEY_FILE
from workcell._server.disk import sync_to_disk
from workcell.errors import ConfigurationError

CHECKSUMS_FILE = "SHA256SUMS"
TOKEN_FILE = "token"


class Dumper(Protocol):
    file_name: str

    def dump(self, path: Path) -> None:
        """Writes the database as it was at one instant, while the service goes on."""

    def require_empty(self) -> None: ...

    def load(self, path: Path) -> None:
        """Fills the empty database, and then calls `prepare_restored` on it."""


def back_up(dumper: Dumper, data_dir: Path, destination: Path) -> list[str]:
    """Gives the files' names. The folder appears only once it is whole, and on disk."""
    if os.path.lexists(destination):
        raise ConfigurationError(f"{destination} exists already. Name a new folder.")
    with _explained(f"Can't write the backup {destination}"), _scratch_beside(destination) as draft:
        draft.mkdir(mode=0o700)
        dumper.dump(draft / dumper.file_name)
        for name in (KEY_FILE, TOKEN_FILE):
            if (data_dir / name).exists():
                shutil.copyfile(data_dir / name, draft / name)
        names = sorted(path.name for path in draft.iterdir())
        (draft / CHECKSUMS_FILE).write_text("".join(f"{_sha256(draft / n)}  {n}\n" for n in names))
        for path in draft.iterdir():
            path.chmod(0o600)
            sync_to_disk(path)
        _move_durably(draft, destination)
    return names


def restore(dumper: Dumper, data_dir: Path, source: Path) -> list[str]:
    """Gives the files' names. It replaces nothing, and checks all before it writes anything."""
    with _explained(f"Can't restore {source}"):
        names = _verified(source)
        if dumper.file_name not in names:
            raise ConfigurationError(
                f"{source} has no {dumper.file_name}. Set WORKCELL_DATABASE_URL to restore a "
                "cluster's backup, and unset it for one machine's."
            )
        dumper.require_empty()
        keys = [name for name in (KEY_FILE, TOKEN_FILE) if name in names]
        for name in keys:
            if (data_dir / name).exists() and _sha256(data_dir / name) != _sha256(source / name):
                raise ConfigurationError(
                    f"{data_dir / name} is not the backup's. Move it away, or restore into an "
                    "empty WORKCELL_DATA_DIR."
                )
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in keys:
            with private_copy(source / name, data_dir / name):
                pass
        dumper.load(source / dumper.file_name)
    return names


async def prepare_restored(database: Database) -> None:
    """A sandbox that still runs holds what happened after the backup, so no task may find it."""

    def transaction(connection: Connection) -> None:
        allow_long(connection)
        connection.execute(update(sandboxes).values(keep_until=0))
        connection.execute(delete(console_sessions))  # some have been signed out of since
        fresh = {"generation": secrets.token_hex(4), "dispatched_at": None, "sidecar": None}
        connection.execute(update(tasks).where(tasks.c.finished_at.is_(None)).values(fresh))

    try:
        await database.migrate()
        await database.run(transaction)
    finally:
        await database.close()


@contextmanager
def private_copy(source: Path, destination: Path) -> Iterator[Path]:
    """Gives the copy, which moves to its destination if the block ends well."""
    with _scratch_beside(destination) as draft:
        draft.touch(mode=0o600)
        shutil.copyfile(source, draft)
        yield draft
        _move_durably(draft, destination)


def _verified(source: Path) -> list[str]:
    if not (source / CHECKSUMS_FILE).exists():
        raise ConfigurationError(
            f"{source} has no {CHECKSUMS_FILE}. Name a folder that `workcell backup` wrote."
        )
    names = []
    for line in (source / CHECKSUMS_FILE).read_text("utf-8-sig", "replace").splitlines():
        digest, _, name = line.strip().partition("  ")
        if digest and not ((source / name).is_file() and _sha256(source / name) == digest):
            raise ConfigurationError(
                f"The backup {source} is damaged: {name[:80]!r} is missing, or does not match its "
                "checksum."
            )
        names += [name] if digest else []
    return names


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder:
        yield Path(folder, path.name)


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise ConfigurationError(f"{failure}: {error}.") from None


def _move_durably(draft: Path, destination: Path) -> None:
    sync_to_disk(draft)
    draft.rename(destination)
    sync_to_disk(destination.parent)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
