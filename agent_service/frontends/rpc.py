"""Both services' RPCs as one caller makes them, and the sequences that front ends share."""

import asyncio
import codecs
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format

from agent_service.frontends.json_format import TEXT_TWINS, Json, to_json
from agent_service.text import head_and_tail
from workcell._server.gateway import Gateway, Headers
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError
from workcell.sandbox.v1 import ExecResponse

PROGRESS_CHARS = 200

_Decoder = codecs.getincrementaldecoder("utf-8")


class OutputDecoder:
    """For one command. Its output may be cut within a character, and its text never is."""

    def __init__(self) -> None:
        self._decoders = {"stdout": _Decoder("replace"), "stderr": _Decoder("replace")}

    def decode(self, piece: ExecResponse) -> tuple[str, Json]:
        """The piece's kind and fields."""
        kind, fields = str(piece.WhichOneof("event")), to_json(piece)
        if decoder := self._decoders.get(kind):
            fields[TEXT_TWINS[kind]] = decoder.decode(getattr(piece, kind))
        return kind, fields


class RpcClient(ABC):
    @abstractmethod
    async def call(self, method: str, request: Any) -> Any:
        """Of `RunTask`, it gives the first reply."""

    @abstractmethod
    def stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]: ...

    @abstractmethod
    async def upload(self, method: str, request: Any) -> Any:
        """For an RPC that takes a stream, when all of the `data` is in one request."""

    def abandon(self, task_id: str) -> None:  # noqa: B027
        """Nobody waits for this task now. It goes on, since a connection may only have broken."""

    async def start(self, request: pb.RunTaskRequest) -> pb.Task:
        """The task as it was at its first event."""
        event = (await self.call("RunTask", request)).event
        return pb.Task(id=event.task_id, last_sequence=event.sequence, status_time=event.time)

    async def task(self, task_id: str) -> pb.Task:
        """With its whole result, however long."""
        task: pb.Task = (await self.call("GetTask", pb.GetTaskRequest(task_id=task_id))).task
        if task.clipped_artifact_id:
            task.result.CopyFrom(await self.stored_result(task.clipped_artifact_id))
        if task.status == pb.TASK_STATUS_WAITING and not task.pending_inputs:
            task.status = pb.TASK_STATUS_RUNNING  # it has its answer, and is about to wake
        return task

    async def patch(self, task_id: str) -> AsyncGenerator[bytes, None]:
        task = (await self.call("GetTask", pb.GetTaskRequest(task_id=task_id))).task
        if not task.HasField("result"):
            raise FailedPreconditionError("TASK_NOT_FINISHED", "It has no patch until it ends.")
        if task.result.patch.artifact_id:
            async with aclosing(self.artifact(task.result.patch.artifact_id)) as pieces:
                async for piece in pieces:
                    yield piece

    async def stored_result(self, clipped_artifact_id: str) -> pb.Result:
        text = b"".join([piece async for piece in self.artifact(clipped_artifact_id)])
        event = await asyncio.to_thread(json_format.Parse, text, pb.Event())
        return event.finished.result

    async def artifact(self, artifact_id: str) -> AsyncGenerator[bytes, None]:
        request = pb.ReadArtifactRequest(artifact_id=artifact_id)
        async with aclosing(self.stream("ReadArtifact", request)) as replies:
            async for reply in replies:
                yield reply.data

    async def command(
        self, request: pb.RunCommandRequest
    ) -> AsyncGenerator[tuple[str, Json], None]:
        decoder = OutputDecoder()
        async with aclosing(self.stream("RunCommand", request)) as replies:
            async for reply in replies:
                yield decoder.decode(reply.piece)

    async def progress(self, task: pb.Task) -> AsyncGenerator[tuple[pb.Event, str], None]:
        """A line for each further thing that the task does, until it ends or needs an answer."""
        if task.HasField("result") or task.pending_inputs:
            return
        request = pb.WatchTaskRequest(task_id=task.id, after_sequence=task.last_sequence)
        async with aclosing(self.stream("WatchTask", request)) as replies:
            async for reply in replies:
                if line := _describe(reply.event):
                    yield reply.event, of_branch(reply.event.branch, line)[:PROGRESS_CHARS]
                if reply.event.HasField("input_needed"):  # noqa: SIM102
                    if (await self.task(task.id)).pending_inputs:  # or it has been answered since
                        return

    async def cancel(self, task: pb.Task) -> pb.Task:
        """Waits for its end, which has the patch so far."""
        await self.call("CancelTask", pb.CancelTaskRequest(task_id=task.id))
        request = pb.WatchTaskRequest(task_id=task.id, after_sequence=task.last_sequence)
        async for _ in self.stream("WatchTask", request):
            pass
        return await self.task(task.id)


@dataclass(frozen=True)
class GatewayRpcClient(RpcClient):
    gateway: Gateway
    headers: Headers

    async def call(self, method: str, request: Any) -> Any:
        return await self.gateway.call(method, request, self.headers)

    def stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        return self.gateway.stream(method, request, self.headers)

    async def upload(self, method: str, request: Any) -> Any:
        async def alone() -> AsyncGenerator[Any, None]:
            yield request

        return await self.call(method, alone())


def brief_check(check: pb.CheckResult) -> pb.CheckResult:
    """Without its commands' output, for a caller that is a model."""
    brief = pb.CheckResult()
    brief.CopyFrom(check)
    for run in ("before", "after", "with_original_tests"):
        brief.ClearField(run)
    return brief


def brief_branch(branch: pb.BranchResult) -> pb.BranchResult:
    """The chosen one's whole error is the task's."""
    brief = pb.BranchResult()
    brief.CopyFrom(branch)
    brief.plan = head_and_tail(branch.plan, PROGRESS_CHARS)
    if branch.HasField("error"):
        brief.error.message = head_and_tail(branch.error.message, PROGRESS_CHARS)
    return brief


def of_branch(branch: int, text: str) -> str:
    return f"Branch {branch}: {text}" if branch else text


def _describe(event: pb.Event) -> str:
    match event.WhichOneof("kind"):
        case "model_turn":
            return event.model_turn.text
        case "model_retry":
            return f"{event.model_retry.model} failed: {event.model_retry.reason}"
        case "tool_call":
            given = json_format.MessageToDict(event.tool_call.input)
            subject = given.get("command") or given.get("path") or given.get("pattern") or ""
            return f"{event.tool_call.name} {subject}".strip()
        case "setup":
            return f"Set-up ran: {event.setup.command}"
        case "check":
            run = event.check.run
            return f"Check {'passed' if run.passed else 'failed'}: {run.command}"
        case "branch_started":
            return event.branch_started.plan
        case "branch_ended" if (ended := event.branch_ended).HasField("error"):
            return f"{ended.error.reason}: {ended.error.message}"
        case "branch_ended":
            return "Verified" if event.branch_ended.verified else "Changed nothing"
        case "branch_chosen":
            return f"Going on with branch {event.branch_chosen.branch}"
        case "attempt_started":
            return f"Attempt {event.attempt_started.attempt}, on {event.attempt_started.model}"
    return ""
