"""The RPCs for files and snapshots. The guest does the work, and nothing it says is trusted."""

import json
import struct
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing
from typing import Any, Protocol, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from workcell._server.auth import Caller
from workcell.errors import InvalidArgumentError, WorkcellError
from workcell.sandbox import v1 as pb

MAX_REPLY_BYTES = 1024 * 1024
CHUNK_BYTES = 256 * 1024
MAX_TEXT_BYTES = 4096  # of a path, a pattern or an id
MAX_SNAPSHOT_PATHS = 16  # with more, the whole workspace is looked at
# What starts each piece of a diff: the lengths of the path and of the data that follow.
DIFF_HEADER = struct.Struct(">HI")

Json = dict[str, Any]
Reply = TypeVar("Reply", bound=Message)
Upload = pb.WriteFileRequest | pb.UploadArchiveRequest | pb.ApplyPatchRequest


class LiveSandbox(Protocol):
    def perform(
        self, name: str, request: Json, source: AsyncIterable[bytes] | None = None
    ) -> AsyncGenerator[bytes | Json, None]: ...


class SandboxRegistry(Protocol):
    async def get(self, sandbox_id: str, caller: Caller) -> LiveSandbox: ...


class WorkspaceApi:
    def __init__(self, sandboxes: SandboxRegistry) -> None:
        self._sandboxes = sandboxes

    async def write_file(
        self, requests: AsyncIterable[pb.WriteFileRequest], caller: Caller
    ) -> pb.WriteFileResponse:
        first, data = await _split(requests)
        _require(first.path, "path")
        if first.mode > 0o7777:
            raise InvalidArgumentError("BAD_MODE", "mode takes permission bits, such as 0o644.")
        return await self._ask("write_file", first, caller, pb.WriteFileResponse(), data)

    async def read_file(
        self, request: pb.ReadFileRequest, caller: Caller
    ) -> AsyncIterator[pb.ReadFileResponse]:
        _require(request.path, "path")
        async with aclosing(self._stream("read_file", request, caller)) as chunks:
            async for chunk in chunks:
                yield pb.ReadFileResponse(data=chunk)

    async def edit_file(self, request: pb.EditFileRequest, caller: Caller) -> pb.EditFileResponse:
        _require(request.path, "path")
        _require(request.edits, "edits")

        async def edits() -> AsyncIterator[bytes]:
            listed = [
                [edit.old_string, edit.new_string, edit.replace_all] for edit in request.edits
            ]
            yield json.dumps(listed, ensure_ascii=False).encode()

        return await self._ask("edit_file", request, caller, pb.EditFileResponse(), edits())

    async def upload_archive(
        self, requests: AsyncIterable[pb.UploadArchiveRequest], caller: Caller
    ) -> pb.UploadArchiveResponse:
        first, data = await _split(requests)
        return await self._ask("upload_archive", first, caller, pb.UploadArchiveResponse(), data)

    async def download_archive(
        self, request: pb.DownloadArchiveRequest, caller: Caller
    ) -> AsyncIterator[pb.DownloadArchiveResponse]:
        async with aclosing(self._stream("download_archive", request, caller)) as chunks:
            async for chunk in chunks:
                yield pb.DownloadArchiveResponse(data=chunk)

    async def list_directory(
        self, request: pb.ListDirectoryRequest, caller: Caller
    ) -> pb.ListDirectoryResponse:
        if request.page_size < 0:
            raise InvalidArgumentError("BAD_PAGE_SIZE", "page_size can't be negative.")
        return await self._ask("list_directory", request, caller, pb.ListDirectoryResponse())

    async def glob(self, request: pb.GlobRequest, caller: Caller) -> pb.GlobResponse:
        _require(request.pattern, "pattern")
        return await self._ask("glob", request, caller, pb.GlobResponse())

    async def grep(self, request: pb.GrepRequest, caller: Caller) -> pb.GrepResponse:
        _require(request.pattern, "pattern")
        return await self._ask("grep", request, caller, pb.GrepResponse())

    async def snapshot(self, request: pb.SnapshotRequest, caller: Caller) -> pb.SnapshotResponse:
        if len(request.paths) > MAX_SNAPSHOT_PATHS:
            request.ClearField("paths")
        return await self._ask("snapshot", request, caller, pb.SnapshotResponse())

    async def diff(self, request: pb.DiffRequest, caller: Caller) -> AsyncIterator[pb.DiffResponse]:
        _require(request.from_snapshot_id, "from_snapshot_id")
        pending = bytearray()
        async with aclosing(self._stream("diff", request, caller)) as chunks:
            async for chunk in chunks:
                pending += chunk
                while piece := _take_piece(pending):
                    yield piece
        if pending:
            raise _garbled()

    async def apply_patch(
        self, requests: AsyncIterable[pb.ApplyPatchRequest], caller: Caller
    ) -> pb.ApplyPatchResponse:
        first, data = await _split(requests)
        _require(first.base_snapshot_id, "base_snapshot_id")
        return await self._ask("apply_patch", first, caller, pb.ApplyPatchResponse(), data)

    async def read_snapshot(
        self, request: pb.ReadSnapshotRequest, caller: Caller
    ) -> pb.ReadSnapshotResponse:
        _require(request.snapshot_id, "snapshot_id")
        _require(request.path, "path")
        return await self._ask("read_snapshot", request, caller, pb.ReadSnapshotResponse())

    async def track_files(
        self, request: pb.TrackFilesRequest, caller: Caller
    ) -> pb.TrackFilesResponse:
        if request.placeholder_snapshot_id:
            _require(request.base_snapshot_id, "base_snapshot_id")
        return await self._ask("track_files", request, caller, pb.TrackFilesResponse())

    async def list_file_use(
        self, request: pb.ListFileUseRequest, caller: Caller
    ) -> pb.ListFileUseResponse:
        return await self._ask("list_file_use", request, caller, pb.ListFileUseResponse())

    async def _ask(
        self,
        name: str,
        request: Any,
        caller: Caller,
        reply: Reply,
        source: AsyncIterable[bytes] | None = None,
    ) -> Reply:
        """The reply's fields are the result, or JSON in the sink where they may be long."""
        fields = _fields(request)
        sandbox = await self._sandboxes.get(request.sandbox_id, caller)
        sunk, result = bytearray(), {}
        async with aclosing(sandbox.perform(name, fields, source)) as answers:
            async for answer in answers:
                if isinstance(answer, dict):
                    result = answer
                elif len(sunk) + len(answer) > MAX_REPLY_BYTES:
                    raise _garbled()
                else:
                    sunk += answer
        try:
            json_format.ParseDict(json.loads(sunk) if sunk else result, reply)
        except (json_format.ParseError, ValueError, TypeError, RecursionError):
            raise _garbled() from None
        if reply.ByteSize() > MAX_REPLY_BYTES:
            raise _garbled()
        return reply

    async def _stream(self, name: str, request: Any, caller: Caller) -> AsyncGenerator[bytes, None]:
        fields = _fields(request)
        sandbox = await self._sandboxes.get(request.sandbox_id, caller)
        async with aclosing(sandbox.perform(name, fields)) as answers:
            async for answer in answers:
                if not isinstance(answer, dict):
                    for start in range(0, len(answer), CHUNK_BYTES):
                        yield answer[start : start + CHUNK_BYTES]


