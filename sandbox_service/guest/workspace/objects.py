"""Writes git objects, uncompressed, since compressing a large workspace takes most of the time."""

import os
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from hashlib import sha1
from typing import TYPE_CHECKING

from .context import git_dir

if TYPE_CHECKING:
    from .programs import Program

# A step's few objects get a file each, since git opens every pack each time it starts.
MAX_LOOSE_OBJECTS = 32
# Deltas only cost time, and to unpack a small pack git would need its own name on the PATH.
_FAST_IMPORT = "-c pack.compression=0 -c fastimport.unpackLimit=0 fast-import --quiet --depth=0"


class ObjectWriter(ExitStack):
    """One at a time for a repository. Objects are readable once it is closed. It can be reused."""

    def __init__(self) -> None:
        super().__init__()
        self._folder = f"{git_dir()}/objects"
        self._loose_count = 0
        self._importer: Program | None = None

    def add(self, kind: bytes, data: bytes, stored: bytes | None = None) -> bytes:
        """Gives the object's id. `stored` is a likely id that needs no writing."""
        digest = sha1(b"%s %d\0" % (kind, len(data)))
        digest.update(data)
        if (object_id := digest.digest()) == stored:
            return object_id
        if kind != b"blob" or self._loose_count < MAX_LOOSE_OBJECTS:  # fast-import takes no trees
            return self.add_loose(kind, len(data), [data])
        self._importer = self._importer or self._start_importer()
        self._importer.send(b"blob\ndata %d\n%s\n" % (len(data), data))
        return object_id

    def add_loose(self, kind: bytes, size: int, chunks: Iterable[bytes]) -> bytes:
        header = b"%s %d\0" % (kind, size)
        digest, packer = sha1(header), zlib.compressobj(0)
        with open(f"{self._folder}/pack/tmp_object", "wb") as draft:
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

    def discard(self) -> None:
        """Frees the disk after a failure."""
        for name in os.listdir(f"{self._folder}/pack"):
            if name.startswith("tmp_"):
                os.unlink(f"{self._folder}/pack/{name}")

    def _start_importer(self) -> "Program":
        from subprocess import PIPE

        from .programs import git

        self.callback(setattr, self, "_importer", None)
        return self.enter_context(git(*_FAST_IMPORT.split(), stdin=PIPE))
