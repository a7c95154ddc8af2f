"""Copies a file or a folder to or from a sandbox, with the rules of `cp -r` for the target."""

import asyncio
import os
import posixpath
import stat
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from workcell._client.sandbox import Sandbox
from workcell._common.channels import CHUNK_BYTES
from workcell.errors import FailedPreconditionError, WorkcellError
from workcell_cli.command_io import Output, input_pieces
from workcell_cli.terminal import literal, notify
from workcell_cli.unpacking import unpack

STANDARD_STREAM = "-"


async def copy_in(sandbox: Sandbox, source: str, target: str) -> None:
    if source == STANDARD_STREAM:
        with tempfile.TemporaryFile() as whole:  # An upload may have to start again.
            async for data in input_pieces():
                whole.write(data)
            await sandbox.write_file(target, whole, **_reach(target))
        return
    mode = (await asyncio.to_thread(os.stat, source)).st_mode
    if target.endswith("/") or await _is_folder(sandbox, target):
        target = posixpath.join(target, _name_of(source))
    if stat.S_ISDIR(mode):
        with tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(_pack, source, archive)
            await sandbox.upload_archive(archive, path=target, **_reach(target))
    else:
        await sandbox.write_file(target, Path(source), mode=mode & 0o777, **_reach(target))


async def copy_out(sandbox: Sandbox, source: str, target: str) -> None:
    is_folder = await _is_folder(sandbox, source)
    if target == STANDARD_STREAM:
        if is_folder:
            raise FailedPreconditionError("NOT_A_FILE", "Only a file can be copied to `-`.")
        await _print_file(sandbox, source)
        return
    path = Path(target)
    if not target.endswith("/") and await asyncio.to_thread(path.is_symlink):
        # An earlier copy may have brought it from the sandbox.
        cure = "To copy into the folder that it leads to, end it with a slash"
        raise FailedPreconditionError("BAD_PATH", f"{path} is a link. {cure}.")
    if target.endswith("/") or await asyncio.to_thread(path.is_dir):
        await asyncio.to_thread(path.mkdir, exist_ok=True)
        path /= _name_of(source)
        is_link = await asyncio.to_thread(path.is_symlink)
        if is_link and _name_of(source):
            raise FailedPreconditionError("BAD_PATH", f"{path} is a link. Name another target.")
    if not is_folder:
        await sandbox.download_file(source, path, **_reach(source))
        if await _is_executable(sandbox, source):
            await asyncio.to_thread(_make_executable, path)
        return
    with tempfile.TemporaryFile() as archive:
        await sandbox.download_archive(archive, path=source, **_reach(source))
        archive.seek(0)
        for name in await asyncio.to_thread(unpack, archive, path):
            notify(f"workcell: left out {literal(name)}, which is no plain file, folder or link")


def _name_of(source: str) -> str:
    """Empty for `DIR/.` and the workspace, whose content goes into the target itself."""
    name = posixpath.basename(source.rstrip("/"))
    return "" if name in (".", "..") else name


def _reach(path: str) -> dict[str, bool]:
    """Asked for only where it is needed, since a read-only scoped token may not."""
    return {"allow_outside_workspace": path.startswith("/") or ".." in path.split("/")}


async def _is_folder(sandbox: Sandbox, path: str) -> bool:
    try:
        await sandbox.list_directory(path, **_reach(path))
    except WorkcellError as error:
        if error.reason not in ("NOT_A_DIRECTORY", "FILE_NOT_FOUND"):
            raise
        return False
    return True


async def _is_executable(sandbox: Sandbox, path: str) -> bool:
    folder, name = posixpath.split(path)
    entries = await sandbox.list_directory(folder, **_reach(path))
    return any(e.name == name and not e.link_target and e.mode & stat.S_IXUSR for e in entries)


def _make_executable(path: Path) -> None:
    mode = path.stat().st_mode & 0o777
    path.chmod(mode | (mode & 0o444) >> 2)


def _pack(folder: str, archive: IO[bytes]) -> None:
    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if member.isdev():
            notify(f"workcell: left out {literal(member.name)}, which is a device or a FIFO")
            return None
        return member

    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(os.path.realpath(folder), ".", filter=plain)


async def _print_file(sandbox: Sandbox, path: str) -> None:
    with tempfile.TemporaryFile() as file:  # A download that breaks starts again.
        await sandbox.download_file(path, file, **_reach(path))
        file.seek(0)
        output = Output(sys.stdout)
        while data := file.read(CHUNK_BYTES):
            output.write(data)
