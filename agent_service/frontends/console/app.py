"""The console as one application, beside the API's on the HTTP port."""

import mimetypes

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_service.api.console import ConsoleApi
from agent_service.frontends.console import sessions
from agent_service.frontends.console.middleware import STATIC, ConsoleMiddleware
from agent_service.frontends.console.overview import models, queue, sandboxes, tasks, usage
from agent_service.frontends.console.pages import ROOT, failure
from agent_service.frontends.console.task import routes as task
from agent_service.settings import HttpSettings
from workcell._server.gateway import Gateway
from workcell.errors import NotFoundError


def with_console(
    api: ASGIApp, gateway: Gateway, console: ConsoleApi, settings: HttpSettings
) -> ASGIApp:
    """The two share no middleware, so the API sees no session, and CORS never opens the console."""
    # Some systems' tables have another type for it, and a browser then runs no module.
    mimetypes.add_type("text/javascript", ".js")
    app = Starlette(
        routes=[
            Mount(STATIC, StaticFiles(packages=[(__package__, "static")])),
            *sessions.routes(gateway, console),
            *(route for page in (tasks, sandboxes, usage, models, queue) for route in page.ROUTES),
            *task.ROUTES,
        ],
        middleware=[Middleware(ConsoleMiddleware, gateway=gateway)],
        exception_handlers={HTTPException: _no_route, NotFoundError: tasks.find_tenant},
    )
    app.router.redirect_slashes = False  # behind a proxy, it would name the wrong scheme
    app.state.settings = settings
    app.state.console = console

    async def either(scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope["type"] == "http" and f"{scope['path']}/".startswith(f"{ROOT}/")
        await (app if is_ours else api)(scope, receive, send)

    return either


async def _no_route(request: Request, _: Exception) -> Response:
    return await failure(request, NotFoundError("NO_ROUTE", "The console has no such page."))
