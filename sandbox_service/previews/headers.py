"""Which headers pass between a browser and a sandbox's server."""

from http import HTTPStatus

import h11

Headers = list[tuple[bytes, bytes]]

# Each message is framed anew from what was parsed, so its two readers can't disagree on its end.
_OF_ONE_HOP = (
    *(b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"),
    *(b"content-length", b"transfer-encoding", b"expect"),
)
# What the operator's proxy says of the visitor is no business of the sandbox.
_FROM_PROXY = (b"forwarded", b"proxy-", b"x-forwarded-", b"x-real-ip")
# These act beyond the page's own origin, or give orders to the operator's proxy.
_BEYOND_ORIGIN = (
    *(b"alt-svc", b"clear-site-data", b"origin-agent-cluster", b"strict-transport-security"),
    *(b"x-accel-", b"x-sendfile"),
)
_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


def for_server(request: h11.Request, scheme: str) -> Headers:
    """`Host` stays, so that it agrees with `Origin`, and with the URLs that the server writes."""
    wants_websocket = dict(request.headers).get(b"upgrade", b"").lower() == b"websocket"
    return [
        *_without(request, _FROM_PROXY),
        *_framing(request),
        (b"X-Forwarded-Proto", scheme.encode()),
        *(_WEBSOCKET if wants_websocket else [(b"Connection", b"close")]),
    ]


def for_browser(response: h11.Response | h11.InformationalResponse) -> Headers:
    headers = [
        (name, _host_only(value) if name.lower() == b"set-cookie" else value)
        for name, value in _without(response, _BEYOND_ORIGIN)
    ]
    if isinstance(response, h11.InformationalResponse):
        return [*headers, *_WEBSOCKET]
    if b"referrer-policy" not in dict(response.headers):  # The host's name is a secret.
        headers.append((b"Referrer-Policy", b"same-origin"))
    # A proxy that believed such a response's length would take the next response for its body.
    if response.status_code not in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED):
        headers += _framing(response)
    # Without it, two pages of one site can join their origins with `document.domain`.
    return [*headers, (b"Origin-Agent-Cluster", b"?1")]


def _without(
    message: h11.Request | h11.Response | h11.InformationalResponse, prefixes: tuple[bytes, ...]
) -> Headers:
    return [
        (name, value)
        for name, value in message.headers.raw_items()
        if name.lower() not in _OF_ONE_HOP and not name.lower().startswith(prefixes)
    ]


def _framing(message: h11.Request | h11.Response) -> Headers:
    given = dict(message.headers)
    names = [name for name in (b"transfer-encoding", b"content-length") if name in given]
    return [(name.title(), given[name]) for name in names[:1]]


def _host_only(cookie: bytes) -> bytes:
    value, *attributes = cookie.split(b";")
    kept = (each for each in attributes if each.partition(b"=")[0].strip().lower() != b"domain")
    return b";".join([value, *kept]).strip()
