"""Makes an RPC's request from an HTTP request's path, query and body."""

import re
from collections.abc import AsyncGenerator
from typing import Any

from google.protobuf.message_factory import GetMessageClass
from starlette.requests import HTTPConnection, Request

from agent_service.frontends.http.middleware import body_pieces
from agent_service.frontends.http.paths import RPCS
from agent_service.frontends.json_format import Json, element, from_json, parse_object
from workcell._common.fields import is_repeated
from workcell._server.offloading import offload
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

_BOOLEANS = {"true": True, "false": False}


def request_class(method: str) -> Any:
    return GetMessageClass(RPCS[method].input_type)


async def read_request(method: str, request: Request) -> Any:
    body = await request.body()

    def parse() -> Any:
        fields = _query(method, request) | parse_object(body) | request.path_params
        return from_json(request_class(method), fields)

    return await offload(parse, tenant=request.state.caller.tenant) if body else parse()


def url_request(method: str, connection: HTTPConnection) -> Any:
    """For a call whose body, if it has one, is not JSON."""
    return from_json(request_class(method), _query(method, connection) | connection.path_params)


def upload_requests(method: str, request: Request) -> AsyncGenerator[Any, None]:
    """The URL's fields, and then the body as `data`."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InvalidArgumentError(
            "BAD_REQUEST", "Send the file itself, not a form: with curl, --data-binary @FILE."
        )
    first = url_request(method, request)

    async def messages() -> AsyncGenerator[Any, None]:
        yield first
        async for piece in body_pieces(request):
            yield type(first)(data=piece)

    return messages()


def watch_request(connection: HTTPConnection) -> pb.WatchTaskRequest:
    request: pb.WatchTaskRequest = url_request("WatchTask", connection)
    resume_from_header(request, "after_sequence", connection)
    return request


def resume_from_header(request: Any, field: str, connection: HTTPConnection) -> None:
    """A client that reconnects repeats its first request, so the header is the later word."""
    if seen := connection.headers.get("last-event-id"):
        setattr(request, field, getattr(from_json(type(request), {field: seen}), field))


def _query(method: str, connection: HTTPConnection) -> Json:
    known = RPCS[method].input_type
    fields: Json = {}
    maps: Json = {}
    for name, text in connection.query_params.multi_items():
        field = known.fields_by_name.get(name) or known.fields_by_camelcase_name.get(name)
        if entry := re.fullmatch(r"(\w+)\[(.*)\]", name):
            maps.setdefault(entry[1], {})[entry[2]] = text
        elif field and is_repeated(field) and element(field) is field:
            fields.setdefault(name, []).append(text)
        elif field and field.type == field.TYPE_BOOL:
            fields[name] = _BOOLEANS.get(text, text)
        elif name == "mode" and re.fullmatch(r"[0-9]+", text):
            fields[name] = _permission_bits(text)
        else:
            fields[name] = text
    return fields | maps


def _permission_bits(digits: str) -> int:
    """As a decimal number, 755 would quietly mean other permissions than anyone intends."""
    if not re.fullmatch(r"0?[0-7]{1,4}", digits):
        raise InvalidArgumentError("BAD_MODE", "In a URL, mode is octal, such as 755.")
    return int(digits, 8)
