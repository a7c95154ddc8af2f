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
from workcell._server.credentials import HostCredential

# After a pause, a sandbox may move this many seconds' worth of bytes at once.
BURST_SECONDS = 0.25
# A tunnel that has been silent for this long gives way to a connection that is waiting.
IDLE_SECONDS = 60
# Of one sandbox at once: the bodies that are held until they have been judged.
MAX_BUFFERED_BODIES = 4


@dataclass(eq=False)
class _Grant:
    patterns: tuple[str, ...]
    downloads_only: bool
    credentials: tuple[HostCredential, ...]


@dataclass(eq=False)
class Tunnel:
    host: str
    port: int
    deadline: asyncio.Timeout
    may_upload: bool = False  # It carries something that is not known to be a download.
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
        self.buffers = asyncio.Semaphore(MAX_BUFFERED_BODIES)
        self._credentials = credentials
        self._patterns = host_patterns(allowed_hosts)
        self._grants: list[_Grant] = []
        self._tunnels: set[Tunnel] = set()
        self.burst_bytes = max(1, int(bytes_per_second * BURST_SECONDS))
        self.bandwidth = AsyncLimiter(self.burst_bytes, self.burst_bytes / bytes_per_second)

    def allows(self, host: str) -> bool:
        return matches(self._patterns, host) or any(
            matches(grant.patterns, host) for grant in self._grants
        )

    def allows_uploads(self, host: str) -> bool:
        return matches(self._patterns, host) or any(
            matches(grant.patterns, host) for grant in self._grants if not grant.downloads_only
        )

    def must_intercept(self, tunnel: Tunnel, *, is_tls: bool) -> bool:
        credentials, _ = self.credentials(tunnel, is_tls=is_tls, is_download=True)
        return bool(credentials) or not self.allows_uploads(tunnel.host)

    def credentials(
        self, tunnel: Tunnel, *, is_tls: bool, is_download: bool
    ) -> tuple[list[HostCredential], bool]:
        """Those for one request, and whether any of them is a command's.

        Of two for one header, a later command's wins, and then the one that names the port.
        """
        of_commands = [grant.credentials for grant in self._grants if is_download]
        chosen = {
            credential.header: credential
            for group in (self._credentials, *of_commands)
            for credential in sorted(group, key=lambda each: each.port is not None)
            if credential.covers(tunnel.host, tunnel.port, is_tls=is_tls)
        }
        return [*chosen.values()], any(each not in self._credentials for each in chosen.values())

    @contextmanager
    def grant(
        self,
        hosts: Iterable[str],
        credentials: tuple[HostCredential, ...] = (),
        *,
        downloads_only: bool = False,
    ) -> Iterator[None]:
        """Allows more while one command runs, and then cuts the tunnels that depended on it."""
        self._grants.append(grant := _Grant(host_patterns(hosts), downloads_only, credentials))
        try:
            yield
        finally:
            self._grants.remove(grant)
            for tunnel in self._tunnels:
                if not (self.allows_uploads if tunnel.may_upload else self.allows)(tunnel.host):
                    tunnel.cut()

    def cut_idlest_tunnel(self) -> None:
        silent = (tunnel for tunnel in self._tunnels if not tunnel.transfers)
        idlest = min(silent, key=lambda tunnel: tunnel.last_used, default=None)
        if idlest and time.monotonic() - idlest.last_used >= IDLE_SECONDS:
            idlest.cut()

    @asynccontextmanager
    async def tunnel(self, host: str, port: int) -> AsyncIterator[Tunnel]:
        """Ends the block with TimeoutError when the tunnel is cut."""
        async with asyncio.timeout(None) as deadline:
            self._tunnels.add(tunnel := Tunnel(host, port, deadline))
            try:
                yield tunnel
            finally:
                self._tunnels.remove(tunnel)
