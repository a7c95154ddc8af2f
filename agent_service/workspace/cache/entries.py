"""One tenant's entries at one sandbox service: which there are, and which have to go."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from agent_service.journal.metadata import SetupRecord
from agent_service.proto_values import duration
from agent_service.settings import AgentSettings
from agent_service.workspace.cache import misses
from agent_service.workspace.cache.calling import MAX_REPLY_BYTES
from agent_service.workspace.cache.keys import MARK, Keys
from agent_service.workspace.cache.misses import CacheMissError
from agent_service.workspace.cache.programs.inventory import FOLDER
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._common.retries import source_of
from workcell._server.labels import EVICTABLE_LABEL
from workcell._server.offloading import offload
from workcell.sandbox import v1 as sandbox_pb

_HAS_DOWNLOADS = "workcell.downloads"
_FACTS = f"{FOLDER}/facts.json"


class Facts(BaseModel):
    """What is known of an entry's setup. It is too long for labels, so it is among the files."""

    record: SetupRecord
    depends_on: dict[str, str] | None
    """The fingerprint of each file that its result depends on. None if that may be any."""

    @staticmethod
    async def read(fork: SandboxHandle) -> "Facts":
        request = sandbox_pb.ReadFileRequest(
            path=_FACTS, max_bytes=MAX_REPLY_BYTES, allow_outside_workspace=True
        )

        async def join(replies: AsyncIterator[sandbox_pb.ReadFileResponse]) -> bytes:
            return b"".join([reply.data async for reply in replies])

        try:
            return await offload(Facts.model_validate_json, await fork.read_file(request, join))
        except ValidationError:
            raise CacheMissError(misses.MISMATCH) from None

    async def write(self, sandbox: SandboxHandle) -> None:
        request = sandbox_pb.WriteFileRequest(
            path=_FACTS, operation_id="cache-facts", allow_outside_workspace=True
        )
        await sandbox.write_file(request, source_of(self.model_dump_json().encode()))


@dataclass(frozen=True)
class Entry:
    checkpoint_id: str
    keys: Keys
    size_bytes: int
    has_downloads: bool
    is_expired: bool
    """Each use keeps its checkpoint longer, but an unpinned dependency may have moved on."""


@dataclass(frozen=True)
class Entries:
    _sandbox: SandboxHandle
    _settings: AgentSettings

    async def newest_first(self) -> list[Entry]:
        oldest = time.time() - self._settings.setup_cache_seconds
        return [
            Entry(
                checkpoint_id=each.id,
                keys=Keys.from_labels(each.labels),
                size_bytes=each.size_bytes,
                has_downloads=_HAS_DOWNLOADS in each.labels,
                is_expired=each.create_time.ToNanoseconds() / 1e9 < oldest,
            )
            for each in await self._sandbox.list_checkpoints(MARK)
        ]

    async def add(self, keys: Keys, *, has_downloads: bool) -> str:
        """Saves the sandbox as it is now, and gives the checkpoint's id."""
        labels = keys.labels | {EVICTABLE_LABEL: "true"}
        request = sandbox_pb.CreateCheckpointRequest(
            request_id=f"setup-cache-{self._sandbox.ref.id}",
            labels=labels | ({_HAS_DOWNLOADS: "true"} if has_downloads else {}),
            ttl=duration(self._settings.setup_cache_seconds),
            require_no_processes=True,
        )
        added = await self._sandbox.checkpoint(request)
        if added.size_bytes > self._settings.setup_cache_bytes:
            await self._sandbox.delete_checkpoint(added.id)
            raise CacheMissError(misses.TOO_LARGE)
        await self._evict()
        return added.id

    async def _evict(self) -> None:
        """Keeps the newest that fit the bounds, and only one for the same keys."""
        kept, room = set[Keys](), self._settings.setup_cache_bytes
        for entry in await self.newest_first():
            fits = len(kept) < self._settings.setup_cache_entries and entry.size_bytes <= room
            if fits and entry.keys not in kept:
                kept.add(entry.keys)
                room -= entry.size_bytes
            else:
                await self._sandbox.delete_checkpoint(entry.checkpoint_id)
