"""The RPCs for files and snapshots. The guest does the work, and nothing it says is trusted."""

import json
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing
from functools import cache
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message
from pydantic.alias_generators import to_snake

from sandbox_service import messages
from sandbox_service.api.commands import once
from sandbox_service.guest import frames
from sandbox_service.lifecycle.registry import SandboxRegistry
from sandbox_service.lifecycle.sandbox import LiveSandbox
from workcell._common.fields import is_repeated
from workcell._server.auth import Caller
from workcell._server.paging import check_page_size
from workcell.errors import InvalidArgumentError, WorkcellError
from workcell.sandbox import v1 as pb

MAX_REPLY_BYTES = 1024 * 1024
MAX_TEXT_BYTES = 4096  # of a path, a pattern or an id
MAX_SNAPSHOT_PATHS = 16  # with more, the whole workspace is looked at

Reply = TypeVar("Reply", bound=Message)
Upload = pb.WriteFileRequest | pb.UploadArchiveRequest | pb.ApplyPatchRequest


class FileApi:
    def __init__(self, registry: SandboxRegistry) -> None:
        self._registry = registry

    async def write_file(
        self, requests: AsyncIterable[pb.WriteFileRequest], caller: Caller
    ) -> pb.WriteFileResponse:
        first, data = await _split(requests)
        _require(first.path, "path")
        if first.mode > 0o7777:
            raise InvalidArgumentError("BAD_MODE", "mode takes permission bits, such as 0o644.")
        return await self._ask(first, caller, pb.WriteFileResponse(), data)

    async def read_file(
        self, request: pb.ReadFileRequest, caller: Caller
    ) -> AsyncIterator[pb.ReadFileResponse]:
        _require(request.path, "path")
        async with aclosing(self._stream(request, caller)) as chunks:
            async for chunk in chunks:
                yield pb.ReadFileResponse(data=chunk)

    async def edit_file(self, request: pb.EditFileRequest, caller: Caller) -> pb.EditFileResponse:
        _require(request.path, "path")
        _require(request.edits, "edits")
        listed = [[edit.old_string, edit.new_string, edit.replace_all] for edit in request.edits]
        source = once(json.dumps(listed, ensure_ascii=False).encode())
        return await self._ask(request, caller, pb.EditFileResponse(), source)

    async def upload_archive(
        self, requests: AsyncIterable[pb.UploadArchiveRequest], caller: Caller
    ) -> pb.UploadArchiveResponse:
        first, data = await _split(requests)
        return await self._ask(first, caller, pb.UploadArchiveResponse(), data)

    async def download_archive(
        self, request: pb.DownloadArchiveRequest, caller: Caller
    ) -> AsyncIterator[pb.DownloadArchiveResponse]:
        async with aclosing(self._stream(request, caller)) as chunks:
            async for chunk in chunks:
                yield pb.DownloadArchiveResponse(data=chunk)

    async def list_directory(
        self, request: pb.ListDirectoryRequest, caller: Caller
    ) -> pb.ListDirectoryResponse:
        check_page_size(request, "BAD_PAGE_SIZE")
        return await self._ask(request, caller, pb.ListDirectoryResponse())

    async def glob(self, request: pb.GlobRequest, caller: Caller) -> pb.GlobResponse:
        _require(request.pattern, "pattern")
        return await self._ask(request, caller, pb.GlobResponse())

    async def grep(self, request: pb.GrepRequest, caller: Caller) -> pb.GrepResponse:
        _require(request.pattern, "pattern")
        return await self._ask(request, caller, pb.GrepResponse())

    async def snapshot(self, request: pb.SnapshotRequest, caller: Caller) -> pb.SnapshotResponse:
        if len(request.paths) > MAX_SNAPSHOT_PATHS:
            request.ClearField("paths")
        return await self._ask(request, caller, pb.SnapshotResponse())

    async def diff(self, request: pb.DiffRequest, caller: Caller) -> AsyncIterator[pb.DiffResponse]:
        _require(request.from_snapshot_id, "from_snapshot_id")
        pending = bytearray()
        async with aclosing(self._stream(request, caller)) as chunks:
            async for chunk in chunks:
                pending += chunk
                while piece := _take_piece(pending):
                    yield piece
        if pending:
            raise _bad_reply()

    async def apply_patch(
        self, requests: AsyncIterable[pb.ApplyPatchRequest], caller: Caller
    ) -> pb.ApplyPatchResponse:
        first, data = await _split(requests)
        _require(first.base_snapshot_id, "base_snapshot_id")
        return await self._ask(first, caller, pb.ApplyPatchResponse(), data)

    async def read_snapshot(
        self, request: pb.ReadSnapshotRequest, caller: Caller
    ) -> pb.ReadSnapshotResponse:
        _require(request.snapshot_id, "snapshot_id")
        _require(request.path, "path")
        return await self._ask(request, caller, pb.ReadSnapshotResponse())

    async def track_files(
        self, request: pb.TrackFilesRequest, caller: Caller
    ) -> pb.TrackFilesResponse:
        if request.placeholder_snapshot_id:
            _require(request.base_snapshot_id, "base_snapshot_id")
        return await self._ask(request, caller, pb.TrackFilesResponse())

    async def list_file_use(
        self, request: pb.ListFileUseRequest, caller: Caller
    ) -> pb.ListFileUseResponse:
        return await self._ask(request, caller, pb.ListFileUseResponse())

    async def _ask(
        self, request: Any, caller: Caller, reply: Reply, source: AsyncIterable[bytes] | None = None
    ) -> Reply:
        """The reply's fields are the result, or JSON in the stream where they may be long."""
        call, received = _guest_request(request, bool(source)), bytearray()
        sandbox = await self._sandbox(request, caller)
        with sandbox.call(call) as stream, stream.feeding(source):
            while (frame := await stream.read())[0] != frames.END:
                received += frame[1]
                if len(received) > MAX_REPLY_BYTES:
                    raise _bad_reply()
            result = (await stream.finish(messages.Performed))["result"]
        try:
            json_format.ParseDict(json.loads(received) if received else result, reply)
        except (json_format.ParseError, ValueError, TypeError, RecursionError):
            raise _bad_reply() from None
        if reply.ByteSize() > MAX_REPLY_BYTES:
            raise _bad_reply()
        return reply

    async def _stream(self, request: Any, caller: Caller) -> AsyncGenerator[bytes, None]:
        call = _guest_request(request, False)
        with (await self._sandbox(request, caller)).call(call) as stream:
            while (frame := await stream.read())[0] != frames.END:
                yield frame[1]

    async def _sandbox(self, request: Any, caller: Caller) -> LiveSandbox:
        sandbox = await self._registry.get(request.sandbox_id, caller)
        match request:
            case pb.ReadSnapshotRequest() | pb.TrackFilesRequest() | pb.ListFileUseRequest():
                sandbox.require_version(1, "this RPC")
            case pb.WriteFileRequest(keep_format=True):
                sandbox.require_version(1, "keep_format")
            case pb.SnapshotRequest(forget_earlier=True):
                sandbox.require_version(3, "forget_earlier")
            case pb.SnapshotRequest(new_files=pb.NEW_FILES_EXCLUDE_CHANGES):
                sandbox.require_version(1, "NEW_FILES_EXCLUDE_CHANGES")
        return sandbox


