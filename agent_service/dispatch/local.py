"""The backend for one machine: SQLite, and tasks that run on this process's event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import filelock

from agent_service.dispatch.protocol import Admitter, Scheduler, queue_full
from agent_service.journal.hub import LocalHub
from agent_service.runner.run import Services
from agent_service.runner.worker import work_on
from agent_service.settings import AgentSettings
from agent_service.store import Store
from agent_service.store.secret_key import check_key
from agent_service.store.sqlite.database import DATABASE_FILE, SqliteDatabase
from agent_service.workspace.placement import LocalPlacement
from agent_service.workspace.sandbox_connection import Link
from workcell._common.channels import open_channel
from workcell._server.fair_queue import FairQueue
from workcell._server.logs import log
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError, FailedPreconditionError

Work = Callable[[str], Awaitable[float | None]]
"""Runs a task. Gives None once it has ended, or the time at which its wait expires."""

RETRY_WAITS_SECONDS = (0.5, 1, 2, 5, 10, 30, 60, 300, 900)
"""For a run that fails, as on a database error. The last repeats until the task ends."""
# Long enough for a predecessor that has had its SIGTERM to let go.
LOCK_WAIT_SECONDS = 3


@contextmanager
def lock_data_dir(settings: AgentSettings) -> Iterator[None]:
    """A second process would take the first one's live tasks for abandoned ones."""
    lock = filelock.FileLock(settings.data_dir / "agent.lock", timeout=LOCK_WAIT_SECONDS)
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
        (settings.data_dir / DATABASE_FILE).touch(mode=0o600)
    except filelock.Timeout:
        raise ConfigurationError(
            f"Another agent service is using {settings.data_dir}. Stop it, or give this one "
            "another WORKCELL_DATA_DIR."
        ) from None
    except OSError as error:
        raise ConfigurationError(
            f"Can't use the data folder: {error}. Set WORKCELL_DATA_DIR to a writable one."
        ) from None
    try:
        yield
    finally:
        lock.release()


class LocalBackend:
    def __init__(self, settings: AgentSettings, sandbox_address: str, *, plaintext: bool) -> None:
        self._settings = settings
        self._address = sandbox_address
        self._plaintext = plaintext
        path = settings.data_dir / DATABASE_FILE
        self.database = SqliteDatabase(path, settings.disk_reserve_bytes)

    @asynccontextmanager
    async def connected(self, store: Store) -> AsyncIterator[tuple[LocalHub, LocalPlacement]]:
        settings = self._settings
        await check_key(self.database, store.vault, accept_new=settings.accept_new_secret_key)
        await store.tokens.publish(settings.token_list_path())
        async with open_channel(self._address, settings, plaintext=self._plaintext) as channel:
            yield LocalHub(), LocalPlacement(Link(self._address, settings, channel))

    def dispatcher(self, services: Services, admitter: Admitter) -> "LocalDispatcher":
        return LocalDispatcher(services.store, self._settings, partial(work_on, services))


class LocalDispatcher:
    def __init__(self, store: Store, settings: AgentSettings, work_on: Work) -> None:
        self._store = store
        self._settings = settings
        self._work_on = work_on
        self._queue: FairQueue[str] = FairQueue()
        self._tenants: dict[str, str] = {}  # of the unfinished tasks
        self._running: dict[str, asyncio.Task[None]] = {}
        self._woken_while_running: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}  # of a task's runs, in a row
        self._admitting: Counter[str] = Counter()
        self._stopped = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Resumes what the last process left, and leaves its own tasks likewise."""
        unfinished = await self._store.tasks.unfinished()
        for task in sorted(unfinished, key=lambda task: task.status == pb.TASK_STATUS_QUEUED):
            self._tenants[task.id] = task.tenant
            if await self._store.inboxes.is_cancelled(task.id):
                self._start(task.id, task.tenant, cancelled=True)
            else:
                self._queue.add(task.tenant, task.id)
        self._fill_slots()
        try:
            yield
        finally:
            self._stopped = True
            for worker in self._running.values():
                worker.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)

    @asynccontextmanager
    async def admitting(self, task_id: str, tenant: str) -> AsyncIterator[None]:
        room = self._settings.max_running_tasks + self._settings.max_queued_tasks
        is_first = not self._queue.is_active(tenant) and not self._admitting[tenant]
        if not is_first and len(self._running) + len(self._queue) + self._admitting.total() >= room:
            raise queue_full(self._settings.max_queued_tasks)
        self._admitting[tenant] += 1
        self._tenants[task_id] = tenant
        try:
            yield
        except BaseException:
            del self._tenants[task_id]
            raise
        finally:
            self._admitting -= Counter([tenant])
        self._wake(task_id, tenant)

    async def wake(self, task_id: str, *, cancelled: bool = False) -> None:
        if tenant := self._tenants.get(task_id):
            self._wake(task_id, tenant, cancelled)

    def scheduler(self) -> Scheduler:
        raise FailedPreconditionError(
            "NEEDS_CLUSTER",
            "Schedules need a cluster: set WORKCELL_DATABASE_URL and WORKCELL_TEMPORAL_ADDRESS. "
            "On one machine, start tasks from cron.",
        )

    def _wake(self, task_id: str, tenant: str, cancelled: bool = False) -> None:
        if timer := self._timers.pop(task_id, None):
            timer.cancel()
        if task_id in self._running:
            self._woken_while_running.add(task_id)
        elif cancelled:  # ending a task takes a moment, and needs no slot
            self._start(task_id, tenant, cancelled)
        else:  # one that has a timer was under way before those that are queued
            self._queue.add(tenant, task_id, first=bool(timer))
        self._fill_slots()

    def _fill_slots(self) -> None:
        while not self._stopped and (waiting := self._queue.heads()):
            tenant, task_id = waiting[0]
            reserve = 0 if self._queue.in_use[tenant] else self._settings.reserved_tasks
            if len(self._running) >= self._settings.max_running_tasks + reserve:
                return
            self._start(task_id, tenant)

    def _start(self, task_id: str, tenant: str, cancelled: bool = False) -> None:
        if not self._stopped:
            self._queue.take(tenant, task_id)
            self._running[task_id] = asyncio.create_task(self._work(task_id, tenant, cancelled))

    async def _work(self, task_id: str, tenant: str, cancelled: bool) -> None:
        try:
            while (expires := await self._run_once(task_id)) is not None:
                if task_id not in self._woken_while_running:
                    self._timers[task_id] = asyncio.get_running_loop().call_later(
                        expires - time.time(), self._wake, task_id, tenant, cancelled
                    )
                    break
        finally:
            del self._running[task_id]
            self._queue.release(tenant)
            self._woken_while_running.discard(task_id)
            self._fill_slots()

    async def _run_once(self, task_id: str) -> float | None:
        """A failed run waits as for an answer: it holds no slot, and a cancellation wakes it."""
        self._woken_while_running.discard(task_id)
        failures = self._failures.pop(task_id, 0)
        try:
            expires = await self._work_on(task_id)
        except Exception:
            self._failures[task_id] = failures + 1
            wait = RETRY_WAITS_SECONDS[min(failures, len(RETRY_WAITS_SECONDS) - 1)]
            log.exception("run_failed", task_id=task_id, retry_in=wait)
            return time.time() + wait
        if expires is None:
            self._tenants.pop(task_id, None)
        return expires
