"""What every request to the console passes first: where it comes from, and its session."""

from dataclasses import dataclass
from functools import partial

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agent_service.frontends.console import sessions
from agent_service.frontends.console.pages import ROOT, failure, render
from agent_service.frontends.http.middleware import Reply, peer_header, serve_until_hangup
from agent_service.frontends.rpc import GatewayRpcClient
from workcell._server import auth
from workcell._server.gateway import Gateway
from workcell._tenant_limits import TENANT_HEADER
from workcell.errors import PermissionDeniedError, WorkcellError

STATIC = f"{ROOT}/static"

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' blob:",
    "connect-src 'self'",
    "form-action 'none'",  # the script sends every form
    "base-uri 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types console",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


@dataclass(frozen=True)
class ConsoleMiddleware:
    """Leaves the signed-in `caller` and their `own_calls` in the request's state. It reads no body.

    `tenant` and `calls` are the same, unless the operator names a tenant in the query.
    """

    app: ASGIApp
    gateway: Gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, is_static = Request(scope, receive), scope["path"].startswith(f"{STATIC}/")
        request.state.caller = None
        reply = Reply(partial(_send_with_headers, send, "no-cache" if is_static else "no-store"))
        try:
            if is_static:
                await self.app(scope, receive, reply.send)
            elif request.method in ("GET", "HEAD") and sessions.KEY_HEADER not in request.headers:
                # A navigation can't carry the key. The shell's script asks again, with it.
                await (await render(request, "shell.html"))(scope, receive, reply.send)
            else:
                await self._serve(request, reply)
        except WorkcellError as error:
            if reply.has_begun:
                raise  # breaks the connection, so that half a reply can't pass for a whole one
            await (await failure(request, error))(scope, receive, reply.send)

    async def _serve(self, request: Request, reply: Reply) -> None:
        if not _is_from_the_console(request):
            raise PermissionDeniedError(
                "ORIGIN_NOT_ALLOWED", "Only the console's own pages may call the console."
            )
        if request.scope["path"] not in sessions.PATHS:
            await self._admit(request)
        if request.method == "GET":
            await serve_until_hangup(self.app, request, [], reply)
        else:
            await self.app(request.scope, request.receive, reply.send)

    async def _admit(self, request: Request) -> None:
        headers = peer_header(request) | {auth.SESSION: sessions.secret_of(request)}
        request.state.caller = caller = await self.gateway.identify(headers)
        request.state.own_calls = GatewayRpcClient(self.gateway, headers)
        if tenant := request.query_params.get("tenant"):
            headers = headers | {TENANT_HEADER: tenant}
        request.state.tenant = auth.effective_caller(caller, headers).tenant
        request.state.calls = GatewayRpcClient(self.gateway, headers)


def _is_from_the_console(request: Request) -> bool:
    """Another origin can set the key's header only after a preflight, which is refused here."""
    # Browsers send this only to HTTPS and loopback. Origin can't stand in: proxies rewrite Host.
    site = request.headers.get("sec-fetch-site", "same-origin")
    return sessions.KEY_HEADER in request.headers and site == "same-origin"


async def _send_with_headers(send: Send, caching: str, message: Message) -> None:
    if message["type"] == "http.response.start":
        MutableHeaders(scope=message).update(_HEADERS | {"cache-control": caching})
    await send(message)
