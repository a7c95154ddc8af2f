"""The work that is under way or yet to start: the queue, and a cluster's schedules."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agent_service.frontends.console.overview import filters, tasks
from agent_service.frontends.console.pages import ROOT, render
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError


async def queue(request: Request) -> Response:
    if filters.sees_all(request):
        status = await request.state.calls.call("GetStatus", pb.GetStatusRequest())
    else:
        status = pb.GetStatusResponse()
        for name in ("queued", "running", "waiting"):
            setattr(status.queue, name, await tasks.count(request, name))
    return await render(
        request,
        "overview/queue.html",
        status=status,
        schedules=await _schedules(request),
        sees_all=filters.sees_all(request),
    )


async def _schedules(request: Request) -> pb.ListSchedulesResponse | None:
    """None on one machine."""
    asked = pb.ListSchedulesRequest(
        all_tenants=filters.sees_all(request), page_token=filters.page_token(request)
    )
    try:
        listed: pb.ListSchedulesResponse = await request.state.calls.call("ListSchedules", asked)
    except FailedPreconditionError as error:
        if error.reason != "NEEDS_CLUSTER":
            raise
        return None
    return listed


async def delete_schedule(request: Request) -> Response:
    await request.state.calls.call(
        "DeleteSchedule", pb.DeleteScheduleRequest(**request.path_params)
    )
    return Response(status_code=204)


ROUTES = [
    Route(f"{ROOT}/queue", queue),
    Route(f"{ROOT}/schedules/{{schedule_id}}/delete", delete_schedule, methods=["POST"]),
]
