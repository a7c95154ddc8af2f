"""What one sandbox may do on the network at this moment."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiolimiter import AsyncLimiter

from sandbox_service.egress.contacts import ContactLog
from sandbox_service.egress.resolver import Resolver
from sandbox_service.egress.rules import host_patterns, matches
from workcell.credentials import HostCredential

# After a pause, a sandbox may move this many seconds' worth of bytes at once.
BURST_SECONDS = 0.25
# A tunnel that has been silent for this long gives way to a connection that is waiting.
IDLE_SECONDS = 60


@dataclass(eq=False)
class _Grant:
    patterns: tuple[str, ...]


@dataclass(eq=False)
class Tunnel:
    host: str
    deadline: asyncio.Timeout
    transfers: int = 0
    last_used: float = field(default_factory=time.monotonic)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Bytes that wait for bandwidth, or for their reader, are not silence."""
        self.transfers += 1
        try:
            yield
        finally:
            self.transfers -= 1
            self.last_used = time.monotonic()

    def cut(self) -> None:
        if not self.deadline.expired():
            self.deadline.reschedule(0)


class Access:
    """Made by `Gate.access`, and kept for the life of the sandbox."""

    def __init__(
        self,
        allowed_hosts: Iterable[str],
        bytes_per_second: int,
        credentials: tuple[HostCredential, ...],
    ) -> None:
        self.resolver = Resolver()
        self.contacts = ContactLog()
        self._credentials = credentials
        self._patterns = host_patterns(allowed_hosts)
        self._grants: set[_Grant] = set()
        self._tunnels: set[Tunnel] = set()
        self.burst_bytes = max(1, int(bytes_per_second * BURST_SECONDS))
        self.bandwidth = AsyncLimiter(self.burst_bytes, self.burst_bytes / bytes_per_second)

    def allows(self, host: str) -> bool:
        return matches(self._patterns, host) or any(
            matches(grant.patterns, host) for grant in self._grants
        )

    @contextmanager
    def grant(self, hosts: Iterable[str]) -> Iterator[None]:
        """Allows more hosts while one command runs, and then cuts their tunnels."""
        grant = _Grant(host_patterns(hosts))
        self._grants.add(grant)
        try:
            yield
        finally:
            self._grants.remove(grant)
            for tunnel in self._tunnels:
                if not self.allows(tunnel.host):
                    tunnel.cut()

    def cut_idlest_tunnel(self) -> None:
        silent = (tunnel for tunnel in self._tunnels if not tunnel.transfers)
        idlest = min(silent, key=lambda tunnel: tunnel.last_used, default=None)
        if idlest and time.monotonic() - idlest.last_used >= IDLE_SECONDS:
            idlest.cut()

    @asynccontextmanager
    async def tunnel(self, host: str) -> AsyncIterator[Tunnel]:
        """Ends the block with TimeoutError when the tunnel is cut."""
        async with asyncio.timeout(None) as deadline:
            self._tunnels.add(tunnel := Tunnel(host, deadline))
            try:
                yield tunnel
            finally:
                self._tunnels.remove(tunnel)
