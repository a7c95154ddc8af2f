"""A snapshot's files, for code that runs in a thread and learns only as it goes which it needs."""

import posixpath
from bisect import bisect_left
from collections.abc import Callable
from typing import TypeVar

from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._server.offloading import offload
from workcell.sandbox import v1 as sandbox_pb

T = TypeVar("T")

MAX_ROUNDS = 32
MAX_HELD_BYTES = 64 * 1024 * 1024
MAX_LINKS = 8


class Tree:
    def __init__(self, listing: bytes, is_whole: bool = True) -> None:
        self.paths = set(listing.decode(errors="replace").split("\0")) - {""}
        self.is_whole = is_whole
        """In a very large workspace, `paths` has only the shallowest."""
        self.entries: dict[str, sandbox_pb.ReadSnapshotResponse] = {}
        self.wanted: set[str] = set()
        self._sorted = sorted(self.paths)  # A set of the folders would be quadratic in their depth.

    def has(self, path: str) -> bool:
        return path in self.paths

    def has_folder(self, path: str) -> bool:
        index = bisect_left(self._sorted, prefix := f"{path}/")
        return not path or (index < len(self._sorted) and self._sorted[index].startswith(prefix))

    def named(self, name: str) -> list[str]:
        return [path for path in self.paths if posixpath.basename(path) == name]

    def text(self, path: str) -> str:
        """Empty if there is no such file, and until `compute` has fetched it."""
        return self._entry(path).data.decode("utf-8-sig", "replace")

    def resolve(self, path: str) -> str:
        for _ in range(MAX_LINKS):
            if self._entry(path).kind != sandbox_pb.SNAPSHOT_ENTRY_KIND_SYMLINK:
                break
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), self.text(path)))
        return path

    def _entry(self, path: str) -> sandbox_pb.ReadSnapshotResponse:
        if self.has(path) and path not in self.entries:
            self.wanted.add(path)
        return self.entries.get(path, sandbox_pb.ReadSnapshotResponse())


async def compute(
    sandbox: SandboxHandle, snapshot: str, function: Callable[[Tree], T]
) -> tuple[T, Tree]:
    """Calls the function again and again, until it has had every file that it asks for."""
    listing = await sandbox.read_snapshot(snapshot, ".")
    is_whole = len(listing.data) == listing.size_bytes
    tree, room = await offload(Tree, listing.data, is_whole), MAX_HELD_BYTES
    for _ in range(MAX_ROUNDS):
        result = await offload(function, tree)
        if not tree.wanted or room <= 0:
            break
        while tree.wanted and room > 0:
            path = tree.wanted.pop()
            tree.entries[path] = await sandbox.read_snapshot(snapshot, path)
            room -= len(tree.entries[path].data)
    return result, tree
