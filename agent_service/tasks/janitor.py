"""Deletes what is due: released sandboxes, and what the operator's retention lets go."""

import asyncio
import time
from contextlib import suppress

import structlog

from agent_service.sandboxes import Sandboxes, SandboxLostError
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.holdings import SandboxRef
from workcell.errors import WorkcellError
from workcell.sandbox import v1 as sandbox_pb

SWEEP_SECONDS = 5.0
DELETE_SECONDS = 30.0
MAX_DELETES_AT_ONCE = 4
AGE_SWEEP_SECONDS = 600.0
TASKS_A_SWEEP = 10_000
DAY_SECONDS = 24 * 3600

log = structlog.get_logger()


class Janitor:
    def __init__(self, store: Store, sandboxes: Sandboxes, settings: AgentSettings) -> None:
        self._store = store
        self._sandboxes = sandboxes
        self._settings = settings
        self._woken = asyncio.Event()
        self._short_of_room = False
        self._deleting = asyncio.Semaphore(MAX_DELETES_AT_ONCE)

    def wake(self) -> None:
        self._woken.set()

    def make_room(self) -> None:
        """Gives up the sandboxes that are kept for continuations, as a running task needs one."""
        self._short_of_room = True
        self.wake()

    async def run(self) -> None:
        next_age_sweep = 0.0
        while True:
            self._woken.clear()
            try:
                if time.monotonic() > next_age_sweep:
                    await self._delete_old()
                    next_age_sweep = time.monotonic() + AGE_SWEEP_SECONDS
                most_kept = 0 if self._short_of_room else self._settings.max_kept_sandboxes
                self._short_of_room = False
                due = await self._store.holdings.due(most_kept)
                await asyncio.gather(
                    *(self._delete(row.tenant, SandboxRef(row.id, row.address)) for row in due)
                )
            except Exception:
                log.exception("sweep_failed")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), SWEEP_SECONDS)

    async def _delete(self, tenant: str, ref: SandboxRef) -> None:
        sandbox = self._sandboxes.sandbox(tenant, ref)
        try:
            async with self._deleting, asyncio.timeout(DELETE_SECONDS):
                with suppress(SandboxLostError):
                    await sandbox.call("DeleteSandbox", sandbox_pb.DeleteSandboxRequest())
        except (WorkcellError, TimeoutError) as error:
            log.warning("sandbox_not_deleted_yet", sandbox_id=ref.id, error=repr(error))
        else:
            await self._store.holdings.forget(ref)

    async def _delete_old(self) -> None:
        store, now = self._store, time.time()
        await store.replies.delete_expired()
        await store.artifacts.delete_unused(now - DAY_SECONDS, complete=False)
        if days := self._settings.retention_days:
            cutoff = now - days * DAY_SECONDS
            for task in await store.tasks.finished_before(cutoff, TASKS_A_SWEEP):
                await store.tasks.delete(task.id)
            await store.artifacts.delete_unused(cutoff, complete=True)
