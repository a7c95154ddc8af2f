"""What a replica does when Temporal hands it a task."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from agent_service.interruptions import FencedError, StoreUnavailableError
from agent_service.runner.run import Services
from agent_service.runner.worker import work_on
from agent_service.store.postgres.backlog import Backlog
from workcell._server.logs import log
from workcell.agent import v1 as pb

HEARTBEAT_SECONDS = 1.0
APPEAR_SECONDS = 2.0
APPEAR_POLL_SECONDS = 0.02
OWN_ENDING_SECONDS = 2.0
MAX_RETRY_SECONDS = 60
# Temporal's queue knows no tenants. So for this long after a full replica has freed a slot, it
# hands back each task that is out of turn. It goes on while it is still getting through the queue.
CHOOSING_SECONDS = 3.0
OUT_OF_TURN_DELAY = timedelta(seconds=1)
_EXPECTED = ApplicationErrorCategory.BENIGN  # so Temporal's library doesn't log it again


class TaskActivities:
    def __init__(self, services: Services, backlog: Backlog) -> None:
        self.running: set[str] = set()
        self._services = services
        self._backlog = backlog
        self._choosing_until = 0.0

    @activity.defn
    async def work(self, task_id: str) -> float | None:
        """The workflow is started first, so its task may be a moment behind, or never come."""
        if time.monotonic() < self._choosing_until:
            await self._check_turn(task_id)
        self.running.add(task_id)
        try:
            async with _reporting(task_id):
                give_up = time.monotonic() + APPEAR_SECONDS
                while not await self._backlog.status(task_id):
                    if time.monotonic() > give_up:
                        return None  # if it does come, the backlog's sweep finds it
                    await asyncio.sleep(APPEAR_POLL_SECONDS)
                return await self._work_on(task_id)
        finally:
            if len(self.running) >= self._services.settings.max_running_tasks:
                self._choosing_until = time.monotonic() + CHOOSING_SECONDS
            self.running.discard(task_id)

    @activity.defn
    async def end(self, task_id: str) -> None:
        """Ends a cancelled task without waiting for a slot, unless its worker does so first."""
        async with _reporting(task_id):
            if await self._backlog.status(task_id) == pb.TASK_STATUS_RUNNING:
                await asyncio.sleep(OWN_ENDING_SECONDS)
            await self._work_on(task_id)

    async def _check_turn(self, task_id: str) -> None:
        async with _reporting(task_id):
            is_queued = await self._backlog.status(task_id) == pb.TASK_STATUS_QUEUED
            if not (is_queued and await self._backlog.is_out_of_turn(task_id)):
                return
        if activity.info().attempt == 1:
            self._choosing_until = time.monotonic() + CHOOSING_SECONDS
        raise ApplicationError("OutOfTurn", category=_EXPECTED, next_retry_delay=OUT_OF_TURN_DELAY)

    async def _work_on(self, task_id: str) -> float | None:
        return await work_on(self._services, task_id, activity.info().started_time.timestamp())


async def send_heartbeats() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(HEARTBEAT_SECONDS)


@asynccontextmanager
async def _reporting(task_id: str) -> AsyncIterator[None]:
    """Temporal gets heartbeats, and only the kind of a failure: its text may quote a caller's."""
    heartbeats = asyncio.create_task(send_heartbeats())
    try:
        yield
    except asyncio.CancelledError:
        log.info("run_stopped", task_id=task_id, cause="Temporal or a shutdown cancelled it")
        raise
    except (FencedError, StoreUnavailableError) as error:
        log.warning("run_stopped", task_id=task_id, cause=repr(error))
        raise ApplicationError(type(error).__name__, category=_EXPECTED) from None
    except Exception as error:
        wait = min(activity.info().attempt, MAX_RETRY_SECONDS)
        log.exception("run_failed", task_id=task_id, retry_in=wait)
        delay = timedelta(seconds=wait)
        raise ApplicationError(type(error).__name__, next_retry_delay=delay) from None
    finally:
        heartbeats.cancel()
