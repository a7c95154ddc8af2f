"""What a person does to a task: answering, steering, cancelling, following up and rewinding."""

import re

from starlette.requests import Request
from starlette.responses import Response

from agent_service.frontends.console.pages import redirect, url
from agent_service.frontends.console.task import views
from agent_service.frontends.console.task.forms import Form
from workcell._server.offloading import offload
from workcell._server.workdir import DEFAULT_WORKDIR
from workcell.agent import v1 as pb

ACCEPTED = "I accept your changes to the tests. Change nothing more, and answer again."


async def answer(request: Request) -> Response:
    form = await Form.of(request)
    asked = pb.AnswerToolCallRequest(
        task_id=request.path_params["task_id"], call_id=form.as_typed("call_id")
    )
    match form.text("answer"):
        case "approve":
            asked.approve = True
        case "deny":
            asked.deny = form.text("text")
        case "output":
            asked.output = form.as_typed("text")
        case "error":
            asked.error = form.text("text") or "The person who was asked could not answer."
    await request.state.calls.call("AnswerToolCall", asked)
    return Response(status_code=204)


async def steer(request: Request) -> Response:
    form = await Form.of(request)
    asked = pb.SendMessageRequest(
        task_id=request.path_params["task_id"], request_id=form.request_id, text=form.text("text")
    )
    await request.state.calls.call("SendMessage", asked)
    return Response(status_code=204)


async def cancel(request: Request) -> Response:
    asked = pb.CancelTaskRequest(task_id=request.path_params["task_id"])
    await request.state.calls.call("CancelTask", asked)
    return Response(status_code=204)


async def follow_up(request: Request) -> Response:
    """With `at_sequence`, it rewinds."""
    form = await Form.of(request)
    asked = pb.RunTaskRequest(
        request_id=form.request_id,
        goal=form.text("text"),
        continue_task_id=request.path_params["task_id"],
        at_sequence=form.count("at_sequence", "The event's number") or None,
    )
    return await _start(request, asked)


async def accept_tests(request: Request) -> Response:
    """Follows up, with the tests that the verdict lists as editable."""
    form = await Form.of(request)
    task = await views.get_task(request)
    paths = await offload(views.changed_tests, task.result)
    asked = pb.RunTaskRequest(
        request_id=form.request_id,
        goal=ACCEPTED,
        continue_task_id=task.id,
        editable_paths=map(_pattern_for, paths),
    )
    return await _start(request, asked)


def _pattern_for(path: str) -> str:
    """The model chose the name, so a wildcard in it must not make other tests editable."""
    return f"{DEFAULT_WORKDIR}/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path)


async def _start(request: Request, asked: pb.RunTaskRequest) -> Response:
    task = await request.state.calls.start(asked)
    return redirect(url(request, f"/console/tasks/{task.id}"))
