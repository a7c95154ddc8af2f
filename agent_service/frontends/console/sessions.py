"""Signing in and out, and how a browser holds its session.

Cookies ignore ports, so a sandbox's server on another port of this host is sent the console's.
A session's secret is therefore split. Half is a cookie, which no script can read. The other half,
the key, is in the origin's own storage, and the script sends it in a header. Neither works alone.
"""

from contextlib import suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agent_service.api.console import SESSION_SECONDS, ConsoleApi
from agent_service.frontends.console.pages import ROOT, read_form
from agent_service.frontends.http.middleware import peer_header
from workcell._server.auth import SESSION
from workcell._server.gateway import Gateway
from workcell._server.tokens import token_hash
from workcell.errors import AlreadyExistsError, UnauthenticatedError

KEY_HEADER = "workcell-session"
SIGN_IN, SIGN_OUT = PATHS = (f"{ROOT}/sign-in", f"{ROOT}/sign-out")
# Anybody may send it, and it holds only a token or a link's code.
MAX_SIGN_IN_BYTES = 4096


def secret_of(request: Request) -> str:
    key = request.headers[KEY_HEADER]
    cookie = request.cookies.get(_cookie_name(key))
    return key + cookie if cookie else ""


def routes(gateway: Gateway, console: ConsoleApi) -> list[Route]:
    async def sign_in(request: Request) -> Response:
        form = await read_form(request, MAX_SIGN_IN_BYTES)
        if code := str(form.get("code", "")):
            if "replace" not in form:
                await refuse_to_switch(request, await console.tenant_of_link(code))
            secret = await console.sign_in_by_link(code)
        else:
            bearer = {"authorization": f"Bearer {str(form.get('token', '')).strip()}"}
            secret = await console.sign_in(await gateway.identify(peer_header(request) | bearer))
        key, cookie = secret[: len(secret) // 2], secret[len(secret) // 2 :]
        response = await end_session(request, JSONResponse({"key": key}))
        response.set_cookie(
            _cookie_name(key),
            cookie,
            max_age=SESSION_SECONDS,
            path=ROOT,
            # The origin has the browser's scheme, even where a proxy ends TLS.
            secure=request.headers.get("origin", str(request.url)).startswith("https:"),
            httponly=True,
            samesite="strict",
        )
        return response

    async def refuse_to_switch(request: Request, tenant: str) -> None:
        """Any site can open a link of its own, and would then be given the user's next task."""
        if secret := secret_of(request):
            with suppress(UnauthenticatedError):
                present = await gateway.identify(peer_header(request) | {SESSION: secret})
                if present.tenant != tenant:
                    raise AlreadyExistsError(
                        "SIGNED_IN",
                        f"You are signed in as {present.tenant}. Sign in as {tenant} instead?",
                    )

    async def sign_out(request: Request) -> Response:
        return await end_session(request, Response(status_code=204))

    async def end_session(request: Request, response: Response) -> Response:
        if secret := secret_of(request):
            await console.sign_out(secret)
            response.delete_cookie(_cookie_name(request.headers[KEY_HEADER]), path=ROOT)
        return response

    return [Route(SIGN_IN, sign_in, methods=["POST"]), Route(SIGN_OUT, sign_out, methods=["POST"])]


def _cookie_name(key: str) -> str:
    """Each session has its own, so consoles on two ports of a host don't sign each other out."""
    return f"workcell-{token_hash(key)[:12]}"
