"""The agent service's client of the sandbox service.

Calls outlast a restart of that service. Every changing call has an id, so repeating it is safe.
"""

import asyncio
import signal
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from agent_service.interruptions import FencedError, TaskFailedError
from agent_service.settings import AgentSettings
from agent_service.store.holdings import SandboxRef
from workcell.auth import TENANT_HEADER
from workcell.channels import open_channel
from workcell.errors import UnavailableError, from_rpc_error
from workcell.gateway import passed_on
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub

T = TypeVar("T")
Source = Callable[[], AsyncGenerator[bytes, None]]
"""Gives the same bytes from their start each time, so that an upload can be repeated."""

RETRY_SECONDS = 0.2


class SandboxLostError(Exception):
    """The container is gone, and with it the outcome of whatever ran there."""


class Sandboxes:
    def __init__(self, address: str, settings: AgentSettings, *, plaintext: bool) -> None:
        self._channel = open_channel(address, settings, plaintext=plaintext)
        self._stub = SandboxServiceStub(self._channel)
        self._address = address
        self._token = settings.sandbox_service_token()
        self._patience = settings.sandbox_patience_seconds

    def service(self, tenant: str) -> "SandboxService":
        metadata = (("authorization", f"Bearer {self._token}"), (TENANT_HEADER, tenant))
        return SandboxService(self._address, self._channel, self._stub, metadata, self._patience)

    def sandbox(self, tenant: str, ref: SandboxRef, epoch: int = 0) -> "Sandbox":
        return Sandbox(self.service(tenant), ref, epoch)

    async def create(self, tenant: str, request: sandbox_pb.CreateSandboxRequest) -> SandboxRef:
        created = await self.service(tenant).call("CreateSandbox", request)
        return SandboxRef(created.sandbox.id)

    async def close(self) -> None:
        await self._channel.close()


@dataclass(frozen=True)
class SandboxService:
    """One sandbox service, as one tenant sees it."""

    address: str
    channel: grpc.aio.Channel
    stub: Any
    metadata: tuple[tuple[str, str], ...]
    patience_seconds: float

    async def call(self, method: str, request: Message) -> Any:
        return await self.patiently(lambda: self.start(method, request))

    async def read(
        self, method: str, request: Message, consume: Callable[[AsyncIterator[Any]], Awaitable[T]]
    ) -> T:
        """`consume` may stop early, and is called afresh if the stream breaks."""

        async def attempt() -> T:
            call = self.start(method, request)
            try:
                return await consume(aiter(call))
            finally:
                call.cancel()

        return await self.patiently(attempt)

    async def send(self, method: str, first: Any, source: Source) -> Any:
        async def attempt() -> Any:
            call = self.start(method)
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

    def start(self, method: str, *request: Message) -> Any:
        return getattr(self.stub, method)(*request, metadata=(*self.metadata, *passed_on()))

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        patience = self.patience_seconds
        while True:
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
                    f"The sandbox service at {self.address} did not answer for "
                    f"{self.patience_seconds:g} s ({error}). Start it, and continue the task.",
                )

    async def _pause(self, longest: float) -> float:
        """Waits for the connection, and gives the time that took."""
        loop = asyncio.get_running_loop()
        started = loop.time()
        await asyncio.sleep(RETRY_SECONDS)
        try:
            await asyncio.wait_for(self.channel.channel_ready(), longest)
        except TimeoutError:
            return longest
        return loop.time() - started


@dataclass(frozen=True)
class Sandbox:
    """One sandbox, as one worker sees it. It fills in each request's sandbox id and epoch."""

    service: SandboxService
    ref: SandboxRef
    epoch: int

    async def call(self, method: str, request: Message) -> Any:
        return await self.service.call(method, self._addressed(request))

    async def read(
        self, method: str, request: Message, consume: Callable[[AsyncIterator[Any]], Awaitable[T]]
    ) -> T:
        return await self.service.read(method, self._addressed(request), consume)

    async def send(self, method: str, first: Message, source: Source) -> Any:
        return await self.service.send(method, self._addressed(first), source)

    async def exec(
        self, request: sandbox_pb.ExecRequest, on_output: Callable[[bytes, bool], None]
    ) -> sandbox_pb.Exit:
        """Calls `on_output(data, is_stderr)` once for each byte, however often it attaches."""

        async def consume(replies: AsyncIterator[sandbox_pb.ExecResponse]) -> sandbox_pb.Exit:
            ending = sandbox_pb.Exit()
            async for reply in replies:
                if reply.HasField("exit"):
                    ending = reply.exit
                elif data := reply.stdout or reply.stderr:
                    request.offset += len(data)
                    on_output(data, bool(reply.stderr))
            return ending

        return await self.read("Exec", request, consume)

    async def snapshot(self, **fields: Any) -> sandbox_pb.SnapshotResponse:
        reply: sandbox_pb.SnapshotResponse = await self.call(
            "Snapshot", sandbox_pb.SnapshotRequest(**fields)
        )
        return reply

    async def apply_patch(self, base: str, patch: Source, **fields: Any) -> str:
        request = sandbox_pb.ApplyPatchRequest(base_snapshot_id=base, **fields)
        return str((await self.send("ApplyPatch", request, patch)).snapshot_id)

    async def kill_commands(self) -> None:
        await self.call("Signal", sandbox_pb.SignalRequest(signal=signal.SIGKILL))

    def _addressed(self, request: Any) -> Any:
        request.sandbox_id = self.ref.id
        if "epoch" in request.DESCRIPTOR.fields_by_name:
            request.epoch = self.epoch
        return request
