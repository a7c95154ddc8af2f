"""The agent service's connection to one sandbox service.

Calls outlast a restart of that service. Every changing call has an id, so repeating it is safe.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from agent_service.interruptions import FencedError, TaskFailedError
from agent_service.settings import AgentSettings
from workcell._common.channels import CHUNK_BYTES
from workcell._server.gateway import passed_on
from workcell.errors import UnavailableError, from_rpc_error
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub

T = TypeVar("T")
Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply", bound=Message)
Upload = TypeVar(
    "Upload",
    sandbox_pb.WriteFileRequest,
    sandbox_pb.UploadArchiveRequest,
    sandbox_pb.ApplyPatchRequest,
)
Consumer = Callable[[AsyncIterator[Reply]], Awaitable[T]]
"""Reads a stream. It may stop early, and is called afresh if the stream breaks."""
Source = Callable[[], AsyncGenerator[bytes, None]]
"""Gives the same bytes from their start each time, so that an upload can be repeated."""
Confirm = Callable[[], Awaitable[None]]
"""Raises if the worker has lost its task."""

RETRY_SECONDS = 0.2


def source_of(data: bytes) -> Source:
    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]

    return pieces


class SandboxLostError(Exception):
    """The container is gone, and with it the outcome of whatever ran there."""


class SidecarSilentError(SandboxLostError):
    """Another replica's sandbox service does not answer. Its containers may still be there."""


class Link:
    """The connection to one sandbox service."""

    def __init__(self, address: str, settings: AgentSettings, channel: grpc.aio.Channel) -> None:
        self.address = address
        self.channel = channel
        self.stub = SandboxServiceStub(self.channel)
        self.patience_seconds = settings.sandbox_patience_seconds

    def watched(self) -> AbstractAsyncContextManager[None]:
        """Surrounds each call with its retries. A cluster gives up here on a silent sidecar."""
        return nullcontext()


@dataclass(frozen=True)
class SandboxService:
    """One sandbox service, as one tenant sees it."""

    link: Link
    credentials: tuple[tuple[str, str], ...]
    confirm: Confirm | None

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (*self.credentials, *passed_on())

    async def call(
        self, method: grpc.aio.UnaryUnaryMultiCallable[Request, Reply], request: Request
    ) -> Reply:
        return await self.patiently(lambda: method(request, metadata=self.metadata))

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

        return await self.patiently(attempt)

    async def send(
        self,
        method: grpc.aio.StreamUnaryMultiCallable[Upload, Reply],
        first: Upload,
        source: Source,
    ) -> Reply:
        async def attempt() -> Reply:
            call = method(metadata=self.metadata)
            try:
                async with aclosing(source()) as pieces:
                    await call.write(first)
                    async for piece in pieces:
                        await call.write(type(first)(data=piece))
                await call.done_writing()
                return await call
            except asyncio.InvalidStateError:  # the service has answered already
                return await call
            finally:
                call.cancel()

        return await self.patiently(attempt)

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        async with self.link.watched():
            return await self._retry(attempt)

    async def _retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        patience = self.link.patience_seconds
        while True:
            if self.confirm:
                await self.confirm()
            try:
                return await attempt()
            except grpc.aio.AioRpcError as failure:
                error = from_rpc_error(failure)
            if error.reason == "SANDBOX_NOT_FOUND":
                raise SandboxLostError
            if error.reason == "STALE_EPOCH":
                raise FencedError
            # gRPC says INTERNAL, with no reason of ours, when a peer dies under a write.
            if not isinstance(error, UnavailableError) and error.reason != "INTERNAL":
                raise error
            patience -= await self._pause(patience)
            if patience <= 0:
                raise TaskFailedError(
                    "SANDBOX_UNAVAILABLE",
                    f"The sandbox service at {self.link.address} did not answer for "
                    f"{self.link.patience_seconds:g} s ({error}). Start it, and continue the task.",
                )

    async def _pause(self, longest: float) -> float:
        """Waits for the connection, and gives the time that took."""
        loop = asyncio.get_running_loop()
        started = loop.time()
        await asyncio.sleep(RETRY_SECONDS)
        try:
            await asyncio.wait_for(self.link.channel.channel_ready(), longest)
        except TimeoutError:
            return longest
        return loop.time() - started
