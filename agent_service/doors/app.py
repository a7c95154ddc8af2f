"""Everything on the HTTP port, as one application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version

import prometheus_client
import structlog
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from agent_service.doors import openapi, routes, websocket
from agent_service.doors.extras import cure, has_extra
from agent_service.doors.reception import Reception, error_response
from agent_service.doors.settings import DoorSettings
from workcell.errors import NotFoundError, PermissionDeniedError
from workcell.gateway import Gateway

log = structlog.get_logger()


@asynccontextmanager
async def open_app(gateway: Gateway, settings: DoorSettings) -> AsyncIterator[FastAPI]:
    # FastAPI's own pages would load a third party's script, into which people then type a token.
    app = FastAPI(title="Workcell", version=version("workcell"), docs_url=None, redoc_url=None)
    app.state.settings = settings
    routes.add_routes(app)
    app.add_api_websocket_route("/tasks/{task_id}/socket", websocket.converse)

    @app.get("/healthz", openapi_extra={"security": []})
    async def health(response: Response) -> dict[str, str]:
        """Answers 503 with the cause if the service can't store a new task."""
        if trouble := await gateway.health.trouble():
            response.status_code = 503
            return {"status": "not serving", "cause": trouble}
        return {"status": "serving"}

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
    app.add_middleware(Reception, gateway=gateway, settings=settings)
    if settings.http_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.http_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["location"],
        )
    async with AsyncExitStack() as stack:
        if _is_available("mcp"):
            from agent_service.doors.mcp_server import mcp_routes

            app.router.routes.extend(await stack.enter_async_context(mcp_routes()))
        if _is_available("a2a"):
            from agent_service.doors.a2a_server import a2a_routes

            app.router.routes.extend(a2a_routes(settings))
        yield app


def _is_available(door: str) -> bool:
    if not (available := has_extra(door)):
        log.info("door_absent", door=door, cure=cure(door))
    return available
