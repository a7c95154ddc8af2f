"""Every tenant's checkpoints: made, found, held for a fork's start, and removed."""

import asyncio
import re
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from sandbox_service import metrics
from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import Driver, NoRoomError
from sandbox_service.instance import Instance
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.archives import save_archive
from sandbox_service.lifecycle.checkpoint_store import (
    CheckpointRecord,
    CheckpointStore,
    StoredCheckpoint,
)
from sandbox_service.lifecycle.records import PinnedImage, data_folder_error
from sandbox_service.lifecycle.sandbox import LiveSandbox
from sandbox_service.settings import DAY_SECONDS, SandboxSettings
from workcell._server.auth import OPERATOR_TENANT
from workcell._server.labels import EVICTABLE_LABEL, LEASE_LABEL
from workcell._server.logs import log
from workcell.errors import (
    AlreadyExistsError,
    ConfigurationError,
    NotFoundError,
    UnavailableError,
    WorkcellError,
)
from workcell.sandbox import v1 as pb

DEFAULT_TTL_SECONDS = 7 * DAY_SECONDS
MAX_COPIES = 4
SWEEP_SECONDS = 5
# For a sweep or a fork's start to let go of a deleted checkpoint.
LOCK_WAIT_SECONDS, LOCK_POLL_SECONDS = 30, 0.05
_ID = re.compile(r"[0-9a-f]{24}")


@dataclass(frozen=True)
class Source:
    """A sandbox whose files don't change while this is held."""

    spec: pb.SandboxSpec
    image: PinnedImage | None
    process_count: int
    guest: LiveSandbox | None  # None if the driver can copy them.


HoldSource = Callable[[], AbstractAsyncContextManager[Source]]


def checkpoint_not_found(checkpoint_id: str) -> NotFoundError:
    message = (
        f"The checkpoint {checkpoint_id[:64]!r} is unknown, expired or deleted. Make a new one."
    )
    return NotFoundError("CHECKPOINT_NOT_FOUND", message)


