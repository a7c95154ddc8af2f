"""The typed client of one sandbox."""

from __future__ import annotations

import signal
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress

import grpc
from google.protobuf.duration_pb2 import Duration

from agent_service.store.leases import SandboxRef
from agent_service.workspace.sandbox_connection import SandboxLostError, SandboxService
from workcell._client.commands import Completed
from workcell._common.retries import Consumer, Reply, Request, Source, T
from workcell.errors import NotFoundError
from workcell.sandbox import v1 as pb


class SandboxHandle:
    """One sandbox, as one worker sees it. It fills in each request's sandbox id and epoch."""

    def __init__(self, service: SandboxService, ref: SandboxRef, epoch: int) -> None:
        self.ref = ref
        self._service = service
        self._stub = service.link.stub
        self._epoch = epoch

    async def touch(self, keep_alive: Duration | None = None) -> None:
        """Raises `SandboxLostError` if it is gone, and shuts out workers with an older epoch."""
        found = await self._call(self._stub.GetSandbox, pb.GetSandboxRequest(keep_alive=keep_alive))
        if found.sandbox.state == pb.SANDBOX_STATE_PAUSED:  # as after a reboot
            raise SandboxLostError

    async def delete(self) -> None:
        await self._call(self._stub.DeleteSandbox, pb.DeleteSandboxRequest())

    async def describe(self) -> pb.Sandbox:
        return (await self._call(self._stub.GetSandbox, pb.GetSandboxRequest())).sandbox

    async def checkpoint(self, request: pb.CreateCheckpointRequest) -> pb.Checkpoint:
        return (await self._call(self._stub.CreateCheckpoint, request)).checkpoint

    async def list_checkpoints(self, labels: Mapping[str, str]) -> list[pb.Checkpoint]:
        """The tenant's, at this sandbox's service, newest first."""
        request = pb.ListCheckpointsRequest(labels=labels)
        pages = self._service.pages(self._stub.ListCheckpoints, request)
        return [each async for page in pages for each in page.checkpoints]

    async def delete_checkpoint(self, checkpoint_id: str) -> None:
        """One that has gone already is no error."""
        request = pb.DeleteCheckpointRequest(checkpoint_id=checkpoint_id)
        with suppress(NotFoundError):
            await self._call(self._stub.DeleteCheckpoint, request)

    async def exec(
        self, request: pb.ExecRequest, on_output: Callable[[bytes, bool], Awaitable[None]]
    ) -> pb.Exit:
        """Calls `on_output(data, is_stderr)` once for each byte, however often it attaches."""
        ending = pb.Exit()
        replies = self._service.exec(self._stub.Exec, self._addressed(request))
        async with self._service.link.watched(), aclosing(replies):
            async for reply in replies:
                if reply.HasField("exit"):
                    ending = reply.exit
                elif data := reply.stdout or reply.stderr:
                    await on_output(data, bool(reply.stderr))
        return ending

    async def capture(self, request: pb.ExecRequest) -> Completed:
        stdout, stderr = bytearray(), bytearray()

        async def collect(data: bytes, is_stderr: bool) -> None:
            (stderr if is_stderr else stdout).extend(data)

        ending = await self.exec(request, collect)
        return Completed(bytes(stdout), bytes(stderr), ending)

    async def run_code(
        self, request: pb.RunCodeRequest, on_event: Callable[[pb.RunCodeResponse], Awaitable[None]]
    ) -> None:
        """Calls `on_event` once for each event, however often it attaches."""
        service, request = self._service, self._addressed(request)
        events = service.resume(lambda: service.replies(self._stub.RunCode, request))
        async with service.link.watched(), aclosing(events):
            async for event in events:
                request.offset += 1
                await on_event(event)

    async def kill_commands(self) -> None:
        await self._call(self._stub.Signal, pb.SignalRequest(signal=signal.SIGKILL))

    async def read_file(
        self, request: pb.ReadFileRequest, consume: Consumer[pb.ReadFileResponse, T]
    ) -> T:
        return await self._service.read(self._stub.ReadFile, self._addressed(request), consume)

    async def file_pieces(self, request: pb.ReadFileRequest) -> AsyncGenerator[bytes]:
        """For an upload to another sandbox. Unlike `read_file`, it is not retried."""
        replies = self._service.replies(self._stub.ReadFile, self._addressed(request))
        async with aclosing(replies):
            async for reply in replies:
                yield reply.data

    async def write_file(
        self, request: pb.WriteFileRequest, content: Source
    ) -> pb.WriteFileResponse:
        return await self._service.send(self._stub.WriteFile, self._addressed(request), content)

    async def edit_file(self, request: pb.EditFileRequest) -> pb.EditFileResponse:
        return await self._call(self._stub.EditFile, request)

    async def list_directory(self, request: pb.ListDirectoryRequest) -> pb.ListDirectoryResponse:
        return await self._call(self._stub.ListDirectory, request)

    async def glob(self, request: pb.GlobRequest) -> pb.GlobResponse:
        return await self._call(self._stub.Glob, request)

    async def grep(self, request: pb.GrepRequest) -> pb.GrepResponse:
        return await self._call(self._stub.Grep, request)

    async def upload_archive(self, request: pb.UploadArchiveRequest, archive: Source) -> None:
        await self._service.send(self._stub.UploadArchive, self._addressed(request), archive)

    async def download_archive(self, consume: Consumer[pb.DownloadArchiveResponse, T]) -> T:
        request = self._addressed(pb.DownloadArchiveRequest())
        return await self._service.read(self._stub.DownloadArchive, request, consume)

    async def snapshot(
        self,
        *,
        operation_id: str = "",
        paths: Sequence[str] = (),
        new_files: pb.NewFiles.ValueType = pb.NEW_FILES_UNSPECIFIED,
        forget_earlier: bool = False,
    ) -> pb.SnapshotResponse:
        request = pb.SnapshotRequest(operation_id=operation_id, paths=paths, new_files=new_files)
        request.forget_earlier = forget_earlier
        return await self._call(self._stub.Snapshot, request)

    async def diff(self, request: pb.DiffRequest, consume: Consumer[pb.DiffResponse, T]) -> T:
        return await self._service.read(self._stub.Diff, self._addressed(request), consume)

    async def apply_patch(
        self, base: str, patch: Source, *, operation_id: str = "", snapshot_only: bool = False
    ) -> str:
        request = pb.ApplyPatchRequest(
            base_snapshot_id=base, operation_id=operation_id, snapshot_only=snapshot_only
        )
        applied = await self._service.send(self._stub.ApplyPatch, self._addressed(request), patch)
        return applied.snapshot_id

    async def read_snapshot(self, snapshot: str, path: str) -> pb.ReadSnapshotResponse:
        request = pb.ReadSnapshotRequest(snapshot_id=snapshot, path=path)
        return await self._call(self._stub.ReadSnapshot, request)

    async def track_files(self, base: str = "", placeholders: str = "") -> None:
        """Once for each sandbox. Files that differ between the two snapshots get placeholders."""
        request = pb.TrackFilesRequest(
            operation_id="track", base_snapshot_id=base, placeholder_snapshot_id=placeholders
        )
        await self._call(self._stub.TrackFiles, request)

    async def file_use(self) -> pb.ListFileUseResponse:
        return await self._call(self._stub.ListFileUse, pb.ListFileUseRequest())

    async def _call(
        self, method: grpc.aio.UnaryUnaryMultiCallable[Request, Reply], request: Request
    ) -> Reply:
        return await self._service.call(method, self._addressed(request))

    def _addressed(self, request: Request) -> Request:
        for name, value in (("sandbox_id", self.ref.id), ("epoch", self._epoch)):
            if name in request.DESCRIPTOR.fields_by_name:
                setattr(request, name, value)
        return request
