"""Unpacks a sandbox's tar archive on the user's machine, where it may write only into one folder.

`tarfile`'s own filter refuses a link that points outside, which every virtual environment has, and
in older Pythons it is missing or can be bypassed. Here a link is data, and is never followed.
"""

import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from workcell.errors import InvalidArgumentError


def unpack(archive: IO[bytes], folder: Path) -> list[str]:
    """Gives the names that it left out: devices, FIFOs and sparse files."""
    folder.mkdir(exist_ok=True)
    left_out = []
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for member in tar:
                if not _unpack_member(tar, member, folder):
                    left_out.append(member.name)
    except (tarfile.TarError, KeyError, ValueError, RecursionError) as error:
        raise _refused(str(error)) from None
    return left_out


def _unpack_member(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> bool:
    name = PurePosixPath(member.name)
    if name.is_absolute() or ".." in name.parts or not (name.parts or member.isdir()):
        raise _refused(f"{member.name!r} is outside the folder")
    if member.isdir():
        _make_folders(folder, name.parts)
        return True
    content = tar.extractfile(member) if member.isreg() or member.islnk() else None
    if member.issparse() or not (content or member.issym()):
        return False
    path = _make_folders(folder, name.parts[:-1]) / name.name
    path.unlink(missing_ok=True)
    if content:
        created = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777)
        with os.fdopen(created, "wb") as file:
            shutil.copyfileobj(content, file)
    else:
        path.symlink_to(member.linkname)
    return True


def _make_folders(path: Path, names: tuple[str, ...]) -> Path:
    for name in names:
        path /= name
        if path.is_symlink():
            raise _refused(f"it would write through the link {path}")
        path.mkdir(exist_ok=True)
    return path


def _refused(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError("BAD_ARCHIVE", f"The copy stopped part way: {cause}.")
