"""gRPC calls that outlast a restart of the service, for the clients and for the agent service."""

# Older releases of grpcio can't subscript their callables' classes.
from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import IO, Any, TypeVar

import grpc
from google.protobuf.message import Message

from workcell._common.channels import CHUNK_BYTES, HEARTBEATS_HEADER
from workcell.errors import UnavailableError, WorkcellError, from_rpc_error
from workcell.sandbox.v1 import ExecRequest, ExecResponse

# Longer than gRPC tries to connect, so a call that lasted this long had reached the service.
STEADY_SECONDS = 30.0

T = TypeVar("T")
Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply", bound=Message)
Metadata = tuple[tuple[str, str], ...]
Consumer = Callable[[AsyncIterator[Reply]], Awaitable[T]]
"""Reads a stream. It may stop early, and is called afresh if the stream breaks."""
Source = Callable[[], AsyncGenerator[bytes, None]]
"""Gives the same bytes from their start each time, so that an upload can be retried."""


def source_of(content: bytes | IO[bytes]) -> Source:
    async def pieces() -> AsyncGenerator[bytes]:
        if isinstance(content, bytes):
            for start in range(0, len(content), CHUNK_BYTES):
                yield content[start : start + CHUNK_BYTES]
        else:
            content.seek(0)
            while data := await asyncio.to_thread(content.read, CHUNK_BYTES):
                yield data

    return pieces


def is_outage(error: WorkcellError) -> bool:
    # gRPC reports some broken connections as UNKNOWN, and says INTERNAL when a refusal or the
    # peer's death crosses a write. The services never give these reasons.
    return isinstance(error, UnavailableError) or error.reason in ("UNKNOWN", "INTERNAL")


class Outage:
    """Measures for how long one call has been failing, and tells `back_off`."""

    def __init__(self, back_off: Callable[[WorkcellError, float], Awaitable[None]]) -> None:
        self._back_off = back_off
        self._since: float | None = None
        self._last_attempt = time.monotonic()

    def end(self) -> None:
        self._since = None

    async def wait(self, error: WorkcellError) -> None:
        now = time.monotonic()
        if self._since is None or now - self._last_attempt > STEADY_SECONDS:
            self._since = now
        await self._back_off(error, now - self._since)
        self._last_attempt = time.monotonic()


class RetryingConnection(ABC):
    """Only for calls that are safe to repeat. A subclass says what to retry, and for how long."""

    @property
    @abstractmethod
    def metadata(self) -> Metadata: ...

    @abstractmethod
    async def before_attempt(self) -> None:
        """An error from here is never retried."""

    @abstractmethod
    async def back_off(self, error: WorkcellError, failing_seconds: float) -> None:
        """Waits until the next attempt is due, or raises to give up."""

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        outage = Outage(self.back_off)
        while True:
            await self.before_attempt()
            try:
                return await attempt()
            except grpc.aio.AioRpcError as error:
                await outage.wait(from_rpc_error(error))

    async def resume(self, attempt: Callable[[], AsyncGenerator[T]]) -> AsyncGenerator[T]:
        """Retries a stream. Each `attempt` must go on from where the last one broke."""
        outage = Outage(self.back_off)
        while True:
            await self.before_attempt()
            try:
                async with aclosing(attempt()) as items:
                    async for item in items:
                        outage.end()
                        yield item
                return
            except WorkcellError as error:
                await outage.wait(error)

    async def call(
        self, method: grpc.aio.UnaryUnaryMultiCallable[Request, Reply], request: Request
    ) -> Reply:
        return await self.retry(lambda: method(request, metadata=self.metadata))

    async def pages(
        self, method: grpc.aio.UnaryUnaryMultiCallable[Any, Reply], request: Any
    ) -> AsyncIterator[Reply]:
        while True:
            page: Any = await self.call(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def read(
        self,
        method: grpc.aio.UnaryStreamMultiCallable[Request, Reply],
        request: Request,
        consume: Consumer[Reply, T],
    ) -> T:
        async def attempt() -> T:
            call = method(request, metadata=self.metadata)
            try:
                return await consume(aiter(call))
            finally:
                call.cancel()

        return await self.retry(attempt)

    async def send(
        self,
        method: grpc.aio.StreamUnaryMultiCallable[Request, Reply],
        first: Request,
        source: Source,
    ) -> Reply:
        """Uploads `first`, and then each piece of `source` as a message's `data`."""
        kind: Any = type(first)

        async def attempt() -> Reply:
            call = method(metadata=self.metadata)
            try:
                async with aclosing(source()) as pieces:
                    await call.write(first)
                    async for piece in pieces:
                        await call.write(kind(data=piece))
                await call.done_writing()
                return await call
            except asyncio.InvalidStateError:  # the service has answered already
                return await call
            finally:
                call.cancel()

        return await self.retry(attempt)

    async def replies(
        self, method: grpc.aio.UnaryStreamMultiCallable[Request, Reply], request: Request
    ) -> AsyncGenerator[Reply]:
        """One streaming call with no retries, which is cancelled when the generator is closed."""
        call = method(request, metadata=(*self.metadata, (HEARTBEATS_HEADER, "true")))
        try:
            async for reply in call:
                if reply.ByteSize():
                    yield reply
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error) from None
        finally:
            call.cancel()

    async def exec(
        self,
        method: grpc.aio.UnaryStreamMultiCallable[ExecRequest, ExecResponse],
        request: ExecRequest,
    ) -> AsyncGenerator[ExecResponse]:
        """Yields each byte of a command's output once, however often it must attach again."""
        async with aclosing(self.resume(lambda: self.replies(method, request))) as replies:
            async for reply in replies:
                request.offset += len(reply.stdout) + len(reply.stderr)
                yield reply