def _fields(request: Message) -> Json:
    """The fields that are set, apart from those that travel as the operation's source."""
    fields = {}
    for field, value in request.ListFields():
        if field.name in ("sandbox_id", "data", "edits"):
            continue
        fields[field.name] = list(value) if field.is_repeated else value
        for text in value if field.is_repeated else [value]:
            if isinstance(text, str) and ("\0" in text or len(text.encode()) > MAX_TEXT_BYTES):
                raise InvalidArgumentError(
                    "BAD_FIELD", f"{field.name} takes up to {MAX_TEXT_BYTES} bytes, and no NUL."
                )
    return fields


async def _split(requests: AsyncIterable[Upload]) -> tuple[Any, AsyncIterator[bytes]]:
    """An upload's first message, and all of its data."""
    rest = aiter(requests)
    first = await anext(rest, None)
    if first is None:
        raise InvalidArgumentError("MISSING_FIELD", "Send at least one message.")

    async def data() -> AsyncIterator[bytes]:
        request: Upload | None = first
        while request is not None:
            if chunk := request.data:
                yield chunk
            request = await anext(rest, None)

    return first, data()


def _take_piece(pending: bytearray) -> pb.DiffResponse | None:
    if len(pending) < DIFF_HEADER.size:
        return None
    path_size, data_size = DIFF_HEADER.unpack_from(pending)
    if data_size > CHUNK_BYTES:
        raise _garbled()
    middle = DIFF_HEADER.size + path_size
    if len(pending) < middle + data_size:
        return None
    piece = bytes(pending[: middle + data_size])
    del pending[: len(piece)]
    return pb.DiffResponse(path=piece[DIFF_HEADER.size : middle], data=piece[middle:])


def _require(value: object, name: str) -> None:
    if not value:
        raise InvalidArgumentError("MISSING_FIELD", f"The request needs {name}.")


def _garbled() -> WorkcellError:
    return WorkcellError("BAD_GUEST_REPLY", "The sandbox's answer makes no sense. Use a new one.")
