"""Decides whether a host may be reached, and by which addresses or proxy."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_network

from sandbox_service.egress.access import Access, refusal, unreachable
from sandbox_service.egress.dialing import DialError, NoServerError, Route, dial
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
from sandbox_service.egress.upstream import UpstreamProxies, UpstreamProxy
from workcell._server.hosts import is_name
from workcell.errors import WorkcellError

MAX_ADDRESSES = 4  # of one name, tried in turn
# Behind a proxy, the name server may never answer for a public name.
RESOLVE_BEHIND_PROXY_SECONDS = 5
KEEP_PROOF_SECONDS = 300

_NOT_PUBLIC = "it has no public address, nor one in WORKCELL_EGRESS_PRIVATE_ADDRESSES"
_NOT_PROVEN = (
    f"{_NOT_PUBLIC}. If only the proxy can resolve it, the operator names it in "
    "WORKCELL_EGRESS_HOSTS"
)


class Router:
    def __init__(
        self,
        settings: EgressSettings,
        proxies: UpstreamProxies,
        trust: Callable[[], Awaitable[ssl.SSLContext]],
        host_networks: Callable[[], Awaitable[list[Network]]] | None,
    ) -> None:
        self._hosts = settings.egress_hosts
        self._listed = [ip_network(text) for text in settings.egress_private_addresses]
        self._own = [ip_network(text) for text in settings.egress_own_addresses]
        self._proxies = proxies
        self._trust = trust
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
                target = await self._target_for(proxy, host, port, access)
                return Route([target], proxy, is_forwarded=not is_tunnel)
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

    async def _target_for(self, proxy: UpstreamProxy, host: str, port: int, access: Access) -> str:
        """The proxy gets the name where that is safe, since its own rules go by names."""
        addresses = None
        if (host, port) not in access.proofs:
            with suppress(TimeoutError):
                async with asyncio.timeout(RESOLVE_BEHIND_PROXY_SECONDS if is_name(host) else None):
                    addresses = await access.resolver.addresses(host)
        if not addresses and is_name(host):
            if (host, port) not in access.proofs:
                access.proofs[host, port] = asyncio.create_task(
                    self._prove_public(proxy, host, port, access)
                )
                access.proofs[host, port].add_done_callback(partial(_expire, access, host, port))
            await asyncio.shield(access.proofs[host, port])
            return host
        reachable = await self._reachable(addresses or [], port, access)
        if not reachable:
            raise refusal(host, access, _NOT_PROVEN)
        return host if len(reachable) == len(addresses or ()) else reachable[0]

    async def _prove_public(
        self, proxy: UpstreamProxy, host: str, port: int, access: Access
    ) -> None:
        """For a name that only the proxy can resolve.

        Anyone can point a name of theirs at a private address, but the server there then has no
        certificate for it.
        """
        if matches((pattern for pattern in self._hosts if pattern != "*"), host):
            return
        if looks_internal(host):
            raise refusal(host, access, _NOT_PROVEN)
        if access.is_named_by_operator(host):
            return
        route, trust = Route([host], self._proxies.for_tunnels or proxy), await self._trust()
        try:
            _, writer = await dial(route, host, 443 if port == 80 else port, trust, tls=True)
        except NoServerError:
            raise refusal(host, access, _NOT_PROVEN) from None
        except DialError as error:
            raise unreachable(host, str(error)) from None
        writer.transport.abort()


def _expire(access: Access, host: str, port: int, proof: asyncio.Task[None]) -> None:
    if proof.cancelled() or proof.exception():
        del access.proofs[host, port]
    else:
        asyncio.get_running_loop().call_later(KEEP_PROOF_SECONDS, access.proofs.pop, (host, port))
