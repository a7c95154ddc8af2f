"""What every operation shares: where it works, how it refuses, and how it stays inside."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

CHUNK_BYTES = 256 * 1024
# For a listing or a search: leaves room in a reply of 1 MiB.
MAX_LISTING_BYTES = 900_000
# Starts the name of whatever is still being written. Snapshots skip it.
DRAFT_PREFIX = ".workcell-draft-"


class Refusal(Exception):
    """An error for the caller. The code is the name of a gRPC status code."""

    def __init__(self, code: str, reason: str, message: str) -> None:
        super().__init__(code, reason, message)
        self.code = code
        self.reason = reason
        self.message = message


@dataclass
class WorkspaceContext:
    workspace: str
    state_dir: str  # writable, on disk, and outside the workspace
    git: list[str]  # the start of an argv
    rg: list[str]
    disk_bytes: int

    def resolve(self, request: Json) -> str:
        """The request's path, made absolute and free of symlinks. It need not exist."""
        path = request.get("path", "")
        real = os.path.realpath(os.path.join(self.workspace, path))
        if request.get("allow_outside_workspace") or self.holds(real):
            return real
        raise Refusal(
            "PERMISSION_DENIED",
            "OUTSIDE_WORKSPACE",
            f"{path} leads to {shown(real)}, which is outside {self.workspace}.",
        )

    def holds(self, real: str) -> bool:
        return f"{real}/".startswith(f"{self.workspace}/")

    def git_dir(self) -> str:
        """The shadow repository. It holds only objects, and owes nothing to any `.git`."""
        path = f"{self.state_dir}/git"
        if not os.path.exists(f"{path}/HEAD"):
            for folder in ("objects/pack", "refs"):
                os.makedirs(f"{path}/{folder}", exist_ok=True)
            with open(f"{path}/HEAD", "w") as head:
                head.write("ref: refs/heads/none\n")
        return path

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        with open(f"{self.state_dir}/{name}.lock", "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


@contextmanager
def open_folder(real: str, *, create: bool = False) -> Iterator[int]:
    """Follows no symlink, so one that appeared since the path was resolved can't redirect us."""
    flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open("/", flags)
    try:
        for name in filter(None, real.split("/")):
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o755, dir_fd=folder)
            parent, folder = folder, os.open(name, flags, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def draft_name() -> str:
    return DRAFT_PREFIX + os.urandom(8).hex()


@contextmanager
def draft_folder(parent: str) -> Iterator[str]:
    """A place for files that a rename will put in `parent`. What is left in it is removed."""
    import shutil

    path = os.path.join(parent, draft_name())
    os.mkdir(path, 0o700)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def clipped(text: str, most_bytes: int, mark: str = "…") -> str:
    data = text.encode()
    return text if len(data) <= most_bytes else data[:most_bytes].decode(errors="ignore") + mark


def shown(name: str | bytes) -> str:
    """A file's name as valid Unicode."""
    return os.fsencode(name).decode(errors="replace")
