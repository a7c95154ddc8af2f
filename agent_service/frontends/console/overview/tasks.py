"""The list of tasks."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agent_service.frontends.console.overview import filters
from agent_service.frontends.console.pages import ROOT, failure, redirect, render, same_page
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError, ResourceExhaustedError

STATUSES = {
    "": pb.TASK_STATUS_UNSPECIFIED,
    "waiting": pb.TASK_STATUS_WAITING,
    "running": pb.TASK_STATUS_RUNNING,
    "queued": pb.TASK_STATUS_QUEUED,
    "succeeded": pb.TASK_STATUS_SUCCEEDED,
    "failed": pb.TASK_STATUS_FAILED,
    "cancelled": pb.TASK_STATUS_CANCELLED,
}


async def tasks(request: Request) -> Response:
    status, fields = filters.choice(request, "status", STATUSES), filters.list_fields(request)
    asked = pb.ListTasksRequest(
        status=STATUSES[status],
        waiting_first=True,
        page_token=filters.page_token(request),
        **fields,
    )
    listed = await request.state.calls.call("ListTasks", asked)
    return await render(
        request,
        "overview/tasks.html",
        listed=listed,
        status=status,
        statuses=STATUSES,
        counts=await _counts(request, fields),
        sees_all=filters.sees_all(request),
        tenants=await filters.tenant_choices(request),
    )


async def _counts(request: Request, fields: dict[str, Any]) -> dict[str, int]:
    """Empty if the tenant's request rate has no room for them, since the list matters more."""
    try:
        counts = {name: await count(request, name, **fields) for name in STATUSES if name}
    except ResourceExhaustedError:
        return {}
    return {"": sum(counts.values())} | counts


async def count(request: Request, status: str, **fields: Any) -> int:
    asked = pb.ListTasksRequest(status=STATUSES[status], count=True, page_size=1, **fields)
    return int((await request.state.calls.call("ListTasks", asked)).total_size)


async def find_tenant(request: Request, error: Exception) -> Response:
    """A tenant's links don't name the tenant, and must work for the operator too."""
    assert isinstance(error, NotFoundError)
    task_id = request.path_params.get("task_id")
    is_a_look = request.method == "GET" and error.reason == "TASK_NOT_FOUND"
    if task_id and is_a_look and filters.sees_all(request):
        asked = pb.ListTasksRequest(all_tenants=True, query=task_id)
        for task in (await request.state.calls.call("ListTasks", asked)).tasks:
            if task.id == task_id:
                return redirect(same_page(request, tenant=task.tenant))
    return await failure(request, error)


ROUTES = [Route(path, tasks) for path in (ROOT, f"{ROOT}/", f"{ROOT}/tasks")]
