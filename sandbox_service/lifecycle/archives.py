"""Carries a checkpoint between a guest and a file. The service never looks inside it."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from sandbox_service import messages
from sandbox_service.drivers.base import NoRoomError, files_lost
from sandbox_service.durable_files import private
from sandbox_service.guest import frames
from sandbox_service.lifecycle.sandbox import LiveSandbox

READ_BYTES = 1 << 20


async def save_archive(
    sandbox: LiveSandbox, path: Path, most_bytes: int, reserve_bytes: int
) -> int:
    """Gives its size, once it is safely on disk."""
    fields = {"folders": sandbox.folders, "root_since": sandbox.start_time}
    file, size = await asyncio.to_thread(_create, path), 0
    try:
        with sandbox.call(_request("pack_files", fields, has_source=False)) as stream:
            while (frame := await stream.read())[0] != frames.END:
                if (size := size + len(frame[1])) > most_bytes:
                    raise NoRoomError(is_disk_low=False)
                await asyncio.to_thread(_append, file, frame[1], reserve_bytes)
            await stream.finish(messages.Performed)
        await asyncio.to_thread(file.flush)
        await asyncio.to_thread(os.fsync, file.fileno())
    finally:
        await asyncio.to_thread(file.close)
    return size


async def restore_archive(sandbox: LiveSandbox, path: Path) -> None:
    try:
        file = await asyncio.to_thread(_open, path)
    except FileNotFoundError:
        raise files_lost("The checkpoint") from None

    async def chunks() -> AsyncIterator[bytes]:
        while data := await asyncio.to_thread(file.read, READ_BYTES):
            yield data

    try:
        request = _request("unpack_files", {}, has_source=True)
        with sandbox.call(request) as stream, stream.feeding(chunks()):
            await stream.finish(messages.Performed)
    finally:
        await asyncio.to_thread(file.close)


def _request(name: str, fields: dict[str, object], *, has_source: bool) -> messages.Perform:
    return messages.Perform(op="perform", name=name, request=fields, has_source=has_source, epoch=0)


def _create(path: Path) -> BinaryIO:
    return open(path, "xb", opener=private)


def _open(path: Path) -> BinaryIO:
    return open(path, "rb")


def _append(file: BinaryIO, data: bytes, reserve_bytes: int) -> None:
    if shutil.disk_usage(file.name).free < reserve_bytes:
        raise NoRoomError(is_disk_low=True)
    file.write(data)
