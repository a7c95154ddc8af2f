"""The calls that start, follow, describe and delete tasks."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from sqlalchemy import Row

from agent_service.api.admission import admit
from agent_service.api.base import Api
from agent_service.api.validation import check_labels
from agent_service.journal.inbox import answer_key
from agent_service.journal.sanitizing import clip
from agent_service.journal.watch import watch
from agent_service.request_rules import check_id, require
from agent_service.store.task_lists import page_token_after
from agent_service.text import head_and_tail
from workcell._server.auth import Caller
from workcell.agent import v1 as pb

DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 100
MAX_PAGE_BYTES = 800 * 1024
LISTED_TEXT_CHARS = 500


class TasksApi(Api):
    async def run_task(
        self, request: pb.RunTaskRequest, caller: Caller
    ) -> AsyncGenerator[pb.RunTaskResponse, None]:
        task_id = await self.start_task(request, caller)
        async with aclosing(watch(self.store, self.hub, caller.tenant, task_id, 0)) as events:
            async for event in events:
                yield pb.RunTaskResponse(event=event)

    async def start_task(self, request: pb.RunTaskRequest, caller: Caller) -> str:
        # A caller who hangs up between the storing and the dispatch must not strand the task.
        work = asyncio.create_task(admit(self.services, self.dispatcher, caller.tenant, request))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            await asyncio.wait([work])  # and until then the call counts against its tenant
            raise

    async def watch_task(
        self, request: pb.WatchTaskRequest, caller: Caller
    ) -> AsyncGenerator[pb.WatchTaskResponse, None]:
        watching = watch(
            self.store, self.hub, caller.tenant, request.task_id, request.after_sequence
        )
        async with aclosing(watching) as events:
            async for event in events:
                yield pb.WatchTaskResponse(event=event)

    async def get_task(self, request: pb.GetTaskRequest, caller: Caller) -> pb.GetTaskResponse:
        row = await self.store.tasks.get(caller.tenant, request.task_id)
        task = await self._describe(row)
        if not row.finished_at:
            for event in await self._unanswered(row.id):
                task.pending_inputs.append(event.input_needed)
                task.clipped_artifact_id = task.clipped_artifact_id or event.clipped_artifact_id
            clip(task)
        return pb.GetTaskResponse(task=task)

    async def list_tasks(
        self, request: pb.ListTasksRequest, caller: Caller
    ) -> pb.ListTasksResponse:
        require(request.page_size >= 0, "page_size can't be negative.")
        check_id("page_token", request.page_token)
        check_labels(request.labels)
        size = min(request.page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
        rows = await self.store.tasks.page(caller.tenant, request, size + 1)
        page = pb.ListTasksResponse()
        if request.count:
            page.total_size = await self.store.tasks.count(caller.tenant, request)
        for row in rows:
            if len(page.tasks) == size or page.ByteSize() > MAX_PAGE_BYTES:
                page.next_page_token = page_token_after(rows[len(page.tasks) - 1], request)
                break
            page.tasks.append(_in_brief(await self._describe(row)))
        return page

    async def delete_task(
        self, request: pb.DeleteTaskRequest, caller: Caller
    ) -> pb.DeleteTaskResponse:
        await self.store.tasks.get(caller.tenant, request.task_id)
        await self.store.tasks.delete(request.task_id)
        self.services.janitor.wake()
        return pb.DeleteTaskResponse()

    async def clear_cache(
        self, request: pb.ClearCacheRequest, caller: Caller
    ) -> pb.ClearCacheResponse:
        return pb.ClearCacheResponse(removed=await self.store.replies.clear(caller.tenant))

    async def _describe(self, row: Row[Any]) -> pb.Task:
        task = pb.Task(
            id=row.id,
            status=row.status,
            goal=row.goal,
            labels=await self.store.tasks.labels(row.id),
            last_sequence=row.last_sequence,
        )
        task.create_time.FromMicroseconds(int(row.created_at * 1e6))
        task.status_time.FromMicroseconds(int(row.status_at * 1e6))
        if row.finished_at:
            for last in await self.store.events.page(row.id, row.last_sequence - 1):
                task.result.CopyFrom(last.event.finished.result)
                task.clipped_artifact_id = last.event.clipped_artifact_id
        return task

    async def _unanswered(self, task_id: str) -> list[pb.Event]:
        asked = await self.store.events.of_kinds(task_id, ["input_needed"])
        answered = {letter.key for letter in await self.store.inboxes.read(task_id)}
        return [
            event
            for event in asked
            if answer_key(event.input_needed.call_id, event.input_needed.kind) not in answered
        ]


def _in_brief(task: pb.Task) -> pb.Task:
    if task.HasField("result"):
        whole = task.result
        brief = pb.Result(
            status=whole.status,
            output=head_and_tail(whole.output, LISTED_TEXT_CHARS),
            usage=whole.usage,
            steps=whole.steps,
            verified=whole.verified,
            patch=pb.Patch(artifact_id=whole.patch.artifact_id, size_bytes=whole.patch.size_bytes),
        )
        if whole.HasField("error"):
            brief.error.reason = whole.error.reason
            brief.error.message = head_and_tail(whole.error.message, LISTED_TEXT_CHARS)
        task.result.CopyFrom(brief)
    return task
