"""Carries a sandbox's outgoing connections from its guest to the egress gate."""

import asyncio
from contextlib import closing, suppress

from aiolimiter import AsyncLimiter

from sandbox_service.egress.access import Access
from sandbox_service.egress.gate import Gate
from sandbox_service.guest import frames, layout
from sandbox_service.lifecycle.sandbox import LiveSandbox
from sandbox_service.transport.channel import GuestStream
from workcell.errors import WorkcellError

MAX_CONNECTIONS = 256  # of one sandbox at once; more wait in the guest's listen backlog
MAX_CONNECTIONS_PER_SECOND = 200
IDLE_CHECK_SECONDS = 1

_PROXY_URL = f"http://127.0.0.1:{layout.PROXY_PORT}"
_PROXY_VARIABLES = {
    "http_proxy": _PROXY_URL,
    "https_proxy": _PROXY_URL,
    # Servers print 0.0.0.0 as their address, and people then ask for that.
    "no_proxy": "localhost,127.0.0.1,::1,0.0.0.0",
}
PROXY_ENV = {
    **_PROXY_VARIABLES,
    **{name.upper(): value for name, value in _PROXY_VARIABLES.items()},
    "NODE_USE_ENV_PROXY": "1",
}


class _Connection:
    """A stream, as the gate sees a connection."""

    def __init__(self, stream: GuestStream) -> None:
        self._stream = stream
        self._has_ended = False

    async def read(self) -> bytes:
        data = b""
        if not self._has_ended:
            with suppress(WorkcellError):
                _, data = await self._stream.read()
        self._has_ended = not data
        return data

    async def write(self, data: bytes) -> None:
        if data:
            await self._stream.write(data)


class Proxy:
    """Takes the connections that commands make to the guest's proxy port."""

    def __init__(self, sandbox: LiveSandbox, gate: Gate, access: Access) -> None:
        self.access = access
        self._sandbox = sandbox
        self._gate = gate
        self._intercepts = False
        self._acceptor: asyncio.Task[None] | None = None
        self._serving: set[asyncio.Task[None]] = set()
        sandbox.on_end.append(self._close)
        sandbox.on_reconnect.append(self._reopen)

    @property
    def is_open(self) -> bool:
        return self._acceptor is not None

    def authorities(self, *, intercepts: bool) -> str:
        """For a command to trust. The gate's own stays among them once any command has needed it,
        since the gate can't tell one command's connections from another's."""
        self._intercepts |= intercepts
        return self._gate.authorities(intercepts=self._intercepts)

    def open(self) -> None:
        """The guest listens before it reads any later request."""
        if not self._acceptor or self._acceptor.done():
            first = self._sandbox.open({"op": "accept"})
            self._acceptor = self._sandbox.spawn(self._accept(first))

    def _reopen(self) -> None:
        if self._acceptor:
            self._close()
            self.open()

    def _close(self) -> None:
        for task in filter(None, [self._acceptor, *self._serving]):
            task.cancel()
        self._acceptor = None

    async def _accept(self, stream: GuestStream) -> None:
        pace = AsyncLimiter(MAX_CONNECTIONS_PER_SECOND, 1)
        while (await stream.read())[0] == frames.STARTED:
            while len(self._serving) >= MAX_CONNECTIONS:
                self.access.cut_idlest_tunnel()
                await asyncio.wait(
                    self._serving, timeout=IDLE_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            task = self._sandbox.spawn(self._serve(stream))
            self._serving.add(task)
            task.add_done_callback(self._serving.discard)
            await pace.acquire()
            stream = self._sandbox.open({"op": "accept"})

    async def _serve(self, stream: GuestStream) -> None:
        with closing(stream):
            await self._gate.serve(_Connection(stream), self.access)
