"""Tasks that start by the clock, on Temporal's schedules."""

import asyncio
import hashlib
import secrets
import time
from contextlib import suppress
from copy import copy
from datetime import timedelta

from temporalio import activity
from temporalio import client as temporal
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from agent_service.dispatch.cluster.temporal import CALL_TIMEOUT, unavailable_on_failure
from agent_service.dispatch.cluster.workflows import WORKFLOW_TASK_TIMEOUT, FiringWorkflow
from agent_service.dispatch.protocol import Admitter, Dispatcher
from agent_service.request_rules import at_most, check_id, require, secrets_of
from agent_service.runner.run import Services
from agent_service.store.postgres.schedule_rows import MAX_SCHEDULES, ScheduleRows
from agent_service.store.tasks import GOAL_PREVIEW_CHARS
from workcell import errors
from workcell._server.logs import log
from workcell._server.paging import Page
from workcell.agent import v1 as pb

LABEL = "schedule"
MAX_REQUEST_BYTES = 1024 * 1024
MAX_INTERVAL_SECONDS = 366 * 24 * 3600
CATCH_UP = timedelta(hours=1)
# A schedule reaches Temporal before its row is stored. One that has no row after this is an orphan.
APPEAR_SECONDS = 60


class Schedules:
    def __init__(
        self,
        services: Services,
        admitter: Admitter,
        dispatcher: Dispatcher,
        client: temporal.Client,
        queue: str,
    ) -> None:
        self._services = services
        self._admitter = admitter
        self._dispatcher = dispatcher
        self._client = client
        self._queue = queue
        self._rows = ScheduleRows(services.store.database, services.store.vault)

    async def create(self, tenant: str, asked: pb.CreateScheduleRequest) -> pb.Schedule:
        _check(asked)
        digest = hashlib.sha256(asked.SerializeToString(deterministic=True)).hexdigest()
        if earlier := await self._rows.find(tenant, asked.request_id):
            if earlier[1] != digest:
                raise errors.AlreadyExistsError(
                    "REQUEST_ID_REUSED",
                    f"This request_id made {earlier[0].id}, with other content. Use a new one.",
                )
            return await self._with_next_run(earlier[0])
        masker = await self._services.masker.including(secrets_of(asked.task))
        schedule = pb.Schedule(
            id=f"schedule_{time.time_ns() // 1000:014x}{secrets.token_hex(6)}",
            tenant=tenant,
            timing=asked.timing,
            goal=masker.text(asked.task.goal)[:GOAL_PREVIEW_CHARS],
        )
        schedule.create_time.GetCurrentTime()
        await self._admitter.dry_run(tenant, _labelled(asked.task, schedule.id))
        with unavailable_on_failure():
            await self._register(schedule)
            shown = await self._described(schedule)
        if not shown.HasField("next_run_time"):
            await self._unregister(schedule.id)
            raise errors.InvalidArgumentError(
                "BAD_TIMING", "timing.cron names a time that never comes."
            )
        try:
            if await self._rows.add(tenant, asked, digest, schedule):
                return shown
        except (errors.NotFoundError, errors.ResourceExhaustedError):
            await self._unregister(schedule.id)
            raise
        await self._unregister(schedule.id)
        return await self.create(tenant, asked)

    async def page(
        self, tenant: str | None, asked: pb.ListSchedulesRequest
    ) -> pb.ListSchedulesResponse:
        page: Page[pb.Schedule] = Page(asked, MAX_SCHEDULES, MAX_SCHEDULES)
        check_id("page_token", asked.page_token)
        for schedule in await self._rows.page(tenant, asked.page_token, page.limit):
            page.add(schedule, schedule.id)
        return pb.ListSchedulesResponse(
            schedules=await asyncio.gather(*map(self._with_next_run, page.items)),
            next_page_token=page.next_token,
        )

    async def delete(self, tenant: str, schedule_id: str) -> None:
        if not (schedule_id.isprintable() and await self._rows.delete(tenant, schedule_id)):
            raise errors.NotFoundError(
                "SCHEDULE_NOT_FOUND", f"There is no schedule {schedule_id[:80]!r}. Check the id."
            )
        await self._unregister(schedule_id)

    async def restore(self) -> None:
        for schedule in await self._rows.all():
            await self._register(schedule)

    @activity.defn
    async def fire(self, schedule_id: str) -> None:
        if not (found := await self._rows.to_fire(schedule_id)):
            made_at = int(schedule_id.removeprefix("schedule_")[:14], 16) / 1e6
            if time.time() > made_at + APPEAR_SECONDS:
                await self._unregister(schedule_id)
            return
        tenant, request, busy = found
        if busy:
            return
        request = _labelled(request, schedule_id)
        # Temporal names the workflow after the schedule and the time, so a retry finds its task.
        request.request_id = str(activity.info().workflow_id)
        try:
            if await self._services.store.tokens.all_revoked(tenant):
                raise errors.PermissionDeniedError(
                    "TENANT_REVOKED", "All of this tenant's tokens are revoked. Create one for it."
                )
            task_id = await self._admitter.admit(self._dispatcher, tenant, request)
        except errors.WorkcellError as error:
            masker = await self._services.masker.including(secrets_of(request))
            message = masker.text(error.message)
            log.warning("firing_refused", schedule_id=schedule_id, reason=error.reason)
            refusal = pb.TaskError(reason=error.reason, message=message)
            await self._rows.note_firing(schedule_id, refusal)
            if isinstance(error, errors.UnavailableError | errors.ResourceExhaustedError):
                raise ApplicationError(error.reason) from None
        else:
            await self._rows.note_firing(schedule_id, task_id)

    async def _register(self, schedule: pb.Schedule) -> None:
        action = temporal.ScheduleActionStartWorkflow(
            FiringWorkflow.run,
            schedule.id,
            id=schedule.id,
            task_queue=self._queue,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
        )
        policy = temporal.SchedulePolicy(catchup_window=CATCH_UP)
        try:
            with suppress(temporal.ScheduleAlreadyRunningError):
                await self._client.create_schedule(
                    schedule.id,
                    temporal.Schedule(action, _spec(schedule.timing), policy),
                    rpc_timeout=CALL_TIMEOUT,
                )
        except RPCError as error:
            if error.status != RPCStatusCode.INVALID_ARGUMENT:
                raise
            raise errors.InvalidArgumentError(
                "BAD_TIMING", f"timing.cron or timing.time_zone is not valid: {error.message}."
            ) from None

    async def _unregister(self, schedule_id: str) -> None:
        with suppress(RPCError):  # its next firing finds no row, and tries again
            await self._client.get_schedule_handle(schedule_id).delete(rpc_timeout=CALL_TIMEOUT)

    async def _with_next_run(self, schedule: pb.Schedule) -> pb.Schedule:
        with suppress(RPCError):
            return await self._described(schedule)
        return schedule

    async def _described(self, schedule: pb.Schedule) -> pb.Schedule:
        handle, shown = self._client.get_schedule_handle(schedule.id), copy(schedule)
        for moment in (await handle.describe(rpc_timeout=CALL_TIMEOUT)).info.next_action_times[:1]:
            shown.next_run_time.FromDatetime(moment)
        return shown


