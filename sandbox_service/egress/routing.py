"""Decides whether a host may be reached, and by which addresses or proxy."""

import asyncio
from collections.abc import Awaitable, Callable
from ipaddress import ip_network

from sandbox_service.egress.access import Access, refusal, unreachable
from sandbox_service.egress.dialing import Route
from sandbox_service.egress.resolver import interface_networks
from sandbox_service.egress.rules import (
    Address,
    Network,
    is_reachable,
    looks_internal,
    matches,
    unwrapped,
)
from sandbox_service.egress.settings import EgressSettings
from sandbox_service.egress.upstream import UpstreamProxies
from workcell._server.hosts import is_name
from workcell.errors import WorkcellError

MAX_ADDRESSES = 4  # of one name, tried in turn
# Behind a proxy, the name server may never answer for a public name.
RESOLVE_BEHIND_PROXY_SECONDS = 5
KEEP_UNRESOLVED_SECONDS = 300

_NOT_PUBLIC = "it has no public address, nor one in WORKCELL_EGRESS_PRIVATE_ADDRESSES"
_NOT_KNOWN = (
    f"{_NOT_PUBLIC}. If only the proxy can resolve it, the operator names it in "
    "WORKCELL_EGRESS_HOSTS"
)


class Router:
    def __init__(
        self,
        settings: EgressSettings,
        proxies: UpstreamProxies,
        host_networks: Callable[[], Awaitable[list[Network]]] | None,
    ) -> None:
        self._hosts = settings.egress_hosts
        self._listed = [ip_network(text) for text in settings.egress_private_addresses]
        self._own = [ip_network(text) for text in settings.egress_own_addresses]
        self._proxies = proxies
        self._host_networks = host_networks

    async def route(self, host: str, port: int, access: Access, *, is_tunnel: bool) -> Route:
        """For a canonical host."""
        # The name comes first, since even a look-up carries data out.
        if not access.allows(host):
            raise refusal(host, access, "it is not in allowed_hosts")
        try:
            if not matches(self._hosts, host):
                raise refusal(host, access, "it is not in the operator's WORKCELL_EGRESS_HOSTS")
            if proxy := self._proxies.choose(host, port, is_tunnel=is_tunnel):
                if target := await self._target_for(host, port, access):
                    return Route([target], proxy, is_forwarded=not is_tunnel)
                return Route([host], self._proxies.for_tunnels or proxy, needs_certificate=True)
            return Route(await self._addresses(host, port, access))
        except WorkcellError as error:
            access.contacts.note_error(host, error)
            raise

    async def _addresses(self, host: str, port: int, access: Access) -> list[str]:
        """Connect to these, and never to the name."""
        addresses = await access.resolver.addresses(host)
        if addresses is None:
            cure = "" if self._proxies.all else ". Behind a proxy, the operator sets HTTPS_PROXY"
            raise unreachable(host, f"the name server did not answer{cure}")
        if reachable := await self._reachable(addresses, port, access):
            return reachable[:MAX_ADDRESSES]
        # The same for a name that doesn't exist, or a command could list a private network's names.
        raise refusal(host, access, _NOT_PUBLIC)

    async def _reachable(self, addresses: list[Address], port: int, access: Access) -> list[str]:
        own = self._own + await asyncio.to_thread(interface_networks)
        if self._host_networks and any(is_reachable(each) for each in addresses):
            own += await self._host_networks()
        # A command that reached a proxy could ask it for anything.
        proxies: list[Address] = []
        for proxy in self._proxies.all:
            if proxy.port == port:
                proxies += await access.resolver.addresses(proxy.host) or []
        return [
            str(each)
            for each in addresses
            if is_reachable(each, self._listed, own) and unwrapped(each) not in proxies
        ]

    async def _target_for(self, host: str, port: int, access: Access) -> str | None:
        """What to ask the proxy for, or None if only the server's certificate can vouch for it.

        A proxy's own rules go by names. But it looks a name up again, and whoever runs the name's
        DNS can then answer with a private address.
        """
        named = (pattern for pattern in self._hosts if pattern != "*")
        is_listed = matches(named, host)
        is_trusted = is_listed or access.is_named_by_operator(host)
        addresses = await _look_up_briefly(host, access)
        if not addresses and is_name(host):
            if looks_internal(host) and not is_listed:
                raise refusal(host, access, _NOT_KNOWN)
            return host if is_trusted else None
        reachable = await self._reachable(addresses, port, access)
        if not reachable:
            raise refusal(host, access, _NOT_KNOWN)
        if len(reachable) < len(addresses) or not is_name(host):
            return reachable[0]
        if is_trusted:
            return host
        return None if port in (80, 443) else reachable[0]


async def _look_up_briefly(host: str, access: Access) -> list[Address]:
    if host in access.unresolved:
        return []
    try:
        async with asyncio.timeout(RESOLVE_BEHIND_PROXY_SECONDS if is_name(host) else None):
            return await access.resolver.addresses(host) or []
    except TimeoutError:
        access.unresolved.add(host)
        loop = asyncio.get_running_loop()
        loop.call_later(KEEP_UNRESOLVED_SECONDS, access.unresolved.discard, host)
        return []
