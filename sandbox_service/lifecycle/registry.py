"""Every sandbox of this instance: made, claimed, found, adopted and counted."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from google.protobuf import json_format

from sandbox_service import messages, metrics
from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import Driver, ImageInfo
from sandbox_service.egress.gate import Gate
from sandbox_service.instance import Instance
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.claims import SandboxClaim
from sandbox_service.lifecycle.installer import Builder, Installer
from sandbox_service.lifecycle.pool import Pool
from sandbox_service.lifecycle.proxy import Proxy
from sandbox_service.lifecycle.quotas import Quotas, Slots
from sandbox_service.lifecycle.sandbox import LiveSandbox, SandboxEndedError, not_found
from sandbox_service.settings import SandboxSettings
from sandbox_service.transport.channel import interrupted
from workcell import errors
from workcell._server.auth import OPERATOR_TENANT, Caller
from workcell._server.logs import log
from workcell.errors import NotFoundError, ResourceExhaustedError, WorkcellError
from workcell.sandbox import v1 as pb

DEFAULT_POOL_SIZE = 2
ADOPTION_WAIT_SECONDS = 10
# How long a throwaway sandbox outlives a service that is killed and never comes back.
THROWAWAY_TTL_SECONDS = 60


@dataclass(frozen=True)
class Lease:
    """A sandbox that a caller has claimed."""

    sandbox: LiveSandbox
    claim: SandboxClaim
    proxy: Proxy


RunCommand = Callable[[Lease, pb.ExecRequest], AsyncGenerator[pb.ExecResponse, None]]


class SandboxRegistry:
    def __init__(
        self,
        driver: Driver,
        instance: Instance,
        gate: Gate,
        settings: SandboxSettings,
        run_command: RunCommand,
    ) -> None:
        self._driver = driver
        self._instance = instance
        self._gate = gate
        self._settings = settings
        self._tasks = BackgroundTasks()
        self._slots = Slots(settings.max_sandboxes)
        self._quotas = Quotas(driver, settings)
        self._run_command = run_command
        self._installer = Installer(driver, settings, self._tasks, self._start_builder)
        self._live: set[LiveSandbox] = set()
        self._leases: dict[str, Lease] = {}
        self._requests: dict[tuple[str, str], asyncio.Future[Lease]] = {}
        self._adoptions: dict[str, asyncio.Task[None]] = {}
        self._is_stopping = False
        self._counts: Counter[str] = Counter()
        self.pools = _pools(settings, instance)
        metrics.SANDBOXES.set_function(lambda: sum(self._counts.copy().values()))
        metrics.POOL_READY.set_function(lambda: sum(len(pool.ready) for pool in self.pools))

    async def start(self) -> None:
        """Returns at once: a call waits only for the adoptions that it depends on."""
        await self._driver.open()
        for sandbox_id in await self._driver.list_running():
            self._adoptions[sandbox_id] = self._tasks.spawn(self._adopt(sandbox_id))
        self._tasks.spawn(self._quotas.keep_watching())
        for pool in self.pools:
            self._tasks.spawn(pool.keep_full(self._start_for_pool))

    def interrupt(self) -> None:
        self._is_stopping = True
        for sandbox in self._live:
            sandbox.interrupt()

    async def close(self) -> None:
        """Leaves the claimed sandboxes for the next start, unless there will be none."""
        kept = set() if self._instance.is_ephemeral else {*self._leases, *self._adoptions}
        await self._tasks.cancel()
        with suppress(WorkcellError):
            await self._driver.close(kept)

    async def create(self, asked: pb.SandboxSpec, request_id: str, caller: Caller) -> Lease:
        claim = SandboxClaim(caller.tenant, request_id, await self._complete(asked, caller))
        if not request_id:
            return await self._lease(claim, is_listed=True)
        await self._await_adoptions()
        key = (caller.tenant, request_id)
        if key not in self._requests:
            # A task, so that it goes on for the repeat if this caller hangs up.
            self._requests[key] = self._tasks.spawn(self._lease_once(claim))
        lease = await asyncio.shield(self._requests[key])
        if lease.claim != claim:
            raise errors.AlreadyExistsError(
                "REQUEST_ID_IN_USE", "This request_id was used with another spec. Choose a new one."
            )
        return lease

    async def create_throwaway(self, asked: pb.SandboxSpec, caller: Caller) -> Lease:
        """No other call can name it, and no later service adopts it."""
        claim = SandboxClaim(caller.tenant, "", await self._complete(asked, caller))
        return await self._lease(claim, is_listed=False)

    async def find(self, sandbox_id: str, caller: Caller | None) -> Lease:
        """With no caller it finds any tenant's, for one who has shown a signed name of it."""
        if adoption := self._adoptions.get(sandbox_id):
            await asyncio.wait([adoption], timeout=ADOPTION_WAIT_SECONDS)
        if self._is_stopping or sandbox_id in self._adoptions:
            raise interrupted()
        lease = self._leases.get(sandbox_id)
        if not lease or (caller and lease.claim.tenant != caller.tenant):
            raise not_found(sandbox_id)
        return lease

    async def get(self, sandbox_id: str, caller: Caller) -> LiveSandbox:
        return (await self.find(sandbox_id, caller)).sandbox

    async def owned_by(self, caller: Caller) -> list[Lease]:
        await self._await_adoptions()
        leases = (lease for _, lease in sorted(self._leases.items()))
        return [lease for lease in leases if lease.claim.tenant == caller.tenant]

    async def _await_adoptions(self) -> None:
        """Any of them may turn out to be the caller's. A stuck guest delays nobody for long."""
        if self._adoptions:
            await asyncio.wait(self._adoptions.values(), timeout=ADOPTION_WAIT_SECONDS)

    async def _complete(self, asked: pb.SandboxSpec, caller: Caller) -> pb.SandboxSpec:
        spec = specs.complete(asked, self._settings)
        if not spec.image:
            spec.image = await self._driver.default_image()
        elif not self._driver.is_default_image(spec.image):
            specs.check_image(spec, caller, self._settings)
        return spec

    async def _lease_once(self, claim: SandboxClaim) -> Lease:
        try:
            return await self._lease(claim, is_listed=True)
        except BaseException:
            del self._requests[claim.tenant, claim.request_id]
            raise

    async def _lease(self, claim: SandboxClaim, *, is_listed: bool) -> Lease:
        image = await self._installer.image_for(claim.spec, claim.tenant)
        return await self._lease_on(image, claim, is_listed=is_listed, pools=self.pools)

    async def _start_builder(self, claim: SandboxClaim, image: ImageInfo) -> Builder:
        lease = await self._lease_on(image, claim, is_listed=False, pools=[])
        return Builder(lease.sandbox, partial(self._run_command, lease))

    async def _lease_on(
        self, image: ImageInfo, claim: SandboxClaim, *, is_listed: bool, pools: list[Pool]
    ) -> Lease:
        spec = claim.spec
        await self._take_slot(claim.tenant)
        pooled = next(filter(None, (pool.take(spec, image) for pool in pools)), None)
        sandbox = pooled or self._new_sandbox(secrets.token_hex(12))
        sandbox.on_removed.append(partial(self._slots.release, claim.tenant))
        sandbox.on_end.append(partial(self._uncount, claim.tenant))
        metrics.POOL_CLAIMS.labels("hit" if pooled else "miss").inc()
        try:
            if self._is_stopping:
                raise interrupted()
            if not pooled:
                await sandbox.start(image, spec, self._settings.host_reserve_bytes)
            await self._claim(sandbox, claim, is_listed)
        except BaseException as error:
            sandbox.end()
            if pooled and isinstance(error, NotFoundError):  # It died while it waited.
                return await self._lease(claim, is_listed=is_listed)
            raise
        lease = self._make_lease(sandbox, claim)
        if is_listed:
            self._register(lease)
        return lease

    async def _take_slot(self, tenant: str) -> None:
        allowed = self._settings.limits_of(tenant)
        if tenant != OPERATOR_TENANT and self._counts[tenant] >= allowed.sandboxes:
            raise allowed.exceeded("sandboxes", "Delete one")
        self._quotas.check_room(tenant)
        self._counts[tenant] += 1  # before the wait, or many calls at once would all pass
        try:
            async with asyncio.timeout(self._settings.sandbox_wait_seconds):
                await self._slots.acquire(tenant)
        except BaseException as error:
            self._uncount(tenant)
            if not isinstance(error, TimeoutError):
                raise
            raise _exhausted(
                "TOO_MANY_SANDBOXES",
                f"All {self._settings.max_sandboxes} sandboxes are in use or reserved. Try again, "
                "delete one, or have the operator raise WORKCELL_MAX_SANDBOXES.",
            ) from None

    def _uncount(self, tenant: str) -> None:
        self._counts -= Counter([tenant])

    async def _claim(self, sandbox: LiveSandbox, claim: SandboxClaim, is_listed: bool) -> None:
        ttl = specs.seconds(claim.spec.ttl) if is_listed else THROWAWAY_TTL_SECONDS
        record = claim.seal(sandbox.id, self._instance) if is_listed else ""
        env = dict(claim.spec.env)
        share = self._quotas.disk_share(claim.tenant)
        request = messages.Claim(op="claim", record=record, ttl=ttl, env=env, disk_share=share)
        if not (await sandbox.ask(request, messages.Claimed))["has_room"]:
            raise _exhausted(
                "HOST_DISK_LOW",
                "The host's disk is down to its reserve, or this tenant has its share. Free "
                "some space, or have the operator lower WORKCELL_HOST_RESERVE_BYTES.",
            )
        sandbox.set_expiry(ttl, ttl)

    def _make_lease(self, sandbox: LiveSandbox, claim: SandboxClaim) -> Lease:
        spec = claim.spec
        access = self._gate.access(
            spec.allowed_hosts,
            spec.limits.network_bytes_per_second,
            spec.credentials,
            is_operators=claim.tenant == OPERATOR_TENANT,
        )
        self._quotas.watch(sandbox, claim.tenant)
        return Lease(sandbox, claim, Proxy(sandbox, self._gate, access))

    def _register(self, lease: Lease) -> None:
        sandbox, claim = lease.sandbox, lease.claim
        if sandbox.has_ended:
            raise not_found(sandbox.id, "stopped as it started")
        self._leases[sandbox.id] = lease
        sandbox.on_end.append(partial(self._leases.pop, sandbox.id))
        if claim.request_id:
            key = (claim.tenant, claim.request_id)
            self._requests[key] = asyncio.get_running_loop().create_future()
            self._requests[key].set_result(lease)
            sandbox.on_end.append(partial(self._requests.pop, key, None))

    def _new_sandbox(self, sandbox_id: str) -> LiveSandbox:
        sandbox = LiveSandbox(sandbox_id, self._driver, self._tasks)
        self._live.add(sandbox)
        sandbox.on_end.append(partial(self._live.remove, sandbox))
        return sandbox

    async def _start_for_pool(self, spec: pb.SandboxSpec) -> LiveSandbox:
        spec.image = spec.image or await self._driver.default_image()
        image = await self._installer.image_for(spec, OPERATOR_TENANT)
        sandbox = self._new_sandbox(secrets.token_hex(12))
        await sandbox.start(image, spec, self._settings.host_reserve_bytes)
        return sandbox

    async def _adopt(self, sandbox_id: str) -> None:
        sandbox = self._new_sandbox(sandbox_id)
        try:
            found = await sandbox.adopt()
            claim = SandboxClaim.unseal(found["record"], sandbox_id, self._instance)
            if not claim or not found["seconds_left"] > 0:
                raise SandboxEndedError("was never claimed")
            most = self._settings.max_ttl_seconds
            sandbox.set_expiry(specs.seconds(claim.spec.ttl), min(found["seconds_left"], most))
            sandbox.expect_busy(self._settings.max_timeout_seconds * found["is_busy"])
            lease = self._make_lease(sandbox, claim)
            self._register(lease)
            self._counts[claim.tenant] += 1
            sandbox.on_end.append(partial(self._uncount, claim.tenant))
            self._slots.occupy(claim.tenant)
            sandbox.on_removed.append(partial(self._slots.release, claim.tenant))
            if claim.spec.allowed_hosts:
                lease.proxy.open()
            log.info("sandbox_adopted", sandbox_id=sandbox_id, tenant=claim.tenant)
        except (SandboxEndedError, WorkcellError) as error:
            if self._is_stopping:
                return
            log.info("sandbox_not_adopted", sandbox_id=sandbox_id, cause=str(error))
            sandbox.end()
        del self._adoptions[sandbox_id]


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
        raise errors.ConfigurationError(message) from None


def _exhausted(reason: str, message: str) -> ResourceExhaustedError:
    metrics.note_limit_hit("", reason)
    return ResourceExhaustedError(reason, message)
