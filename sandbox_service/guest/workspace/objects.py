"""Writes git's loose objects, uncompressed. Git itself takes several times as long over many."""

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha1

from .context import git_dir


class ObjectWriter:
    """Hold the snapshots' lock to use one."""

    def __init__(self) -> None:
        self._folder = f"{git_dir()}/objects"
        self._draft = f"{self._folder}/draft"
        self._added: list[str] = []

    def add(self, kind: bytes, data: bytes) -> bytes:
        """Gives the object's id."""
        content = b"%s %d\0%s" % (kind, len(data), data)
        object_id = sha1(content).digest()
        if path := self._new_path(object_id):
            with open(self._draft, "wb") as draft:
                draft.write(zlib.compress(content, 0))
            self._publish(path)
        return object_id

    def add_large_blob(self, size: int, chunks: Iterable[bytes]) -> bytes:
        header = b"blob %d\0" % size
        digest, packer = sha1(header), zlib.compressobj(0)
        with open(self._draft, "wb") as draft:
            draft.write(packer.compress(header))
            for chunk in chunks:
                digest.update(chunk)
                draft.write(packer.compress(chunk))
            draft.write(packer.flush())
        if path := self._new_path(digest.digest()):
            self._publish(path)
        else:
            os.unlink(self._draft)
        return digest.digest()

    def discard(self) -> None:
        """Frees the disk after a failure."""
        for path in (self._draft, *self._added):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def keep_only(self, object_ids: set[bytes]) -> None:
        wanted = {object_id.hex() for object_id in object_ids}
        for folder, _, names in os.walk(self._folder):
            for name in names:
                if os.path.basename(folder) + name not in wanted:
                    os.unlink(f"{folder}/{name}")

    def _new_path(self, object_id: bytes) -> str | None:
        path = f"{self._folder}/{object_id[:1].hex()}/{object_id[1:].hex()}"
        return None if os.access(path, os.F_OK) else path

    def _publish(self, path: str) -> None:
        try:
            os.rename(self._draft, path)
        except FileNotFoundError:
            os.mkdir(os.path.dirname(path))
            os.rename(self._draft, path)
        self._added.append(path)
