"""Decides when and where a task runs, by leaving that to Temporal."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.common import Priority, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from agent_service.dispatch.cluster import temporal, workflows
from agent_service.dispatch.cluster.activities import (
    HEARTBEAT_SECONDS,
    TaskActivities,
    send_heartbeats,
)
from agent_service.dispatch.cluster.schedules import Schedules
from agent_service.dispatch.cluster.shared_services import SharedPlacement
from agent_service.dispatch.cluster.sidecars import SidecarPlacement
from agent_service.dispatch.protocol import Admitter, queue_full
from agent_service.runner.run import Services
from agent_service.store.postgres.backlog import Backlog
from workcell._server.logs import log

WAKE_TIMEOUT = timedelta(seconds=2)
SWEEP_SECONDS = 3.0
TASKS_A_SWEEP = 200
RESTORE_CHECK_SECONDS = 60.0
STOP_SECONDS = 5.0
# A tenant's tasks beyond this many go behind others' in Temporal's queue.
BULK_TASKS = 16


class TemporalDispatcher:
    def __init__(
        self,
        services: Services,
        admitter: Admitter,
        client: Client,
        queue: str,
        placement: SidecarPlacement | SharedPlacement,
    ) -> None:
        self._settings = services.settings
        self._tasks = services.store.tasks
        self._client = client
        self._queue = queue
        self._backlog = Backlog(services.store.database)
        self._placement = placement
        self._activities = TaskActivities(services, self._backlog)
        self._schedules = Schedules(services, admitter, self, client, queue)
        self._admitting: dict[str, str] = {}
        self._is_new = True

    def scheduler(self) -> Schedules:
        return self._schedules

    @asynccontextmanager
    async def admitting(self, task_id: str, tenant: str) -> AsyncIterator[None]:
        """The queue is the cluster's, and this replica's free slots count as room beside it."""
        here = self._activities.running | self._admitting.keys()
        own = [each for each, whose in self._admitting.items() if whose == tenant]
        room = self._settings.max_running_tasks + self._settings.max_queued_tasks
        self._admitting[task_id] = tenant
        try:
            ahead = len(own) + await self._backlog.count_active(tenant, apart_from=own)
            if ahead and len(here) + await self._backlog.count_queued(apart_from=here) >= room:
                raise queue_full(self._settings.max_queued_tasks)
            with temporal.unavailable_on_failure():
                await self._start(task_id, priority=_priority(ahead))
            yield
        finally:
            del self._admitting[task_id]

    async def wake(self, task_id: str, *, cancelled: bool = False) -> None:
        try:
            await self._signal(task_id, cancelled)
        except RPCError as error:  # the message is stored, and a sweep will find it
            log.warning("wake_postponed", task_id=task_id, error=error.message)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Stopping fails this replica's activities, and Temporal hands them on at once."""
        worker = self._worker(
            self._queue,
            activities=[self._activities.end, self._schedules.fire, self._restore],
            workflows=[workflows.TaskWorkflow, workflows.FiringWorkflow, workflows.RestoreWorkflow],
        )
        # A worker that fails for good takes the process with it, for its supervisor to restart.
        async with asyncio.TaskGroup() as group:
            jobs = [
                group.create_task(_run_while(worker, asyncio.Event().wait)),
                group.create_task(self._take_tasks()),
                group.create_task(_every(SWEEP_SECONDS, self._resend_signals)),
                group.create_task(_every(RESTORE_CHECK_SECONDS, self._start_restoring)),
            ]
            yield
            for job in jobs:
                job.cancel()

    async def _take_tasks(self) -> None:
        """Only while it can get sandboxes, or tasks would wait here that others could run."""
        while True:
            await self._placement.until_available()
            try:
                await temporal.check_namespace(self._client)
            except RPCError:  # a worker that starts while Temporal is away fails for good
                await asyncio.sleep(SWEEP_SECONDS)
                continue
            slots = {
                workflows.work_queue(self._queue): self._settings.max_running_tasks,
                workflows.reserve_queue(self._queue): self._settings.reserved_tasks,
            }
            async with asyncio.TaskGroup() as group:
                silent = group.create_task(self._placement.until_unavailable())
                for queue in filter(slots.get, slots):
                    worker = self._worker(
                        queue,
                        activities=[self._activities.work],
                        max_concurrent_activities=slots[queue],
                    )
                    group.create_task(_run_while(worker, partial(asyncio.shield, silent)))
            log.error("sidecar_silent", effect="This replica runs no tasks until it answers.")

    def _worker(self, queue: str, **options: Any) -> Worker:
        return Worker(
            self._client,
            task_queue=queue,
            # What Temporal gives to a frozen replica waits for a timeout, so each has one poll
            # open, and no workflow is tied to one by a cache.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            max_cached_workflows=0,
            max_heartbeat_throttle_interval=timedelta(seconds=2 * HEARTBEAT_SECONDS),
            workflow_runner=UnsandboxedWorkflowRunner(),
            **options,
        )

    async def _start(
        self,
        task_id: str,
        signal: str | None = None,
        timeout: timedelta = temporal.CALL_TIMEOUT,
        priority: int | None = None,
    ) -> None:
        await self._client.start_workflow(
            workflows.TaskWorkflow.run,
            task_id,
            id=task_id,
            task_queue=self._queue,
            task_timeout=workflows.WORKFLOW_TASK_TIMEOUT,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            start_signal=signal,
            priority=Priority(priority_key=priority),
            rpc_timeout=timeout,
        )

    async def _signal(self, task_id: str, cancelled: bool) -> None:
        await self._start(task_id, "cancel" if cancelled else "wake", WAKE_TIMEOUT)

    async def _resend_signals(self) -> None:
        """For a replica that died, or found Temporal away, between a commit and its signal."""
        for task in await self._backlog.unsignalled(time.time() - SWEEP_SECONDS, TASKS_A_SWEEP):
            await self._signal(task.id, task.cancelled)
            await self._backlog.mark_signalled(task)

    async def _start_restoring(self) -> None:
        """A new replica does not wait for the period to end: its database may be a restored one."""
        await self._client.start_workflow(
            workflows.RestoreWorkflow.run,
            id=f"{self._queue}-restore",
            task_queue=self._queue,
            task_timeout=workflows.WORKFLOW_TASK_TIMEOUT,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            start_signal="again" if self._is_new else None,
            rpc_timeout=temporal.CALL_TIMEOUT,
        )
        self._is_new = False

    @activity.defn(name="restore")
    async def _restore(self) -> None:
        """Gives back to Temporal whatever it has lost, so that only PostgreSQL needs a backup."""
        heartbeats = asyncio.create_task(send_heartbeats())
        try:
            for task in await self._tasks.unfinished():
                await self._start(task.id)
            await self._schedules.restore()
        except Exception as error:
            log.warning("sweep_postponed", sweep="restore", error=repr(error))
            logged = ApplicationErrorCategory.BENIGN
            raise ApplicationError(type(error).__name__, category=logged) from None
        finally:
            heartbeats.cancel()


def _priority(ahead: int) -> int:
    """For a task with so many of its tenant's ahead of it."""
    if not ahead:
        return workflows.ONLY
    return workflows.USUAL if ahead < BULK_TASKS else workflows.BULK


async def _run_while(worker: Worker, waiting: Callable[[], Awaitable[object]]) -> None:
    """Shuts the worker down when the wait ends, or when this is cancelled."""
    run, wait = asyncio.create_task(worker.run()), asyncio.ensure_future(waiting())
    try:
        await asyncio.wait([run, wait], return_when=asyncio.FIRST_COMPLETED)
        if not run.done():
            await worker.shutdown()
        await run
    finally:
        wait.cancel()
        with suppress(TimeoutError):  # only if Temporal is away
            await asyncio.wait_for(worker.shutdown(), STOP_SECONDS)  # noqa: TID251 (a clean-up)
        run.cancel()


async def _every(seconds: float, sweep: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await sweep()
        except Exception as error:
            log.warning("sweep_postponed", sweep=sweep.__name__, error=repr(error))
            await asyncio.sleep(SWEEP_SECONDS)
        else:
            await asyncio.sleep(seconds)
