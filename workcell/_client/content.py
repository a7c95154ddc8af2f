"""The caller's bytes, files and paths, as what a stream sends or fills."""

import asyncio
import io
import os
import shutil
import tempfile
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any

from workcell._client.connection import new_id
from workcell._common.channels import CHUNK_BYTES
from workcell._common.retries import Consumer, Source, source_of
from workcell.errors import InvalidArgumentError

# A string is text, to be sent as UTF-8. A path names a local file.
Content = bytes | str | os.PathLike[str] | IO[bytes]
Input = Content | AsyncIterable[bytes]
Target = str | os.PathLike[str] | IO[bytes]


def in_memory(content: Input) -> bytes | None:
    if isinstance(content, str):
        return content.encode()
    return bytes(content) if isinstance(content, bytes | bytearray | memoryview) else None


async def pieces_of(content: Input) -> AsyncGenerator[bytes]:
    """Reads it once, and a file from where it stands, so a pipe will do."""
    if isinstance(content, AsyncIterable):
        async for given in content:
            for start in range(0, len(given), CHUNK_BYTES):
                yield given[start : start + CHUNK_BYTES]
        return
    async with _opened(content) as file:
        read = getattr(file, "read1", file.read)  # which gives what a pipe has, and does not wait
        while piece := await asyncio.to_thread(read, CHUNK_BYTES):
            yield piece


@asynccontextmanager
async def repeatable(content: Content) -> AsyncIterator[Source]:
    """All of it, as often as an upload has to start again."""
    if (data := in_memory(content)) is not None:
        yield source_of(data)
        return
    async with _opened(content) as file:
        if file.seekable():
            yield source_of(file)
        else:
            with tempfile.TemporaryFile() as copy:
                await asyncio.to_thread(shutil.copyfileobj, file, copy)
                yield source_of(copy)


@asynccontextmanager
async def _opened(content: Content) -> AsyncIterator[IO[bytes]]:
    if (data := in_memory(content)) is not None:
        yield io.BytesIO(data)
    elif isinstance(content, os.PathLike):
        with await asyncio.to_thread(Path(content).open, "rb") as file:
            yield file
    elif isinstance(content, bytes | str | io.TextIOBase) or not hasattr(content, "read"):
        raise InvalidArgumentError(
            "BAD_REQUEST",
            f"Give bytes, text, a Path or a file opened with 'rb', not {type(content).__name__}.",
        )
    else:
        yield content


async def save(target: Target, read: Callable[[Consumer[Any, None]], Awaitable[None]]) -> None:
    """Stores the `data` of a stream's messages. A path gets all of it, or stays as it was."""
    if not isinstance(target, str | os.PathLike):
        await read(_filling(target))
        return
    path = await asyncio.to_thread(_replaceable, Path(target))
    draft = path.with_name(f".workcell-{new_id()}")
    try:
        with await asyncio.to_thread(draft.open, "xb") as file:
            with suppress(FileNotFoundError):
                await asyncio.to_thread(shutil.copymode, path, draft)
            await read(_filling(file))
        await asyncio.to_thread(draft.replace, path)
    finally:
        await asyncio.to_thread(draft.unlink, missing_ok=True)


def _replaceable(path: Path) -> Path:
    """A link stays a link, and a device or a pipe is never replaced."""
    if path.exists() and not path.is_file():
        raise InvalidArgumentError(
            "BAD_REQUEST", f"{path} is not a regular file. Name another, or pass it opened."
        )
    return path.resolve()


def _filling(file: IO[bytes]) -> Consumer[Any, None]:
    written = 0

    async def fill(replies: AsyncIterator[Any]) -> None:
        nonlocal written
        if written:  # The stream broke, and starts again.
            file.seek(-written, os.SEEK_CUR)
            file.truncate()
            written = 0
        async for reply in replies:
            await asyncio.to_thread(file.write, reply.data)
            written += len(reply.data)

    return fill
