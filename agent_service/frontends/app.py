"""Everything on the HTTP port but the console, as one application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from agent_service.extras import has_extra, install_hint
from agent_service.frontends.http import openapi, routes
from agent_service.frontends.http.middleware import RequestMiddleware, error_response
from agent_service.settings import HttpSettings
from workcell._server.gateway import Gateway
from workcell._server.logs import log
from workcell.errors import NotFoundError, PermissionDeniedError


@asynccontextmanager
async def open_app(gateway: Gateway, settings: HttpSettings) -> AsyncIterator[FastAPI]:
    # FastAPI's own pages would load a third party's script, into which people then type a token.
    app = FastAPI(title="Workcell", version=version("workcell"), docs_url=None, redoc_url=None)
    app.state.settings = settings
    routes.add_routes(app)

    @app.get("/healthz", openapi_extra={"security": []})
    async def health(response: Response) -> dict[str, str]:
        """Answers 503 with the cause if the service can't store a new task."""
        if problem := await gateway.health.problem():
            response.status_code = 503
            return {"status": "not serving", "cause": problem}
        return {"status": "serving"}

    @app.get("/livez", openapi_extra={"security": []})
    async def liveness() -> dict[str, str]:
        """Answers while the process does, even if the database is down or full."""
        return {"status": "alive"}

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """Prometheus's metrics, for the operator's token."""
        if not request.state.caller.is_operator:
            raise PermissionDeniedError("OPERATOR_ONLY", "The metrics need the operator's token.")
        text = await asyncio.to_thread(prometheus_client.generate_latest)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        problem = NotFoundError("NO_ROUTE", "No such method and path. See /openapi.json.")
        response = error_response(problem, error.status_code)
        response.headers.update(error.headers or {})
        return response

    app.openapi_schema = openapi.complete(app.openapi())
    app.add_middleware(RequestMiddleware, gateway=gateway, settings=settings)
    if settings.http_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.http_origins,
            allow_methods=["GET", "POST", "PUT", "PATCH", "DELETE"],
            allow_headers=["*"],
            expose_headers=["location"],
        )
    async with AsyncExitStack() as stack:
        if _is_available("mcp"):
            from agent_service.frontends.mcp.server import mcp_routes

            app.router.routes.extend(await stack.enter_async_context(mcp_routes()))
        if _is_available("a2a"):
            from agent_service.frontends.a2a.server import a2a_routes

            app.router.routes.extend(a2a_routes(settings))
        yield app


def _is_available(frontend: str) -> bool:
    if not (available := has_extra(frontend)):
        log.info("door_absent", frontend=frontend, cure=install_hint(frontend))
    return available
