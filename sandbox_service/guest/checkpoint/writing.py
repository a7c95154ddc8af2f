"""Makes a folder what a sequence of entries says, whatever it held before."""

import errno
import os
import shutil
import stat
from collections.abc import Iterable, Set
from contextlib import suppress

from .reading import Chunks, Entry, Item


def write_folder(folder: str, items: Iterable[Item], skipped: Set[str]) -> list[str]:
    """Gives the paths that the entries count on finding, and that are not there."""
    folders: list[Entry] = []
    for entry, chunks in items:
        path = os.path.join(folder, entry["path"])
        if stat.S_ISDIR(entry["mode"]):
            _make_folder(path, entry, skipped)
            folders.append(entry)
        elif _clear(path):
            _make_file(folder, path, entry, chunks)
        elif stat.S_ISREG(entry["mode"]) and os.access(path, os.W_OK):  # in a read-only folder
            _fill(path, entry, chunks, os.O_TRUNC)
            set_status(path, entry)
    missing: list[str] = []
    for entry in reversed(folders):  # Last, since filling one needs rights and changes its time.
        path = os.path.join(folder, entry["path"])
        missing += [os.path.join(path, name) for name in {*entry["names"]} - {*os.listdir(path)}]
        set_status(path, entry)
    return missing


def set_status(path: str, entry: Entry) -> None:
    """As far as this user may. A change of owner clears mode bits, so it comes first."""
    with suppress(PermissionError):
        os.chown(path, *entry["owner"], follow_symlinks=False)
    for name, value in entry.get("xattrs", {}).items():
        try:
            os.setxattr(path, name, bytes.fromhex(value))
        except OSError as error:  # gVisor has none, and the checkpoint may be from elsewhere.
            if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOTSUP):
                raise
    with suppress(PermissionError):
        accessed, modified = entry["times"]
        os.utime(path, ns=(accessed, modified), follow_symlinks=False)
        if not stat.S_ISLNK(entry["mode"]):
            os.chmod(path, stat.S_IMODE(entry["mode"]))


def _make_folder(path: str, entry: Entry, skipped: Set[str]) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        _clear(path)
        os.mkdir(path, 0o700)
        return
    _open_up(path)
    for name in {*os.listdir(path)} - {*entry["names"]}:
        if os.path.normpath(os.path.join(entry["path"], name)) not in skipped:
            _clear(os.path.join(path, name))


def _make_file(folder: str, path: str, entry: Entry, chunks: Chunks) -> None:
    if "same_as" in entry:
        os.link(os.path.join(folder, entry["same_as"]), path, follow_symlinks=False)
        return
    if "target" in entry:
        os.symlink(entry["target"], path)
    elif stat.S_ISFIFO(entry["mode"]):
        os.mkfifo(path)
    else:
        _fill(path, entry, chunks, os.O_CREAT | os.O_EXCL)
    set_status(path, entry)


def _fill(path: str, entry: Entry, chunks: Chunks, flags: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW | flags, 0o600), "wb") as file:
        for offset, data in chunks:
            file.seek(offset)
            file.write(data)
        if file.tell() != entry["size"]:
            file.truncate(entry["size"])


def _clear(path: str) -> bool:
    """False if this user may not remove what is there."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        remove_tree(path)
    except PermissionError:
        return False
    return True


def remove_tree(path: str) -> None:
    """As much as this user may, also in folders that it has closed to itself."""
    _open_up(path)
    for parent, folders, _ in os.walk(path):
        for name in folders:
            _open_up(os.path.join(parent, name))
    shutil.rmtree(path, ignore_errors=True)


def _open_up(path: str) -> None:
    with suppress(OSError):
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode) and mode & 0o700 != 0o700:
            os.chmod(path, mode | 0o700)
