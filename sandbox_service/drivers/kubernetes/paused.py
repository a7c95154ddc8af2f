"""The files of stopped sandboxes, as archives in the service's folder. It never looks inside one.

So a paused sandbox takes nothing of the cluster, and outlasts any node.
"""

import asyncio
import errno
import os
import shutil
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from typing import BinaryIO

from sandbox_service.durable_files import DRAFT_SUFFIX, private, remove_durably, rename_durably

CHUNK_BYTES = 256 << 10
_SUFFIX = ".files"


class PausedFiles:
    def __init__(self, folder: Path, reserve_bytes: int) -> None:
        """It blocks."""
        self._folder = folder
        self._reserve_bytes = reserve_bytes
        folder.mkdir(mode=0o700, exist_ok=True)
        for draft in folder.glob(f"*{DRAFT_SUFFIX}"):
            draft.unlink()
        self.sizes = {path.stem: path.stat().st_size for path in folder.glob(f"*{_SUFFIX}")}

    async def save(self, sandbox_id: str, source: AsyncIterable[bytes]) -> None:
        """Whole or not at all. An empty source leaves nothing."""
        path, size = self._path(sandbox_id), 0
        draft = path.with_suffix(DRAFT_SUFFIX)
        file = await asyncio.to_thread(_create, draft)
        try:
            async for data in source:
                await asyncio.to_thread(self._append, file, data)
                size += len(data)
            if size:
                await asyncio.to_thread(os.fsync, file.fileno())
                await asyncio.to_thread(rename_durably, draft, path)
                self.sizes[sandbox_id] = size
        finally:
            await asyncio.to_thread(draft.unlink, missing_ok=True)
            await asyncio.to_thread(file.close)

    async def read(self, sandbox_id: str) -> AsyncIterator[bytes]:
        file = await asyncio.to_thread(_open, self._path(sandbox_id))
        try:
            while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield data
        finally:
            file.close()

    async def remove(self, sandbox_id: str) -> None:
        if sandbox_id in self.sizes:
            await asyncio.to_thread(remove_durably, self._path(sandbox_id))
            self.sizes.pop(sandbox_id, None)

    def _path(self, sandbox_id: str) -> Path:
        return self._folder / f"{sandbox_id}{_SUFFIX}"

    def _append(self, file: BinaryIO, data: bytes) -> None:
        if shutil.disk_usage(self._folder).free < self._reserve_bytes:
            raise OSError(errno.ENOSPC, "The data folder is down to WORKCELL_HOST_RESERVE_BYTES")
        file.write(data)
        file.flush()


def _create(path: Path) -> BinaryIO:
    return open(path, "wb", opener=private)


def _open(path: Path) -> BinaryIO:
    return open(path, "rb")
