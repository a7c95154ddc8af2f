"""Shares the host among tenants: the number of sandboxes, and their disk and memory.

A guest stops its own writers, which is quicker than the service could, and is told what its
tenant stores elsewhere. For memory the service chooses a sandbox.
"""

import asyncio
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from sandbox_service import messages, metrics
from sandbox_service.drivers.base import Driver
from sandbox_service.guest.frames import ProtocolError
from sandbox_service.lifecycle.sandbox import LiveSandbox
from sandbox_service.settings import MIB, SandboxSettings
from sandbox_service.transport.channel import Reply
from workcell._server.auth import OPERATOR_TENANT
from workcell._server.fair_queue import FairQueue
from workcell.errors import WorkcellError

# One slot in this many is kept for tenants that have fewer sandboxes than a task with checks needs.
RESERVE_SHARE = 16
FEW_SANDBOXES = 2
POLL_SECONDS = 0.5
# An idle guest is told again once its tenant's other sandboxes have changed by this much.
NOTABLE_BYTES = MIB
DEFAULT_MEMORY_SHARE = 0.8


class Slots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._queue: FairQueue[asyncio.Event] = FairQueue()

    async def acquire(self, tenant: str) -> None:
        self._queue.add(tenant, granted := asyncio.Event())
        self._grant()
        try:
            await granted.wait()
        except asyncio.CancelledError:
            self._queue.discard(tenant, granted)
            if granted.is_set():
                self.release(tenant)
            raise

    def occupy(self, tenant: str) -> None:
        """For a sandbox that exists already, whether or not there is room."""
        self._queue.in_use[tenant] += 1

    def release(self, tenant: str) -> None:
        self._queue.release(tenant)
        self._grant()

    def _grant(self) -> None:
        while due := [head for head in self._queue.heads() if self._has_room(head[0])]:
            tenant, granted = due[0]
            self._queue.take(tenant, granted)
            granted.set()

    def _has_room(self, tenant: str) -> bool:
        held = self._queue.in_use
        may_use_reserve = tenant == OPERATOR_TENANT or held[tenant] < FEW_SANDBOXES
        return held.total() < self._count - (0 if may_use_reserve else self._count // RESERVE_SHARE)


@dataclass
class _Usage:
    tenant: str
    disk: int = 0
    memory: int = 0
    told_elsewhere: int = 0
    is_settled: bool = False
    poll: asyncio.Task[None] | None = None
    measurement: asyncio.Task[None] | None = None
    needs_measuring: bool = False


class Quotas:
    def __init__(self, driver: Driver, settings: SandboxSettings) -> None:
        self._driver = driver
        self._settings = settings
        self._total_memory = settings.total_memory_bytes or (
            DEFAULT_MEMORY_SHARE * driver.capabilities.memory_bytes
        )
        self._usage: dict[LiveSandbox, _Usage] = {}
        self._paused: dict[str, _Usage] = {}

    def check_room(self, tenant: str, needed_bytes: int = 0) -> None:
        allowed = self._settings.limits_of(tenant)
        room = allowed.sandbox_disk_bytes - needed_bytes
        if tenant != OPERATOR_TENANT and self._disk()[tenant] >= room:
            raise allowed.exceeded("sandbox_disk_bytes", "Delete a sandbox or its files")

    def disk_share(self, tenant: str, sandbox_id: str) -> messages.DiskShare | None:
        """What a guest that has just started needs to know of its tenant."""
        own = self._paused[sandbox_id].disk if sandbox_id in self._paused else 0
        return self._share(tenant, self._disk()[tenant] - own)

    def count_paused(self, sandbox_id: str, tenant: str, disk_bytes: int) -> None:
        self._paused[sandbox_id] = _Usage(tenant, disk_bytes)

    def forget_paused(self, sandbox_id: str) -> None:
        self._paused.pop(sandbox_id, None)

    def paused_count(self, tenant: str) -> int:
        return sum(usage.tenant == tenant for usage in self._paused.values())

    def watch(self, sandbox: LiveSandbox, tenant: str) -> None:
        if not sandbox.has_ended and sandbox.guest_version >= 1:  # Older ones report no usage.
            self._usage[sandbox] = _Usage(tenant)
            sandbox.on_end.append(partial(self._usage.pop, sandbox))

    async def keep_watching(self) -> None:
        """An idle sandbox's use can't change, so it is left alone."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            disk = self._disk()
            for sandbox, usage in self._usage.items():
                elsewhere = (
                    0 if usage.tenant == OPERATOR_TENANT else disk[usage.tenant] - usage.disk
                )
                has_changed = abs(elsewhere - usage.told_elsewhere) >= NOTABLE_BYTES
                if _is_done(usage.poll) and (
                    has_changed or sandbox.was_used or not usage.is_settled
                ):
                    sandbox.was_used = False
                    usage.poll = sandbox.spawn(self._poll(sandbox, usage, elsewhere))
                if _is_done(usage.measurement) and usage.needs_measuring:
                    usage.needs_measuring = False
                    usage.measurement = sandbox.spawn(self._measure(sandbox, usage))

    def _share(self, tenant: str, elsewhere: int) -> messages.DiskShare | None:
        quota = self._settings.limits_of(tenant).sandbox_disk_bytes
        return None if tenant == OPERATOR_TENANT else {"quota": quota, "elsewhere": elsewhere}

    def _disk(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        running = {sandbox.id: usage for sandbox, usage in self._usage.items()}
        for usage in (running | self._paused).values():
            totals[usage.tenant] += usage.disk
        return totals

    async def _poll(self, sandbox: LiveSandbox, usage: _Usage, others: int) -> None:
        usage.is_settled = False
        request = messages.PollUsage(op="usage", disk_share=self._share(usage.tenant, others))
        if report := await _ask(sandbox, request, messages.UsageReport):
            usage.told_elsewhere = others
            usage.disk, usage.memory = report["disk_bytes"], report["memory_bytes"]
            usage.is_settled = report["is_settled"]
            usage.needs_measuring |= report["needs_measuring"]
            await self._free_memory(usage.tenant)

    async def _measure(self, sandbox: LiveSandbox, usage: _Usage) -> None:
        if (size := await self._driver.measure_disk(sandbox.id)) is not None:
            await _ask(sandbox, {"op": "measured", "disk_bytes": size}, dict)
            usage.is_settled = False

    async def _free_memory(self, tenant: str) -> None:
        """Kills the commands of one sandbox: the largest, of the tenant that has too much."""
        totals: Counter[str] = Counter()
        for usage in self._usage.values():
            totals[usage.tenant] += usage.memory
        quota = self._settings.limits_of(tenant).sandbox_memory_bytes
        if tenant != OPERATOR_TENANT and totals[tenant] > quota:
            limit = "TENANT_SANDBOX_MEMORY_BYTES"
        elif len(totals) > 1 and totals.total() > self._total_memory:
            limit, tenant = "HOST_MEMORY_LOW", totals.most_common(1)[0][0]
        else:
            return
        own = (sandbox for sandbox, usage in self._usage.items() if usage.tenant == tenant)
        largest = max(own, key=lambda sandbox: self._usage[sandbox].memory)
        usage = self._usage[largest]
        usage.memory, usage.is_settled = 0, False
        metrics.note_limit_hit(largest.id, limit)
        await _ask(largest, {"op": "free_memory"}, dict)


def _is_done(task: asyncio.Task[None] | None) -> bool:
    return task is None or task.done()


async def _ask(sandbox: LiveSandbox, request: messages.Request, shape: type[Reply]) -> Reply | None:
    """None if the guest is away or broken, which its sandbox deals with."""
    with suppress(WorkcellError, ProtocolError), closing(sandbox.open(request)) as stream:
        return await stream.finish(shape)
    return None
