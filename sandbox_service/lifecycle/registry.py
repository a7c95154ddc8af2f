"""Every sandbox that a caller can name: made once, found, adopted after a restart, and expired."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from sandbox_service import metrics
from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import Driver, until_engine_answers
from sandbox_service.egress.gate import Gate
from sandbox_service.instance import Instance
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.checkpoint_store import CheckpointRecord
from sandbox_service.lifecycle.checkpoints import Checkpoints
from sandbox_service.lifecycle.claims import SandboxClaim
from sandbox_service.lifecycle.launcher import Launcher, Lease, RunCommand
from sandbox_service.lifecycle.listed import ListedSandbox, Services
from sandbox_service.lifecycle.records import PinnedImage, SandboxRecord, SandboxRecords
from sandbox_service.lifecycle.sandbox import LiveSandbox, SandboxEndedError, not_found
from sandbox_service.settings import SandboxSettings
from sandbox_service.transport.channel import interrupted
from workcell._server.auth import OPERATOR_TENANT, Caller
from workcell._server.logs import log
from workcell.errors import AlreadyExistsError, WorkcellError
from workcell.sandbox import v1 as pb

ADOPTION_WAIT_SECONDS = 10
EXPIRY_POLL_SECONDS = 1


class SandboxRegistry:
    def __init__(
        self,
        driver: Driver,
        instance: Instance,
        gate: Gate,
        settings: SandboxSettings,
        run_command: RunCommand,
    ) -> None:
        self.tasks = tasks = BackgroundTasks()
        self.checkpoints = Checkpoints(driver, instance, settings, tasks)
        self._driver = driver
        self._instance = instance
        self._settings = settings
        self._launcher = Launcher(driver, instance, gate, settings, run_command, tasks)
        self._records = SandboxRecords(instance)
        self._services = Services(driver, self._launcher, self._records, settings, tasks)
        self._listed: dict[str, ListedSandbox] = {}
        self._requests: dict[tuple[str, str], asyncio.Future[ListedSandbox]] = {}
        self._adoptions: dict[str, asyncio.Task[None]] = {}
        self._unreadable: set[str] = set()
        self.pools = self._launcher.pools
        self.meter = self._launcher.meter
        metrics.PAUSED.set_function(lambda: sum(not s.is_running for s in [*self._listed.values()]))

    async def start(self) -> None:
        """Returns at once: a call waits only for the adoptions that it depends on."""
        await self.meter.open()
        await self.checkpoints.open()
        await self._driver.open()
        records, self._unreadable = await self._records.load()
        by_id = {record.id: record for record in records}
        running = {*await self._driver.list_running()}
        for sandbox_id in (
            {*await self._driver.list_stored()} - running - {*by_id, *self._unreadable}
        ):
            self.tasks.spawn(until_engine_answers(partial(self._driver.remove, sandbox_id)))
        for sandbox_id in running | by_id.keys():
            if (record := by_id.get(sandbox_id)) and record.pause:
                self._list(self._open(record)).find_paused()
            else:
                self._adoptions[sandbox_id] = self.tasks.spawn(self._adopt(sandbox_id, record))
        self.tasks.spawn(self._keep_expiring())
        self._launcher.start()

    def interrupt(self) -> None:
        self._launcher.interrupt()

    async def close(self) -> None:
        """Leaves the listed sandboxes for the next start, unless there will be none."""
        await self.tasks.cancel()
        await self._records.flush()
        with suppress(WorkcellError):
            await self.meter.save()
        kept = {*self._listed, *self._adoptions, *self._unreadable}
        with suppress(WorkcellError):
            await self._driver.close(set() if self._instance.is_ephemeral else kept)
            await self.checkpoints.close()

    async def create(self, asked: pb.SandboxSpec, request_id: str, caller: Caller) -> ListedSandbox:
        if not request_id:
            return await self._create(asked, "", caller)
        await self.await_adoptions()
        key = (caller.tenant, request_id)
        if key not in self._requests:
            # A task, so that it goes on for the repeat if this caller hangs up.
            self._requests[key] = self.tasks.spawn(self._create_once(asked, request_id, caller))
            return await asyncio.shield(self._requests[key])
        listed = await asyncio.shield(self._requests[key])
        first = listed.claim.spec
        # The first stands in for its checkpoint, which may have gone since.
        repeat = specs.inherit(asked, first) if asked.checkpoint_id else asked
        if await self._complete(repeat) != first:
            raise AlreadyExistsError(
                "REQUEST_ID_IN_USE", "This request_id was used with another spec. Choose a new one."
            )
        return listed

    async def create_throwaway(self, asked: pb.SandboxSpec, caller: Caller) -> Lease:
        """No other call can name it, and no later service adopts it."""
        return (await self._launch(asked, "", caller, is_listed=False))[0]

    async def find_listed(self, sandbox_id: str, caller: Caller | None) -> ListedSandbox:
        """With no caller it finds any tenant's, for one who has shown a signed name of it."""
        if adoption := self._adoptions.get(sandbox_id):
            await asyncio.wait([adoption], timeout=ADOPTION_WAIT_SECONDS)
        if self._launcher.is_stopping or sandbox_id in self._adoptions:
            raise interrupted()
        listed = self._listed.get(sandbox_id)
        if not listed or (caller and listed.claim.tenant != caller.tenant):
            raise not_found(sandbox_id)
        if listed.restart:
            await asyncio.wait([listed.restart])
        return listed

    async def find(self, sandbox_id: str, caller: Caller | None) -> Lease:
        """Refuses a paused one."""
        return (await self.find_listed(sandbox_id, caller)).lease

    async def get(self, sandbox_id: str, caller: Caller) -> LiveSandbox:
        return (await self.find(sandbox_id, caller)).sandbox

    async def owned_by(self, tenant: str | None) -> list[ListedSandbox]:
        """With no tenant it gives everybody's."""
        await self.await_adoptions()
        in_order = (listed for _, listed in sorted(self._listed.items()))
        return [listed for listed in in_order if tenant in (None, listed.claim.tenant)]

    async def await_adoptions(self) -> None:
        """Any of them may turn out to be the caller's. A stuck guest delays nobody for long."""
        if self._adoptions:
            await asyncio.wait(self._adoptions.values(), timeout=ADOPTION_WAIT_SECONDS)

    async def _complete(self, asked: pb.SandboxSpec) -> pb.SandboxSpec:
        spec = specs.complete(asked, self._settings)
        spec.image = spec.image or await self._driver.default_image()
        return spec

    async def _create_once(
        self, asked: pb.SandboxSpec, request_id: str, caller: Caller
    ) -> ListedSandbox:
        try:
            return await self._create(asked, request_id, caller)
        except BaseException:
            self._requests.pop((caller.tenant, request_id), None)
            raise

    async def _create(
        self, asked: pb.SandboxSpec, request_id: str, caller: Caller
    ) -> ListedSandbox:
        allowed = self._settings.limits_of(caller.tenant)
        paused = self._launcher.quotas.paused_count(caller.tenant)
        if caller.tenant != OPERATOR_TENANT and paused >= max(allowed.paused_sandboxes, 1):
            raise allowed.exceeded("paused_sandboxes", "Delete some of them")
        lease, is_default = await self._launch(asked, request_id, caller, is_listed=True)
        assert lease.sandbox.image
        return self._list_new(lease, PinnedImage(info=lease.sandbox.image, is_default=is_default))

    async def _launch(
        self, asked: pb.SandboxSpec, request_id: str, caller: Caller, *, is_listed: bool
    ) -> tuple[Lease, bool]:
        """Also says whether its image is the default one, or was when its checkpoint was made."""
        checkpoint: CheckpointRecord | None = None
        if asked.checkpoint_id:
            checkpoint, _ = await self.checkpoints.find(asked.checkpoint_id, caller.tenant)
            specs.check_fit(asked, checkpoint.spec, checkpoint.size_bytes)
            asked = specs.inherit(asked, checkpoint.spec)
        claim = SandboxClaim(caller.tenant, request_id, await self._complete(asked))
        was_default = bool(checkpoint and checkpoint.image and checkpoint.image.is_default)
        if not (is_default := was_default or self._driver.is_default_image(claim.spec.image)):
            specs.check_image(claim.spec, caller, self._settings)
        if not checkpoint:
            return await self._launcher.launch(claim, is_listed=is_listed), is_default
        async with self.checkpoints.held(checkpoint) as archive:
            lease = await self._launcher.fork(claim, checkpoint, archive, is_listed=is_listed)
        return lease, is_default

    def _list_new(self, lease: Lease, image: PinnedImage | None) -> ListedSandbox:
        """Nobody waits for the record: until a reboot, the guest has what a restart needs."""
        sandbox = lease.sandbox
        if sandbox.has_ended:
            raise not_found(sandbox.id, "stopped as it started")
        record = SandboxRecord(
            id=sandbox.id,
            claim=lease.claim.seal(sandbox.id, self._instance),
            create_time=time.time(),
            image=image,
            guest_start_time=sandbox.start_time,
        )
        self._records.save_soon(record)
        listed = self._list(ListedSandbox(record, lease.claim, self._services))
        listed.run(lease)
        return listed

    def _open(self, record: SandboxRecord) -> ListedSandbox:
        claim = SandboxClaim.unseal(record.claim, record.id, self._instance)
        assert claim  # The same key has just opened the record.
        return ListedSandbox(record, claim, self._services)

    def _list(self, listed: ListedSandbox) -> ListedSandbox:
        self._listed[listed.id], claim = listed, listed.claim
        listed.on_deleted.append(partial(self._listed.pop, listed.id))
        if claim.request_id:
            key = (claim.tenant, claim.request_id)
            self._requests[key] = asyncio.get_running_loop().create_future()
            self._requests[key].set_result(listed)
            listed.on_deleted.append(partial(self._requests.pop, key, None))
        return listed

    async def _adopt(self, sandbox_id: str, record: SandboxRecord | None) -> None:
        sandbox = self._launcher.attach(sandbox_id)
        try:
            lease = await self._launcher.adopt(sandbox)
            if record:
                self._list(self._open(record)).run(lease)
            else:
                self._list_new(lease, None)
            log.info("sandbox_adopted", sandbox_id=sandbox_id, tenant=lease.claim.tenant)
        except (SandboxEndedError, WorkcellError) as error:
            if self._launcher.is_stopping:
                return
            log.info("sandbox_not_adopted", sandbox_id=sandbox_id, cause=str(error))
            sandbox.guards_files = bool(record) or sandbox_id in self._unreadable
            await sandbox.end()
            if record:
                ended = (
                    error if isinstance(error, SandboxEndedError) else SandboxEndedError("failed")
                )
                listed = self._open(record)
                if await until_engine_answers(partial(listed.recover, ended)):
                    self._list(listed)
        del self._adoptions[sandbox_id]

    async def _keep_expiring(self) -> None:
        while True:
            await asyncio.sleep(EXPIRY_POLL_SECONDS)
            for listed in [*self._listed.values()]:
                if listed.has_expired:
                    log.info("sandbox_ended", sandbox_id=listed.id, fate="has expired")
                    await listed.delete(0)
