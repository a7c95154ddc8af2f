"""The folder that says which checkpoints exist. Several services may share it. Its methods block.

A checkpoint has up to three files:

    ID.lock      is made first and removed last. Whoever fills or reads the checkpoint holds a
                 shared lock on it, and whoever removes its data an exclusive one.
    ID.archive   has the sandbox's files, unless the driver keeps them as a layer.
    ID.json      is its record. The checkpoint exists while this does, which is written once the
                 data is on disk. Its time is that of the last use. A deletion renames it to
                 ID.deleted, which says whose the data is for as long as forks need that.

So a lock with no record and no holder marks data to remove, whether a crash or a deletion left it.
"""

import fcntl
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pydantic import BaseModel, ConfigDict

from sandbox_service.durable_files import (
    DRAFT_SUFFIX,
    private,
    rename_durably,
    write_durably,
)
from sandbox_service.lifecycle.records import PinnedImage
from workcell._server.logs import log
from workcell.sandbox import v1 as pb


class CheckpointRecord(BaseModel):
    """It holds no secret. Later releases read it, so a field keeps its name and meaning."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    id: str
    tenant: str
    request_id: str
    sandbox_id: str
    labels: dict[str, str]
    inherited: bytes  # A SandboxSpec.
    image: PinnedImage | None
    is_layer: bool
    size_bytes: int
    process_count: int
    create_time: float
    ttl: float

    @property
    def spec(self) -> pb.SandboxSpec:
        return pb.SandboxSpec.FromString(self.inherited)


class StoredCheckpoint(NamedTuple):
    record: CheckpointRecord
    expire_time: float


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parsed: dict[str, CheckpointRecord | None] = {}  # A record never changes.

    def open(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def archive_path(self, checkpoint_id: str) -> Path:
        return self._path(checkpoint_id, ".archive")

    def find(self, checkpoint_id: str) -> StoredCheckpoint | None:
        found = self._read(checkpoint_id)
        return found if found and found.expire_time > time.time() else None

    def find_all(self) -> list[StoredCheckpoint]:
        return [found for each in self._ids() if (found := self.find(each))]

    def begin(self, checkpoint_id: str) -> BinaryIO:
        """Gives the lock, which closing releases."""
        path = self._path(checkpoint_id, ".lock")
        while True:
            with open(path, "ab", opener=private) as made:
                os.fsync(made.fileno())  # Else a loss of power could leave data with no mark.
            if lock := self._lock(checkpoint_id, fcntl.LOCK_SH):  # A sweep may have come between.
                return lock

    def commit(self, record: CheckpointRecord) -> None:
        write_durably(self._path(record.id, ".json"), record.model_dump_json().encode())

    def hold(self, checkpoint_id: str) -> BinaryIO | None:
        """Keeps its data until the lock is closed, and counts as a use. None if it has gone."""
        try:
            lock = self._lock(checkpoint_id, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:  # It is being removed.
            return None
        if lock:
            with suppress(FileNotFoundError):
                if self.find(checkpoint_id):
                    os.utime(self._path(checkpoint_id, ".json"))
                    return lock
            lock.close()
        return None

    def delete(self, checkpoint_id: str) -> None:
        with suppress(FileNotFoundError):
            rename_durably(*(self._path(checkpoint_id, each) for each in (".json", ".deleted")))

    def find_deleted(self) -> list[CheckpointRecord]:
        """Those whose data has not been removed yet."""
        records = []
        for path in self.folder.glob("*.deleted"):
            with suppress(FileNotFoundError):
                records.append(self._record_at(path))
        return [record for record in records if record]

    def list_unwanted(self) -> list[str]:
        ids = self._ids()
        self._parsed = {each: self._parsed[each] for each in ids if each in self._parsed}
        return [each for each in ids if self._is_unwanted(each)]

    def begin_removal(self, checkpoint_id: str) -> BinaryIO | None:
        """Gives the lock, unless the checkpoint has gone or is wanted after all.

        Raises BlockingIOError while somebody holds it.
        """
        if lock := self._lock(checkpoint_id, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if self._is_unwanted(checkpoint_id):
                self.delete(checkpoint_id)
                return lock
            lock.close()
        return None

    def finish_removal(self, checkpoint_id: str) -> None:
        for suffix in (".archive", ".deleted", DRAFT_SUFFIX, ".lock"):
            self._path(checkpoint_id, suffix).unlink(missing_ok=True)

    def _is_unwanted(self, checkpoint_id: str) -> bool:
        """One whose record can't be read is left for the operator."""
        if found := self._read(checkpoint_id):
            return found.expire_time <= time.time()
        return not self._path(checkpoint_id, ".json").exists()

    def _read(self, checkpoint_id: str) -> StoredCheckpoint | None:
        path = self._path(checkpoint_id, ".json")
        try:
            last_use, record = path.stat().st_mtime, self._record_at(path)
        except FileNotFoundError:
            return None
        return StoredCheckpoint(record, last_use + record.ttl) if record else None

    def _record_at(self, path: Path) -> CheckpointRecord | None:
        parsed = self._parsed  # A sweep, in another thread, may replace it meanwhile.
        if path.stem not in parsed:
            parsed[path.stem] = _parse(path)
        return parsed[path.stem]

    def _lock(self, checkpoint_id: str, kind: int) -> BinaryIO | None:
        try:
            file = self._path(checkpoint_id, ".lock").open("r+b")
        except FileNotFoundError:
            return None
        with ExitStack() as unless_locked:
            unless_locked.enter_context(file)
            fcntl.flock(file, kind)
            if not os.fstat(file.fileno()).st_nlink:
                return None
            unless_locked.pop_all()
        return file

    def _ids(self) -> list[str]:
        return [path.stem for path in self.folder.glob("*.lock")]

    def _path(self, checkpoint_id: str, suffix: str) -> Path:
        return self.folder / f"{checkpoint_id}{suffix}"


def _parse(path: Path) -> CheckpointRecord | None:
    try:
        return CheckpointRecord.model_validate_json(path.read_bytes())
    except ValueError:
        log.error("record_unreadable", path=str(path))
        return None
