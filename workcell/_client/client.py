"""The agent service's client."""

import asyncio
import hashlib
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import IO, Any

from google.protobuf import json_format

from workcell import errors
from workcell._client.client_tools import Function, FunctionTool
from workcell._client.connection import RECONNECT_SECONDS, Connection, build, join_data, new_id
from workcell._client.folder import pack
from workcell._common.channels import DEFAULT_AGENT_ADDRESS
from workcell._common.retries import source_of
from workcell.agent import v1 as pb
from workcell.agent.v1.agent_pb2_grpc import AgentServiceStub
from workcell.sandbox.v1 import ExecResponse
from workcell.settings import Settings

MAX_TOOL_ERROR_CHARACTERS = 4000
FOLDER_LABEL = "workcell-folder"
UPLOAD_LABEL = "workcell-upload"


class Client(Connection):
    """The token is WORKCELL_TOKEN, or the one in the data folder, unless it is given.

    With `tenant`, the operator's token acts for that tenant. Calls and streams outlast an outage of
    up to `reconnect_seconds`.
    """

    service = "workcell.agent.v1.AgentService"

    def __init__(
        self,
        address: str = DEFAULT_AGENT_ADDRESS,
        *,
        token: str | None = None,
        tenant: str = "",
        plaintext: bool = False,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> None:
        settings = Settings.load()
        token = token or settings.operator_token()
        super().__init__(address, token, settings, plaintext, reconnect_seconds, tenant)
        self.stub = AgentServiceStub(self.channel)
        # Kept until the service has the answer, so that no second watcher calls the function again.
        self._answers: dict[tuple[str, str], asyncio.Task[dict[str, str] | None]] = {}

    async def run(self, goal: str | pb.RunTaskRequest, **options: Any) -> pb.Result:
        """As `stream`, but gives only the result. A task that fails is a result, not an error."""
        async for event in self.stream(goal, **options):
            result = event.finished.result
        return result

    async def stream(
        self,
        goal: str | pb.RunTaskRequest,
        *,
        tools: Iterable[str | Function] = (),
        **fields: Any,
    ) -> AsyncGenerator[pb.Event]:
        """Starts a task and yields its events, `finished` last. Leaving does not stop the task.

        `tools` are names of the service's tools, and functions to run here. `fields` are those of
        RunTaskRequest, and `workspace` may also be the path of a folder to upload.
        """
        tools = [tools] if isinstance(tools, str) else list(tools)
        functions = [FunctionTool(each) for each in tools if not isinstance(each, str)]
        is_folder = isinstance(fields.get("workspace"), str | os.PathLike)
        folder = Path(fields.pop("workspace")) if is_folder else None
        request = pb.RunTaskRequest()
        request.MergeFrom(build(pb.RunTaskRequest, goal=goal) if isinstance(goal, str) else goal)
        request.MergeFrom(build(pb.RunTaskRequest, **fields))
        request.tools.extend(each for each in tools if isinstance(each, str))
        request.client_tools.extend(function.declaration for function in functions)
        if folder:
            await self._upload_workspace(folder, request)
        request.request_id = request.request_id or new_id()
        async with aclosing(self._follow(request, functions)) as events:
            async for event in events:
                yield event

    async def watch(
        self,
        task_id: str,
        after_sequence: int = 0,
        *,
        tools: Iterable[Function] = (),
        recap: bool = False,
    ) -> AsyncGenerator[pb.Event]:
        """Yields a task's events, and answers its unanswered calls to `tools`."""
        functions = [FunctionTool(each) for each in tools]
        # A call that still waits may be older than the point where the caller resumes.
        seen = 0 if functions else after_sequence
        request = pb.WatchTaskRequest(task_id=task_id, after_sequence=seen, recap=recap)
        async with aclosing(self._follow(request, functions)) as events:
            async for event in events:
                if not 0 < event.sequence <= after_sequence:
                    yield event

    async def get(self, task_id: str) -> pb.Task:
        task = await self._task(task_id)
        if task.clipped_artifact_id:
            task.result.CopyFrom((await self._stored(task.clipped_artifact_id)).finished.result)
            task.ClearField("clipped_artifact_id")
        await self._fetch_patches(task.result)
        return task

    async def tasks(
        self,
        status: pb.TaskStatus.ValueType = pb.TASK_STATUS_UNSPECIFIED,
        labels: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> AsyncIterator[pb.Task]:
        """Newest first, through all pages."""
        request = build(pb.ListTasksRequest, status=status, labels=labels, **fields)
        async for page in self.pages(self.stub.ListTasks, request):
            for task in page.tasks:
                yield task

    async def step_diff(
        self, task_id: str, sequence: int, *, path: str = ""
    ) -> AsyncIterator[pb.FileDiff]:
        """Each file that the `files_changed` event with this number changed."""
        request = pb.GetStepDiffRequest(task_id=task_id, sequence=sequence, path=path)
        async for page in self.pages(self.stub.GetStepDiff, request):
            for file in page.files:
                yield file

    async def cancel(self, task_id: str) -> None:
        await self.call(self.stub.CancelTask, pb.CancelTaskRequest(task_id=task_id))

    async def delete(self, task_id: str) -> None:
        await self.call(self.stub.DeleteTask, pb.DeleteTaskRequest(task_id=task_id))

    async def send_message(self, task_id: str, text: str, *, request_id: str = "") -> None:
        request_id = request_id or new_id()
        request = pb.SendMessageRequest(task_id=task_id, request_id=request_id, text=text)
        await self.call(self.stub.SendMessage, request)

    async def answer(self, task_id: str, call_id: str, **answer: bool | str) -> None:
        """Give one of `approve=True`, `deny="why"`, `output="text"` and `error="why"`."""
        request = build(pb.AnswerToolCallRequest, task_id=task_id, call_id=call_id, **answer)
        await self.call(self.stub.AnswerToolCall, request)

    async def upload_artifact(self, content: bytes | IO[bytes]) -> str:
        first = pb.UploadArtifactRequest()
        return (await self.send(self.stub.UploadArtifact, first, source_of(content))).artifact_id

    async def read_artifact(self, artifact_id: str) -> bytes:
        request = pb.ReadArtifactRequest(artifact_id=artifact_id)
        return await self.read(self.stub.ReadArtifact, request, join_data)

    async def delete_artifact(self, artifact_id: str) -> None:
        await self.call(self.stub.DeleteArtifact, pb.DeleteArtifactRequest(artifact_id=artifact_id))

    async def detect_setup(self, artifact_id: str, **fields: Any) -> pb.DetectedSetup:
        """What a task with `detect_setup` would choose for this uploaded archive."""
        request = build(pb.DetectSetupRequest, artifact_id=artifact_id, **fields)
        return (await self.call(self.stub.DetectSetup, request)).setup

    async def clear_cache(self) -> int:
        return (await self.call(self.stub.ClearCache, pb.ClearCacheRequest())).removed

    async def models(self, query: str = "") -> list[pb.Model]:
        """The primary, the fallback and then the others, if their names contain `query`."""
        pages = self.pages(self.stub.ListModels, pb.ListModelsRequest(query=query))
        return [model async for page in pages for model in page.models]

    async def default_models(self) -> pb.DefaultModels:
        return (await self.call(self.stub.ListModels, pb.ListModelsRequest(page_size=1))).defaults

    async def set_models(self, **fields: Any) -> pb.DefaultModels:
        """Give `primary`, `fallback` or both, or `use_settings=True`. Only the operator may."""
        return (await self.call(self.stub.SetModels, build(pb.SetModelsRequest, **fields))).defaults

    async def usage(self, **fields: Any) -> pb.GetUsageResponse:
        """The `rows` of all pages, and their `total`. `fields` are those of GetUsageRequest."""
        whole = pb.GetUsageResponse()
        async for page in self.pages(self.stub.GetUsage, build(pb.GetUsageRequest, **fields)):
            whole.rows.extend(page.rows)
            whole.total.CopyFrom(page.total)
        return whole

    async def status(self) -> pb.GetStatusResponse:
        """The queue and each model's health. Only the operator may."""
        return await self.call(self.stub.GetStatus, pb.GetStatusRequest())

    async def create_schedule(
        self, task: pb.RunTaskRequest | dict[str, Any], *, request_id: str = "", **timing: Any
    ) -> pb.Schedule:
        """`timing` is `cron`, with an optional `time_zone`, or `interval`."""
        request = build(
            pb.CreateScheduleRequest, request_id=request_id or new_id(), timing=timing, task=task
        )
        return (await self.call(self.stub.CreateSchedule, request)).schedule

    async def schedules(self, **fields: Any) -> list[pb.Schedule]:
        pages = self.pages(self.stub.ListSchedules, build(pb.ListSchedulesRequest, **fields))
        return [schedule async for page in pages for schedule in page.schedules]

    async def delete_schedule(self, schedule_id: str) -> None:
        await self.call(self.stub.DeleteSchedule, pb.DeleteScheduleRequest(schedule_id=schedule_id))

    async def create_scoped_token(self, **fields: Any) -> pb.CreateScopedTokenResponse:
        """Give `task_id` or `sandbox_id`, and optionally `read_only` and `ttl`."""
        request = build(pb.CreateScopedTokenRequest, **fields)
        return await self.call(self.stub.CreateScopedToken, request)

    async def create_console_link(self, **fields: Any) -> pb.CreateConsoleLinkResponse:
        """It signs one browser in, once. `tenant` and `ttl` are optional."""
        request = build(pb.CreateConsoleLinkRequest, **fields)
        return await self.call(self.stub.CreateConsoleLink, request)

    async def notes(self, proposal_id: str) -> list[str]:
        pages = self.pages(self.stub.ListNotes, pb.ListNotesRequest(proposal_id=proposal_id))
        return [note async for page in pages for note in page.notes]

    async def memory_entries(self, memory: str) -> list[pb.MemoryEntry]:
        pages = self.pages(self.stub.ListMemoryEntries, pb.ListMemoryEntriesRequest(memory=memory))
        return [entry async for page in pages for entry in page.entries]

    async def delete_memory_entry(self, memory: str, entry_id: str) -> None:
        request = pb.DeleteMemoryEntryRequest(memory=memory, entry_id=entry_id)
        await self.call(self.stub.DeleteMemoryEntry, request)

    async def run_command(self, command: str, **fields: Any) -> AsyncGenerator[ExecResponse]:
        """Yields a script's output, then its exit. It is never repeated, so an outage ends it."""
        request = build(pb.RunCommandRequest, command=command, **fields)
        await self.check_service()
        async with aclosing(self.replies(self.stub.RunCommand, request)) as replies:
            async for reply in replies:
                yield reply.piece

    async def _task(self, task_id: str) -> pb.Task:
        return (await self.call(self.stub.GetTask, pb.GetTaskRequest(task_id=task_id))).task

    async def _upload_workspace(self, folder: Path, request: pb.RunTaskRequest) -> None:
        """A repeated request must name the first one's upload, which two labels lead back to."""
        artifact_id = ""
        with await asyncio.to_thread(pack, folder) as packed:
            if request.request_id:
                content = json.dumps([request.request_id, packed.fingerprints]).encode()
                digest = request.labels[FOLDER_LABEL] = hashlib.sha256(content).hexdigest()
                earlier = await anext(self.tasks(labels={FOLDER_LABEL: digest}), pb.Task())
                artifact_id = earlier.labels.get(UPLOAD_LABEL, "")
            artifact_id = artifact_id or await self.upload_artifact(packed.archive)
        request.workspace.artifact_id = artifact_id
        if request.request_id:
            request.labels[UPLOAD_LABEL] = artifact_id

    async def _follow(
        self, request: pb.RunTaskRequest | pb.WatchTaskRequest, functions: list[FunctionTool]
    ) -> AsyncGenerator[pb.Event]:
        by_name = {function.name: function for function in functions}
        async with aclosing(self._events(request)) as events:
            async for received in events:
                clipped = received.clipped_artifact_id
                event = await self._stored(clipped) if clipped else received
                await self._fetch_patches(event.finished.result)
                yield event
                needed = event.input_needed
                if needed.kind == pb.INPUT_KIND_CLIENT_TOOL and needed.name in by_name:
                    await self._serve(event.task_id, needed, by_name[needed.name])

    def _events(self, request: pb.RunTaskRequest | pb.WatchTaskRequest) -> AsyncGenerator[pb.Event]:
        """Until an event names the task, RunTask is repeated, which its request_id makes safe."""
        recap = isinstance(request, pb.WatchTaskRequest) and request.recap

        async def attempt() -> AsyncGenerator[pb.Event]:
            nonlocal request
            is_new = isinstance(request, pb.RunTaskRequest)
            method: Any = self.stub.RunTask if is_new else self.stub.WatchTask
            async with aclosing(self.replies(method, request)) as replies:
                async for reply in replies:
                    event = reply.event
                    if event.sequence:
                        request = pb.WatchTaskRequest(
                            task_id=event.task_id, after_sequence=event.sequence, recap=recap
                        )
                    yield event
                    if event.HasField("finished"):
                        return
            if isinstance(request, pb.WatchTaskRequest):
                task = await self._task(request.task_id)
                if task.HasField("result") and task.last_sequence <= request.after_sequence:
                    return
            raise errors.UnavailableError("UNAVAILABLE", "The stream ended before its task.")

        return self.resume(attempt)

    async def _stored(self, artifact_id: str) -> pb.Event:
        """The whole of an event that did not fit in a reply."""
        stored = await self.read_artifact(artifact_id)
        return json_format.Parse(stored, pb.Event(), ignore_unknown_fields=True)

    async def _fetch_patches(self, result: pb.Result) -> None:
        for patch in (result.patch, result.turn_patch):
            if patch.artifact_id and not patch.HasField("diff"):
                patch.diff = await self.read_artifact(patch.artifact_id)

    async def _serve(self, task_id: str, needed: pb.InputNeeded, function: FunctionTool) -> None:
        key = (task_id, needed.call_id)
        if key not in self._answers:
            self._answers[key] = asyncio.create_task(self._call_if_due(task_id, needed, function))
        try:
            answer = await asyncio.shield(self._answers[key])
        except errors.WorkcellError:  # from before the function ran
            self._answers.pop(key, None)
            raise
        # Meanwhile the call may have expired, or its task ended.
        with suppress(errors.AlreadyExistsError, errors.FailedPreconditionError):
            try:
                if answer:
                    await self.answer(*key, **answer)
            except (errors.InvalidArgumentError, errors.ResourceExhaustedError) as error:
                await self.answer(*key, error=f"The tool ran, but its output was refused: {error}")
        self._answers.pop(key, None)

    async def _call_if_due(
        self, task_id: str, needed: pb.InputNeeded, function: FunctionTool
    ) -> dict[str, str] | None:
        # A replayed stream also has the calls that were answered long ago.
        pending = (await self._task(task_id)).pending_inputs
        if needed.call_id not in (each.call_id for each in pending):
            return None
        required = {
            name: (await self.read_artifact(result.artifact_id)).decode(errors="replace")
            if result.clipped and result.artifact_id
            else result.output
            for name, result in needed.required_results.items()
        }
        try:
            arguments = json_format.MessageToDict(needed.input)
            return {"output": await function.call(arguments, required)}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"[:MAX_TOOL_ERROR_CHARACTERS]}
