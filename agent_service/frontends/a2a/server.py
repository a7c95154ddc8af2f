"""The A2A agent. The journal is its only task store, so nothing here outlives a request."""

import hashlib
import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

import grpc
from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.jsonrpc_models import JSONParseError
from a2a.server.request_handlers import RequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict, build_error_response
from a2a.server.routes import ServerCallContextBuilder, create_jsonrpc_routes
from a2a.utils import errors
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.proto_utils import validate_proto_required_fields
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agent_service.frontends.a2a import conversion
from agent_service.frontends.http.streams import SlowJson
from agent_service.frontends.rpc import RpcClient
from agent_service.request_rules import require
from agent_service.settings import HttpSettings
from workcell.agent import v1 as pb
from workcell.errors import AlreadyExistsError, NotFoundError, WorkcellError

RPC_PATH = "/a2a"
CARD_SECONDS = 300
# The specification's own numbers.
DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 100

_STATE_NAMES = a2a.TaskState.keys()
_VERSION = version("workcell")
_WAITING_METHODS = ("SendMessage", "message/send", "CancelTask", "tasks/cancel")
_ERRORS: dict[grpc.StatusCode, type[errors.A2AError]] = {
    grpc.StatusCode.NOT_FOUND: errors.InvalidParamsError,
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidParamsError,
    grpc.StatusCode.ALREADY_EXISTS: errors.InvalidParamsError,
    grpc.StatusCode.FAILED_PRECONDITION: errors.UnsupportedOperationError,
    grpc.StatusCode.PERMISSION_DENIED: errors.InvalidRequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.InvalidRequestError,
}


def a2a_routes(settings: HttpSettings) -> list[Route]:
    def base_url(request: Request) -> str:
        return (settings.http_public_url or str(request.base_url)).rstrip("/")

    class Contexts(ServerCallContextBuilder):
        def build(self, request: Request) -> ServerCallContext:
            state = {"calls": request.state.calls, "base_url": base_url(request)}
            return ServerCallContext(state=state | {"headers": dict(request.headers)})

    async def card(request: Request) -> Response:
        reply = JSONResponse(agent_card_to_dict(_card(base_url(request))))
        tag = f'"{hashlib.sha256(reply.body).hexdigest()[:32]}"'
        is_known = tag in request.headers.get("if-none-match", "")
        sent = Response(status_code=304) if is_known else reply
        # Private, since its URLs may come from this request's Host header.
        sent.headers.update({"etag": tag, "cache-control": f"private, max-age={CARD_SECONDS}"})
        return sent

    (sdk,) = create_jsonrpc_routes(_Handler(), RPC_PATH, Contexts(), enable_v0_3_compat=True)

    async def rpc(request: Request) -> Response:
        try:
            body = await request.json()
            # The SDK echoes parts of a request, and fails on any that JSON in UTF-8 can't carry.
            json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError) as error:
            is_json = "json" in request.headers.get("content-type", "json")
            kind = JSONParseError if is_json else errors.ContentTypeNotSupportedError
            problem = kind(message=f"This is not valid JSON in Unicode: {error}")
            return JSONResponse(build_error_response(None, problem))
        match body:
            case {"method": method} if method in _WAITING_METHODS:
                return SlowJson(partial(sdk.endpoint, request))
            case {"method": "ListTasks", "id": str() | int(), "params": {"status": str(state)}}:
                if state not in _STATE_NAMES:  # the SDK would drop it, and list every task
                    unknown = errors.InvalidParamsError(f"status is one of {_STATE_NAMES}.")
                    return JSONResponse(build_error_response(body["id"], unknown))
        reply: Response = await sdk.endpoint(request)
        return reply

    # Clients that take the card's URL as a base add the slash, and follow no redirect of a POST.
    routes = [Route(path, rpc, methods=["POST"]) for path in (RPC_PATH, f"{RPC_PATH}/")]
    return [Route(AGENT_CARD_WELL_KNOWN_PATH, card), *routes]