async def seed(sandbox: LiveSandbox, path: str, content: bytes) -> None:
    """Writes one of an ExecRequest's `files`."""
    if not path or "\0" in path:
        raise InvalidArgumentError("BAD_PATH", "Each of files needs a path, with no NUL.")
    call = _guest_request(pb.WriteFileRequest(path=path), True)
    with sandbox.call(call) as stream, stream.feeding(once(content)):
        await stream.finish(messages.Performed)


def _guest_request(request: Message, has_source: bool) -> messages.Perform:
    """WriteFileRequest goes to `write_file`, with every field but those that are its source."""
    name, described = _operation(request.DESCRIPTOR)
    fields: dict[str, Any] = {}
    for field, has_presence, is_list in described:
        is_unset = has_presence and not request.HasField(field)
        value: Any = None if is_unset else getattr(request, field)
        fields[field] = list(value) if is_list else value
        for text in value if is_list else [value]:
            if isinstance(text, str) and ("\0" in text or len(text.encode()) > MAX_TEXT_BYTES):
                raise InvalidArgumentError(
                    "BAD_FIELD", f"{field} takes up to {MAX_TEXT_BYTES} bytes, and no NUL."
                )
    epoch = fields.get("epoch", 0)
    return messages.Perform(
        op="perform", name=name, request=fields, has_source=has_source, epoch=epoch
    )


@cache
def _operation(kind: Any) -> tuple[str, list[tuple[str, bool, bool]]]:
    """Its name, and for each field: its name, whether it can be unset, and whether it is a list."""
    sent = (field for field in kind.fields if field.name not in ("sandbox_id", "data", "edits"))
    name = to_snake(kind.name).removesuffix("_request")
    return name, [(field.name, field.has_presence, is_repeated(field)) for field in sent]


async def _split(requests: AsyncIterable[Upload]) -> tuple[Any, AsyncIterator[bytes]]:
    """An upload's first message, and all of its data."""
    rest = aiter(requests)
    first = await anext(rest, None)
    if first is None:
        raise InvalidArgumentError("MISSING_FIELD", "Send at least one message.")
    return first, data_of(first, rest)


async def data_of(first: Any, rest: AsyncIterator[Any]) -> AsyncIterator[bytes]:
    yield first.data
    async for request in rest:
        yield request.data


def _take_piece(pending: bytearray) -> pb.DiffResponse | None:
    if len(pending) < frames.DIFF_HEADER.size:
        return None
    path_size, data_size = frames.DIFF_HEADER.unpack_from(pending)
    if data_size > frames.MAX_PAYLOAD_BYTES:
        raise _bad_reply()
    middle = frames.DIFF_HEADER.size + path_size
    if len(pending) < middle + data_size:
        return None
    piece = bytes(pending[: middle + data_size])
    del pending[: len(piece)]
    return pb.DiffResponse(path=piece[frames.DIFF_HEADER.size : middle], data=piece[middle:])


def _require(value: object, name: str) -> None:
    if not value:
        raise InvalidArgumentError("MISSING_FIELD", f"The request needs {name}.")


def _bad_reply() -> WorkcellError:
    return WorkcellError("BAD_GUEST_REPLY", "The sandbox's answer makes no sense. Use a new one.")
