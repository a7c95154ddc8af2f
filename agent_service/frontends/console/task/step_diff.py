"""What one step changed. The page asks for it when the step comes into view."""

from starlette.requests import Request
from starlette.responses import Response

from agent_service.frontends.console.pages import render
from agent_service.frontends.console.task import views
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError

FILES_A_REQUEST = 10
SHOWN_FILE_LINES = 60
LINES_A_REQUEST = 2000


async def files(request: Request) -> Response:
    page_token = request.query_params.get("page", "")
    reply = await _ask(request, page_size=FILES_A_REQUEST, page_token=page_token)
    return await render(
        request,
        "task/step_diff.html",
        reply=reply,
        most_lines=SHOWN_FILE_LINES,
        **views.context(request),
    )


async def file_lines(request: Request) -> Response:
    start = views.whole_number(request.query_params.get("start", "0"), "start")
    reply = await _ask(request, page_size=1, path=request.query_params.get("path", ""))
    if not reply.files:
        raise NotFoundError("FILE_NOT_FOUND", "The step did not change this file.")
    return await render(
        request,
        "task/step_diff_lines.html",
        file=reply.files[0],
        start=start,
        most_lines=LINES_A_REQUEST,
        **views.context(request),
    )


async def _ask(
    request: Request, *, page_size: int, page_token: str = "", path: str = ""
) -> pb.GetStepDiffResponse:
    asked = pb.GetStepDiffRequest(
        task_id=request.path_params["task_id"],
        sequence=views.whole_number(request.path_params["sequence"], "The event's number"),
        path=path,
        page_size=page_size,
        page_token=page_token,
    )
    reply: pb.GetStepDiffResponse = await request.state.calls.call("GetStepDiff", asked)
    return reply
