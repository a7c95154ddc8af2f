"""Writing, reading and listing."""

import errno
import io
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from ..frames import RpcError
from .context import CHUNK_BYTES, Context, Json, draft_name, open_folder, resolve, shown
from .libraries import resolve_for_reading
from .text_format import Text

if TYPE_CHECKING:
    from workcell.sandbox import v1 as pb

DEFAULT_PAGE_SIZE = 1000
# For a listing or a search: leaves room in a reply of 1 MiB.
MAX_LISTING_BYTES = 900_000
MAX_TEXT_BYTES = 16 * 1024 * 1024

_KINDS = {stat.S_IFREG: "FILE", stat.S_IFDIR: "DIRECTORY", stat.S_IFLNK: "SYMLINK"}


def write_file(request: "pb.WriteFileRequest", context: Context) -> Json:
    if request.path.endswith("/"):
        raise OSError(errno.EISDIR, "The path names a folder")
    real = resolve(request.path, request.allow_outside_workspace)
    created = not os.path.lexists(real)
    source, kept = context.source, ""
    with replacing(real, request.mode) as draft:
        if request.keep_format and not created:
            source, kept = _in_format_of(real, request.path, source)
        size = copy(source, draft, context.disk_bytes)
    return {"size_bytes": size, "created": created, "kept_format": kept}


def _in_format_of(real: str, path: str, source: BinaryIO) -> tuple[BinaryIO, str]:
    if len(new := source.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
        message = f"keep_format takes up to {MAX_TEXT_BYTES >> 20} MiB."
        raise RpcError("FAILED_PRECONDITION", "FILE_TOO_LARGE", message)
    with open_regular(real) as file:
        old = Text(file.read(MAX_TEXT_BYTES), path, is_whole=not file.read(1))
    data, kept = old.rewritten(new)
    return io.BytesIO(data), kept


def read_file(request: "pb.ReadFileRequest", context: Context) -> Json:
    real = resolve_for_reading(
        request.path, request.allow_libraries, request.allow_outside_workspace
    )
    with open_regular(real) as file:
        # Stops at today's size, so that a growing log ends. Files in /proc claim to be empty.
        size = os.fstat(file.fileno()).st_size or context.disk_bytes
        offset = min(request.offset, size)
        left = min(request.max_bytes or size, size - offset)
        file.seek(offset)
        while left and (chunk := file.read(min(left, CHUNK_BYTES))):
            context.sink.write(chunk)
            left -= len(chunk)
    return {}


def list_directory(request: "pb.ListDirectoryRequest", context: Context) -> Json:
    try:
        after = bytes.fromhex(request.page_token)
    except ValueError:
        message = "Pass next_page_token on as it came."
        raise RpcError("INVALID_ARGUMENT", "BAD_PAGE_TOKEN", message) from None
    real = resolve_for_reading(
        request.path, request.allow_libraries, request.allow_outside_workspace
    )
    entries: list[Json] = []
    token, size, page_size = "", 0, request.page_size or DEFAULT_PAGE_SIZE
    with open_folder(real) as folder:
        for name in sorted(name for name in os.listdir(os.fsencode(real)) if name > after):
            if len(entries) == page_size or size > MAX_LISTING_BYTES:
                token = after.hex()
                break
            with suppress(FileNotFoundError):
                entries.append(_describe(name, folder))
                size += len(json.dumps(entries[-1])) + 2
            after = name
    return context.long_reply({"entries": entries, "next_page_token": token})


def _describe(name: bytes, folder: int) -> Json:
    status = os.lstat(name, dir_fd=folder)
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "OTHER")
    return {
        "name": shown(name),
        "kind": f"FILE_KIND_{kind}",
        "size_bytes": status.st_size if kind == "FILE" else 0,
        "mode": stat.S_IMODE(status.st_mode),
        "link_target": shown(os.readlink(name, dir_fd=folder)) if kind == "SYMLINK" else "",
    }


def copy(source: BinaryIO, target: BinaryIO, limit: int) -> int:
    size = 0
    while chunk := source.read(CHUNK_BYTES):
        size += len(chunk)
        if size > limit:
            message = f"The upload is larger than the sandbox's disk limit of {limit:,} bytes."
            raise RpcError("RESOURCE_EXHAUSTED", "DISK_LIMIT", message)
        target.write(chunk)
    return size


def open_regular(real: str) -> BinaryIO:
    parent, name = os.path.split(real)
    with open_folder(parent) as folder:
        _require_regular(real, os.lstat(name or ".", dir_fd=folder))
        # Without O_NONBLOCK, a FIFO put here since the check would make us wait for ever.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        return open(os.open(name, flags, dir_fd=folder), "rb")


@contextmanager
def replacing(real: str, mode: int | None = None) -> Iterator[BinaryIO]:
    """A draft that takes the file's place, and by default its mode, if the block ends well."""
    parent, name = os.path.split(real)
    with open_folder(parent, create=True) as folder:
        try:
            status = os.lstat(name or ".", dir_fd=folder)
            _require_regular(real, status)
            require_writable(real)
            kept_mode = stat.S_IMODE(status.st_mode)
        except FileNotFoundError:
            kept_mode = 0o644
        draft = draft_name()
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                yield file
                os.fchmod(descriptor, kept_mode if mode is None else mode)
            postdate(f"{parent}/{draft}", real)
            keep_owner(f"{parent}/{draft}", real)
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(draft, dir_fd=folder)
            raise


def require_writable(real: str) -> None:
    """A rename needs only the folder's permission, and would get round the file's own."""
    if not os.access(real, os.W_OK) or not os.lstat(real).st_mode & 0o222:
        raise OSError(errno.EACCES, "The file is read-only", real)


def postdate(draft: str | bytes, replaced: str | bytes) -> None:
    """Python runs a module's cached bytecode while the source has the same size and second."""
    with suppress(FileNotFoundError):
        new, old = os.lstat(draft), os.lstat(replaced)
        later = old[stat.ST_MTIME] + 1
        # Only if it must be, since `make` warns of a time in the future.
        if new.st_size == old.st_size and new[stat.ST_MTIME] < later:
            os.utime(draft, (later, later), follow_symlinks=False)


def keep_owner(draft: str | bytes, replaced: str | bytes) -> None:
    """Or what root replaces would be lost to its user. Only root may give a file away."""
    with suppress(OSError):
        old = os.lstat(replaced)
        os.chown(draft, old.st_uid, old.st_gid, follow_symlinks=False)


def _require_regular(real: str, status: os.stat_result) -> None:
    if stat.S_ISLNK(status.st_mode):  # a resolved path ends in a link only if that is a loop
        raise OSError(errno.ELOOP, real)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, real)
    if not stat.S_ISREG(status.st_mode):
        message = f"{shown(real)} is a FIFO, socket or device, not a regular file."
        raise RpcError("FAILED_PRECONDITION", "NOT_A_FILE", message)