def _card(base_url: str) -> a2a.AgentCard:
    bearer = a2a.HTTPAuthSecurityScheme(scheme="bearer")
    skill = a2a.AgentSkill(
        id="code",
        name="Coding task",
        description="Reads, edits and runs code in a sandbox, and returns an answer and a patch.",
        tags=["code", "sandbox", "patch"],
        examples=["Fix the failing test in calc.py."],
    )
    return a2a.AgentCard(
        name="Workcell",
        description="A coding agent whose commands run in a sandbox.",
        version=_VERSION,
        supported_interfaces=[
            a2a.AgentInterface(
                url=base_url + RPC_PATH, protocol_binding="JSONRPC", protocol_version=v
            )
            for v in ("1.0", "0.3")
        ],
        capabilities=a2a.AgentCapabilities(streaming=True, push_notifications=False),
        security_schemes={"token": a2a.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[a2a.SecurityRequirement(schemes={"token": a2a.StringList()})],
        default_input_modes=["text/plain", "application/json", "application/octet-stream"],
        default_output_modes=["text/plain", "application/json", conversion.PATCH_TYPE],
        skills=[skill],
    )


@contextmanager
def _calling(params: Any, context: ServerCallContext) -> Iterator[RpcClient]:
    """Checks A2A's own required fields, and gives our errors A2A's form."""
    validate_proto_required_fields(params)
    if getattr(getattr(params, "configuration", params), "history_length", 0) < 0:
        raise errors.InvalidParamsError("historyLength can't be negative.")
    try:
        yield context.state["calls"]
    except WorkcellError as error:
        kind = _ERRORS.get(error.code, errors.InternalError)
        if error.reason == "TASK_NOT_FOUND":
            kind = errors.TaskNotFoundError
        raise kind(error.message, {"code": error.code.name, "reason": error.reason}) from None


class _Handler(RequestHandler):
    async def on_message_send(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> a2a.Task:
        with _calling(params, context) as calls:
            task = await _deliver(calls, params)
            if not params.configuration.return_immediately:
                async for _ in calls.progress(task):
                    pass
            return conversion.a2a_task(await calls.task(task.id), context.state["base_url"])

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any]:
        with _calling(params, context) as calls:
            async with aclosing(_updates(await _deliver(calls, params), context)) as updates:
                async for update in updates:
                    yield update

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any]:
        with _calling(params, context) as calls:
            task = _unfinished(await calls.task(params.id), errors.UnsupportedOperationError)
            async with aclosing(_updates(task, context, outlast_wait=True)) as updates:
                async for update in updates:
                    yield update

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        with _calling(params, context) as calls:
            return conversion.a2a_task(await calls.task(params.id), context.state["base_url"])

    async def on_cancel_task(
        self, params: a2a.CancelTaskRequest, context: ServerCallContext
    ) -> a2a.Task:
        with _calling(params, context) as calls:
            task = _unfinished(await calls.task(params.id), errors.TaskNotCancelableError)
            return conversion.a2a_task(await calls.cancel(task), context.state["base_url"])

    async def on_list_tasks(
        self, params: a2a.ListTasksRequest, context: ServerCallContext
    ) -> a2a.ListTasksResponse:
        size = params.page_size if params.HasField("page_size") else DEFAULT_PAGE_SIZE
        if not 1 <= size <= MAX_PAGE_SIZE:
            raise errors.InvalidParamsError(f"pageSize must be from 1 to {MAX_PAGE_SIZE}.")
        statuses = {state: status for status, state in conversion.STATES.items()}
        if params.status and params.status not in statuses:
            return a2a.ListTasksResponse(page_size=size)
        request = pb.ListTasksRequest(
            status=statuses.get(params.status, pb.TASK_STATUS_UNSPECIFIED),
            labels={conversion.CONTEXT_LABEL: params.context_id} if params.context_id else None,
            page_size=size,
            page_token=params.page_token,
            order_by_status_time=True,
            count=True,
        )
        if params.HasField("status_timestamp_after"):
            request.min_status_time.CopyFrom(params.status_timestamp_after)
        with _calling(params, context) as calls:
            page = await calls.call("ListTasks", request)
            for task in page.tasks:
                if task.needs_answer:  # a list has no `pending_inputs` to tell by
                    task.status = pb.TASK_STATUS_WAITING
            # A list has only the start of each answer.
            tasks = [await calls.task(t.id) if params.include_artifacts else t for t in page.tasks]
        return a2a.ListTasksResponse(
            tasks=[conversion.a2a_task(task, context.state["base_url"]) for task in tasks],
            next_page_token=page.next_page_token,
            page_size=size,
            total_size=page.total_size,
        )

    async def on_get_extended_agent_card(self, *_: Any, **__: Any) -> NoReturn:
        raise errors.UnsupportedOperationError("The public card is the whole card.")

    async def _no_push(self, *_: Any, **__: Any) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push


def _unfinished(task: pb.Task, refusal: type[errors.A2AError]) -> pb.Task:
    if task.HasField("result"):
        raise refusal("The task has finished. To follow it up, give its contextId and no taskId.")
    return task


