"""What the service keeps on its own disk about each sandbox, for when no guest is there to ask."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from cryptography.fernet import InvalidToken
from pydantic import BaseModel

from sandbox_service.drivers.base import ImageInfo
from sandbox_service.durable_files import DRAFT_SUFFIX, remove_durably, write_durably
from sandbox_service.instance import Instance
from sandbox_service.lifecycle.claims import cipher
from workcell._server.logs import log
from workcell.errors import ResourceExhaustedError

_SUFFIX = ".record"


class PinnedImage(BaseModel):
    """The image that some files belong with, whatever its name has come to mean."""

    info: ImageInfo
    is_default: bool


class Pause(BaseModel):
    expire_time: float
    disk_bytes: int
    epoch: int


class SandboxRecord(BaseModel):
    """Later releases read it, so a field keeps its name and meaning."""

    id: str
    claim: str  # Sealed.
    create_time: float
    image: PinnedImage | None  # None for a sandbox that was adopted without a record.
    guest_start_time: float
    kept_until: float = 0  # By `keep_alive`.
    pause: Pause | None = None


class SandboxRecords:
    """One encrypted file each, since a spec's `env` may hold secrets. Changes keep their order."""

    def __init__(self, instance: Instance) -> None:
        self._folder = instance.folder / "sandboxes"
        self._cipher = cipher(instance)
        self._thread = ThreadPoolExecutor(1, "records")

    async def load(self) -> tuple[list[SandboxRecord], set[str]]:
        """Also gives the ids of those that can't be read, whose files must be left alone."""
        return await asyncio.wrap_future(self._thread.submit(self._load))

    def save_soon(self, record: SandboxRecord) -> Future[None]:
        content = record.model_dump_json().encode()
        return _logged(self._thread.submit(self._write, self._path(record.id), content))

    async def save(self, record: SandboxRecord) -> None:
        try:
            await asyncio.shield(asyncio.wrap_future(self.save_soon(record)))
        except OSError as error:
            raise data_folder_error(error) from None

    def remove_soon(self, sandbox_id: str) -> None:
        _logged(self._thread.submit(remove_durably, self._path(sandbox_id)))

    async def flush(self) -> None:
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    def _path(self, sandbox_id: str) -> Path:
        return self._folder / f"{sandbox_id}{_SUFFIX}"

    def _write(self, path: Path, content: bytes) -> None:
        write_durably(path, self._cipher.encrypt(content))

    def _load(self) -> tuple[list[SandboxRecord], set[str]]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for draft in self._folder.glob(f"*{DRAFT_SUFFIX}"):
            draft.unlink()
        records, unreadable = [], set()
        for path in self._folder.glob(f"*{_SUFFIX}"):
            try:
                content = self._cipher.decrypt(path.read_bytes())
                records.append(SandboxRecord.model_validate_json(content))
            except (OSError, InvalidToken, ValueError) as error:
                log.error("record_unreadable", path=str(path), cause=type(error).__name__)
                unreadable.add(path.stem)
        return records, unreadable


def data_folder_error(error: OSError) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        "HOST_DISK_LOW",
        f"The sandbox service can't write to its data folder: {error.strerror}. Have the operator "
        "free some space there.",
    )


def _logged(change: Future[None]) -> Future[None]:
    def check(_: object) -> None:
        if error := change.exception():
            log.warning("record_not_written", cause=str(error))

    change.add_done_callback(check)
    return change
