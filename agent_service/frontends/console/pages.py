"""What a page's handler needs: templates, links, forms and errors."""

from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlencode

import jinja2
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from agent_service.frontends.console.formats import FILTERS
from agent_service.frontends.http.middleware import body_pieces, error_response, status_of
from workcell._server.offloading import offload
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError, WorkcellError

ROOT = "/console"
MAX_FORM_BYTES = 1024 * 1024
MAX_FORM_FIELDS = 1000

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters.update(FILTERS)
TEMPLATES.globals["pb"] = pb


async def render_text(request: Request, template: str, /, **context: Any) -> str:
    caller = request.state.caller
    shared = {
        "request": request,
        "user": caller,  # in a template, `caller` is Jinja's own
        "url": partial(url, request),
        "same_page": partial(same_page, request),
        "notice": request.app.state.settings.console_notice,
    }
    return await offload(
        lambda: TEMPLATES.get_template(template).render(shared | context),
        tenant=caller.tenant if caller else "",
    )


async def render(request: Request, template: str, /, **context: Any) -> HTMLResponse:
    return HTMLResponse(await render_text(request, template, **context))


def url(request: Request, path: str, /, **query: Any) -> str:
    """It keeps the tenant that the operator acts for, and leaves out empty values."""
    query = {"tenant": request.query_params.get("tenant")} | query
    given = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return f"{path}?{given}" if given else path


def same_page(request: Request, /, **changes: Any) -> str:
    """With other filters, which start at the list's first page."""
    return url(request, request.url.path, **{**request.query_params, "page": None, **changes})


def redirect(location: str) -> Response:
    return RedirectResponse(location, 303)


async def read_form(request: Request, max_bytes: int = MAX_FORM_BYTES) -> FormData:
    body = bytearray()
    async for piece in body_pieces(request):
        body += piece
        if len(body) > max_bytes:
            raise InvalidArgumentError("BODY_TOO_LARGE", f"The form passes {max_bytes:,} bytes.")
    parse = partial(parse_qsl, keep_blank_values=True, max_num_fields=MAX_FORM_FIELDS)
    try:
        return FormData(list(parse(body.decode(errors="replace"))))
    except ValueError:
        raise InvalidArgumentError(
            "BAD_REQUEST", f"The form has more than {MAX_FORM_FIELDS:,} fields."
        ) from None


async def failure(request: Request, error: WorkcellError) -> Response:
    """A page for a signed-in user who asked for one, and otherwise the API's JSON."""
    status = status_of(error)
    wants_page = request.method == "GET" and "text/html" in request.headers.get("accept", "")
    if wants_page and request.state.caller and status != 401:
        page = await render_text(request, "error.html", error=error, status=status)
        return HTMLResponse(page, status)
    return error_response(error)
