"""What both clients need of a connection: the token, typed errors, and patience with an outage."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import IO, Any, ClassVar, Self, TypeVar

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from workcell._common.channels import CHUNK_BYTES, open_channel
from workcell._common.keepalive import HEARTBEATS_HEADER
from workcell._common.tenant_limits import RATE_LIMITED
from workcell._common.tracing import trace_headers
from workcell.errors import (
    ConfigurationError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    WorkcellError,
    from_rpc_error,
)
from workcell.settings import Settings

RECONNECT_SECONDS = 60.0
# A service that has never answered is more likely missing than restarting.
FIRST_CONTACT_SECONDS = 2.0
HEALTH_TIMEOUT_SECONDS = 10.0
RETRY_PAUSE_SECONDS = 0.1
# Longer than gRPC tries to connect, so a call that lasted this long had reached the service.
STEADY_SECONDS = 30.0

T = TypeVar("T")
M = TypeVar("M", bound=Message)


def build(kind: type[M], **fields: Any) -> M:
    for name, value in fields.items():
        field = kind.DESCRIPTOR.fields_by_name.get(name)
        if isinstance(value, str) and field and field.is_repeated:  # protobuf takes its letters
            raise InvalidArgumentError("BAD_REQUEST", f"{name} takes a list, not a string.")
    try:
        return kind(**fields)
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidArgumentError("BAD_REQUEST", f"Not a valid {kind.__name__}: {error}") from None


async def chunks(first: Any, file: IO[bytes]) -> AsyncIterator[Any]:
    """The messages of an upload: `first`, then the whole file as `data`."""
    yield first
    file.seek(0)
    while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
        yield type(first)(data=data)


class Outage:
    """Paces the repeats of one call, and ends them when they have failed for too long."""

    def __init__(self, address: str, seconds: float) -> None:
        self._address = address
        self._seconds = seconds
        self._since: float | None = None
        self._last_try = time.monotonic()

    def end(self) -> None:
        self._since = None

    async def wait(self, error: WorkcellError) -> None:
        # gRPC reports some broken connections as UNKNOWN, and puts INTERNAL in place of a refusal
        # that crosses an upload's write. The services never give these reasons.
        is_outage = isinstance(error, UnavailableError) or error.reason in ("UNKNOWN", "INTERNAL")
        if not is_outage and error.reason != RATE_LIMITED:
            raise error
        now = time.monotonic()
        if self._since is None or now - self._last_try > STEADY_SECONDS:
            self._since = now
        if now - self._since >= self._seconds:
            if not is_outage:
                raise error
            raise UnavailableError(
                error.reason,
                f"Can't reach Workcell at {self._address}. Check the address, or start it with "
                f"`workcell serve`. ({error})",
            )
        await asyncio.sleep(RETRY_PAUSE_SECONDS)
        self._last_try = time.monotonic()


class Connection:
    """Make it inside the event loop that uses it, and close it, as with `async with`."""

    service: ClassVar[str]

    def __init__(
        self,
        address: str,
        token: str,
        settings: Settings,
        plaintext: bool,
        reconnect_seconds: float,
    ) -> None:
        if not (token.isascii() and token.isprintable()):
            raise ConfigurationError("The token is not plain ASCII on one line. Copy it again.")
        self.address = address
        self._token = token
        self.channel = open_channel(address, settings, plaintext=plaintext)
        self._reconnect_seconds = reconnect_seconds
        self._has_answered = False

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The token, and the calling program's trace if it has one."""
        return (("authorization", f"Bearer {self._token}"), *trace_headers().items())

    async def close(self) -> None:
        await self.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def outage(self) -> Outage:
        return Outage(self.address, self._reconnect_seconds)

    async def connect(self) -> None:
        """Every call does this first; it costs nothing once the service has answered."""
        outage = Outage(self.address, min(FIRST_CONTACT_SECONDS, self._reconnect_seconds))
        while not self._has_answered:
            health: Any = health_pb2_grpc.HealthStub(self.channel)
            try:
                await health.Check(
                    health_pb2.HealthCheckRequest(service=self.service),
                    timeout=HEALTH_TIMEOUT_SECONDS,
                )
                self._has_answered = True
            except grpc.aio.AioRpcError as error:
                if error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED):
                    raise FailedPreconditionError(
                        "WRONG_SERVICE", f"{self.address} is no {self.service}. Check the port."
                    ) from None
                await outage.wait(UnavailableError("UNAVAILABLE", str(error.details())))

    async def repeating(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Only for calls that are safe to repeat."""
        await self.connect()
        outage = self.outage()
        while True:
            try:
                return await attempt()
            except grpc.aio.AioRpcError as error:
                await outage.wait(from_rpc_error(error))

    async def call(self, method: Callable[..., Awaitable[T]], request: Message) -> T:
        return await self.repeating(lambda: method(request, metadata=self.metadata))

    async def pages(self, method: Callable[..., Any], request: Any) -> AsyncIterator[Any]:
        while True:
            page = await self.call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def download(self, method: Callable[..., Any], request: Message) -> bytes:
        async def attempt() -> bytes:
            return b"".join([piece.data async for piece in method(request, metadata=self.metadata)])

        return await self.repeating(attempt)

    async def replies(self, method: Callable[..., Any], request: Message) -> AsyncGenerator[Any]:
        """One streaming call, which is hung up when the generator is closed."""
        call = method(request, metadata=(*self.metadata, (HEARTBEATS_HEADER, "true")))
        try:
            async for reply in call:
                if reply.ByteSize():
                    yield reply
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error) from None
        finally:
            call.cancel()
