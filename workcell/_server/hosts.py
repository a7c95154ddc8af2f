"""One spelling for each host, so that names can be compared."""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_network

MAX_HOST_LENGTH = 253

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
# Resolvers read `127.1`, `2130706433` and `0x7f.1` as addresses, so these are no names.
_NUMERIC_END = re.compile(r"(^|\.)(\d+|0x[0-9a-f]*)$")
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):(\d{1,5})", re.ASCII)


def canonical_host(text: str) -> str | None:
    """A lower-case ASCII name or an address in its usual form, or None if the text is neither."""
    if len(text) > MAX_HOST_LENGTH or "%" in text:
        return None
    with suppress(ValueError):
        return str(ip_address(text.removeprefix("[").removesuffix("]")))
    try:
        name = text.removesuffix(".").encode("idna").decode().lower()
    except UnicodeError:
        return None
    return name if is_name(name) else None


def is_name(host: str) -> bool:
    """Whether a canonical host is a name, and not an address."""
    return bool(_NAME.fullmatch(host)) and not _NUMERIC_END.search(host)


def no_proxy_covers(entry: str, host: str, port: int) -> bool:
    """A name covers those below it too. A network covers only a host that is an address."""
    if with_port := _WITH_PORT.fullmatch(entry):
        if int(with_port[2]) != port:
            return False
        entry = with_port[1]
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    name = canonical_host(entry.removeprefix("*").removeprefix("."))
    return entry == "*" or bool(name and f".{host}".endswith(f".{name}"))
