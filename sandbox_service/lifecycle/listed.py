"""One sandbox that a caller can name, through all of its pauses."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from sandbox_service import messages
from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import Driver, await_engine, until_engine_answers
from sandbox_service.guest.disk import TOO_DEEP_BYTES
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.checkpoints import Source
from sandbox_service.lifecycle.claims import SandboxClaim
from sandbox_service.lifecycle.launcher import Launcher, Lease
from sandbox_service.lifecycle.records import Pause, SandboxRecord, SandboxRecords
from sandbox_service.lifecycle.sandbox import (
    CHECKPOINTS_VERSION,
    LiveSandbox,
    SandboxEndedError,
    is_paused,
    not_found,
)
from sandbox_service.settings import SandboxSettings
from workcell._server.logs import log
from workcell.errors import FailedPreconditionError, WorkcellError
from workcell.sandbox import v1 as pb


@dataclass(frozen=True)
class Services:
    """What all of an instance's listed sandboxes share."""

    driver: Driver
    launcher: Launcher
    records: SandboxRecords
    settings: SandboxSettings
    tasks: BackgroundTasks


class ListedSandbox:
    """It runs while it has a lease. Its record has a `pause` while it has none."""

    def __init__(self, record: SandboxRecord, claim: SandboxClaim, services: Services) -> None:
        self.id = record.id
        self.record = record
        self.claim = claim
        self.on_deleted: list[Callable[[], object]] = []
        self.restart: asyncio.Task[None] | None = None  # Calls wait for it.
        self._services = services
        self._ended_by = "KILLED"
        self._lease: Lease | None = None
        self._is_deleted = False
        self._changing = asyncio.Lock()  # Held for a pause, a resumption or a checkpoint.
        self._stopping: asyncio.Task[None] | None = None  # Of its last container.

    @property
    def is_running(self) -> bool:
        return self._lease is not None

    @property
    def lease(self) -> Lease:
        if not self._lease:
            raise not_found(self.id) if self._is_deleted else is_paused(self.id)
        return self._lease

    @property
    def sandbox(self) -> LiveSandbox:
        return self.lease.sandbox

    @property
    def expire_time(self) -> float:
        return self.record.pause.expire_time if self.record.pause else self.sandbox.expire_time

    @property
    def has_expired(self) -> bool:
        """Only a paused one: a running one's guest sees to that."""
        is_idle = not (self._lease or self._changing.locked())
        return is_idle and self.expire_time <= time.time()

    def run(self, lease: Lease) -> None:
        if lease.sandbox.has_ended:
            raise is_paused(self.id)
        self._lease, self.record.pause, self._ended_by = lease, None, "KILLED"
        self._services.launcher.quotas.forget_paused(self.id)
        lease.sandbox.guards_files = False
        lease.sandbox.on_lost = self._lost
        lease.sandbox.on_end.append(partial(self._ended, lease.sandbox))

    def find_paused(self) -> None:
        """For one whose record says so as the service starts. A crash may have left it running."""
        assert self.record.pause
        self._set_paused(self.record.pause)
        stop = partial(self._services.driver.stop, self.id)
        self._stopping = self._services.tasks.spawn(until_engine_answers(stop))

    async def recover(self, ended: SandboxEndedError) -> bool:
        """For one that stopped with no service there, as in a reboot. False if it has gone."""
        if pause := await self._salvage(ended):
            self._set_paused(pause)
            self._services.records.save_soon(self.record)
        else:
            self._remove()
        return bool(pause)

    async def touch(self, epoch: int, keep_alive: float) -> None:
        if self._lease:
            sandbox = self.sandbox
            with _unless_paused():
                request = messages.Touch(op="touch", epoch=epoch, keep_alive=keep_alive)
                request["keeps_files"] = self.claim.spec.pause_on_expiry
                await sandbox.ask(request, dict)
                sandbox.keep_alive(keep_alive)
        if not self._lease:
            self._check_epoch(epoch)
        if keep_alive and not self._is_deleted:
            self.record.kept_until = max(self.record.kept_until, time.time() + keep_alive)
            if pause := self.record.pause:
                pause.expire_time = max(pause.expire_time, self.record.kept_until)
            self._services.records.save_soon(self.record)

    async def pause(self, epoch: int) -> None:
        async with self._changing:
            halted = None
            if self._lease:
                sandbox = self.sandbox
                sandbox.require_version(CHECKPOINTS_VERSION, "pauses")
                with _unless_paused():
                    halted = await sandbox.ask({"op": "halt", "epoch": epoch}, messages.Halted)
                    self._stop(sandbox, self._new_pause(halted["disk_bytes"], halted["epoch"]))
            pause = self._check_epoch(epoch)
            self.record.pause = self._new_pause(pause.disk_bytes, pause.epoch)
            await self._services.records.save(self.record)
            await self._await_stop()
            if halted and halted.get("needs_measuring"):
                size = max(pause.disk_bytes, await self._measure_stopped() or 0)
                self._set_paused(self._new_pause(size, self._check_epoch(0).epoch))
                await self._services.records.save(self.record)

    async def resume(self, epoch: int) -> None:
        async with self._changing:
            await self.touch(epoch, 0)  # It may turn out to have stopped.
            if pause := self.record.pause:
                await self._take_over(await self._start_again(is_listed=True))
                await self.touch(pause.epoch, max(0, self.record.kept_until - time.time()))

    async def delete(self, epoch: int) -> asyncio.Task[None]:
        """The task ends when its files have gone."""
        # A running one doesn't wait for a checkpoint, which then fails.
        async with nullcontext() if self._lease else self._changing:
            if epoch:
                await self.touch(epoch, 0)
            if self._lease:
                return self.sandbox.end()
            self._check_epoch(epoch)
            return self._remove()

    @asynccontextmanager
    async def held_still(self, request: pb.CreateCheckpointRequest) -> AsyncIterator[Source]:
        """Surrounds the making of a checkpoint."""
        spec, image = self.claim.spec, self.record.image
        is_layered = await self._services.driver.can_save_layer(spec)
        async with self._changing:
            if self._lease:
                sandbox = self.sandbox
                async with sandbox.frozen(request.epoch) as count:
                    if count and request.require_no_processes:
                        raise FailedPreconditionError(
                            "PROCESSES_RUNNING",
                            f"The sandbox's commands have left {count} of their processes "
                            "running. End them, or leave out require_no_processes.",
                        )
                    yield Source(spec, image, count, None if is_layered else sandbox)
                return
            self._check_epoch(request.epoch)
            await self._await_stop()
            if is_layered:
                yield Source(spec, image, 0, None)
                return
            sandbox = (await self._start_again(is_listed=False)).sandbox
            try:
                yield Source(spec, image, 0, sandbox)
            finally:
                self._stopping = sandbox.end()

    async def _start_again(self, *, is_listed: bool) -> Lease:
        specs.check_privileges(self.claim.spec, self._services.settings)
        await self._await_stop()
        launcher = self._services.launcher
        return await launcher.resume(self.record, self.claim, self._ended_by, is_listed=is_listed)

    async def _take_over(self, lease: Lease) -> None:
        """The record changes first. A service that found it paused would stop the container."""
        try:
            await self._services.records.save(self.record.model_copy(update={"pause": None}))
            self.run(lease)
        except BaseException:
            self._stopping = lease.sandbox.end()
            self._services.records.save_soon(self.record)
            raise

    async def _lost(self, ended: SandboxEndedError) -> None:
        sandbox, driver = self.sandbox, self._services.driver
        # Whoever kills a container on purpose means to be rid of it.
        if ended.may_be_killed and await sandbox.insist(partial(driver.was_killed, self.id)):
            return
        if pause := await sandbox.insist(partial(self._salvage, ended)):
            self._stop(sandbox, pause)
            self._services.records.save_soon(self.record)
            if ended.is_out_of_memory:
                self._ended_by = "OUT_OF_MEMORY"
                self.restart = self._services.tasks.spawn(self._restart())

    async def _restart(self) -> None:
        """A limit must cost a sandbox only its processes. If this fails, it stays paused."""
        try:
            await self.resume(0)
            log.info("sandbox_restarted", sandbox_id=self.id)
        except WorkcellError as error:
            log.warning("sandbox_not_restarted", sandbox_id=self.id, cause=error.message)
        finally:
            self.restart = None

    async def _salvage(self, ended: SandboxEndedError) -> Pause | None:
        """None if its files have gone, or are not to be kept."""
        spec, driver = self.claim.spec, self._services.driver
        if ended.is_forfeit or (ended.has_expired and not spec.pause_on_expiry):
            return None
        await driver.stop(self.id)
        if (size := await self._measure_stopped()) is None:
            return None
        pause = self._new_pause(size, 0)
        if not spec.pause_on_expiry:  # Its owner may count on it to go by itself.
            idle_until = time.time() + specs.seconds(spec.ttl)
            pause.expire_time = max(idle_until, self.record.kept_until)
        log.info("sandbox_paused", sandbox_id=self.id, cause=str(ended))
        return pause

    async def _measure_stopped(self) -> int | None:
        """What is too deep to measure fills this sandbox, and not its tenant's whole quota."""
        size = await self._services.driver.measure_stopped(self.id)
        return self.claim.spec.limits.disk_bytes if size and size >= TOO_DEEP_BYTES else size

    def _new_pause(self, disk_bytes: int, epoch: int) -> Pause:
        until = time.time() + self._services.settings.paused_ttl_seconds
        expire_time = max(until, self.record.kept_until)
        return Pause(expire_time=expire_time, disk_bytes=disk_bytes, epoch=epoch)

    def _stop(self, sandbox: LiveSandbox, pause: Pause) -> None:
        if not sandbox.has_ended:
            self._set_paused(pause)
            sandbox.guards_files = True
            self._stopping = sandbox.end()

    def _set_paused(self, pause: Pause) -> None:
        self._lease, self.record.pause = None, pause
        self._services.launcher.quotas.count_paused(self.id, self.claim.tenant, pause.disk_bytes)

    def _check_epoch(self, epoch: int) -> Pause:
        """What the guest does while there is one."""
        pause = self.record.pause
        if self._is_deleted or not pause:
            raise not_found(self.id)
        if 0 < epoch < pause.epoch:
            message = f"Epoch {epoch} is stale: this sandbox now belongs to epoch {pause.epoch}."
            raise FailedPreconditionError("STALE_EPOCH", message)
        if epoch > pause.epoch:
            pause.epoch = epoch
            self._services.records.save_soon(self.record)
        return pause

    async def _await_stop(self) -> None:
        if self._stopping:
            await await_engine(self._stopping)

    def _ended(self, sandbox: LiveSandbox) -> None:
        if not sandbox.guards_files:
            self._forget()

    def _remove(self) -> asyncio.Task[None]:
        self._forget()
        remove = partial(self._services.driver.remove, self.id)
        return self._services.tasks.spawn(until_engine_answers(remove))

    def _forget(self) -> None:
        self._lease, self._is_deleted = None, True
        self._services.launcher.quotas.forget_paused(self.id)
        self._services.records.remove_soon(self.id)
        for callback in self.on_deleted:
            callback()


@contextmanager
def _unless_paused() -> Iterator[None]:
    """For a call that has an answer for a paused sandbox too, as this may become meanwhile."""
    try:
        yield
    except FailedPreconditionError as error:
        if error.reason != "SANDBOX_PAUSED":
            raise