async def _deliver(calls: RpcClient, params: a2a.SendMessageRequest) -> pb.Task:
    """Starts a task, answers one or steers one."""
    message = params.message
    if params.configuration.HasField("task_push_notification_config"):
        raise errors.PushNotificationNotSupportedError
    if not message.task_id:
        return await _start(calls, message)
    task = await calls.task(message.task_id)
    if message.context_id not in ("", conversion.context_of(task)):
        raise errors.InvalidParamsError("The task has another contextId. Give its own, or none.")
    _unfinished(task, errors.UnsupportedOperationError)
    if any(part.filename or part.raw or part.url for part in message.parts):
        raise errors.ContentTypeNotSupportedError("A task that has begun takes no more files.")
    try:
        await _answer_or_steer(calls, message, task)
    except AlreadyExistsError as error:
        if error.reason != "REQUEST_ID_REUSED":  # if it is, this message was delivered before
            raise
    return task


async def _answer_or_steer(calls: RpcClient, message: a2a.Message, task: pb.Task) -> None:
    """Brings `task` up to date with it too."""
    if answer := conversion.answer_request(message, task):
        await calls.call("AnswerToolCall", answer)
        others = [each for each in task.pending_inputs if each.call_id != answer.call_id]
        del task.pending_inputs[:]
        task.MergeFrom(pb.Task(status=pb.TASK_STATUS_RUNNING, pending_inputs=others))
        task.status_time.GetCurrentTime()
    else:
        steering = pb.SendMessageRequest(
            task_id=task.id, request_id=conversion.digest(message), text=conversion.text_of(message)
        )
        await calls.call("SendMessage", steering)


async def _start(calls: RpcClient, message: a2a.Message) -> pb.Task:
    """Some clients number their messages afresh in each run, so an id alone marks no repeat."""
    request = await _request(calls, message, message.message_id)
    try:
        task = await calls.start(request)
    except AlreadyExistsError:
        same = (await calls.call("ListTasks", pb.ListTasksRequest(labels=request.labels))).tasks
        if any(each.goal == request.goal for each in same):
            raise  # it may be a repeat whose context has changed since
        request = await _request(calls, message, conversion.digest(message))
        task = await calls.start(request)
    task.MergeFrom(pb.Task(status=pb.TASK_STATUS_QUEUED, labels=request.labels))
    return task


async def _request(calls: RpcClient, message: a2a.Message, key: str) -> pb.RunTaskRequest:
    request = conversion.task_request(message, key)
    request.continue_task_id = request.continue_task_id or await _predecessor(calls, message, key)
    require(
        not (request.continue_task_id and any(map(conversion.is_file, message.parts))),
        "A follow-up's files would replace the whole workspace. Send their content as text, or to "
        "replace it, give `workspace` in metadata.workcell.",
    )
    return request


async def _predecessor(calls: RpcClient, message: a2a.Message, key: str) -> str:
    """The task that a message follows up: the one that it refers to, or its context's latest."""
    if message.reference_task_ids or not message.context_id:
        return message.reference_task_ids[-1] if message.reference_task_ids else ""
    request = pb.ListTasksRequest(labels={conversion.CONTEXT_LABEL: message.context_id})
    tasks = list((await calls.call("ListTasks", request)).tasks)
    sent = [task.labels.get(conversion.MESSAGE_LABEL) for task in tasks]
    if key in sent:  # a repeat follows what it followed the first time
        del tasks[: sent.index(key) + 1]
    if tasks:
        return str(tasks[0].id)
    # A task that came through another front end is a context by itself.
    if message.context_id.startswith("task_"):
        with suppress(NotFoundError):
            return (await calls.task(message.context_id)).id
    return ""


async def _updates(
    task: pb.Task, context: ServerCallContext, *, outlast_wait: bool = False
) -> AsyncGenerator[Any]:
    calls, base_url = context.state["calls"], context.state["base_url"]
    described = conversion.a2a_task(task, base_url)
    ids: Any = {"task_id": described.id, "context_id": described.context_id}
    yield described
    if outlast_wait:
        del task.pending_inputs[:]
    async with aclosing(calls.progress(task)) as lines:
        async for event, line in lines:
            yield a2a.TaskStatusUpdateEvent(**ids, status=conversion.working(task, event, line))
    last = conversion.a2a_task(await calls.task(task.id), base_url)
    for artifact in last.artifacts:
        yield a2a.TaskArtifactUpdateEvent(**ids, artifact=artifact, last_chunk=True)
    yield a2a.TaskStatusUpdateEvent(**ids, status=last.status, metadata=last.metadata)
