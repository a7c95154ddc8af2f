"""Reads a folder as a sequence of entries, without changing it."""

import errno
import os
import stat
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from typing import NotRequired, TypedDict

from ..layout import DRAFT_PREFIX

CHUNK_BYTES = 1 << 20
# The others are the host's, and overlayfs would act on some.
_XATTR_PREFIXES = ("user.", "system.posix_acl_")
_COPIED_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)


class Entry(TypedDict):
    """Archives hold these as JSON, so a key keeps its name and meaning."""

    path: str  # From the folder, which is ".".
    mode: int
    owner: list[int]
    times: list[int]  # Of the last access and the last change, in nanoseconds.
    size: int
    xattrs: NotRequired[dict[str, str]]
    names: NotRequired[list[str]]  # All that a folder holds, also what has no entry.
    target: NotRequired[str]  # A symbolic link's.
    same_as: NotRequired[str]  # The earlier entry that this is a hard link to.


Chunks = Iterator[tuple[int, bytes]]
"""A file's data with its offsets. Holes are left out."""

Item = tuple[Entry, Chunks]


def read_folder(folder: str, skipped: Set[str], since: float = 0) -> Iterator[Item]:
    """What has changed `since`. A folder's files come before anything in its subfolders.

    That order makes a snapshot's objects at least as new as the history that names them.
    """
    root = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield from _Reader(root, skipped, since).walk()
    finally:
        os.close(root)


class _Reader:
    def __init__(self, root: int, skipped: Set[str], since: float) -> None:
        self._root = root
        self._skipped = skipped
        self._since = since
        self._first_links: dict[tuple[int, int], str] = {}

    def walk(self) -> Iterator[Item]:
        pending = [(".", os.stat(self._root))]
        with ExitStack() as closed_folders:
            while pending:
                path, status = pending.pop()
                # Another user's private files are the image's, and an upload's may go meanwhile.
                with suppress(PermissionError, FileNotFoundError):
                    if status.st_mode & 0o500 != 0o500:
                        closed_folders.enter_context(self._opened_up(path, status, 0o500))
                    yield from self._folder(path, status, pending)

    def _folder(
        self, path: str, status: os.stat_result, pending: list[tuple[str, os.stat_result]]
    ) -> Iterator[Item]:
        children = {}
        with self._open(path) as folder:
            for name in os.listdir(folder):
                with suppress(FileNotFoundError):
                    child = os.lstat(name, dir_fd=folder)
                    if not name.startswith(DRAFT_PREFIX):
                        children[name] = child
            entry = _entry(path, status, folder)
        children = {n: s for n, s in children.items() if stat.S_IFMT(s.st_mode) in _COPIED_KINDS}
        paths = {name: name if path == "." else f"{path}/{name}" for name in children}
        entry["names"] = [name for name in children if paths[name] not in self._skipped]
        if status.st_ctime >= self._since:
            yield entry, iter(())
        for name in entry["names"]:
            if stat.S_ISDIR(children[name].st_mode):
                pending.append((paths[name], children[name]))
            elif children[name].st_ctime >= self._since:
                with suppress(PermissionError, FileNotFoundError):
                    yield from self._file(paths[name], children[name])

    def _file(self, path: str, status: os.stat_result) -> Iterator[Item]:
        entry, inode = _entry(path, status), (status.st_dev, status.st_ino)
        if first := self._first_links.get(inode):
            entry["same_as"] = first
            yield entry, iter(())
        elif stat.S_ISREG(status.st_mode):
            with self._opened_up(path, status, 0o400), self._open(path) as file:
                yield _entry(path, status, file), _chunks(file, status.st_size)
        else:
            if stat.S_ISLNK(status.st_mode):
                entry["target"] = os.readlink(path, dir_fd=self._root)
            yield entry, iter(())
        if status.st_nlink > 1:
            self._first_links.setdefault(inode, path)

    @contextmanager
    def _opened_up(self, path: str, status: os.stat_result, rights: int) -> Iterator[None]:
        """Its owner may read a file that it has closed to itself, by changing the mode a while."""
        if status.st_mode & rights == rights or not _is_own(status):
            yield
            return
        os.chmod(path, status.st_mode | rights, dir_fd=self._root)
        try:
            yield
        finally:
            os.chmod(path, status.st_mode, dir_fd=self._root)

    @contextmanager
    def _open(self, path: str) -> Iterator[int]:
        """Leaves the access time alone where it may, since TrackFiles goes by that."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            descriptor = os.open(path, flags | os.O_NOATIME, dir_fd=self._root)
        except PermissionError:
            descriptor = os.open(path, flags, dir_fd=self._root)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _is_own(status: os.stat_result) -> bool:
    """False for root, which needs no rights."""
    return status.st_uid == os.geteuid() != 0


def _entry(path: str, status: os.stat_result, descriptor: int | None = None) -> Entry:
    entry = Entry(
        path=path,
        mode=status.st_mode,
        owner=[status.st_uid, status.st_gid],
        times=[status.st_atime_ns, status.st_mtime_ns],
        size=status.st_size,
    )
    if descriptor is not None:
        with suppress(OSError):  # The file system has none.
            if names := [n for n in os.listxattr(descriptor) if n.startswith(_XATTR_PREFIXES)]:
                entry["xattrs"] = {name: os.getxattr(descriptor, name).hex() for name in names}
    return entry


def _chunks(file: int, size: int) -> Chunks:
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(file, offset, os.SEEK_DATA)
            end = min(os.lseek(file, offset, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno == errno.ENXIO:  # The rest is a hole.
                return
            raise
        while offset < end:
            if not (data := os.pread(file, min(end - offset, CHUNK_BYTES), offset)):
                return
            if data != bytes(len(data)):  # gVisor reports no holes.
                yield offset, data
            offset += len(data)
