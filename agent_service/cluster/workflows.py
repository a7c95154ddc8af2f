"""What Temporal keeps: when to work on a task, and when to start one. It is given only ids.

Temporal replays these against the histories of earlier releases, so a change to the order of their
steps needs `workflow.patched`.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy

# A frozen replica's open poll can take one more try with it, so a takeover may need two of these.
HEARTBEAT_TIMEOUT = timedelta(seconds=8)
WORKFLOW_TASK_TIMEOUT = timedelta(seconds=5)
# Every step replays the history, as no replica caches it.
MAX_HISTORY_EVENTS = 100
FIRING_PATIENCE = timedelta(minutes=10)

_FOR_EVER = timedelta(days=365)
_AT_ONCE = RetryPolicy(initial_interval=timedelta(seconds=0.5), backoff_coefficient=1)


def work_queue(cluster_queue: str) -> str:
    """For running tasks, in a replica's limited places. All else is on the cluster's own queue."""
    return f"{cluster_queue}-work"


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
        # A task that has waited was under way before those that are queued.
        priority = Priority(priority_key=1 if resumed else None)
        work = _start("work", task_id, work_queue(workflow.info().task_queue), priority)
        await workflow.wait_condition(lambda: work.done() or self._cancelled)
        if work.done():
            return work.result()
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
        return None


def _start(
    activity: str, task_id: str, queue: str, priority: Priority
) -> workflow.ActivityHandle[float | None]:
    return workflow.start_activity(
        activity,
        task_id,
        task_queue=queue,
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
            schedule_to_close_timeout=FIRING_PATIENCE,
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
        )
