"""What differs between two snapshots of one sandbox, and how to undo some of it."""

import re
from collections.abc import AsyncIterator, Container
from dataclasses import dataclass
from enum import Enum, auto

from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._common.retries import source_of
from workcell.sandbox import v1 as sandbox_pb

_EMPTY_BLOB = b"e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


class Kind(Enum):
    EDITED = auto()
    """A regular file has other content, and nothing else about it differs."""
    ADDED = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Changes:
    base: str
    to: str
    kinds: dict[str, Kind]
    """By `path_name`."""
    raw_paths: list[bytes]
    has_empty_side: bool = False
    """Whether a file is empty before or after, which a command can tell without reading it."""


def path_name(path: bytes) -> str:
    return path.decode(errors="replace")


async def changes_between(sandbox: SandboxHandle, base: str, to: str) -> Changes:
    async def consume(replies: AsyncIterator[sandbox_pb.DiffResponse]) -> Changes:
        kinds: dict[bytes, Kind] = {}
        has_empty_side = False
        async for reply in replies:
            if reply.path not in kinds:
                header = reply.data.partition(b"\n")[2]
                kinds[reply.path] = _kind(header)
                has_empty_side |= _EMPTY_BLOB in header.partition(b"\n")[0]
        named = {path_name(path): kind for path, kind in kinds.items()}
        return Changes(base, to, named, list(kinds), has_empty_side)

    if base == to:
        return Changes(base, to, {}, [])
    request = sandbox_pb.DiffRequest(from_snapshot_id=base, to_snapshot_id=to)
    return await sandbox.diff(request, consume)


def _kind(header: bytes) -> Kind:
    if header.startswith(b"new file mode"):
        return Kind.ADDED
    return Kind.EDITED if re.match(rb"index \S+ 100\d\d\d\n", header) else Kind.OTHER


async def undo(
    sandbox: SandboxHandle, now: str, earlier: str, paths: Container[str], operation_id: str = ""
) -> None:
    """Puts these files back as the earlier snapshot has them."""

    async def keep(replies: AsyncIterator[sandbox_pb.DiffResponse]) -> list[bytes]:
        return [reply.data async for reply in replies if path_name(reply.path) in paths]

    backwards = sandbox_pb.DiffRequest(from_snapshot_id=now, to_snapshot_id=earlier)
    pieces = await sandbox.diff(backwards, keep)
    await sandbox.apply_patch(now, source_of(b"".join(pieces)), operation_id=operation_id)
