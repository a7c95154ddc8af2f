"""The RPCs for tasks: starting, following, steering, listing and scheduling them."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from sqlalchemy import Row

from agent_service.api.admission import Admission
from agent_service.api.task_masker import task_masker
from agent_service.api.validation import MAX_TEXT_BYTES, check_labels
from agent_service.dispatch.protocol import Dispatcher
from agent_service.journal.conversation import turn_sequence
from agent_service.journal.hub import inbox_topic
from agent_service.journal.inbox import MESSAGE_PREFIX, answer_key
from agent_service.journal.sanitizing import clip, mask
from agent_service.journal.watch import watch
from agent_service.request_rules import at_most, check_id, require
from agent_service.runner.run import Services
from agent_service.store.inboxes import CANCEL_KEY, InboxMessage
from agent_service.text import head_and_tail
from workcell._server.auth import Caller
from workcell._server.filters import chosen_tenant
from workcell._server.masking import Masker
from workcell._server.offloading import offload_if_long
from workcell._server.paging import Page
from workcell.agent import v1 as pb
from workcell.errors import AlreadyExistsError, FailedPreconditionError, NotFoundError

DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 100
LISTED_TEXT_CHARS = 500
MAX_TOOL_OUTPUT_BYTES = 4 * 1024 * 1024


class TasksApi:
    def __init__(self, services: Services, admission: Admission, dispatcher: Dispatcher) -> None:
        self._services = services
        self._admission = admission
        self._dispatcher = dispatcher
        self._store = services.store
        self._hub = services.hub

    async def run_task(
        self, request: pb.RunTaskRequest, caller: Caller
    ) -> AsyncGenerator[pb.RunTaskResponse, None]:
        task_id = await self._start(request, caller)
        async with aclosing(watch(self._store, self._hub, caller.tenant, task_id, 0)) as events:
            async for event in events:
                yield pb.RunTaskResponse(event=event)

    async def watch_task(
        self, request: pb.WatchTaskRequest, caller: Caller
    ) -> AsyncGenerator[pb.WatchTaskResponse, None]:
        task_id, seen = request.task_id, request.after_sequence
        watching = watch(self._store, self._hub, caller.tenant, task_id, seen, recap=request.recap)
        async with aclosing(watching) as events:
            async for event in events:
                yield pb.WatchTaskResponse(event=event)

    async def get_task(self, request: pb.GetTaskRequest, caller: Caller) -> pb.GetTaskResponse:
        row = await self._store.tasks.get(caller.tenant, request.task_id)
        task = await self._describe(row)
        if not row.finished_at:
            for event in await self._unanswered(row.id):
                task.pending_inputs.append(event.input_needed)
                task.clipped_artifact_id = task.clipped_artifact_id or event.clipped_artifact_id
            task.needs_answer = bool(task.pending_inputs)
            clip(task)
        return pb.GetTaskResponse(task=task)

    async def list_tasks(
        self, request: pb.ListTasksRequest, caller: Caller
    ) -> pb.ListTasksResponse:
        page: Page[pb.Task] = Page(request, DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
        tenant, lists = chosen_tenant(request, caller), self._store.task_lists
        check_labels(request.labels)
        found = await lists.page(tenant, request, page.limit)
        waiting = await lists.needing_answers([row.id for row, _ in found if not row.finished_at])
        for row, token in found:
            task = _shortened(await self._describe(row))
            task.needs_answer = row.id in waiting
            if not page.add(task, token):
                break
        reply = pb.ListTasksResponse(tasks=page.items, next_page_token=page.next_token)
        if request.count:
            reply.total_size = await lists.count(tenant, request)
        return reply

    async def delete_task(
        self, request: pb.DeleteTaskRequest, caller: Caller
    ) -> pb.DeleteTaskResponse:
        await self._store.tasks.get(caller.tenant, request.task_id)
        await self._store.deletion.delete(request.task_id)
        self._services.janitor.wake(request.task_id)
        return pb.DeleteTaskResponse()

    async def send_message(
        self, request: pb.SendMessageRequest, caller: Caller
    ) -> pb.SendMessageResponse:
        require(request.text.strip(), "The text is empty. Say what the agent should know.")
        at_most("text", request.text.encode(), MAX_TEXT_BYTES, "bytes")
        check_id("request_id", request.request_id)
        masker = await self._masker(caller, request.task_id)
        key = MESSAGE_PREFIX + (request.request_id or secrets.token_hex(16))
        await self._check_unused(request.task_id, request.request_id, key)
        text = await offload_if_long(masker.text, request.text)
        if not await self._post(request.task_id, InboxMessage(key, text.encode())):
            raise AlreadyExistsError(
                "REQUEST_ID_REUSED",
                "This request_id was used with other text. Use a new one.",
            )
        return pb.SendMessageResponse()

    async def answer_tool_call(
        self, request: pb.AnswerToolCallRequest, caller: Caller
    ) -> pb.AnswerToolCallResponse:
        masker = await self._masker(caller, request.task_id)
        check_id("request_id", request.request_id)
        given = request.WhichOneof("answer")
        require(given, "Give one of approve, deny, output and error.")
        at_most("The answer", request.SerializeToString(), MAX_TOOL_OUTPUT_BYTES, "bytes")
        kind = pb.INPUT_KIND_APPROVAL if given in ("approve", "deny") else pb.INPUT_KIND_CLIENT_TOOL
        turn = turn_sequence(request.call_id)
        asked = await self._store.events.of_kinds(request.task_id, ["input_needed"], after=turn)
        kinds = {e.input_needed.kind for e in asked if e.input_needed.call_id == request.call_id}
        if not kinds:
            raise NotFoundError(
                "CALL_NOT_FOUND", "No `input_needed` event of this task has that call_id."
            )
        require(kind in kinds, "Approvals take approve or deny; client tools take output or error.")
        await mask(request, masker)
        message = InboxMessage(answer_key(request.call_id, kind), request.SerializeToString())
        await self._check_unused(request.task_id, request.request_id, message.key)
        if not await self._post(request.task_id, message):
            raise AlreadyExistsError(
                "ALREADY_ANSWERED",
                "This call has another answer already, or its wait expired, or its branch ended.",
            )
        return pb.AnswerToolCallResponse()

    async def cancel_task(
        self, request: pb.CancelTaskRequest, caller: Caller
    ) -> pb.CancelTaskResponse:
        await self._store.tasks.get(caller.tenant, request.task_id)
        with suppress(FailedPreconditionError):  # it has finished, and stays as it is
            await self._post(request.task_id, InboxMessage(CANCEL_KEY))
        return pb.CancelTaskResponse()

    async def create_schedule(
        self, request: pb.CreateScheduleRequest, caller: Caller
    ) -> pb.CreateScheduleResponse:
        creating = self._dispatcher.scheduler().create(caller.tenant, request)
        return pb.CreateScheduleResponse(schedule=await asyncio.shield(creating))

    async def list_schedules(
        self, request: pb.ListSchedulesRequest, caller: Caller
    ) -> pb.ListSchedulesResponse:
        tenant = chosen_tenant(request, caller)
        return await self._dispatcher.scheduler().page(tenant, request)

    async def delete_schedule(
        self, request: pb.DeleteScheduleRequest, caller: Caller
    ) -> pb.DeleteScheduleResponse:
        await self._dispatcher.scheduler().delete(caller.tenant, request.schedule_id)
        return pb.DeleteScheduleResponse()

    async def _start(self, request: pb.RunTaskRequest, caller: Caller) -> str:
        # A caller who hangs up between the storing and the dispatch must not strand the task.
        work = asyncio.create_task(self._admission.admit(self._dispatcher, caller.tenant, request))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            await asyncio.wait([work])  # and until then the call counts against its tenant
            raise

    async def _describe(self, row: Row[Any]) -> pb.Task:
        task = pb.Task(
            id=row.id,
            tenant=row.tenant,
            status=row.status,
            goal=row.goal,
            labels=await self._store.tasks.labels(row.id),
            last_sequence=row.last_sequence,
        )
        task.create_time.FromMicroseconds(int(row.created_at * 1e6))
        task.status_time.FromMicroseconds(int(row.status_at * 1e6))
        if row.finished_at:
            for last in await self._store.events.page(row.id, row.last_sequence - 1):
                task.result.CopyFrom(last.event.finished.result)
                task.clipped_artifact_id = last.event.clipped_artifact_id
        return task

    async def _unanswered(self, task_id: str) -> list[pb.Event]:
        asked = await self._store.events.of_kinds(task_id, ["input_needed"])
        answered = {message.key for message in await self._store.inboxes.read(task_id)}
        return [
            event
            for event in asked
            if answer_key(event.input_needed.call_id, event.input_needed.kind) not in answered
        ]

    async def _masker(self, caller: Caller, task_id: str) -> Masker:
        await self._store.tasks.get(caller.tenant, task_id)
        return await task_masker(self._store, self._services.masker, task_id)

    async def _check_unused(self, task_id: str, request_id: str, own_key: str) -> None:
        messages = await self._store.inboxes.mentioning(task_id, request_id) if request_id else []
        if any(each.key != own_key and _request_id(each) == request_id for each in messages):
            raise AlreadyExistsError(
                "REQUEST_ID_REUSED",
                "Another message or answer has this request_id. Use a new one.",
            )

    async def _post(self, task_id: str, message: InboxMessage) -> bool:
        """False if a different message holds the key."""

        async def post_and_wake() -> bool:
            first = await self._store.inboxes.post(task_id, message)
            self._hub.wake(inbox_topic(task_id))
            if not message.key.startswith(MESSAGE_PREFIX):
                await self._dispatcher.wake(task_id, cancelled=message.key == CANCEL_KEY)
            return first == message

        # A caller who hangs up between the two must not leave the task asleep.
        return await asyncio.shield(post_and_wake())


def _shortened(task: pb.Task) -> pb.Task:
    if task.HasField("result"):
        whole = task.result
        brief = pb.Result(
            status=whole.status,
            output=head_and_tail(whole.output, LISTED_TEXT_CHARS),
            usage=whole.usage,
            usage_by_model=whole.usage_by_model,
            steps=whole.steps,
            verified=whole.verified,
            patch=pb.Patch(artifact_id=whole.patch.artifact_id, size_bytes=whole.patch.size_bytes),
        )
        if whole.HasField("published"):
            brief.published.CopyFrom(whole.published)
        if whole.HasField("error"):
            brief.error.reason = whole.error.reason
            brief.error.message = head_and_tail(whole.error.message, LISTED_TEXT_CHARS)
        task.result.CopyFrom(brief)
    return task


def _request_id(message: InboxMessage) -> str:
    if message.key.startswith(MESSAGE_PREFIX):
        return message.key.removeprefix(MESSAGE_PREFIX)
    return pb.AnswerToolCallRequest.FromString(message.body).request_id
