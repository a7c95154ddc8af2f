"""The tools that an MCP client is offered. A class's text and fields are what its model reads."""

import asyncio
import base64
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from agent_service.frontends.json_format import Json, error_json, from_json, to_json
from agent_service.frontends.rpc import PROGRESS_CHARS, RpcClient, brief_branch, brief_check
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError

Report = Callable[[str], Awaitable[None]]

# A model reads the result, so it is kept far below what a program would take.
MAX_OUTPUT_BYTES = 64 * 1024
# The official TypeScript client gives up on a call after 60 s, whatever progress it hears of.
CALL_SECONDS = 50
UNFINISHED = "It has not finished. Call get_task to wait on, and don't start it again."


def optional(description: str) -> Any:
    return Field(None, description=description)


Wait = Annotated[
    float | None,
    Field(
        ge=0,
        description=f"Return after this long ({CALL_SECONDS} if unset), even if it is still "
        "running; see get_task. Many clients give up on a call after 60.",
    ),
]


class ServedTool(BaseModel, ABC):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @abstractmethod
    async def run(self, calls: RpcClient, report: Report) -> Json: ...


class InSandbox(ServedTool):
    files: dict[str, str] | None = optional("The text of files to start with, by relative path.")
    image: str | None = optional("A container image; a Debian with Python and git if unset.")
    allowed_hosts: list[str] | None = optional("Hosts that commands may reach. None: no network.")

    def sandbox(self) -> Json | None:
        return self.model_dump(include={"image", "allowed_hosts"}, exclude_none=True) or None


class RunTask(InSandbox):
    """Have a coding agent work towards a goal in a sandbox. Returns its answer and its changes as
    a patch for `git apply`; none of your own files is changed. If it is still running when the
    call returns, wait on with get_task."""

    goal: str = Field(description="What the agent should do.")
    context: str | None = optional("Background that it should know.")
    git_url: str | None = optional("A repository to work on, in place of files.")
    git_ref: str | None = optional("Its branch, tag or commit.")
    setup: list[str] | None = optional("Commands that prepare the sandbox, such as `npm ci`.")
    detect_setup: bool | None = optional(
        "Work out the setup from the manifests. It needs setup_allowed_hosts in `options`."
    )
    checks: list[str] | None = optional("Commands that must pass with the patch, such as `pytest`.")
    continue_task_id: str | None = optional(
        "An earlier task, whose messages and files to go on from."
    )
    options: Json | None = optional(
        'Other fields of RunTask, such as {"budget": {"max_steps": 20}}.'
    )
    wait_seconds: Wait = None

    async def run(self, calls: RpcClient, report: Report) -> Json:
        deadline = _deadline(self.wait_seconds)
        fields = self.model_dump(
            include={"goal", "context", "setup", "detect_setup", "checks", "continue_task_id"}
        )
        git = {"url": self.git_url, "ref": self.git_ref} if self.git_url or self.git_ref else None
        workspace = {"text_files": self.files, "git": git} if self.files or git else None
        fields |= {"workspace": workspace, "sandbox": self.sandbox()}
        request = from_json(pb.RunTaskRequest, self.options or {})
        request.MergeFrom(from_json(pb.RunTaskRequest, fields))
        task = await calls.start(request)
        try:
            await report(f"Started {task.id}")
            return await _follow(calls, task, report, deadline)
        except asyncio.CancelledError:
            calls.abandon(task.id)
            raise
        except WorkcellError as error:  # or the model would start it a second time
            return error_json(error) | {"task_id": task.id, "note": "It started: use get_task."}


class GetTask(ServedTool):
    """Wait for a task that run_task started, and return where it stands."""

    task_id: str
    wait_seconds: Wait = None

    async def run(self, calls: RpcClient, report: Report) -> Json:
        deadline = _deadline(self.wait_seconds)
        return await _follow(calls, await calls.task(self.task_id), report, deadline)


class AnswerTask(ServedTool):
    """Answer one of a waiting task's pending_inputs, and wait for the task again. Approve only
    what your user would. Give one of approve, deny, output and error."""

    task_id: str
    call_id: str
    approve: bool | None = optional("For an approval: lets the call run.")
    deny: str | None = optional("For an approval: why the call may not run.")
    output: str | None = optional("For a client tool: what it returned.")
    error: str | None = optional("For a client tool: why it failed.")
    wait_seconds: Wait = None

    async def run(self, calls: RpcClient, report: Report) -> Json:
        deadline = _deadline(self.wait_seconds)
        answer = from_json(pb.AnswerToolCallRequest, self.model_dump(exclude={"wait_seconds"}))
        await calls.call("AnswerToolCall", answer)
        return await _follow(calls, await calls.task(self.task_id), report, deadline)


