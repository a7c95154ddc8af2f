"""The list of sandboxes, from which one can be paused, resumed or deleted."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agent_service.frontends.console.overview import filters
from agent_service.frontends.console.pages import ROOT, render
from agent_service.frontends.http.requests import request_class
from workcell.sandbox import v1 as pb

PAGE_SIZE = 50
STATES = {
    "": pb.SANDBOX_STATE_UNSPECIFIED,
    "running": pb.SANDBOX_STATE_RUNNING,
    "paused": pb.SANDBOX_STATE_PAUSED,
}
_ACTIONS = {"pause": "PauseSandbox", "resume": "ResumeSandbox", "delete": "DeleteSandbox"}


async def sandboxes(request: Request) -> Response:
    state = filters.choice(request, "state", STATES)
    asked = pb.ListSandboxesRequest(
        state=STATES[state],
        include_tasks=True,
        page_size=PAGE_SIZE,
        page_token=filters.page_token(request),
        **filters.list_fields(request),
    )
    return await render(
        request,
        "overview/sandboxes.html",
        listed=await request.state.calls.call("ListSandboxes", asked),
        state=state,
        states=STATES,
        sees_all=filters.sees_all(request),
        tenants=await filters.tenant_choices(request),
    )


async def act(method: str, request: Request) -> Response:
    await request.state.calls.call(method, request_class(method)(**request.path_params))
    return Response(status_code=204)


ROUTES = [
    Route(f"{ROOT}/sandboxes", sandboxes),
    *(
        Route(f"{ROOT}/sandboxes/{{sandbox_id}}/{verb}", partial(act, method), methods=["POST"])
        for verb, method in _ACTIONS.items()
    ),
]
