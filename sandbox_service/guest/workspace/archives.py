"""Archives in and out. One is unpacked aside, and moves into place only if all of it is good."""

import os
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from .archive_formats import HARD_LINK, Member, bad_archive, reading
from .context import (
    CHUNK_BYTES,
    DRAFT_PREFIX,
    Json,
    Refusal,
    WorkspaceContext,
    draft_folder,
    open_folder,
    shown,
)
from .files import copy, open_regular

MAX_MEMBERS = 250_000
MAX_DEPTH = 200

_APPLE_DOUBLE = b"\0\5\x16\7"  # starts the `._NAME` file in which macOS keeps NAME's attributes


def upload_archive(
    request: Json, source: BinaryIO, sink: BinaryIO, place: WorkspaceContext
) -> Json:
    folder = place.resolve(request)
    with tempfile.TemporaryFile(dir=place.state_dir) as spool:
        copy(source, spool, place.disk_bytes)
        spool.seek(0)
        with open_folder(folder, create=True), draft_folder(folder) as draft:
            unpacked = _Unpacked(draft)
            with reading(spool, partial(_check_size, place)) as members:
                for member in members:
                    unpacked.add(member)
            top = unpacked.lone_folder() if request.get("unwrap") else None
            for old, new in list(_moves(top or draft, folder)):
                os.rename(old, new)
    return {"files": len(unpacked.sizes), "size_bytes": sum(unpacked.sizes.values())}


def _check_size(place: WorkspaceContext, members: int, size: int) -> None:
    if members > MAX_MEMBERS or size > place.disk_bytes:
        raise Refusal(
            "RESOURCE_EXHAUSTED",
            "ARCHIVE_TOO_LARGE",
            f"Nothing was unpacked: an archive may hold {MAX_MEMBERS:,} members, and as many "
            f"bytes as the sandbox's disk limit ({place.disk_bytes:,}).",
        )


class _Unpacked:
    """A new folder, in which we made every name, and so know which are real folders."""

    def __init__(self, root: str) -> None:
        self.sizes: dict[str, int] = {}  # of all that isn't a folder
        self._root = root
        self._folders = {root}
        self._names_root = False

    def add(self, member: Member) -> None:
        path = self._path(member.name)
        if path == self._root:
            self._names_root = True
        elif "/__MACOSX/" in f"{path}/" or member.kind in (stat.S_IFCHR, stat.S_IFBLK):
            pass
        elif member.kind == stat.S_IFDIR:
            self._make_folder(path, member)
            os.chmod(path, member.mode & 0o777 | stat.S_IRWXU)
        elif path in self._folders:
            raise bad_archive(f"{shown(member.name)} is both a folder and a file")
        else:
            self._make_folder(os.path.dirname(path), member)
            if self.sizes.pop(path, None) is not None:  # the later of two members wins
                os.unlink(path)
            self._make_file(path, member)

    def lone_folder(self) -> str | None:
        names = set(os.listdir(self._root)) - {".DS_Store"}
        path = os.path.join(self._root, names.pop()) if len(names) == 1 else None
        return path if path in self._folders and not self._names_root else None

    def _path(self, name: str) -> str:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.startswith("/") or ".." in parts:
            raise bad_archive(f"the member {shown(name)} would land outside the folder")
        if len(parts) > MAX_DEPTH:
            raise bad_archive(f"a member lies more than {MAX_DEPTH} folders deep")
        return "/".join([self._root, *parts])

    def _make_folder(self, path: str, member: Member) -> None:
        if path in self._folders:
            return
        if path in self.sizes:
            raise bad_archive(f"the member {shown(member.name)} lies behind a link or a file")
        self._make_folder(os.path.dirname(path), member)
        os.mkdir(path, 0o755)
        self._folders.add(path)

    def _make_file(self, path: str, member: Member) -> None:
        if member.kind == stat.S_IFLNK:
            if not member.link:
                raise bad_archive(f"the link {shown(member.name)} has no target")
            os.symlink(member.link, path)
        elif member.kind == stat.S_IFIFO:
            os.mkfifo(path, member.mode & 0o777)
        elif member.kind == HARD_LINK:
            if (original := self._path(member.link)) not in self.sizes:
                raise bad_archive(f"{shown(member.name)} links to a file that the archive lacks")
            os.link(original, path, follow_symlinks=False)
        else:
            content = member.open()
            assert content
            chunk = content.read(CHUNK_BYTES)
            if chunk.startswith(_APPLE_DOUBLE) and os.path.basename(path).startswith("._"):
                return
            with open(path, "xb") as file:
                while chunk:
                    file.write(chunk)
                    chunk = content.read(CHUNK_BYTES)
            os.chmod(path, member.mode & 0o777 | stat.S_IRUSR)
            if member.mtime is not None:
                os.utime(path, (member.mtime, member.mtime))
        self.sizes[path] = member.size


def _moves(draft: str, folder: str) -> Iterator[tuple[str, str]]:
    """The renames that merge the draft into the folder. Files replace files and links."""
    if not os.access(folder, os.W_OK | os.X_OK):
        message = f"Nothing was unpacked: the folder {shown(folder)} is not writable."
        raise Refusal("PERMISSION_DENIED", "FILE_ACCESS", message)
    for entry in list(os.scandir(draft)):
        target = os.path.join(folder, entry.name)
        is_folder = entry.is_dir(follow_symlinks=False)
        if os.path.lexists(target) and stat.S_ISDIR(os.lstat(target).st_mode) != is_folder:
            kinds = ["a folder", "a file or link"]
            raise Refusal(
                "FAILED_PRECONDITION",
                "ARCHIVE_CONFLICT",
                f"Nothing was unpacked: {shown(target)} is {kinds[is_folder]}, and the archive has "
                f"{kinds[not is_folder]} there. Remove it first.",
            )
        if is_folder and os.path.lexists(target):
            yield from _moves(entry.path, target)
        else:
            yield entry.path, target


def download_archive(
    request: Json, source: BinaryIO, sink: BinaryIO, place: WorkspaceContext
) -> Json:
    folder = place.resolve(request)
    with (
        open_folder(folder),
        tarfile.open(fileobj=sink, mode="w|", bufsize=CHUNK_BYTES // 4) as archive,
    ):
        pending = [(folder, ".")]
        while pending:
            path, name = pending.pop()
            try:
                pending += _pack(archive, path, name)
            except FileNotFoundError:  # a running command removed it
                continue
            except PermissionError:
                message = f"File permissions deny access to {shown(path)}."
                raise Refusal("PERMISSION_DENIED", "FILE_ACCESS", message) from None
    return {}


def _pack(archive: tarfile.TarFile, path: str, name: str) -> list[tuple[str, str]]:
    """Adds one member, and gives those within it, last first."""
    info = archive.gettarinfo(path, name)
    if info is None:  # a socket
        return []
    info.mtime = int(info.mtime)  # a fraction costs each member an extra header
    if info.isreg():
        with open_regular(path) as file:
            archive.addfile(info, file)
        return []
    names = sorted(os.listdir(path), reverse=True) if info.isdir() else []
    archive.addfile(info)
    return [(f"{path}/{n}", f"{name}/{n}") for n in names if not n.startswith(DRAFT_PREFIX)]
