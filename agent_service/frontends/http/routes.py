"""The HTTP API's routes."""

import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from google.protobuf.message_factory import GetMessageClass
from pydantic.alias_generators import to_snake
from starlette.requests import HTTPConnection

from agent_service.frontends.http import streams
from agent_service.frontends.http.middleware import UPLOAD_PATH, body_pieces
from agent_service.frontends.http.openapi import (
    BYTES,
    SERVICE,
    TEXT,
    as_json,
    operation,
    record,
    reference,
)
from agent_service.frontends.json_format import Json, from_json, parse_object, to_json
from agent_service.frontends.rpc import RpcClient
from workcell._server.offloading import offload
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

Endpoint = Callable[[Request], Awaitable[Response]]

PATCH = "text/x-diff"
# Routes that are one RPC and nothing more.
PLAIN_ROUTES = [
    ("GET", "/tasks", "ListTasks", "Lists tasks, newest first."),
    ("GET", "/tasks/{task_id}", "GetTask", "Describes a task."),
    ("DELETE", "/tasks/{task_id}", "DeleteTask", "Deletes a finished task with its artifacts."),
    ("POST", "/tasks/{task_id}/cancel", "CancelTask", "Stops a task."),
    ("POST", "/tasks/{task_id}/steer", "SendMessage", "Tells a running task's model something."),
    ("POST", "/tasks/{task_id}/answer", "AnswerToolCall", "Answers an `input_needed` event."),
    ("POST", "/detect-setup", "DetectSetup", "Says what setup an uploaded project would get."),
    ("DELETE", "/artifacts/{artifact_id}", "DeleteArtifact", "Deletes an upload."),
    ("GET", "/memory/{memory:path}", "ListMemoryEntries", "Lists a memory space's facts."),
    ("DELETE", "/memory/{memory:path}/{entry_id}", "DeleteMemoryEntry", "Forgets a fact."),
    ("DELETE", "/cache", "ClearCache", "Forgets the caller's cached model replies."),
]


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
    started = as_json(record(task_id=TEXT))
    notes = as_json(record(proposal_id=TEXT, notes={"type": "array", "items": TEXT}))
    add("POST", "/run-task", "RunTask", run_task, replies=as_json(reference("Outcome")) | events)
    add("POST", "/tasks", "RunTask", start_task, replies=started, status=202)
    add("GET", "/tasks/{task_id}/events", "WatchTask", watch, replies=events, parameters=resuming)
    add("GET", "/tasks/{task_id}/patch", "GetTask", read_patch, replies={PATCH: {"schema": TEXT}})
    add("POST", UPLOAD_PATH, "UploadArtifact", upload_artifact)
    add("GET", "/artifacts/{artifact_id}", "ReadArtifact", read_artifact, replies=BYTES)
    add("POST", "/run-command", "RunCommand", run_command, replies=pieces)
    add("GET", "/governance-notes/{proposal_id:path}", "ListNotes", read_notes, replies=notes)
    for verb, path, method, description in PLAIN_ROUTES:
        add(verb, path, method, _plain(method, description))


async def run_task(request: Request) -> Response:
    """Runs a task to its end, or streams its events. Hanging up does not stop the task."""
    calls: RpcClient = request.state.calls
    replies = calls.stream("RunTask", await _read("RunTask", request))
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
    task = await request.state.calls.start(await _read("RunTask", request))
    return JSONResponse({"task_id": task.id}, 202, {"location": f"/tasks/{task.id}"})


async def watch(request: Request) -> Response:
    """Streams a task's events, from any point to its end."""
    return streams.EventStream(
        request.state.calls.stream("WatchTask", watch_request(request)), streams.task_event
    )


async def read_patch(request: Request) -> Response:
    """A finished task's patch, of any size, as `git apply` takes it."""
    return streams.Download(
        request.state.calls.patch((await _read("GetTask", request)).task_id), PATCH
    )


async def upload_artifact(request: Request) -> Response:
    """Stores the body, such as a tar or zip archive to use as a workspace."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InvalidArgumentError(
            "BAD_REQUEST", "Send the file itself, not a form: with curl, --data-binary @FILE."
        )

    async def messages() -> AsyncGenerator[pb.UploadArtifactRequest, None]:
        async for piece in body_pieces(request):
            yield pb.UploadArtifactRequest(data=piece)

    return JSONResponse(to_json(await request.state.calls.call("UploadArtifact", messages())))


async def read_artifact(request: Request) -> Response:
    """An artifact's bytes."""
    pieces = request.state.calls.artifact((await _read("ReadArtifact", request)).artifact_id)
    return streams.Download(pieces, "application/octet-stream")


async def run_command(request: Request) -> Response:
    """Runs one command in a throwaway sandbox, and streams its output and its exit."""
    pieces = request.state.calls.command(await _read("RunCommand", request))
    return streams.EventStream(pieces, lambda piece: streams.sse_message(*piece))


async def read_notes(request: Request) -> Response:
    """All of a proposal's notes, oldest first."""
    asked = await _read("ListNotes", request)

    async def pages() -> AsyncGenerator[bytes, None]:
        before = f'{{"proposal_id": {json.dumps(asked.proposal_id)}, "notes": ['
        while before:
            page = await request.state.calls.call("ListNotes", asked)
            yield (before + ", ".join(map(json.dumps, page.notes))).encode()
            asked.page_token = page.next_page_token
            before = page.next_page_token and ", "
        yield b"]}"

    return streams.Download(pages(), "application/json")


def watch_request(connection: HTTPConnection) -> pb.WatchTaskRequest:
    fields = _query(connection) | connection.path_params
    # A client that reconnects repeats its first URL, so the header is the later word.
    if seen := connection.headers.get("last-event-id"):
        fields["after_sequence"] = seen
    return from_json(pb.WatchTaskRequest, fields)


def request_class(method: str) -> Any:
    return GetMessageClass(SERVICE.methods_by_name[method].input_type)


def _plain(method: str, description: str) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        reply = await request.state.calls.call(method, await _read(method, request))
        return JSONResponse(to_json(reply))

    endpoint.__name__, endpoint.__doc__ = to_snake(method), description
    return endpoint


async def _read(method: str, request: Request) -> Any:
    """The RPC's request, from the query, the body and the path."""
    body = await request.body()

    def parse() -> Any:
        fields = _query(request) | parse_object(body) | request.path_params
        return from_json(request_class(method), fields)

    return await offload(parse, tenant=request.state.caller.tenant) if body else parse()


def _query(connection: HTTPConnection) -> Json:
    fields: Json = {}
    maps: Json = {}
    for name, value in connection.query_params.items():
        if entry := re.fullmatch(r"(\w+)\[(.*)\]", name):
            maps.setdefault(entry[1], {})[entry[2]] = value
        else:
            fields[name] = value
    return fields | maps


def _outcome(task_id: str, result: pb.Result) -> Json:
    fields = to_json(result)
    for entry in fields["trace"]:
        entry.setdefault("input", {})
        entry.update(output={"text": entry["output"]}, error=entry["error"] or None)
    status = "success" if result.status == pb.TASK_STATUS_SUCCEEDED else "error"
    return {"task_id": task_id, "error": None, **fields, "status": status}
