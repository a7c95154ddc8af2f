"""The list of tasks."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agent_service.frontends.console.pages import ROOT, render
from workcell.agent import v1 as pb


async def tasks(request: Request) -> Response:
    listed = await request.state.calls.call("ListTasks", pb.ListTasksRequest())
    return await render(request, "tasks.html", tasks=listed.tasks)


ROUTES = [Route(path, tasks) for path in (ROOT, f"{ROOT}/", f"{ROOT}/tasks")]
