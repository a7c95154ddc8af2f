"""The agent service's client of the sandbox service.

Calls outlast a restart of that service. Every changing call has an id, so repeating it is safe.
"""

import asyncio
import signal
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from agent_service.interruptions import FencedError, TaskFailedError
from agent_service.settings import AgentSettings
from agent_service.store.claims import TaskClaim
from agent_service.store.leases import SandboxRef
from workcell._client.sandbox_client import Completed
from workcell._common.channels import CHUNK_BYTES, open_channel
from workcell._server.auth import TENANT_HEADER
from workcell._server.gateway import passed_on
from workcell.errors import UnavailableError, from_rpc_error
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub

T = TypeVar("T")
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
        self.stub: Any = SandboxServiceStub(self.channel)
        self.patience_seconds = settings.sandbox_patience_seconds

    def watched(self) -> AbstractAsyncContextManager[None]:
        """Surrounds each call with its retries. A cluster gives up here on a silent sidecar."""
        return nullcontext()


class SandboxClients:
    own_address = ""
    """As a `SandboxRef` names this process's sandbox service."""

    def __init__(self, address: str, settings: AgentSettings, *, plaintext: bool) -> None:
        self._own = Link(address, settings, open_channel(address, settings, plaintext=plaintext))
        self._token = settings.sandbox_service_token()

    def service(
        self, tenant: str, address: str = "", confirm: Confirm | None = None
    ) -> "SandboxService":
        metadata = (("authorization", f"Bearer {self._token}"), (TENANT_HEADER, tenant))
        return SandboxService(self._link(address), metadata, confirm)

    def sandbox(
        self, tenant: str, ref: SandboxRef, epoch: int = 0, confirm: Confirm | None = None
    ) -> "SandboxHandle":
        return SandboxHandle(self.service(tenant, ref.address, confirm), ref, epoch)

    async def create(
        self, claim: TaskClaim, request: sandbox_pb.CreateSandboxRequest, confirm: Confirm
    ) -> SandboxRef:
        return await self._create_at(self.own_address, claim, request, confirm)

    async def delete(self, tenant: str, ref: SandboxRef) -> None:
        await self.sandbox(tenant, ref).call("DeleteSandbox", sandbox_pb.DeleteSandboxRequest())

    async def close(self) -> None:
        await self._own.channel.close()

    def _link(self, address: str) -> Link:
        return self._own

    async def _create_at(
        self,
        address: str,
        claim: TaskClaim,
        request: sandbox_pb.CreateSandboxRequest,
        confirm: Confirm,
    ) -> SandboxRef:
        created = await self.service(claim.tenant, address, confirm).call("CreateSandbox", request)
        return SandboxRef(created.sandbox.id, address)


@dataclass(frozen=True)
class SandboxService:
    """One sandbox service, as one tenant sees it."""

    link: Link
    metadata: tuple[tuple[str, str], ...]
    confirm: Confirm | None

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
        return getattr(self.link.stub, method)(*request, metadata=(*self.metadata, *passed_on()))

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


@dataclass(frozen=True)
class SandboxHandle:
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
        self, request: sandbox_pb.ExecRequest, on_output: Callable[[bytes, bool], Awaitable[None]]
    ) -> sandbox_pb.Exit:
        """Calls `on_output(data, is_stderr)` once for each byte, however often it attaches."""

        async def consume(replies: AsyncIterator[sandbox_pb.ExecResponse]) -> sandbox_pb.Exit:
            ending = sandbox_pb.Exit()
            async for reply in replies:
                if reply.HasField("exit"):
                    ending = reply.exit
                elif data := reply.stdout or reply.stderr:
                    request.offset += len(data)
                    await on_output(data, bool(reply.stderr))
            return ending

        return await self.read("Exec", request, consume)

    async def capture(self, request: sandbox_pb.ExecRequest) -> Completed:
        stdout, stderr = bytearray(), bytearray()

        async def collect(data: bytes, is_stderr: bool) -> None:
            (stderr if is_stderr else stdout).extend(data)

        ending = await self.exec(request, collect)
        return Completed(bytes(stdout), bytes(stderr), ending)

    async def snapshot(self, **fields: Any) -> sandbox_pb.SnapshotResponse:
        reply: sandbox_pb.SnapshotResponse = await self.call(
            "Snapshot", sandbox_pb.SnapshotRequest(**fields)
        )
        return reply

    async def apply_patch(self, base: str, patch: Source, **fields: Any) -> str:
        request = sandbox_pb.ApplyPatchRequest(base_snapshot_id=base, **fields)
        return str((await self.send("ApplyPatch", request, patch)).snapshot_id)

    async def read_snapshot(self, snapshot: str, path: str) -> sandbox_pb.ReadSnapshotResponse:
        request = sandbox_pb.ReadSnapshotRequest(snapshot_id=snapshot, path=path)
        reply: sandbox_pb.ReadSnapshotResponse = await self.call("ReadSnapshot", request)
        return reply

    async def track_files(self, **fields: Any) -> None:
        """Once for each sandbox."""
        await self.call("TrackFiles", sandbox_pb.TrackFilesRequest(operation_id="track", **fields))

    async def file_use(self) -> sandbox_pb.ListFileUseResponse:
        request = sandbox_pb.ListFileUseRequest()
        reply: sandbox_pb.ListFileUseResponse = await self.call("ListFileUse", request)
        return reply

    async def kill_commands(self) -> None:
        await self.call("Signal", sandbox_pb.SignalRequest(signal=signal.SIGKILL))

    def _addressed(self, request: Any) -> Any:
        request.sandbox_id = self.ref.id
        if "epoch" in request.DESCRIPTOR.fields_by_name:
            request.epoch = self.epoch
        return request
