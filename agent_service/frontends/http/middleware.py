"""What every HTTP request passes first: its origin, its token and its size. Also errors' form."""

import asyncio
import ipaddress
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from urllib.parse import urlsplit

import grpc
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agent_service.frontends.http.paths import is_upload
from agent_service.frontends.json_format import error_json
from agent_service.frontends.rpc import GatewayRpcClient
from agent_service.settings import HttpSettings
from workcell import errors
from workcell._server.gateway import PEER, Gateway
from workcell._server.offloading import offload
from workcell._server.request_size import MAX_VALUES, check_json
from workcell._server.serving import MAX_REQUEST_BYTES

PUBLIC_PATHS = ("/healthz", "/livez", "/openapi.json", "/.well-known/agent-card.json")
# Routes here only make RPCs, which check the scope. Any other refuses a scoped token outright.
SCOPED_PATHS = ("/tasks/", "/sandboxes/", "/artifacts/")
# A browser can't set a WebSocket's headers, and a token in a URL ends up in logs.
TOKEN_PROTOCOL = "bearer."
BODY_STALL_SECONDS = 60
# The libraries of MCP and A2A parse on the event loop.
MAX_VALUES_ON_THE_LOOP = 10_000
PARSED_ON_THE_LOOP = ("/mcp", "/a2a")

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# As google/rpc/code.proto maps them.
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.ALREADY_EXISTS: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}


def status_of(error: errors.WorkcellError) -> int:
    return 413 if error.reason == "BODY_TOO_LARGE" else _STATUSES.get(error.code, 500)


def error_response(error: errors.WorkcellError, status: int = 0) -> Response:
    status = status or status_of(error)
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    return JSONResponse(error_json(error), status, headers)


def peer_header(connection: HTTPConnection) -> dict[str, str]:
    return {PEER: ":".join(map(str, connection.client or ()))}


async def body_pieces(request: Request) -> AsyncGenerator[bytes, None]:
    pieces = request.stream()
    try:
        while True:
            async with asyncio.timeout(BODY_STALL_SECONDS):
                if not (piece := await anext(pieces)):
                    return
            yield piece
    except ClientDisconnect:
        raise errors.InvalidArgumentError(
            "CUT_OFF", "The body was cut off. Send it again."
        ) from None
    except TimeoutError:
        raise errors.DeadlineExceededError(
            "BODY_STALLED", f"None of the body came for {BODY_STALL_SECONDS} s. Send it again."
        ) from None


@dataclass(frozen=True)
class RequestMiddleware:
    """Leaves `calls` and `caller` in the request's state."""

    app: ASGIApp
    gateway: Gateway
    settings: HttpSettings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send)
        try:
            await self._admit(HTTPConnection(scope))
            if scope["type"] == "websocket" or is_upload(scope["method"], scope["path"]):
                await self.app(scope, receive, reply.send)
            elif scope["path"] in PUBLIC_PATHS:
                await serve_until_hangup(self.app, Request(scope, receive), [], reply)
            else:
                await self._serve_with_body(Request(scope, receive), reply)
        except errors.WorkcellError as error:
            if reply.has_begun:
                raise  # breaks the connection, so that half a reply can't pass for a whole one
            await error_response(error)(scope, receive, send)

    async def _admit(self, connection: HTTPConnection) -> None:
        headers = dict(connection.headers) | peer_header(connection)
        # CORS only hides replies from a page, and does not cover WebSockets.
        if "origin" in headers and not _is_allowed_origin(connection, self.settings):
            raise errors.PermissionDeniedError(
                "ORIGIN_NOT_ALLOWED", "This page's origin is not in WORKCELL_HTTP_ORIGINS."
            )
        for protocol in connection.scope.get("subprotocols", ()):
            if protocol.startswith(TOKEN_PROTOCOL):
                headers["authorization"] = f"Bearer {protocol.removeprefix(TOKEN_PROTOCOL)}"
        if (path := connection.scope["path"]) not in PUBLIC_PATHS:
            takes_scoped = path.startswith(SCOPED_PATHS)
            connection.state.caller = await self.gateway.identify(headers, scoped=takes_scoped)
            connection.state.calls = GatewayRpcClient(self.gateway, headers)

    async def _serve_with_body(self, request: Request, reply: "Reply") -> None:
        """A large body has a gRPC message's limits, and counts against its tenant meanwhile."""
        caller, length = request.state.caller, request.headers.get("content-length")
        is_chunked = not length and "transfer-encoding" in request.headers
        if not is_chunked and int(length or 0) <= MAX_VALUES_ON_THE_LOOP:
            return await serve_until_hangup(
                self.app, request, [await _bounded_body(request)], reply
            )
        is_on_the_loop = request.scope["path"].startswith(PARSED_ON_THE_LOOP)
        most = MAX_VALUES_ON_THE_LOOP if is_on_the_loop else MAX_VALUES
        async with self.gateway.receiving(caller):
            body = await _bounded_body(request)
            await offload(check_json, body, most, tenant=caller.tenant)
        with self.gateway.reserve_memory(caller, len(body)):
            return await serve_until_hangup(self.app, request, [body], reply)


async def serve_until_hangup(
    app: ASGIApp, request: Request, unread: list[bytes], reply: "Reply"
) -> None:
    """Cancels the handler if its caller hangs up, as gRPC does."""
    hung_up = asyncio.ensure_future(_until_hangup(request.receive))

    async def receive() -> Message:
        if unread:
            return {"type": "http.request", "body": unread.pop()}
        return await asyncio.shield(hung_up)

    handling = asyncio.ensure_future(app(request.scope, receive, reply.send))
    hung_up.add_done_callback(lambda _: reply.is_whole or handling.cancel())
    try:
        await handling
    except asyncio.CancelledError:
        if not hung_up.done():
            raise
    finally:
        hung_up.cancel()


class Reply:
    """Notes how far a reply has come."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_begun = self.is_whole = False

    async def send(self, message: Message) -> None:
        self.has_begun = True
        self.is_whole = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)


async def _until_hangup(receive: Receive) -> Message:
    while (message := await receive())["type"] != "http.disconnect":
        pass
    return message


async def _bounded_body(request: Request) -> bytes:
    too_large = errors.InvalidArgumentError(
        "BODY_TOO_LARGE",
        f"The body passes {MAX_REQUEST_BYTES:,} bytes. Send a large workspace as an archive to "
        "POST /artifacts, and name it in workspace.artifact_id.",
    )
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    async for piece in body_pieces(request):
        body += piece
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
    return bytes(body)


def _is_allowed_origin(connection: HTTPConnection, settings: HttpSettings) -> bool:
    origin = connection.headers["origin"]
    if "*" in settings.http_origins or origin in settings.http_origins:
        return True
    has_tls = connection.scope["scheme"] in ("https", "wss")
    asked_for = f"{'https' if has_tls else 'http'}://{connection.headers.get('host', '')}"
    try:
        if settings.http_public_url and origin == _origin_of(settings.http_public_url):
            return True
        # Anybody can point a name of their own at this port, but they have no certificate for it.
        return origin == _origin_of(asked_for) and (has_tls or _needs_no_dns(origin))
    except ValueError:
        return False


def _origin_of(url: str) -> str:
    parts = urlsplit(url.lower())
    return f"{parts.scheme}://{parts.netloc.removesuffix(_DEFAULT_PORTS[parts.scheme])}"


def _needs_no_dns(origin: str) -> bool:
    """Raises ValueError for any other name."""
    host = urlsplit(origin).hostname or ""
    return host == "localhost" or not ipaddress.ip_address(host).is_unspecified
