"""What every operation shares: where it works, its data, and how it stays inside."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

from ..frames import RpcError
from ..layout import DRAFT_PREFIX, STATE, WORKSPACE

Json = dict[str, Any]

CHUNK_BYTES = 256 * 1024


class Context(NamedTuple):
    source: BinaryIO  # bulk data from the caller
    sink: BinaryIO  # and to it
    disk_bytes: int

    def long_reply(self, reply: Json) -> Json:
        """Goes through the sink, since a result must stay under 64 KiB."""
        self.sink.write(json.dumps(reply).encode())
        return {}


def resolve(path: str, allow_outside: bool = False) -> str:
    """The path, made absolute and free of symlinks. It need not exist."""
    real = os.path.realpath(os.path.join(WORKSPACE, path))
    if allow_outside or is_in_workspace(real):
        return real
    message = f"{path} leads to {shown(real)}, which is outside {WORKSPACE}."
    raise RpcError("PERMISSION_DENIED", "OUTSIDE_WORKSPACE", message)


def is_in_workspace(real: str) -> bool:
    return f"{real}/".startswith(f"{WORKSPACE}/")


def git_dir() -> str:
    """The shadow repository. It holds only objects, and owes nothing to any `.git`."""
    path = f"{STATE}/git"
    if not os.path.exists(f"{path}/HEAD"):
        for folder in ("objects", "refs"):
            os.makedirs(f"{path}/{folder}", exist_ok=True)
        with open(f"{path}/HEAD", "w") as head:
            head.write("ref: refs/heads/none\n")
    return path


@contextmanager
def lock(name: str) -> Iterator[None]:
    with open(f"{STATE}/{name}.lock", "ab", buffering=0) as file:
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


def clipped(text: str, most_bytes: int, mark: str = "…") -> str:
    data = text.encode()
    return text if len(data) <= most_bytes else data[:most_bytes].decode(errors="ignore") + mark


def shown(name: str | bytes) -> str:
    """A file's name as valid Unicode."""
    return os.fsencode(name).decode(errors="replace")
