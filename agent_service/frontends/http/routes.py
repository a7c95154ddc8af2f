"""The HTTP API's routes: one for each RPC, and a few that combine or reshape them."""

import json
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from agent_service.frontends.http import streams
from agent_service.frontends.http.derived import Endpoint, derived_endpoint
from agent_service.frontends.http.openapi import TEXT, as_json, operation, record, reference
from agent_service.frontends.http.paths import RPCS, is_socket, route_of
from agent_service.frontends.http.requests import read_request, watch_request
from agent_service.frontends.http.tunnel import serve_tunnel
from agent_service.frontends.http.websocket import serve_socket
from agent_service.frontends.json_format import Json, to_json
from agent_service.frontends.rpc import RpcClient
from workcell._server.offloading import offload
from workcell.agent import v1 as pb

PATCH = "text/x-diff"


def add_routes(app: FastAPI) -> None:
    def add(verb: str, path: str, method: str, endpoint: Endpoint, **described: Any) -> None:
        app.add_api_route(
            path,
            endpoint,
            methods=[verb],
            operation_id=endpoint.__name__,
            status_code=described.get("status", 200),
            response_class=Response,
            openapi_extra=operation(method, verb, path, **described),
        )

    events = {streams.EVENT_STREAM: {"schema": reference("Event")}}
    pieces = {streams.EVENT_STREAM: {"schema": reference("sandbox.ExecResponse")}}
    resuming = [{"name": "Last-Event-ID", "in": "header", "schema": {"type": "integer"}}]
    notes = as_json(record(proposal_id=TEXT, notes={"type": "array", "items": TEXT}))
    reshaped: dict[str, tuple[Endpoint, Json]] = {
        "RunTask": (run_task, {"replies": as_json(reference("Outcome")) | events}),
        "WatchTask": (watch, {"replies": events, "parameters": resuming}),
        "RunCommand": (run_command, {"replies": pieces}),
        "ListNotes": (read_notes, {"replies": notes}),
    }
    for method, rpc in RPCS.items():
        verb, path = route_of(rpc)
        if is_socket(rpc):
            app.router.add_websocket_route(path, partial(serve_tunnel, method), method)
        else:
            endpoint, described = reshaped.get(method) or (derived_endpoint(rpc), {})
            add(verb, path, method, endpoint, **described)
    started = as_json(record(task_id=TEXT))
    add("POST", "/tasks", "RunTask", start_task, replies=started, status=202)
    add("GET", "/tasks/{task_id}/patch", "GetTask", read_patch, replies={PATCH: {"schema": TEXT}})
    app.add_api_websocket_route("/tasks/{task_id}/socket", serve_socket)


async def run_task(request: Request) -> Response:
    """Runs a task to its end, or streams its events. Hanging up does not stop the task."""
    calls: RpcClient = request.state.calls
    replies = calls.stream("RunTask", await read_request("RunTask", request))
    if streams.EVENT_STREAM in request.headers.get("accept", ""):
        return streams.EventStream(replies, streams.task_event)
    first = await anext(replies)  # so that a refusal has its status

    async def outcome() -> Response:
        last = first.event
        async for reply in replies:
            last = reply.event
        clipped = last.clipped_artifact_id
        result = await calls.stored_result(clipped) if clipped else last.finished.result
        tenant = request.state.caller.tenant
        return await offload(lambda: JSONResponse(_outcome(last.task_id, result)), tenant=tenant)

    return streams.SlowJson(outcome)


async def start_task(request: Request) -> Response:
    """Starts a task, and returns at once."""
    task = await request.state.calls.start(await read_request("RunTask", request))
    return JSONResponse({"task_id": task.id}, 202, {"location": f"/tasks/{task.id}"})


async def watch(request: Request) -> Response:
    """Streams a task's events, from any point to its end."""
    return streams.EventStream(
        request.state.calls.stream("WatchTask", watch_request(request)), streams.task_event
    )


async def read_patch(request: Request) -> Response:
    """A finished task's patch, of any size, as `git apply` takes it."""
    return streams.Download(
        request.state.calls.patch((await read_request("GetTask", request)).task_id), PATCH
    )


async def run_command(request: Request) -> Response:
    """Runs one command in a throwaway sandbox, and streams its output and its exit."""
    pieces = request.state.calls.command(await read_request("RunCommand", request))
    return streams.EventStream(pieces, lambda piece: streams.sse_message(*piece))


async def read_notes(request: Request) -> Response:
    """All of a proposal's notes, oldest first."""
    asked = await read_request("ListNotes", request)

    async def pages() -> AsyncGenerator[bytes, None]:
        before = f'{{"proposal_id": {json.dumps(asked.proposal_id)}, "notes": ['
        while before:
            page = await request.state.calls.call("ListNotes", asked)
            yield (before + ", ".join(map(json.dumps, page.notes))).encode()
            asked.page_token = page.next_page_token
            before = page.next_page_token and ", "
        yield b"]}"

    return streams.Download(pages(), "application/json")


def _outcome(task_id: str, result: pb.Result) -> Json:
    fields = to_json(result)
    for entry in fields["trace"]:
        entry.setdefault("input", {})
        entry.update(output={"text": entry["output"]}, error=entry["error"] or None)
    status = "success" if result.status == pb.TASK_STATUS_SUCCEEDED else "error"
    return {"task_id": task_id, "error": None, **fields, "status": status}
