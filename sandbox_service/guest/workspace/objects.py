"""Writes git objects without git, which takes ten times as long over a large workspace.

Nothing is compressed, for the same reason. The formats are those of gitformat-pack(5).
"""

import os
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha1
from typing import BinaryIO

# A step's few objects get a file each, since git opens every pack each time it starts.
MAX_LOOSE_OBJECTS = 32
MAX_PACK_BYTES = 1024**3  # keeps offsets within the index's 31 bits
PACK_BUFFER_BYTES = 1024 * 1024

_PACK_TYPES = {b"tree": 2, b"blob": 3}


class ObjectWriter:
    """One at a time for a repository. Objects are readable after `finish`."""

    def __init__(self, git_dir: str) -> None:
        self._folder = f"{git_dir}/objects"
        self._loose_count = 0
        self._pack: BinaryIO | None = None
        self._offsets: dict[bytes, int] = {}

    def add(self, kind: bytes, data: bytes, stored: bytes | None = None) -> bytes:
        """Gives the object's id. `stored` is a likely id that needs no writing."""
        digest = sha1(b"%s %d\0" % (kind, len(data)))
        digest.update(data)
        object_id = digest.digest()
        if object_id == stored or object_id in self._offsets:
            return object_id
        if self._loose_count < MAX_LOOSE_OBJECTS:
            return self.add_loose(kind, len(data), [data])
        if self._pack is None:
            self._pack = open(f"{self._folder}/draft.pack", "wb", PACK_BUFFER_BYTES)  # noqa: SIM115
            self._pack.seek(12)  # the header holds the count, so it is written last
        self._offsets[object_id] = offset = self._pack.tell()
        self._pack.write(_entry_header(kind, len(data)))
        self._pack.write(zlib.compress(data, 0))
        if offset > MAX_PACK_BYTES:
            self.finish()
        return object_id

    def add_loose(self, kind: bytes, size: int, chunks: Iterable[bytes]) -> bytes:
        header = b"%s %d\0" % (kind, size)
        digest, packer = sha1(header), zlib.compressobj(0)
        with open(f"{self._folder}/draft", "wb") as draft:
            draft.write(packer.compress(header))
            for chunk in chunks:
                digest.update(chunk)
                draft.write(packer.compress(chunk))
            draft.write(packer.flush())
        name = digest.hexdigest()
        os.makedirs(f"{self._folder}/{name[:2]}", exist_ok=True)
        os.rename(draft.name, f"{self._folder}/{name[:2]}/{name[2:]}")
        self._loose_count += 1
        return digest.digest()

    def finish(self) -> None:
        if self._pack is None:
            return
        ids = sorted(self._offsets)
        # To read a pack, git needs its checksum only to equal the one in the index, and no CRCs.
        checksum = sha1(b"".join(ids)).digest()
        with self._pack as pack:
            pack.write(checksum)
            pack.seek(0)
            pack.write(struct.pack(">4sII", b"PACK", 2, len(ids)))
        first_bytes = [object_id[0] for object_id in ids]
        index = b"".join(
            [
                struct.pack(">4sI", b"\377tOc", 2),
                struct.pack(">256I", *(bisect_right(first_bytes, byte) for byte in range(256))),
                *ids,
                bytes(4 * len(ids)),
                struct.pack(f">{len(ids)}I", *map(self._offsets.get, ids)),
                checksum,
            ]
        )
        with open(f"{self._folder}/draft", "wb") as draft:
            draft.write(index + sha1(index).digest())
        name = f"{self._folder}/pack/pack-{os.urandom(20).hex()}"
        os.rename(pack.name, f"{name}.pack")
        os.rename(draft.name, f"{name}.idx")
        self._pack, self._offsets = None, {}

    def discard(self) -> None:
        """Frees the disk after a failure."""
        if self._pack:
            with suppress(OSError):
                self._pack.close()
        for name in ("draft", "draft.pack"):
            with suppress(FileNotFoundError):
                os.unlink(f"{self._folder}/{name}")


def _entry_header(kind: bytes, size: int) -> bytearray:
    header = bytearray([_PACK_TYPES[kind] << 4 | size & 0x0F])
    size >>= 4
    while size:
        header[-1] |= 0x80
        header.append(size & 0x7F)
        size >>= 7
    return header
