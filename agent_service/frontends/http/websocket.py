"""A task's events over a WebSocket, which also takes what the caller says back."""

import asyncio
from contextlib import aclosing, suppress

from fastapi import WebSocket, WebSocketDisconnect

from agent_service.frontends.http.requests import request_class, watch_request
from agent_service.frontends.json_format import Json, error_json, from_json, parse_object, to_json
from workcell._server.request_size import check_json
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError, WorkcellError

PROTOCOL = "workcell"
ACTIONS = {"steer": "SendMessage", "answer": "AnswerToolCall", "cancel": "CancelTask"}
REFUSED = 1008
# A frame is parsed on the event loop.
MAX_FRAME_VALUES = 100


async def accept(socket: WebSocket) -> None:
    await socket.accept(PROTOCOL if PROTOCOL in socket.scope["subprotocols"] else None)


async def serve_socket(socket: WebSocket) -> None:
    request = watch_request(socket)
    # A task that is not the caller's is refused with the handshake, as on any other route.
    await socket.state.calls.call("GetTask", pb.GetTaskRequest(task_id=request.task_id))
    await accept(socket)
    answering = asyncio.Lock()
    halves = [
        asyncio.create_task(_send_events(socket, request, answering)),
        asyncio.create_task(_answer_frames(socket, request.task_id, answering)),
    ]
    try:
        with suppress(WebSocketDisconnect):
            await next(asyncio.as_completed(halves))
    finally:
        for half in halves:
            half.cancel()


async def _send_events(
    socket: WebSocket, request: pb.WatchTaskRequest, answering: asyncio.Lock
) -> None:
    code = 1000
    try:
        async with aclosing(socket.state.calls.stream("WatchTask", request)) as replies:
            async for reply in replies:
                await socket.send_json({"event": to_json(reply.event)})
    except WorkcellError as error:
        await socket.send_json(error_json(error))
        code = REFUSED
    async with answering:  # a cancellation may end the task before it has had its reply
        await socket.close(code)


async def _answer_frames(socket: WebSocket, task_id: str, answering: asyncio.Lock) -> None:
    """Each frame gets one reply, in order."""
    while (frame := await socket.receive())["type"] == "websocket.receive":
        async with answering:
            try:
                text = frame.get("text") or frame.get("bytes") or ""
                check_json(text.encode() if isinstance(text, str) else text, MAX_FRAME_VALUES)
                reply = await _act(socket, task_id, parse_object(text))
            except WorkcellError as error:
                reply = error_json(error)
            await socket.send_json(reply)


async def _act(socket: WebSocket, task_id: str, frame: Json) -> Json:
    if len(frame) != 1 or not frame.keys() <= ACTIONS.keys():
        raise InvalidArgumentError("BAD_REQUEST", f"Give one of the keys {', '.join(ACTIONS)}.")
    ((action, fields),) = frame.items()
    request = from_json(request_class(ACTIONS[action]), fields)
    request.task_id = task_id
    await socket.state.calls.call(ACTIONS[action], request)
    return {"done": action}