class Checkpoints:
    def __init__(
        self, driver: Driver, instance: Instance, settings: SandboxSettings, tasks: BackgroundTasks
    ) -> None:
        self._driver = driver
        self._settings = settings
        self._tasks = tasks
        self._store = CheckpointStore(settings.checkpoint_dir or instance.folder / "checkpoints")
        self._is_ephemeral = instance.is_ephemeral
        self._leased: set[str] = set()  # An ephemeral service's tasks end with it.
        self._requests: dict[tuple[str, str], asyncio.Task[StoredCheckpoint]] = {}
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._copies = asyncio.Semaphore(MAX_COPIES)

    async def open(self) -> None:
        try:
            await asyncio.to_thread(self._store.open)
        except OSError as error:
            message = f"Can't keep checkpoints: {error}. Set WORKCELL_CHECKPOINT_DIR to a folder."
            raise ConfigurationError(message) from None
        self._tasks.spawn(self._keep_sweeping())

    async def close(self) -> None:
        """After the sandboxes that won't be kept have gone."""
        if self._is_ephemeral:
            for record, _ in await asyncio.to_thread(self._store.find_all):
                if record.id in self._leased or not self._settings.checkpoint_dir:
                    await asyncio.to_thread(self._store.delete, record.id)
        await self._sweep()

    async def create(
        self, request: pb.CreateCheckpointRequest, tenant: str, hold_source: HoldSource
    ) -> StoredCheckpoint:
        asked, ceiling = specs.seconds(request.ttl), "max_checkpoint_ttl_seconds"
        ttl = specs.bounded("ttl", asked, DEFAULT_TTL_SECONDS, self._settings, ceiling)
        ttl = max(ttl, specs.MIN_TTL_SECONDS)
        if not request.request_id:
            return await self._create(request, ttl, tenant, hold_source)
        key = (tenant, request.request_id)
        if key not in self._requests:
            # A task, so that it goes on for the repeat if this caller hangs up.
            work = self._create_once(request, ttl, tenant, hold_source)
            self._requests[key] = self._tasks.spawn(work)
            self._requests[key].add_done_callback(lambda _: self._requests.pop(key))
        made = await asyncio.shield(self._requests[key])
        first = (made.record.sandbox_id, made.record.labels, made.record.ttl)
        if first != (request.sandbox_id, dict(request.labels), ttl):
            message = "This request_id was used for another checkpoint. Choose a new one."
            raise AlreadyExistsError("REQUEST_ID_IN_USE", message)
        return made

    async def find(self, checkpoint_id: str, tenant: str) -> StoredCheckpoint:
        if _ID.fullmatch(checkpoint_id):  # It goes into a path.
            found = await asyncio.to_thread(self._store.find, checkpoint_id)
            if found and found.record.tenant == tenant:
                return found
        raise checkpoint_not_found(checkpoint_id)

    async def owned_by(self, tenant: str) -> list[StoredCheckpoint]:
        found = await asyncio.to_thread(self._store.find_all)
        return [each for each in found if each.record.tenant == tenant]

    async def delete(self, checkpoint_id: str, tenant: str) -> None:
        """Its data stays for as long as a fork needs it."""
        await self.find(checkpoint_id, tenant)
        await asyncio.to_thread(self._store.delete, checkpoint_id)
        with suppress(UnavailableError, BlockingIOError):
            await self._remove_data(checkpoint_id)

    @asynccontextmanager
    async def held(self, record: CheckpointRecord) -> AsyncIterator[Path]:
        """Surrounds a fork's start. Gives the path of the archive, if it has one."""
        if not (lock := await asyncio.to_thread(self._store.hold, record.id)):
            raise checkpoint_not_found(record.id)
        with lock:
            try:
                yield self._store.archive_path(record.id)
            except WorkcellError as error:
                if error.reason != "FILES_LOST":
                    raise
                log.warning("checkpoint_lost", checkpoint_id=record.id, cause=error.message)
                await asyncio.to_thread(self._store.delete, record.id)
                raise NotFoundError("CHECKPOINT_NOT_FOUND", error.message) from None

    async def _create_once(
        self, request: pb.CreateCheckpointRequest, ttl: float, tenant: str, hold_source: HoldSource
    ) -> StoredCheckpoint:
        for each in await self.owned_by(tenant):
            if each.record.request_id == request.request_id:
                return each
        return await self._create(request, ttl, tenant, hold_source)

    async def _create(
        self, request: pb.CreateCheckpointRequest, ttl: float, tenant: str, hold_source: HoldSource
    ) -> StoredCheckpoint:
        checkpoint_id = secrets.token_hex(12)
        if self._is_ephemeral and LEASE_LABEL in request.labels:
            self._leased.add(checkpoint_id)
        async with self._turn(tenant), self._drafting(checkpoint_id, tenant):
            room = await self._room_for(tenant)
            async with hold_source() as source:
                size = await self._copy(request.sandbox_id, source, checkpoint_id, room)
            record = CheckpointRecord(
                id=checkpoint_id,
                tenant=tenant,
                request_id=request.request_id,
                sandbox_id=request.sandbox_id,
                labels=dict(request.labels),
                inherited=specs.inheritable(source.spec).SerializeToString(),
                image=source.image,
                is_layer=not source.guest,
                size_bytes=size,
                process_count=source.process_count,
                create_time=time.time(),
                ttl=ttl,
            )
            await self._evict_for(record)
            await asyncio.to_thread(self._store.commit, record)
        log.info("checkpoint_made", checkpoint_id=record.id, tenant=tenant, size_bytes=size)
        return await self.find(checkpoint_id, tenant)

    @asynccontextmanager
    async def _turn(self, tenant: str) -> AsyncIterator[None]:
        """A tenant's copies take turns, so that it can neither pass its quota nor take them all."""
        turn = nullcontext() if tenant == OPERATOR_TENANT else self._turns[tenant]
        async with turn, self._copies:
            yield

    @asynccontextmanager
    async def _drafting(self, checkpoint_id: str, tenant: str) -> AsyncIterator[None]:
        """What a failure leaves has no record, so the next sweep removes it."""
        try:
            with await asyncio.to_thread(self._store.begin, checkpoint_id):
                yield
        except OSError as error:
            raise data_folder_error(error) from None
        except NoRoomError as error:
            if error.is_disk_low:
                raise metrics.host_disk_low() from None
            allowed = self._settings.limits_of(tenant)
            raise allowed.exceeded(
                "checkpoint_bytes", "Delete a checkpoint and its forks"
            ) from None

    async def _room_for(self, tenant: str) -> int:
        if tenant == OPERATOR_TENANT:
            return sys.maxsize
        allowed, owned = self._settings.limits_of(tenant), await self.owned_by(tenant)
        lasting = [record for record, _ in owned if EVICTABLE_LABEL not in record.labels]
        if len(lasting) >= allowed.checkpoints:
            raise allowed.exceeded("checkpoints", "Delete one")
        stored = lasting + await self._kept_for_forks(tenant)
        return allowed.checkpoint_bytes - sum({r.id: r.size_bytes for r in stored}.values())

    async def _kept_for_forks(self, tenant: str) -> list[CheckpointRecord]:
        """Its deleted checkpoints that still take up disk."""
        deleted = await asyncio.to_thread(self._store.find_deleted)
        return [r for r in deleted if r.tenant == tenant and await self._has_to_stay(r.id)]

    async def _has_to_stay(self, checkpoint_id: str) -> bool:
        """Tries to remove it, since its last fork may have just gone, and waits out a sweep."""
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return not await self._remove_data(checkpoint_id)
            await asyncio.sleep(LOCK_POLL_SECONDS)
        return True

    async def _evict_for(self, new: CheckpointRecord) -> None:
        """It comes after the copy, so that a checkpoint that can never fit costs no other."""
        if new.tenant == OPERATOR_TENANT:
            return
        allowed = self._settings.limits_of(new.tenant)
        owned = [record for record, _ in await self.owned_by(new.tenant)]
        stored = [*owned, *await self._kept_for_forks(new.tenant), new]
        count, size = len(owned) + 1, sum({r.id: r.size_bytes for r in stored}.values())
        for record in sorted(owned, key=lambda each: each.create_time):
            is_over = count > allowed.checkpoints or size > allowed.checkpoint_bytes
            if is_over and EVICTABLE_LABEL in record.labels:
                await asyncio.to_thread(self._store.delete, record.id)
                count, size = count - 1, size - record.size_bytes

    async def _copy(self, sandbox_id: str, source: Source, checkpoint_id: str, room: int) -> int:
        if not source.guest:
            return await self._driver.save_layer(sandbox_id, checkpoint_id, room)
        path, reserve = self._store.archive_path(checkpoint_id), self._settings.host_reserve_bytes
        return await save_archive(source.guest, path, room, reserve)

    async def _keep_sweeping(self) -> None:
        while True:
            await self._sweep()
            await asyncio.sleep(SWEEP_SECONDS)

    async def _sweep(self) -> None:
        try:
            for checkpoint_id in await asyncio.to_thread(self._store.list_unwanted):
                with suppress(BlockingIOError):
                    await self._remove_data(checkpoint_id)
        except (UnavailableError, OSError) as error:
            log.warning("checkpoints_not_swept", cause=str(error))

    async def _remove_data(self, checkpoint_id: str) -> bool:
        """False if a fork needs it. Raises BlockingIOError while somebody holds its lock."""
        if lock := await asyncio.to_thread(self._store.begin_removal, checkpoint_id):
            with lock:
                if not await self._driver.remove_layer(checkpoint_id):
                    return False
                await asyncio.to_thread(self._store.finish_removal, checkpoint_id)
        return True
