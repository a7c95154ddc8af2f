"""Operations on a sandbox's files. They run inside it, as its user, and they block."""

import errno
import importlib
import os
from typing import BinaryIO

from .context import Json, Refusal, WorkspaceContext, shown

__all__ = ["Refusal", "WorkspaceContext", "perform"]

# An operation is the function of its name in this module, which is imported when first needed.
_MODULES = {
    "write_file": "files",
    "read_file": "files",
    "list_directory": "files",
    "edit_file": "edits",
    "upload_archive": "archives",
    "download_archive": "archives",
    "glob": "search",
    "grep": "search",
    "snapshot": "snapshots",
    "diff": "patches",
    "apply_patch": "patches",
    "read_snapshot": "patches",
    "track_files": "tracking",
    "list_file_use": "tracking",
}

_REFUSALS = {
    errno.ENOENT: ("NOT_FOUND", "FILE_NOT_FOUND", "{} does not exist."),
    errno.ENOTDIR: ("FAILED_PRECONDITION", "NOT_A_DIRECTORY", "{} needs a folder where a file is."),
    errno.EISDIR: ("FAILED_PRECONDITION", "NOT_A_FILE", "{} is a folder, not a file."),
    errno.ELOOP: ("FAILED_PRECONDITION", "SYMLINK_LOOP", "{} is a loop of symbolic links."),
    errno.ENAMETOOLONG: ("INVALID_ARGUMENT", "BAD_PATH", "A name is too long in {}."),
    errno.EACCES: ("PERMISSION_DENIED", "FILE_ACCESS", "File permissions deny access to {}."),
    errno.EPERM: ("PERMISSION_DENIED", "FILE_ACCESS", "File permissions deny access to {}."),
    errno.EROFS: ("PERMISSION_DENIED", "FILE_ACCESS", "{} is on a read-only file system."),
    errno.ENOSPC: ("RESOURCE_EXHAUSTED", "DISK_LIMIT", "The disk is full. Delete some files."),
    errno.EFBIG: ("RESOURCE_EXHAUSTED", "DISK_LIMIT", "{} would pass the sandbox's disk limit."),
    errno.EAGAIN: ("RESOURCE_EXHAUSTED", "PROCESS_LIMIT", "The sandbox has too many processes."),
}


def perform(
    name: str, request: Json, source: BinaryIO, sink: BinaryIO, place: WorkspaceContext
) -> Json:
    """The request and the result have the fields of the RPC's messages; unset ones may be absent.

    Bulk data comes from `source` and goes to `sink`. A result stays under 64 KiB as JSON.
    """
    operation = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    try:
        result: Json = operation(request, source, sink, place)
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
        code, reason, message = _REFUSALS[error.errno]
        path = request.get("path") or os.fsdecode(error.filename or place.workspace)
        raise Refusal(code, reason, message.format(shown(path))) from None
    return result
