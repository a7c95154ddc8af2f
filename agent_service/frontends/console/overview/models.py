"""The models that a task can name, and for the operator each one's health."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agent_service.frontends.console.overview import filters
from agent_service.frontends.console.pages import ROOT, render
from workcell.agent import v1 as pb


async def models(request: Request) -> Response:
    calls, health = request.state.own_calls, []
    if request.state.caller.is_operator:
        health = (await calls.call("GetStatus", pb.GetStatusRequest())).models
    query = request.query_params.get("q", "").strip()
    asked = pb.ListModelsRequest(query=query, page_token=filters.page_token(request))
    listed = await calls.call("ListModels", asked)
    return await render(request, "overview/models.html", health=health, listed=listed)


ROUTES = [Route(f"{ROOT}/models", models)]
