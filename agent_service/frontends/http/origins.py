"""Which web pages may call the HTTP port."""

import ipaddress
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from agent_service.frontends.settings import HttpSettings

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def is_allowed_origin(connection: HTTPConnection, settings: HttpSettings) -> bool:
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
