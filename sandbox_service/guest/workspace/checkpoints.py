"""The operations that carry a checkpoint out of a sandbox, and into another."""

import os
from types import SimpleNamespace

from ..checkpoint import archive
from ..frames import RpcError
from ..lifetime import mark_inherited_files
from .context import Context, Json


def pack_files(request: SimpleNamespace, context: Context) -> Json:
    try:
        archive.pack(context.sink, request.folders, request.root_since)
    except OSError as error:
        message = f"The sandbox's files can't be copied: {os.strerror(error.errno or 0)}."
        raise RpcError("FAILED_PRECONDITION", "CHECKPOINT_FAILED", message) from None
    return {}


def unpack_files(request: SimpleNamespace, context: Context) -> Json:
    archive.unpack(context.source)
    mark_inherited_files()
    return {}
