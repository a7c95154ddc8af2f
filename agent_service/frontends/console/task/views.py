"""What the task's templates may call, and the reads that several of its routes share."""

from functools import partial
from typing import Any

from google.protobuf import json_format
from starlette.requests import Request

from agent_service.frontends.console import text
from agent_service.frontends.console.task import calls, diff
from agent_service.frontends.console.task.highlight import Highlighter
from agent_service.frontends.console.task.markdown import markdown
from agent_service.frontends.rpc import RpcClient
from agent_service.verification.names import configures_checks, is_test_file
from workcell._server.offloading import offload
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as sandbox_pb

MAX_NUMBER_DIGITS = 18


def context(request: Request) -> dict[str, Any]:
    highlighter = Highlighter()
    return {
        "task_path": f"/console/tasks/{request.path_params['task_id']}",
        "anchor": text.anchor,
        "markdown": partial(markdown, highlighter=highlighter),
        "highlight": highlighter.block,
        "render_diff": partial(diff.render, highlighter=highlighter),
        "as_added": diff.as_added,
        "is_crlf": diff.is_crlf,
        "describe": calls.Call.of,
        "first_line": calls.first_line,
        "exit_code": calls.exit_code,
        "is_edit": calls.is_edit,
        "shows_whole_edit": calls.shows_whole_edit,
        "edited_path": calls.edited_path,
        "failure_of": _failure_of,
        "plan_steps": _plan_steps,
        "to_json": partial(json_format.MessageToJson, ensure_ascii=False),
    }


async def get_task(request: Request) -> pb.Task:
    """A clipped result gives up its trace first, and the page has no use for that."""
    asked = pb.GetTaskRequest(task_id=request.path_params["task_id"])
    task: pb.Task = (await request.state.calls.call("GetTask", asked)).task
    if task.status == pb.TASK_STATUS_WAITING and not task.pending_inputs:
        task.status = pb.TASK_STATUS_RUNNING  # it has its answer, and is about to wake
    return task


async def get_event(request: Request, sequence: int) -> pb.Event:
    """The caller makes sure that the task has come this far."""
    asked = pb.WatchTaskRequest(task_id=request.path_params["task_id"], after_sequence=sequence - 1)
    event: pb.Event = (await request.state.calls.call("WatchTask", asked)).event
    if event.clipped_artifact_id:
        return await unclipped_event(request.state.calls, event.clipped_artifact_id)
    return event


async def unclipped_event(client: RpcClient, artifact_id: str) -> pb.Event:
    stored = b"".join([piece async for piece in client.artifact(artifact_id)])
    return await offload(json_format.Parse, stored, pb.Event())


def changed_tests(result: pb.Result) -> list[str]:
    """The result names only those that were judged: none that is editable, or had no check."""
    changed = result.patch.changed_files
    by_name = {path for path in changed if is_test_file(path) or configures_checks(path, set())}
    return sorted(by_name.union(result.changed_tests))


def whole_number(value: str, what: str) -> int:
    if not (value.isascii() and value.isdigit() and len(value) <= MAX_NUMBER_DIGITS):
        raise InvalidArgumentError("BAD_REQUEST", f"{what} must be a whole number.")
    return int(value)


def _plan_steps(plan: pb.Plan) -> list[tuple[str, str]]:
    return [
        (pb.PlanStepState.Name(step.state).removeprefix("PLAN_STEP_STATE_").lower(), step.text)
        for step in plan.steps
    ]


def _failure_of(run: pb.CommandRun) -> str:
    if run.reason > sandbox_pb.EXIT_REASON_EXITED:
        reason = sandbox_pb.ExitReason.Name(run.reason).removeprefix("EXIT_REASON_")
        return reason.lower().replace("_", " ")
    return f"exit {run.exit_code}" if run.exit_code else "by its tests' report"
