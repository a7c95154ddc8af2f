"""How the gate says no."""

import json

import structlog

from sandbox_service.egress.access import Access
from workcell.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    WorkcellError,
)

_HTTP_STATUS = {InvalidArgumentError: 400, PermissionDeniedError: 403}

log = structlog.get_logger()


def unreachable(host: str, why: str) -> WorkcellError:
    # Not UNAVAILABLE, which tells a caller that this service is down.
    return FailedPreconditionError("HOST_UNREACHABLE", f"Can't get an answer from {host}: {why}.")


def refusal(host: str, access: Access, why: str, verdict: str = "is not allowed") -> WorkcellError:
    access.contacts.note_refused(host)
    log.debug("host_refused", host=host, why=why)
    return PermissionDeniedError("HOST_NOT_ALLOWED", f"The host {host} {verdict}: {why}.")


def error_response(error: WorkcellError) -> bytes:
    """pip shows only the status line, npm a JSON body's `error`, and git a text/plain body."""
    body = json.dumps({"error": error.message}) + "\n"
    return (
        f"HTTP/1.1 {_HTTP_STATUS.get(type(error), 502)} {error.message}\r\n"
        f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
        f"Connection: close\r\n\r\n{body}"
    ).encode()
