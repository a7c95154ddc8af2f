"""The port that browsers connect to. It serves previews, and nothing else."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from weakref import WeakValueDictionary

import h11

from sandbox_service.background import BackgroundTasks
from sandbox_service.egress.interception import LINGER_SECONDS, Peer
from sandbox_service.instance import Instance
from sandbox_service.lifecycle.registry import SandboxRegistry
from sandbox_service.previews.exchange import exchange
from sandbox_service.previews.names import Labels, Preview
from sandbox_service.previews.site import Site
from sandbox_service.settings import SandboxSettings
from workcell._common.channels import is_local
from workcell.errors import (
    ConfigurationError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    WorkcellError,
)

MAX_CONNECTIONS = 4096
# Requests under way or waiting, so that one tenant's pages can't take every connection.
MAX_REQUESTS_OF_TENANT = 1024
# Requests and WebSockets at once. Each may hold a stream's window of memory. More wait their turn.
MAX_REQUESTS_OF_SANDBOX = 128
TURN_SECONDS = 30
# Under way or waiting, so that one preview's visitor can't shut out the tenant's other previews.
MAX_ADMITTED_OF_SANDBOX = 384
# For a request's head, and for a closing connection's last bytes.
IDLE_SECONDS = 30
READ_BYTES = 64 * 1024
# Below the ports that systems give to outgoing connections, and above those that browsers block.
DEFAULT_PORTS = range(20_000, 30_000)

# A visitor is told only this: an error's own message may be the guest's, or name the sandbox.
_PAGES = {
    "BAD_REQUEST": (HTTPStatus.BAD_REQUEST, "This is not an HTTP/1.1 request for a path."),
    "NO_PREVIEW": (HTTPStatus.NOT_FOUND, "There is no such preview."),
    "PREVIEW_EXPIRED": (HTTPStatus.GONE, "This preview has expired. Ask for a new one."),
    "SANDBOX_NOT_FOUND": (HTTPStatus.GONE, "This preview's sandbox has ended."),
    "PORT_CLOSED": (HTTPStatus.BAD_GATEWAY, "No server is listening on this preview's port yet."),
    "NOT_HTTP": (HTTPStatus.BAD_GATEWAY, "The server in the sandbox sent no HTTP response."),
    "SANDBOX_PAUSED": (HTTPStatus.SERVICE_UNAVAILABLE, "This preview's sandbox is paused."),
    "SANDBOX_BUSY": (HTTPStatus.SERVICE_UNAVAILABLE, "This preview has too many open requests."),
}
_OTHER_PAGE = (HTTPStatus.SERVICE_UNAVAILABLE, "The sandbox can't be reached now. Try again.")


class _Socket:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> bytes:
        return await self._reader.read(READ_BYTES)

    async def write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(data)
        await self._writer.drain()


class PreviewServer:
    def __init__(self, registry: SandboxRegistry, instance: Instance, site: Site | None) -> None:
        self._registry = registry
        self._instance = instance
        self._labels = Labels(instance.key_for("previews"))
        self._configured_site = site
        self._tasks = BackgroundTasks()
        self._connections = 0
        self._of_tenants: Counter[str] = Counter()
        self._of_sandboxes: Counter[str] = Counter()
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def new_url(self, preview: Preview) -> str:
        return self._site.url_of(self._labels.new(preview))

    @asynccontextmanager
    async def serving(self, settings: SandboxSettings, *, plaintext: bool) -> AsyncIterator[None]:
        address = settings.preview_address
        server = await (self._listen(address, plaintext) if address else self._listen_by_default())
        port = server.sockets[0].getsockname()[1]
        self._site = self._configured_site or Site("http", "localhost", f":{port}")
        try:
            yield
        finally:
            server.close()
            await self._tasks.cancel()

    async def _listen(self, address: str, plaintext: bool) -> asyncio.Server:
        if not (plaintext or is_local(address)):
            raise ConfigurationError(
                "WORKCELL_PREVIEW_ADDRESS is served with no TLS. Use a loopback address behind a "
                "proxy that has TLS, or pass --plaintext on a network that you trust."
            )
        host, _, port = address.rpartition(":")
        try:
            return await asyncio.start_server(self._accept, host.strip("[]"), int(port))
        except (OSError, ValueError, OverflowError) as error:
            raise ConfigurationError(
                f"Can't serve previews on {address}: {error}. Set WORKCELL_PREVIEW_ADDRESS to a "
                "free HOST:PORT."
            ) from None

    async def _listen_by_default(self) -> asyncio.Server:
        """Each instance has its usual port, so that its URLs outlive a restart."""
        usual = DEFAULT_PORTS[int(self._instance.id, 16) % len(DEFAULT_PORTS)]
        with suppress(OSError):
            return await asyncio.start_server(self._accept, "127.0.0.1", usual)
        return await asyncio.start_server(self._accept, "127.0.0.1", 0)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._connections >= MAX_CONNECTIONS:
            writer.transport.abort()
        else:
            self._connections += 1
            self._tasks.spawn(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        browser = Peer(_Socket(reader, writer), h11.SERVER)
        try:
            with suppress(OSError, h11.ProtocolError):  # A TimeoutError is an OSError.
                while await self._answer_next(browser):
                    pass
                await _linger(browser)
                writer.close()
                async with asyncio.timeout(IDLE_SECONDS):
                    await writer.wait_closed()
        finally:
            self._connections -= 1
            writer.transport.abort()

    async def _answer_next(self, browser: Peer) -> bool:
        """Routes each request by itself: a proxy sends many previews' over one connection."""
        try:
            if not (request := await _next_request(browser)):
                return False
            await self._answer(browser, request)
        except WorkcellError as error:
            if browser.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
                raise ConnectionAbortedError from None
            await browser.connection.write(_page(error.reason))
            return False
        return browser.start_next()

    async def _answer(self, browser: Peer, request: h11.Request) -> None:
        host = dict(request.headers).get(b"host", b"").decode("latin-1")
        if not (preview := self._labels.read(self._site.label_in(host))):
            raise NotFoundError("NO_PREVIEW", "")
        if (seconds_left := preview.expire_time - time.time()) <= 0:
            raise NotFoundError("PREVIEW_EXPIRED", "")
        lease = await self._registry.find(preview.sandbox_id, None)
        try:
            with (
                _counted(self._of_tenants, lease.claim.tenant, MAX_REQUESTS_OF_TENANT),
                _counted(self._of_sandboxes, preview.sandbox_id, MAX_ADMITTED_OF_SANDBOX),
            ):
                async with asyncio.timeout(seconds_left), self._turn(preview.sandbox_id):
                    with lease.sandbox.call({"op": "connect", "port": preview.port}) as stream:
                        await exchange(browser, request, stream, self._site.scheme)
        except TimeoutError:
            raise NotFoundError("PREVIEW_EXPIRED", "") from None

    @asynccontextmanager
    async def _turn(self, sandbox_id: str) -> AsyncIterator[None]:
        turns = self._turns.setdefault(sandbox_id, asyncio.Semaphore(MAX_REQUESTS_OF_SANDBOX))
        try:
            async with asyncio.timeout(TURN_SECONDS):
                await turns.acquire()
        except TimeoutError:
            raise ResourceExhaustedError("SANDBOX_BUSY", "") from None
        try:
            yield
        finally:
            turns.release()


@contextmanager
def _counted(requests: Counter[str], owner: str, most: int) -> Iterator[None]:
    if requests[owner] >= most:
        raise ResourceExhaustedError("SANDBOX_BUSY", "")
    requests[owner] += 1
    try:
        yield
    finally:
        requests[owner] -= 1
        if not requests[owner]:
            del requests[owner]


async def _next_request(browser: Peer) -> h11.Request | None:
    with suppress(h11.RemoteProtocolError):
        async with asyncio.timeout(IDLE_SECONDS):
            request = await browser.receive()
        if not isinstance(request, h11.Request):
            return None
        if request.target.startswith(b"/") and request.method != b"CONNECT":
            return request
    raise InvalidArgumentError("BAD_REQUEST", "")


async def _linger(browser: Peer) -> None:
    """A browser that is still sending would otherwise meet a reset, and never read the answer."""
    if browser.http.their_state in (h11.SEND_BODY, h11.ERROR):
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while await browser.connection.read():
                    pass


def _page(reason: str) -> bytes:
    status, text = _PAGES.get(reason, _OTHER_PAGE)
    return (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain\r\n"
        f"Content-Length: {len(text) + 1}\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n"
        f"{text}\n"
    ).encode()
