"""Which hosts and addresses may be reached. Nothing here makes a connection or a look-up."""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from itertools import islice

from workcell._server.hosts import MAX_HOST_LENGTH, canonical_host, is_name
from workcell.errors import InvalidArgumentError

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

MAX_PATTERNS = 256

# Spelled out because `is_global` differs between patch releases of Python.
_SPECIAL: list[Network] = [
    *map(IPv4Network, ["0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8"]),
    *map(IPv4Network, ["169.254.0.0/16", "172.16.0.0/12", "192.0.0.0/24", "192.0.2.0/24"]),
    *map(IPv4Network, ["192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24"]),
    *map(IPv4Network, ["203.0.113.0/24", "224.0.0.0/3"]),
    IPv4Network("168.63.129.16/32"),  # Azure's host agent, at an address that looks public
    *map(IPv6Network, ["2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20"]),
]
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# No public name server has these, and private networks and clouds use them.
_INTERNAL_DOMAINS = frozenset(
    "arpa corp home internal intranet lan local localdomain localhost private svc".split()
)
# Public services answer a name such as 10-0-0-1.example.com with the address in it.
_EMBEDDED_ADDRESS = re.compile(r"(?<![^.-])(?=((?:\d{1,3}[.-]){3}\d{1,3})[.-])")


def host_patterns(texts: Iterable[str]) -> tuple[str, ...]:
    """Checks `allowed_hosts`, and puts it in the form that `matches` takes."""
    listed = list(islice(texts, MAX_PATTERNS + 1))
    if len(listed) > MAX_PATTERNS:
        raise InvalidArgumentError(
            "BAD_HOST_PATTERN", f"List at most {MAX_PATTERNS} hosts; `*.example.com` covers many."
        )
    return tuple(_host_pattern(text.strip()) for text in listed)


def _host_pattern(text: str) -> str:
    if text == "*":
        return text
    host = canonical_host(text.removeprefix("*."))
    if host and not text.startswith("*."):
        return host
    if host and is_name(host):
        return f"*.{host}"
    raise InvalidArgumentError(
        "BAD_HOST_PATTERN",
        f"{text[:MAX_HOST_LENGTH]!r} is not a host pattern. Give a name such as example.com, "
        "*.example.com, an address or *, with no scheme, port or path.",
    )


def matches(patterns: Iterable[str], host: str) -> bool:
    """`*.example.com` covers names at any depth below example.com, but not that name itself."""
    return any(
        host == pattern or (pattern.startswith("*") and host.endswith(pattern[1:]))
        for pattern in patterns
    )


def unwrapped(address: Address) -> Address:
    """Where its packets end up."""
    is_wrapped = isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64)
    return IPv4Address(address.packed[-4:]) if is_wrapped else address


def is_reachable(
    address: Address, listed: Iterable[Network] = (), own: Iterable[Network] = ()
) -> bool:
    """Whether the address is public and not the machine's own, or else listed by the operator."""
    address = unwrapped(address)
    if any(address in network for network in listed):
        return True
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return not any(address in network for network in (*_SPECIAL, *own))


def looks_internal(name: str) -> bool:
    """Whether a name shows by its form that it leads to no public server."""
    if "." not in name or name.rpartition(".")[2] in _INTERNAL_DOMAINS:
        return True
    for text in _EMBEDDED_ADDRESS.findall(name):
        with suppress(ValueError):
            if not is_reachable(IPv4Address(text.replace("-", "."))):
                return True
    return False