class CancelTask(ServedTool):
    """Stop a task, and return its patch so far."""

    task_id: str

    async def run(self, calls: RpcClient, report: Report) -> Json:
        with suppress(TimeoutError):
            async with asyncio.timeout(CALL_SECONDS):
                return _summary(await calls.cancel(await calls.task(self.task_id)))
        return _summary(await calls.task(self.task_id))


class ReadPatch(ServedTool):
    """Read a finished task's patch piece by piece, if it was too large to come with the result."""

    task_id: str
    offset: int = Field(0, ge=0, description="The next_offset of the piece before.")

    async def run(self, calls: RpcClient, report: Report) -> Json:
        data, position = b"", 0
        async with aclosing(calls.patch(self.task_id)) as pieces:
            async for piece in pieces:
                data += piece[max(self.offset - position, 0) :]
                position += len(piece)
                if len(data) > MAX_OUTPUT_BYTES:
                    break
        more = {}
        if len(data) > MAX_OUTPUT_BYTES:
            data = data[: data.rfind(b"\n", 0, MAX_OUTPUT_BYTES) + 1 or MAX_OUTPUT_BYTES]
            more = {"next_offset": self.offset + len(data)}
        try:
            return {"diff_text": data.decode(), **more}
        except UnicodeDecodeError:
            return {"diff": base64.b64encode(data).decode(), **more}


class RunCommand(InSandbox):
    """Run a shell script in a fresh sandbox with limits on memory, processes, disk and time. Safe
    for code that you don't trust. Nothing is kept from one call to the next: for that, see
    create_sandbox."""

    command: str = Field(description="A script for bash, run in the workspace.")
    stdin: str | None = optional("Its standard input.")
    timeout_seconds: float = Field(
        CALL_SECONDS,
        gt=0,
        description="After this, it is killed. Many clients give up on a call after 60.",
    )

    async def run(self, calls: RpcClient, report: Report) -> Json:
        fields = {
            "command": self.command,
            "sandbox": self.sandbox(),
            "text_files": self.files,
            "stdin_text": self.stdin,
            "timeout": f"{self.timeout_seconds:.3f}s",
            "max_output_bytes": MAX_OUTPUT_BYTES,
        }
        async with aclosing(calls.command(from_json(pb.RunCommandRequest, fields))) as pieces:
            return await command_result(pieces, report)


TOOLS: dict[str, type[ServedTool]] = {
    "run_task": RunTask,
    "get_task": GetTask,
    "answer_task": AnswerTask,
    "cancel_task": CancelTask,
    "read_patch": ReadPatch,
    "run_command": RunCommand,
}


async def command_result(pieces: AsyncIterator[tuple[str, Json]], report: Report) -> Json:
    output = {"stdout": "", "stderr": ""}
    async for kind, piece in pieces:
        if text := piece.get(f"{kind}_text"):
            output[kind] += text
            await report(text[-PROGRESS_CHARS:])
    if not (ending := piece.get("exit")):
        return {"status": "started"}
    return output | {
        "exit_code": ending["code"],
        "reason": short_name(ending["reason"]),
        "dropped_bytes": ending["dropped_bytes"],
        "refused_hosts": ending["refused_hosts"],
    }


def _deadline(wait_seconds: float | None) -> float:
    seconds = CALL_SECONDS if wait_seconds is None else wait_seconds
    return asyncio.get_running_loop().time() + seconds


async def _follow(calls: RpcClient, task: pb.Task, report: Report, deadline: float) -> Json:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline), aclosing(calls.progress(task)) as lines:
            async for _, line in lines:
                await report(line)
    return _summary(await calls.task(task.id))


def _summary(task: pb.Task) -> Json:
    summary: Json = {"task_id": task.id, "status": short_name(pb.TaskStatus.Name(task.status))}
    if task.pending_inputs:
        summary |= {"status": "waiting", "pending_inputs": list(map(to_json, task.pending_inputs))}
    elif not task.HasField("result"):
        summary["note"] = UNFINISHED
    if task.HasField("result"):
        result = to_json(task.result)
        wanted = ("error", "output", "structured_output", "verified", "patch", "published", "usage")
        summary |= {name: result[name] for name in wanted if name in result}
        summary |= {
            name: result[name] for name in ("unverified_reason", "changed_tests") if result[name]
        }
        summary["checks"] = [to_json(brief_check(check)) for check in task.result.checks]
        if task.result.branches:
            summary["branches"] = [to_json(brief_branch(each)) for each in task.result.branches]
        if len(task.result.usage_by_model) > 1:
            summary["usage_by_model"] = result["usage_by_model"]
        if "diff_text" in summary.get("patch", ()):
            del summary["patch"]["diff"]
    return summary


def short_name(enum_value: str) -> str:
    return enum_value.split("_", 2)[2].lower()
