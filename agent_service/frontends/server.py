"""uvicorn, as one more task of the agent's event loop."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from workcell._common.channels import check_tls_files, is_local
from workcell._server.serving import HEADER_SECONDS, STOP_GRACE_SECONDS
from workcell.errors import ConfigurationError
from workcell.settings import Settings

MAX_FRAME_BYTES = 8 * 1024 * 1024
STOP_SECONDS = 3
# Longer than proxies keep an idle connection, so that none reuses one just as it closes.
IDLE_SECONDS = 75


class _TimedProtocol(H11Protocol):
    """uvicorn's only timer runs after a reply, and any byte stops it.

    This one bounds the rest of the time in which no handler runs: until a request's headers are
    whole, and while the body of a refused one is skipped.
    """

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._time()

    def _time(self) -> None:
        is_handled = self.cycle and not self.cycle.response_complete
        if self in self.connections and not is_handled:  # an upgrade takes it out of them
            self._timer = self._timer or self.loop.call_later(HEADER_SECONDS, self.transport.abort)
        elif self._timer:
            self._timer.cancel()
            self._timer = None


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to the service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # A stream lasts as long as its task, so it is cut; its reader resumes after the restart.
        asyncio.get_running_loop().call_later(STOP_GRACE_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@asynccontextmanager
async def serving_http(
    app: ASGIApp, address: str, settings: Settings, *, plaintext: bool
) -> AsyncIterator[str]:
    """Serves for the length of the block, and gives the URL with its real port."""
    host, _, port = address.rpartition(":")
    host, tls = host or "127.0.0.1", _tls(settings)
    if not (tls or plaintext or is_local(f"{host}:{port}")):
        raise ConfigurationError(
            f"--http {address} is not a loopback address, so it needs TLS. Set WORKCELL_TLS_CERT "
            "and WORKCELL_TLS_KEY, or pass --plaintext on a network that you trust."
        )
    config = uvicorn.Config(
        app,
        http=_TimedProtocol,
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,  # or any local caller could choose its address in the audit log
        ws_max_size=MAX_FRAME_BYTES,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=STOP_SECONDS,
        ssl_context_factory=(lambda *_: tls) if tls else None,
    )
    server = _Server(config)
    with _listen(host, port) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"{'https' if tls else 'http'}://{host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


def _listen(host: str, port: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), int(port)), family=family)
    except (OSError, ValueError, OverflowError):
        raise ConfigurationError(
            f"Can't listen on {host}:{port}: the port is in use, or the address is not this "
            "machine's HOST:PORT. Choose another with --http."
        ) from None


def _tls(settings: Settings) -> ssl.SSLContext | None:
    check_tls_files(settings)
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.tls_cert, settings.tls_key)
    if settings.tls_client_ca:
        context.load_verify_locations(settings.tls_client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
