"""What Temporal keeps: when to work on a task, and when to start one. It is given only ids.

Temporal replays these against the histories of earlier releases, so a change to the order of their
steps needs `workflow.patched`.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError

# A frozen replica's open poll can take one more try with it, so a takeover may need two of these.
HEARTBEAT_TIMEOUT = timedelta(seconds=8)
WORKFLOW_TASK_TIMEOUT = timedelta(seconds=5)
# Every step replays the history, as no replica caches it.
MAX_HISTORY_EVENTS = 100
FIRING_TIMEOUT = timedelta(minutes=10)
RESTORE_PAUSE = timedelta(minutes=9)
# How long a tenant's only task waits for an ordinary slot, and then for one of the reserve.
RESERVE_WAIT = timedelta(seconds=1)
# Temporal's priorities: a task that has waited, a tenant's only one, the usual, one of very many.
RESUMED, ONLY, USUAL, BULK = 1, 2, 3, 4

_FOR_EVER = timedelta(days=365)
_AT_ONCE = RetryPolicy(initial_interval=timedelta(seconds=0.5), backoff_coefficient=1)


def work_queue(cluster_queue: str) -> str:
    """For running tasks, in a replica's limited slots. All else is on the cluster's own queue."""
    return f"{cluster_queue}-work"


def reserve_queue(cluster_queue: str) -> str:
    """For the few further slots that only a tenant with no other task may take."""
    return f"{cluster_queue}-reserve"


@workflow.defn(name="task")
class TaskWorkflow:
    def __init__(self) -> None:
        self._woken = False
        self._cancelled = False

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.signal
    def cancel(self) -> None:
        self._woken = self._cancelled = True

    @workflow.run
    async def run(self, task_id: str) -> None:
        info = workflow.info()
        resumed = info.continued_run_id is not None
        while not self._cancelled:
            if info.get_current_history_length() > MAX_HISTORY_EVENTS:
                workflow.continue_as_new(task_id)
            self._woken = False
            expires = await self._work(task_id, resumed)
            if expires is None and not self._woken:
                return
            resumed = True
            if expires is not None and not self._woken:
                with suppress(TimeoutError):
                    seconds = max(expires - workflow.time(), 1)
                    await workflow.wait_condition(lambda: self._woken, timeout=seconds)
        await _start("end", task_id, info.task_queue, Priority())

    async def _work(self, task_id: str, resumed: bool) -> float | None:
        info = workflow.info()
        ordinary, reserve = work_queue(info.task_queue), reserve_queue(info.task_queue)
        # A task that has waited was under way before those that are queued.
        priority = Priority(priority_key=RESUMED if resumed else None)
        if not resumed and info.priority.priority_key == ONLY:
            for queue in (ordinary, reserve):
                with suppress(ActivityError):  # all else is retried, so it found no slot in time
                    return await self._result(
                        _start("work", task_id, queue, priority, RESERVE_WAIT)
                    )
        return await self._result(_start("work", task_id, ordinary, priority))

    async def _result(self, work: workflow.ActivityHandle[float | None]) -> float | None:
        await workflow.wait_condition(lambda: work.done() or self._cancelled)
        if work.done():
            return work.result()
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
        return None


def _start(
    activity: str, task_id: str, queue: str, priority: Priority, wait: timedelta | None = None
) -> workflow.ActivityHandle[float | None]:
    return workflow.start_activity(
        activity,
        task_id,
        task_queue=queue,
        schedule_to_start_timeout=wait,
        start_to_close_timeout=_FOR_EVER,
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=_AT_ONCE,
        priority=priority,
    )


@workflow.defn(name="firing")
class FiringWorkflow:
    @workflow.run
    async def run(self, schedule_id: str) -> None:
        await workflow.execute_activity(
            "fire",
            schedule_id,
            start_to_close_timeout=timedelta(minutes=1),
            schedule_to_close_timeout=FIRING_TIMEOUT,
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
        )


@workflow.defn(name="restore")
class RestoreWorkflow:
    """A cluster has one at a time, and every replica starts it whenever there is none.

    So each task is looked for once in a period, however many replicas there are, and sooner if
    Temporal has lost this workflow along with the others.
    """

    def __init__(self) -> None:
        self._asked_again = False

    @workflow.signal
    def again(self) -> None:
        self._asked_again = True

    @workflow.run
    async def run(self) -> None:
        self._asked_again = False
        await workflow.execute_activity(
            "restore",
            start_to_close_timeout=_FOR_EVER,
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=3)),
        )
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self._asked_again, timeout=RESTORE_PAUSE)
        if self._asked_again:
            workflow.continue_as_new()
