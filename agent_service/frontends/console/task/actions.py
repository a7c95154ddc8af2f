"""What a person does to a task: answering, steering, cancelling, following up and rewinding."""

from starlette.requests import Request
from starlette.responses import Response

from agent_service.frontends.console.pages import redirect, url
from agent_service.frontends.console.task.forms import Form
from workcell.agent import v1 as pb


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
    task = await request.state.calls.start(asked)
    return redirect(url(request, f"/console/tasks/{task.id}"))
