"""What one sandbox may do on the network at this moment, what it has tried, and the refusals."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiolimiter import AsyncLimiter

from sandbox_service.egress.resolver import Resolver
from sandbox_service.egress.rules import host_patterns, matches
from workcell import errors
from workcell._server.credentials import HostCredential
from workcell._server.logs import log
from workcell.errors import WorkcellError

MAX_REFUSED_HOSTS = 20
MAX_REACHED_HOSTS = 200
# Of the commands that used the network, for a caller that attaches again.
MAX_REMEMBERED_COMMANDS = 64
# After a pause, a sandbox may move this many seconds' worth of bytes at once.
BURST_SECONDS = 0.25
# A tunnel that has been silent for this long gives way to a connection that is waiting.
IDLE_SECONDS = 60
# Of one sandbox at once: the bodies that are held until they have been judged.
MAX_BUFFERED_BODIES = 4
_HTTP_STATUS = {errors.InvalidArgumentError: 400, errors.PermissionDeniedError: 403}


@dataclass(eq=False)
class Contacts:
    """Dictionaries as ordered sets."""

    reached: dict[str, None] = field(default_factory=dict)
    refused: dict[str, None] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """By host, the failures that allowing it would not cure."""


class ContactLog:
    def __init__(self) -> None:
        self._recording: list[tuple[str, Contacts]] = []
        self._remembered: dict[str, Contacts] = {}

    def of(self, command_id: str) -> Contacts:
        running = (contacts for name, contacts in self._recording if name == command_id)
        return next(running, None) or self._remembered.get(command_id) or Contacts()

    @contextmanager
    def recording(self, command_id: str) -> Iterator[Contacts]:
        """Every call that attaches to a command adds to the same record."""
        entry = (command_id, contacts := self.of(command_id))
        self._recording.append(entry)
        try:
            yield contacts
        finally:
            self._recording.remove(entry)
            if contacts.reached or contacts.refused or contacts.errors:
                self._remembered[command_id] = contacts
                if len(self._remembered) > MAX_REMEMBERED_COMMANDS:
                    del self._remembered[next(iter(self._remembered))]

    def note_reached(self, host: str) -> None:
        for _, contacts in self._recording:
            if len(contacts.reached) < MAX_REACHED_HOSTS:
                contacts.reached[host] = None

    def note_refused(self, host: str) -> None:
        for _, contacts in self._recording:
            if len(contacts.refused) < MAX_REFUSED_HOSTS:
                contacts.refused[host] = None

    def note_error(self, host: str, error: WorkcellError) -> WorkcellError:
        for _, contacts in self._recording:
            if len(contacts.errors) < MAX_REFUSED_HOSTS:
                contacts.errors[host] = error.message
        return error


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
        *,
        is_operators: bool = False,
    ) -> None:
        self.resolver = Resolver()
        self.unresolved: set[str] = set()
        """Behind a proxy, the names for which the name server has lately kept the gate waiting."""
        self._is_operators = is_operators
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

    def is_named_by_operator(self, host: str) -> bool:
        """In full, so that no command has chosen the name."""
        lists = [self._patterns, *(grant.patterns for grant in self._grants)]
        return self._is_operators and any(host in patterns for patterns in lists)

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


def unreachable(host: str, why: str) -> WorkcellError:
    # Not UNAVAILABLE, which tells a caller that this service is down.
    message = f"Can't get an answer from {host}: {why}."
    return errors.FailedPreconditionError("HOST_UNREACHABLE", message)


def refusal(host: str, access: Access, why: str, verdict: str = "is not allowed") -> WorkcellError:
    access.contacts.note_refused(host)
    log.debug("host_refused", host=host, why=why)
    return errors.PermissionDeniedError("HOST_NOT_ALLOWED", f"The host {host} {verdict}: {why}.")


def error_response(error: WorkcellError) -> bytes:
    """pip shows only the status line, npm a JSON body's `error`, and git a text/plain body."""
    body = json.dumps({"error": error.message}) + "\n"
    return (
        f"HTTP/1.1 {_HTTP_STATUS.get(type(error), 502)} {error.message}\r\n"
        f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
        f"Connection: close\r\n\r\n{body}"
    ).encode()
