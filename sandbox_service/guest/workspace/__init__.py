"""Operations on a sandbox's files. They run inside it, as its user, and they block."""

import errno
import importlib
import os
from types import SimpleNamespace

from ..frames import RpcError
from ..layout import WORKSPACE
from .context import Context, Json, shown

# An operation is the function of its name in one of these, which is imported when first needed.
_MODULES = {
    "files": ("write_file", "read_file", "list_directory"),
    "edits": ("edit_file",),
    "archives": ("upload_archive", "download_archive"),
    "search": ("glob", "grep"),
    "snapshots": ("snapshot",),
    "patches": ("diff", "apply_patch", "read_snapshot"),
    "tracking": ("track_files", "list_file_use"),
    "checkpoints": ("pack_files", "unpack_files"),
}

_ERRORS = {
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


def perform(name: str, fields: Json, context: Context) -> Json:
    """The guest has no protobuf, so a namespace with every field stands in for the request."""
    module = next(module for module, names in _MODULES.items() if name in names)
    operation = getattr(importlib.import_module(f".{module}", __name__), name)
    try:
        result: Json = operation(SimpleNamespace(**fields), context)
    except OSError as error:
        if error.errno not in _ERRORS:
            raise
        code, reason, message = _ERRORS[error.errno]
        path = fields.get("path") or os.fsdecode(error.filename or WORKSPACE)
        raise RpcError(code, reason, message.format(shown(path))) from None
    return result
