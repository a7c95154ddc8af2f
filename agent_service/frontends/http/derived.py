"""Endpoints that are one RPC and nothing more. Its streams decide the form of request and reply."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from google.protobuf.descriptor import MethodDescriptor
from pydantic.alias_generators import to_snake

from agent_service.frontends.http import openapi, streams
from agent_service.frontends.http.paths import is_download
from agent_service.frontends.http.requests import read_request, resume_from_header, upload_requests
from agent_service.frontends.json_format import to_json
from agent_service.frontends.rpc import OutputDecoder
from workcell.sandbox import v1 as sandbox_pb

Endpoint = Callable[[Request], Awaitable[Response]]


def derived_endpoint(rpc: MethodDescriptor) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        calls = request.state.calls
        if rpc.client_streaming:
            asked = upload_requests(rpc.name, request)
        else:
            asked = await read_request(rpc.name, request)
        if not rpc.server_streaming:
            return JSONResponse(to_json(await calls.call(rpc.name, asked)))
        if is_download(rpc):
            return streams.Download(_data(calls.stream(rpc.name, asked)), streams.OCTET_STREAM)
        render = _EventRenderer(asked, request)
        return streams.EventStream(calls.stream(rpc.name, asked), render)

    endpoint.__name__, endpoint.__doc__ = to_snake(rpc.name), openapi.comment(rpc)
    return endpoint


async def _data(replies: AsyncGenerator[Any, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(replies):
        async for reply in replies:
            yield reply.data


class _EventRenderer:
    """Names each event after its reply's kind. Its id is the `offset` that continues the stream."""

    def __init__(self, asked: Any, request: Request) -> None:
        self._decoder = OutputDecoder()
        self._is_resumable = bool(getattr(asked, "exec_id", "") or getattr(asked, "run_id", ""))
        if hasattr(asked, "offset"):
            resume_from_header(asked, "offset", request)
        self._offset = getattr(asked, "offset", 0)

    def __call__(self, reply: Any) -> bytes:
        if isinstance(reply, sandbox_pb.ExecResponse):
            name, fields = self._decoder.decode(reply)
            self._offset += len(reply.stdout) + len(reply.stderr)
        else:
            name, fields = _kind(reply), to_json(reply)
            self._offset += 1
        return streams.sse_message(name, fields, self._offset if self._is_resumable else 0)


def _kind(reply: Any) -> str:
    if "event" not in reply.DESCRIPTOR.oneofs_by_name:
        return "message"
    kind = str(reply.WhichOneof("event"))
    # The name `error` is for a failure of the stream itself.
    return to_snake(reply.error.DESCRIPTOR.name) if kind == "error" else kind
