"""Gives claims their running sandboxes: from a pool, newly started, resumed or adopted."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from google.protobuf import json_format

from sandbox_service import messages, metrics
from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import Driver, ImageInfo
from sandbox_service.egress.gate import Gate
from sandbox_service.instance import Instance
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.archives import restore_archive
from sandbox_service.lifecycle.checkpoint_store import CheckpointRecord
from sandbox_service.lifecycle.claims import SandboxClaim
from sandbox_service.lifecycle.installer import Builder, Installer
from sandbox_service.lifecycle.meter import Meter
from sandbox_service.lifecycle.pool import Pool
from sandbox_service.lifecycle.proxy import Proxy
from sandbox_service.lifecycle.quotas import Quotas, Slots
from sandbox_service.lifecycle.records import PinnedImage, SandboxRecord
from sandbox_service.lifecycle.sandbox import LiveSandbox, SandboxEndedError, StartingFiles
from sandbox_service.settings import SandboxSettings
from sandbox_service.transport.channel import interrupted
from workcell._server.auth import OPERATOR_TENANT
from workcell.errors import ConfigurationError, NotFoundError, ResourceExhaustedError, WorkcellError
from workcell.sandbox import v1 as pb

DEFAULT_POOL_SIZE = 2
# How long a throwaway sandbox outlives a service that is killed and never comes back.
THROWAWAY_TTL_SECONDS = 60


@dataclass(frozen=True)
class Lease:
    """A running sandbox that a caller has claimed."""

    sandbox: LiveSandbox
    claim: SandboxClaim
    proxy: Proxy


RunCommand = Callable[[Lease, pb.ExecRequest], AsyncGenerator[pb.ExecResponse, None]]


class Launcher:
    """A sandbox that is not `is_listed` is a throwaway, which no later service adopts."""

    def __init__(
        self,
        driver: Driver,
        instance: Instance,
        gate: Gate,
        settings: SandboxSettings,
        run_command: RunCommand,
        tasks: BackgroundTasks,
    ) -> None:
        self.is_stopping = False
        self.quotas = Quotas(driver, settings)
        self.meter = Meter(instance.folder / "meter.sqlite")
        self.pools = _pools(settings, instance)
        self._driver = driver
        self._instance = instance
        self._gate = gate
        self._settings = settings
        self._run_command = run_command
        self._tasks = tasks
        self._slots = Slots(settings.max_sandboxes)
        self._installer = Installer(driver, settings, tasks, self._start_builder)
        self._live: set[LiveSandbox] = set()
        self._counts: Counter[str] = Counter()
        metrics.SANDBOXES.set_function(lambda: sum(self._counts.copy().values()))
        metrics.MAX_SANDBOXES.set(settings.max_sandboxes)
        metrics.POOL_READY.set_function(lambda: sum(len(pool.ready) for pool in self.pools))

    def start(self) -> None:
        self._tasks.spawn(self.quotas.keep_watching())
        self._tasks.spawn(self.meter.keep_saving())
        for pool in self.pools:
            self._tasks.spawn(pool.keep_full(self._start_for_pool))

    def interrupt(self) -> None:
        self.is_stopping = True
        for sandbox in self._live:
            sandbox.interrupt()

    async def launch(self, claim: SandboxClaim, *, is_listed: bool) -> Lease:
        self.quotas.check_room(claim.tenant)
        image = await self._installer.image_for(claim.spec, claim.tenant)
        await self._take_slot(claim.tenant)
        pooled = next(filter(None, (pool.take(claim.spec, image) for pool in self.pools)), None)
        metrics.POOL_CLAIMS.labels("hit" if pooled else "miss").inc()
        try:
            return await self._lease(pooled or self._new_sandbox(), image, claim, is_listed)
        except NotFoundError:
            if not pooled:
                raise
        return await self.launch(claim, is_listed=is_listed)  # It died while it waited.

    async def fork(
        self, claim: SandboxClaim, checkpoint: CheckpointRecord, archive: Path, *, is_listed: bool
    ) -> Lease:
        self.quotas.check_room(claim.tenant, checkpoint.size_bytes)
        image = await self._image_of(checkpoint.image, claim)
        await self._take_slot(claim.tenant)
        if checkpoint.is_layer:
            files = StartingFiles(layer=checkpoint.id, used_bytes=checkpoint.size_bytes)
        else:
            files = StartingFiles(restore=partial(restore_archive, path=archive))
        return await self._lease(self._new_sandbox(), image, claim, is_listed, files)

    async def resume(
        self, record: SandboxRecord, claim: SandboxClaim, ended_by: str, *, is_listed: bool
    ) -> Lease:
        """If it fails, the files are as they were, and the container has gone or is going."""
        image = await self._image_of(record.image, claim)
        await self._take_slot(claim.tenant)
        sandbox = self._new_sandbox(record.id)
        sandbox.guards_files = True
        assert record.pause
        files = StartingFiles(
            own_since=record.guest_start_time, used_bytes=record.pause.disk_bytes, ended_by=ended_by
        )
        try:
            return await self._lease(sandbox, image, claim, is_listed, files)
        except BaseException:
            await asyncio.wait([sandbox.end()])
            raise

    def attach(self, sandbox_id: str) -> LiveSandbox:
        """For one that an earlier service started."""
        return self._new_sandbox(sandbox_id)

    async def adopt(self, sandbox: LiveSandbox) -> Lease:
        """Raises SandboxEndedError if it has stopped or expired, or was never claimed."""
        found = await sandbox.adopt()
        claim = SandboxClaim.unseal(found["record"], sandbox.id, self._instance)
        if not claim:
            raise SandboxEndedError("was never claimed")
        if not found["seconds_left"] > 0:
            raise SandboxEndedError("has expired", has_expired=True)
        most = self._settings.max_ttl_seconds
        sandbox.set_expiry(specs.seconds(claim.spec.ttl), min(found["seconds_left"], most))
        sandbox.expect_busy(self._settings.max_timeout_seconds * found["is_busy"])
        self._counts[claim.tenant] += 1
        self._slots.occupy(claim.tenant)
        self._release_with(sandbox, claim.tenant)
        lease = self._make_lease(sandbox, claim, is_adopted=True)
        if claim.spec.allowed_hosts:
            lease.proxy.open()
        return lease

    async def _image_of(self, pinned: PinnedImage | None, claim: SandboxClaim) -> ImageInfo:
        """The same one if the driver still has it. Else it is found or built again by its name."""
        if pinned and await self._driver.has_image(pinned.info):
            return pinned.info
        spec = specs.inheritable(claim.spec)
        if pinned and pinned.is_default:
            spec.image = await self._driver.default_image()
        return await self._installer.image_for(spec, claim.tenant)

    async def _start_builder(self, claim: SandboxClaim, image: ImageInfo) -> Builder:
        await self._take_slot(claim.tenant)
        lease = await self._lease(self._new_sandbox(), image, claim, False)
        return Builder(lease.sandbox, partial(self._run_command, lease))

    async def _lease(
        self,
        sandbox: LiveSandbox,
        image: ImageInfo,
        claim: SandboxClaim,
        is_listed: bool,
        files: StartingFiles | None = None,
    ) -> Lease:
        """The caller has taken a slot, which is the sandbox's from here on."""
        self._release_with(sandbox, claim.tenant)
        try:
            if self.is_stopping:
                raise interrupted()
            if not sandbox.image:
                await sandbox.start(image, claim.spec, self._settings.host_reserve_bytes, files)
            await self._claim(sandbox, claim, is_listed)
        except BaseException:
            sandbox.end()
            raise
        return self._make_lease(sandbox, claim)

    async def _take_slot(self, tenant: str) -> None:
        allowed = self._settings.limits_of(tenant)
        if tenant != OPERATOR_TENANT and self._counts[tenant] >= allowed.sandboxes:
            raise allowed.exceeded("sandboxes", "Delete or pause one")
        self._counts[tenant] += 1  # before the wait, or many calls at once would all pass
        try:
            async with asyncio.timeout(self._settings.sandbox_wait_seconds):
                await self._slots.acquire(tenant)
        except BaseException as error:
            self._uncount(tenant)
            if not isinstance(error, TimeoutError):
                raise
            metrics.note_limit_hit("", "TOO_MANY_SANDBOXES")
            raise ResourceExhaustedError(
                "TOO_MANY_SANDBOXES",
                f"All {self._settings.max_sandboxes} sandboxes are in use or reserved. Try again, "
                "delete one, or have the operator raise WORKCELL_MAX_SANDBOXES.",
            ) from None

    def _release_with(self, sandbox: LiveSandbox, tenant: str) -> None:
        sandbox.on_end.append(partial(self._uncount, tenant))
        sandbox.on_removed.append(partial(self._slots.release, tenant))

    def _uncount(self, tenant: str) -> None:
        self._counts -= Counter([tenant])

    async def _claim(self, sandbox: LiveSandbox, claim: SandboxClaim, is_listed: bool) -> None:
        ttl = specs.seconds(claim.spec.ttl) if is_listed else THROWAWAY_TTL_SECONDS
        request = messages.Claim(
            op="claim",
            record=claim.seal(sandbox.id, self._instance) if is_listed else "",
            ttl=ttl,
            env=dict(claim.spec.env),
            disk_share=self.quotas.disk_share(claim.tenant, sandbox.id),
            keeps_files=sandbox.guards_files or (is_listed and claim.spec.pause_on_expiry),
        )
        has_room = (await sandbox.ask(request, messages.Claimed))["has_room"]
        if not (has_room or sandbox.guards_files):  # One that is resumed may have come to tidy up.
            raise metrics.host_disk_low()
        sandbox.set_expiry(ttl, ttl)

    def _make_lease(
        self, sandbox: LiveSandbox, claim: SandboxClaim, *, is_adopted: bool = False
    ) -> Lease:
        spec = claim.spec
        access = self._gate.access(
            spec.allowed_hosts,
            spec.limits.network_bytes_per_second,
            spec.credentials,
            is_operators=claim.tenant == OPERATOR_TENANT,
        )
        self.quotas.watch(sandbox, claim.tenant)
        if not sandbox.has_ended:
            self.meter.start(sandbox.id, claim.tenant, is_adopted=is_adopted)
            sandbox.on_end.append(partial(self.meter.stop, sandbox.id))
        return Lease(sandbox, claim, Proxy(sandbox, self._gate, access))

    def _new_sandbox(self, sandbox_id: str = "") -> LiveSandbox:
        sandbox_id = sandbox_id or secrets.token_hex(12)
        sandbox = LiveSandbox(sandbox_id, self._driver, self._tasks, self._settings.runtime)
        self._live.add(sandbox)
        sandbox.on_end.append(partial(self._live.remove, sandbox))
        return sandbox

    async def _start_for_pool(self, spec: pb.SandboxSpec) -> LiveSandbox:
        spec.image = spec.image or await self._driver.default_image()
        image = await self._installer.image_for(spec, OPERATOR_TENANT)
        sandbox = self._new_sandbox()
        await sandbox.start(image, spec, self._settings.host_reserve_bytes)
        return sandbox


def _pools(settings: SandboxSettings, instance: Instance) -> list[Pool]:
    size = settings.pool_size
    if size is None:
        size = 0 if instance.is_ephemeral else DEFAULT_POOL_SIZE
    try:
        listed = [
            json_format.ParseDict(each, pb.SandboxSpec()) for each in settings.pool_specs or []
        ]
        return [Pool(specs.complete(spec, settings), size) for spec in [pb.SandboxSpec(), *listed]]
    except (json_format.ParseError, WorkcellError) as error:
        message = f"WORKCELL_POOL_SPECS or a ceiling is not valid: {str(error).splitlines()[0]}"
        raise ConfigurationError(message) from None