def _check(asked: pb.CreateScheduleRequest) -> None:
    timing, task = asked.timing, asked.task
    check_id("request_id", asked.request_id)
    check_id("timing.cron", timing.cron)
    check_id("timing.time_zone", timing.time_zone)
    if timing.HasField("interval"):
        require(
            1 <= timing.interval.seconds <= MAX_INTERVAL_SECONDS and not timing.interval.nanos,
            "timing.interval must be whole seconds, from one to a year's.",
        )
        require(not timing.time_zone, "timing.time_zone goes only with timing.cron.")
    else:
        require(timing.cron.strip(), "Give timing.cron or timing.interval.")
    require(not task.request_id, "Leave task.request_id empty: each run gets its own.")
    require(LABEL not in task.labels, f"The label `{LABEL}` is set by the service. Remove it.")
    at_most("A scheduled task", task.SerializeToString(), MAX_REQUEST_BYTES, "bytes")


def _labelled(task: pb.RunTaskRequest, schedule_id: str) -> pb.RunTaskRequest:
    request = pb.RunTaskRequest(labels={LABEL: schedule_id})
    request.MergeFrom(task)
    return request


def _spec(timing: pb.Timing) -> temporal.ScheduleSpec:
    if timing.HasField("interval"):
        every = temporal.ScheduleIntervalSpec(timing.interval.ToTimedelta())
        return temporal.ScheduleSpec(intervals=[every])
    return temporal.ScheduleSpec(
        cron_expressions=[timing.cron], time_zone_name=timing.time_zone or None
    )
