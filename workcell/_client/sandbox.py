"""A handle on one sandbox. Each method's `fields` are the other fields of its RPC's request."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from workcell._client import commands
from workcell._client.cells import Cell, abandon_cell, cell_events, collect_cell
from workcell._client.commands import Command, Completed, Process
from workcell._client.connection import build, join_data, new_id
from workcell._client.content import Content, Input, Target, repeatable, save
from workcell._client.folder import pack
from workcell._client.ports import forwarding
from workcell._client.sandbox_connection import SandboxConnection
from workcell._common.retries import Request
from workcell.errors import NotFoundError
from workcell.sandbox import v1 as pb

DEFAULT_OUTPUT_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True)
class Sandbox:
    client: SandboxConnection
    id: str

    # Its life

    async def describe(self, **fields: Any) -> pb.Sandbox:
        request = self._request(pb.GetSandboxRequest, fields)
        return (await self.client.call(self.client.stub.GetSandbox, request)).sandbox

    async def keep_alive(self, duration: timedelta | float) -> pb.Sandbox:
        """It lives at least that long from now, even if idle."""
        return await self.describe(keep_alive=duration)

    async def pause(self, **fields: Any) -> pb.Sandbox:
        """Ends its processes and keeps its files."""
        request = self._request(pb.PauseSandboxRequest, fields)
        return (await self.client.call(self.client.stub.PauseSandbox, request)).sandbox

    async def resume(self, **fields: Any) -> pb.Sandbox:
        request = self._request(pb.ResumeSandboxRequest, fields)
        return (await self.client.call(self.client.stub.ResumeSandbox, request)).sandbox

    async def checkpoint(self, **fields: Any) -> pb.Checkpoint:
        """Saves its files. `client.create(checkpoint_id=…)` starts a sandbox from them."""
        request = self._request(pb.CreateCheckpointRequest, fields, request_id=new_id())
        return (await self.client.call(self.client.stub.CreateCheckpoint, request)).checkpoint

    async def delete(self, **fields: Any) -> bool:
        """Gives False if it had gone already."""
        request = self._request(pb.DeleteSandboxRequest, fields)
        try:
            await self.client.call(self.client.stub.DeleteSandbox, request)
        except NotFoundError:
            return False
        return True

    # Commands and code

    async def run(
        self, command: Command, *, stdin: Input | None = None, **fields: Any
    ) -> Completed:
        """Cancelling the call kills the command, unless you gave it an `exec_id`."""
        if commands.inline(stdin or b"") is None:  # which would lift the service's own limit
            fields.setdefault("max_output_bytes", DEFAULT_OUTPUT_BYTES)
        is_named = bool(fields.get("exec_id"))
        exec_id = fields["exec_id"] = fields.get("exec_id") or new_id()
        try:
            return await commands.collect(self.stream(command, stdin=stdin, **fields))
        except asyncio.CancelledError:
            if not is_named:
                await commands.abandon(self.process(exec_id))
            raise

    def stream(
        self, command: Command, *, stdin: Input | None = None, **fields: Any
    ) -> AsyncGenerator[pb.ExecResponse]:
        """Yields output, then the exit. The command runs once, even if the service restarts."""
        fields = {"sandbox_id": self.id} | fields | {"exec_id": fields.get("exec_id") or new_id()}
        request = commands.exec_request(command, **fields)
        return commands.execute(self.client, request, stdin or b"")

    async def start(self, command: Command, exec_id: str = "", **fields: Any) -> Process:
        """Leaves the command running."""
        process = self.process(exec_id or new_id())
        async for _ in self.stream(command, exec_id=process.id, background=True, **fields):
            pass
        return process

    def process(self, exec_id: str) -> Process:
        """A command that was started earlier, perhaps by another program."""
        return Process(self.client, self.id, exec_id)

    async def signal(self, number: int = commands.SIGTERM) -> None:
        """It goes to every process of every command."""
        await self.process("").signal(number)

    async def run_code(self, code: str, **fields: Any) -> Cell:
        """Runs a cell on a kernel that keeps its variables. A failure is the cell's `error`.

        Cancelling the call interrupts the cell, unless you gave it a `run_id`.
        """
        is_named = bool(fields.get("run_id"))
        run_id = fields["run_id"] = fields.get("run_id") or new_id()
        try:
            return await collect_cell(self.stream_code(code, **fields))
        except asyncio.CancelledError:
            if not is_named:
                await abandon_cell(self.client, self.id, run_id)
            raise

    def stream_code(self, code: str, **fields: Any) -> AsyncGenerator[pb.RunCodeResponse]:
        """Yields a cell's events. It runs once, even if the service restarts."""
        request = self._request(pb.RunCodeRequest, fields, code=code, run_id=new_id())
        return cell_events(self.client, request)

    async def interrupt_code(self, **fields: Any) -> None:
        """Interrupts the cell with that `run_id`, or else every cell of the `context`."""
        request = self._request(pb.InterruptCodeRequest, fields)
        await self.client.call(self.client.stub.InterruptCode, request)

    # Files

    async def read_file(self, path: str, **fields: Any) -> bytes:
        request = self._request(pb.ReadFileRequest, fields, path=path)
        return await self.client.read(self.client.stub.ReadFile, request, join_data)

    async def download_file(self, path: str, target: Target, **fields: Any) -> None:
        """As `read_file`, but into a local file, so that it need not fit in memory."""
        request = self._request(pb.ReadFileRequest, fields, path=path)
        await save(target, partial(self.client.read, self.client.stub.ReadFile, request))

    async def write_file(self, path: str, content: Content, **fields: Any) -> pb.WriteFileResponse:
        first = self._request(pb.WriteFileRequest, fields, path=path, operation_id=new_id())
        async with repeatable(content) as source:
            return await self.client.send(self.client.stub.WriteFile, first, source)

    async def edit_file(
        self, path: str, *edits: pb.Edit | dict[str, Any], **fields: Any
    ) -> pb.EditFileResponse:
        """Each edit has `old_string`, `new_string` and optionally `replace_all`."""
        request = self._request(
            pb.EditFileRequest, fields, path=path, edits=edits, operation_id=new_id()
        )
        return await self.client.call(self.client.stub.EditFile, request)

    async def upload(self, folder: Path | str, **fields: Any) -> pb.UploadArchiveResponse:
        """Copies what git would track or add there into the workspace, or into `path`."""
        with await asyncio.to_thread(pack, Path(folder), with_history=False) as packed:
            return await self.upload_archive(packed.archive, **fields)

    async def upload_archive(self, archive: Content, **fields: Any) -> pb.UploadArchiveResponse:
        first = self._request(pb.UploadArchiveRequest, fields, operation_id=new_id())
        async with repeatable(archive) as source:
            return await self.client.send(self.client.stub.UploadArchive, first, source)

    async def download_archive(self, target: Target, **fields: Any) -> None:
        """Saves the workspace, or `path`, as a tar archive. Unpack it as you would a stranger's."""
        request = self._request(pb.DownloadArchiveRequest, fields)
        await save(target, partial(self.client.read, self.client.stub.DownloadArchive, request))

    async def list_directory(self, path: str = "", **fields: Any) -> list[pb.DirectoryEntry]:
        request = self._request(pb.ListDirectoryRequest, fields, path=path)
        pages = self.client.pages(self.client.stub.ListDirectory, request)
        return [entry async for page in pages for entry in page.entries]

    async def glob(self, pattern: str, **fields: Any) -> pb.GlobResponse:
        request = self._request(pb.GlobRequest, fields, pattern=pattern)
        return await self.client.call(self.client.stub.Glob, request)

    async def grep(self, pattern: str, **fields: Any) -> pb.GrepResponse:
        request = self._request(pb.GrepRequest, fields, pattern=pattern)
        return await self.client.call(self.client.stub.Grep, request)

    # Snapshots and patches

    async def snapshot(self, **fields: Any) -> pb.SnapshotResponse:
        request = self._request(pb.SnapshotRequest, fields, operation_id=new_id())
        return await self.client.call(self.client.stub.Snapshot, request)

    async def diff(self, from_snapshot_id: str, **fields: Any) -> bytes:
        """A patch for `git apply`, to the present files or to `to_snapshot_id`."""
        request = self._request(pb.DiffRequest, fields, from_snapshot_id=from_snapshot_id)
        return await self.client.read(self.client.stub.Diff, request, join_data)

    async def apply_patch(self, base_snapshot_id: str, patch: Content, **fields: Any) -> str:
        """Gives the id of the snapshot that results."""
        first = self._request(
            pb.ApplyPatchRequest, fields, base_snapshot_id=base_snapshot_id, operation_id=new_id()
        )
        async with repeatable(patch) as source:
            return (await self.client.send(self.client.stub.ApplyPatch, first, source)).snapshot_id

    async def read_snapshot(self, snapshot_id: str, path: str) -> pb.ReadSnapshotResponse:
        request = self._request(pb.ReadSnapshotRequest, {}, snapshot_id=snapshot_id, path=path)
        return await self.client.call(self.client.stub.ReadSnapshot, request)

    async def track_files(self, **fields: Any) -> None:
        request = self._request(pb.TrackFilesRequest, fields, operation_id=new_id())
        await self.client.call(self.client.stub.TrackFiles, request)

    async def file_use(self) -> pb.ListFileUseResponse:
        """Ends `track_files`, and says what commands have read and written since."""
        request = self._request(pb.ListFileUseRequest, {})
        return await self.client.call(self.client.stub.ListFileUse, request)

    # Ports

    def forward_port(self, port: int, local_port: int = 0) -> AbstractAsyncContextManager[int]:
        """Gives a port on 127.0.0.1 that leads to the sandbox's, for the length of the block."""
        return forwarding(self.client, self.id, port, local_port)

    async def preview(self, port: int, **fields: Any) -> pb.CreatePreviewResponse:
        """An expiring `url` at which a browser reaches the HTTP server on that port."""
        request = self._request(pb.CreatePreviewRequest, fields, port=port)
        return await self.client.call(self.client.stub.CreatePreview, request)

    def _request(self, kind: type[Request], fields: dict[str, Any], **defaults: Any) -> Request:
        """A blank id gives way to its default, without which a retry would take effect twice."""
        filled = {name: fields.get(name) or value for name, value in defaults.items()}
        return build(kind, sandbox_id=self.id, **fields | filled)
