"""A checkpoint as one stream of bytes, which works on every driver.

A line of JSON names each folder, and one more describes each of its entries. An entry's data
follows its line, in chunks with an offset and a length, up to an empty one. `null` ends a folder,
and then the archive. Tar would lose holes and deletions, and takes several times as long.
"""

import json
import os
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from ..frames import RpcError
from ..layout import NOT_CHECKPOINTED
from .reading import Chunks, Item, read_folder
from .writing import write_folder

_CHUNK_HEADER = struct.Struct(">QI")


def pack(sink: BinaryIO, folders: Iterable[str], root_since: float) -> None:
    """Of the root, it takes only what has changed since then."""
    for folder in folders:
        _write_line(sink, folder)
        since = root_since if folder == "/" else 0
        for entry, chunks in read_folder(folder, _skipped_in(folder), since):
            _write_line(sink, entry)
            for offset, data in chunks:
                sink.write(_CHUNK_HEADER.pack(offset, len(data)))
                sink.write(data)
            sink.write(_CHUNK_HEADER.pack(0, 0))
        _write_line(sink, None)
    _write_line(sink, None)


def unpack(source: BinaryIO) -> None:
    while folder := _read_line(source):
        missing = write_folder(folder, _items(source), _skipped_in(folder))
        if missing and folder == "/":
            message = (
                f"The checkpoint counts on {missing[0]!a}, which the image lacks. The image has "
                "changed, or one of its folders was renamed. Make the checkpoint again."
            )
            raise RpcError("FAILED_PRECONDITION", "FILES_LOST", message)


def _skipped_in(folder: str) -> set[str]:
    """Each mount is copied by itself, or is not the sandbox's."""
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [line.split()[4] for line in table]
    mounts = [re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), each) for each in escaped]
    prefix = os.path.join(folder, "")
    paths = [*map(os.fsdecode, mounts), *NOT_CHECKPOINTED]
    return {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}


def _items(source: BinaryIO) -> Iterator[Item]:
    while entry := _read_line(source):
        yield entry, (chunks := _chunks(source))
        for _ in chunks:  # Those that were not wanted.
            pass


def _chunks(source: BinaryIO) -> Chunks:
    while True:
        offset, length = _CHUNK_HEADER.unpack(source.read(_CHUNK_HEADER.size))
        if not length:
            return
        yield offset, source.read(length)


def _write_line(sink: BinaryIO, value: object) -> None:
    sink.write(json.dumps(value).encode() + b"\n")


def _read_line(source: BinaryIO) -> Any:
    return json.loads(source.readline())
