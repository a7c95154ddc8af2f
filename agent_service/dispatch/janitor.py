"""Deletes what is due: released sandboxes, and what the operator's retention lets go."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.accounts import DAY_SECONDS
from agent_service.store.leases import SandboxRef
from agent_service.workspace.sandbox_connection import SandboxLostError, SidecarSilentError
from agent_service.workspace.sandbox_services import SandboxClients
from workcell._server.logs import log

SWEEP_SECONDS = 5.0
LEAVE_SECONDS = 2 * SWEEP_SECONDS
DELETE_SECONDS = 30.0
MAX_DELETES_AT_ONCE = 4
# A sidecar that is silent for this long is gone for good, and its guests expire by themselves.
FORGET_SIDECAR_SECONDS = 3600.0
# A sandbox is listed only once it has started, and its image may have to be pulled first.
FORGET_PENDING_SECONDS = 600.0
AGE_SWEEP_SECONDS = 600.0
SHRINK_SECONDS = 30.0
RETRY_SECONDS = 30.0
TASKS_A_PAGE = 1000

Sweep = Callable[[], Awaitable[None]]


class Janitor:
    def __init__(self, store: Store, sandboxes: SandboxClients, settings: AgentSettings) -> None:
        self._store = store
        self._sandboxes = sandboxes
        self._settings = settings
        self._started_at = time.time()
        self._woken = asyncio.Event()
        self._short_of_room = False
        self._clearing: dict[str, asyncio.Task[None]] = {}
        self._own_tasks: set[str] = set()
        self._left_until: dict[SandboxRef, float] = {}
        self._silent_since: dict[str, float] = {}
        self._missing_since: dict[SandboxRef, float] = {}

    def wake(self, task_id: str) -> None:
        """For a task that has released sandboxes."""
        self._own_tasks.add(task_id)
        self._woken.set()

    def make_room(self) -> None:
        self._short_of_room = True
        self._woken.set()

    async def run(self) -> None:
        """Each sweep has its own loop, so that one which fails or is slow holds up no other."""
        store = self._store
        async with asyncio.TaskGroup() as background:
            for name, sweep, seconds in (
                ("deleted_tasks", store.deletion.finish_deletions, SWEEP_SECONDS),
                ("deleted_artifacts", store.artifacts.finish_deletions, SWEEP_SECONDS),
                ("free_pages", store.database.shrink, SHRINK_SECONDS),
                ("cached_replies", store.replies.delete_expired, AGE_SWEEP_SECONDS),
                ("abandoned_uploads", self._delete_abandoned_uploads, AGE_SWEEP_SECONDS),
                ("old_tasks", self._delete_old_tasks, AGE_SWEEP_SECONDS),
                ("old_uploads", self._delete_old_uploads, AGE_SWEEP_SECONDS),
            ):
                background.create_task(_repeat(name, sweep, seconds))
            while True:
                self._woken.clear()
                await _attempt("sandboxes", partial(self._delete_sandboxes, background))
                with suppress(TimeoutError):
                    async with asyncio.timeout(SWEEP_SECONDS):
                        await self._woken.wait()

    async def _delete_sandboxes(self, background: asyncio.TaskGroup) -> None:
        """Other sandbox services are cleared in the background, as one may be dead.

        What other replicas have released there is left to them for a while, or each replica would
        ask for every deletion in the cluster.
        """
        own = self._sandboxes.own_address
        short_of_room, self._short_of_room = self._short_of_room, False
        own_tasks, self._own_tasks = self._own_tasks, set()
        most_kept = 0 if short_of_room else self._settings.max_kept_sandboxes
        due: defaultdict[str, dict[SandboxRef, str]] = defaultdict(dict)  # tenants, by address
        rows = await self._store.leases.due(own, most_kept)
        now, earlier, self._left_until = time.monotonic(), self._left_until, {}
        for row in rows:
            ref = SandboxRef(row.id, row.address)
            due[row.address][ref] = row.tenant
            at_once = short_of_room or row.task_id in own_tasks
            self._left_until[ref] = now if at_once else earlier.get(ref, now + LEAVE_SECONDS)
        ready = {ref.address for ref, until in self._left_until.items() if until <= now}
        refs = self._left_until.keys()
        self._clearing = {at: work for at, work in self._clearing.items() if not work.done()}
        self._silent_since = {at: since for at, since in self._silent_since.items() if at in due}
        self._missing_since = {r: t for r, t in self._missing_since.items() if r in refs}
        for address in ready - {own, *self._clearing}:
            self._clearing[address] = background.create_task(self._clear(due[address]))
        await self._clear(due[own])

    async def _clear(self, due: dict[SandboxRef, str]) -> None:
        left = iter(due.items())

        async def delete_some() -> None:
            for ref, tenant in left:
                try:
                    if await self._delete(tenant, ref):
                        await self._store.leases.forget(ref)
                except Exception as error:
                    log.warning("sandbox_not_deleted_yet", sandbox_id=ref.id, error=repr(error))
                    if isinstance(error, SidecarSilentError):
                        return

        await asyncio.gather(*(delete_some() for _ in range(MAX_DELETES_AT_ONCE)))

    async def _delete(self, tenant: str, ref: SandboxRef) -> bool:
        """Whether its lease may be forgotten."""
        now = time.monotonic()
        try:
            async with asyncio.timeout(DELETE_SECONDS):
                found = await self._sandboxes.delete(tenant, ref)
        except SidecarSilentError:
            if now < self._silent_since.setdefault(ref.address, now) + FORGET_SIDECAR_SECONDS:
                raise
            return True
        except SandboxLostError:
            return True
        self._silent_since.pop(ref.address, None)
        return found or now > self._missing_since.setdefault(ref, now) + FORGET_PENDING_SECONDS

    async def _delete_abandoned_uploads(self) -> None:
        """On one machine, nobody is still writing what was begun before this process."""
        before = time.time() - DAY_SECONDS
        if not self._store.database.is_shared:
            before = max(before, self._started_at)
        await self._store.artifacts.delete_unused(before, complete=False)

    async def _delete_old_tasks(self) -> None:
        if not (days := self._settings.retention_days):
            return
        cutoff, after = time.time() - days * DAY_SECONDS, ""
        while old := await self._store.tasks.finished_before(cutoff, after, TASKS_A_PAGE):
            for task_id in old:
                await _attempt("old_task", partial(self._store.deletion.delete, task_id))
            after = old[-1]
            self._woken.set()

    async def _delete_old_uploads(self) -> None:
        if days := self._settings.retention_days:
            cutoff = time.time() - days * DAY_SECONDS
            await self._store.artifacts.delete_unused(cutoff, complete=True)


async def _attempt(name: str, sweep: Sweep) -> bool:
    try:
        await sweep()
    except Exception:
        log.exception("sweep_failed", sweep=name)
        return False
    return True


async def _repeat(name: str, sweep: Sweep, seconds: float) -> None:
    while True:
        succeeded = await _attempt(name, sweep)
        await asyncio.sleep(seconds if succeeded else RETRY_SECONDS)
