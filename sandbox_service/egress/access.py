"""What one sandbox may do on the network at this moment."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiolimiter import AsyncLimiter

from sandbox_service.egress.rules import host_patterns, matches

MAX_REFUSED_HOSTS = 20
# After a pause, a sandbox may move this many seconds' worth of bytes at once.
BURST_SECONDS = 0.25


@dataclass(eq=False)
class _Grant:
    patterns: tuple[str, ...]
    refused_hosts: list[str] = field(default_factory=list)


class Access:
    """Made by `Gate.access`, and kept for the life of the sandbox."""

    def __init__(self, allowed_hosts: Iterable[str], bytes_per_second: int) -> None:
        self.connections = 0
        self._patterns = host_patterns(allowed_hosts)
        self._grants: set[_Grant] = set()
        self._tunnels: dict[asyncio.Timeout, str] = {}
        self.burst_bytes = max(1, int(bytes_per_second * BURST_SECONDS))
        self.bandwidth = AsyncLimiter(self.burst_bytes, self.burst_bytes / bytes_per_second)

    def allows(self, host: str) -> bool:
        return matches(self._patterns, host) or any(
            matches(grant.patterns, host) for grant in self._grants
        )

    @contextmanager
    def grant(self, hosts: Iterable[str]) -> Iterator[list[str]]:
        """Allows more hosts, or none, while one command runs, and then cuts their tunnels.

        Gives a list that fills with the hosts refused meanwhile, for `Exit.refused_hosts`.
        """
        grant = _Grant(host_patterns(hosts))
        self._grants.add(grant)
        try:
            yield grant.refused_hosts
        finally:
            self._grants.remove(grant)
            for tunnel, host in self._tunnels.items():
                if not self.allows(host) and not tunnel.expired():
                    tunnel.reschedule(0)

    def note_refusal(self, host: str) -> None:
        for grant in self._grants:
            if host not in grant.refused_hosts and len(grant.refused_hosts) < MAX_REFUSED_HOSTS:
                grant.refused_hosts.append(host)

    @asynccontextmanager
    async def while_allowed(self, host: str) -> AsyncIterator[None]:
        """Ends the block with TimeoutError when the last grant that allows the host ends."""
        async with asyncio.timeout(None) as tunnel:
            self._tunnels[tunnel] = host
            try:
                yield
            finally:
                del self._tunnels[tunnel]
