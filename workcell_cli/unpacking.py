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
    left_out: list[str] = []
    files: dict[str, Path] = {}
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for member in tar:
                if not _unpack_member(tar, member, folder, files):
                    left_out.append(member.name)
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise _refused(str(error)) from None
    return left_out


def _unpack_member(
    tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path, files: dict[str, Path]
) -> bool:
    """`files` has the regular files that have been written, by their names in the archive."""
    name = PurePosixPath(member.name)
    if name.is_absolute() or ".." in name.parts or not (name.parts or member.isdir()):
        raise _refused(f"{member.name!r} is outside the folder")
    if member.isdir():
        _make_folders(folder, name.parts)
        return True
    if member.islnk() and member.linkname not in files:
        raise _refused(f"{member.name!r} is a hard link to no file of the folder")
    content = tar.extractfile(member) if member.isreg() else None
    if member.issparse() or not (content or member.issym() or member.islnk()):
        return False
    path = _make_folders(folder, name.parts[:-1]) / name.name
    path.unlink(missing_ok=True)
    if content:
        created = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777)
        with os.fdopen(created, "wb") as file:
            shutil.copyfileobj(content, file)
        files[member.name] = path
    elif member.islnk():  # As copies, a few of the sandbox's bytes could fill this disk.
        os.link(files[member.linkname], path, follow_symlinks=False)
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
