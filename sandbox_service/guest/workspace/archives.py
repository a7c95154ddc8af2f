"""Tar and zip archives. One is unpacked aside, and moved into place only if all of it is good."""

import os
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, TYPE_CHECKING, Any, BinaryIO

from ..frames import RpcError
from ..layout import DRAFT_PREFIX, STATE
from .context import CHUNK_BYTES, Context, Json, open_folder, resolve, shown
from .files import copy, keep_owner, open_regular

if TYPE_CHECKING:
    from workcell.sandbox import v1 as pb

MAX_MEMBERS = 250_000
MAX_DEPTH = 200
MAX_HEADER_BYTES = 1024 * 1024  # tarfile reads a long name or a pax header whole
MAX_LINK_BYTES = 4096
MAX_PADDING_BYTES = 16 * 1024 * 1024

HARD_LINK = -1
_APPLE_DOUBLE = b"\0\5\x16\7"  # starts the `._NAME` file in which macOS keeps NAME's attributes
_COMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_TAR_KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.LNKTYPE: HARD_LINK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
}
_ZIP_UNIX_SYSTEMS = (3, 19)
_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800


@dataclass
class Member:
    name: str
    kind: int  # one of stat's S_IF constants, or HARD_LINK
    mode: int
    size: int
    open: Callable[[], IO[bytes] | None]
    link: str = ""
    mtime: float | None = None


def upload_archive(request: "pb.UploadArchiveRequest", context: Context) -> Json:
    folder = resolve(request.path, request.allow_outside_workspace)
    with TemporaryFile(dir=STATE) as spool:
        copy(context.source, spool, context.disk_bytes)
        spool.seek(0)
        with (
            open_folder(folder, create=True),
            TemporaryDirectory("", DRAFT_PREFIX, folder) as draft,
        ):
            unpacked = _Unpacked(draft)
            with _reading(spool, partial(_check_size, context)) as members:
                for member in members:
                    unpacked.add(member)
            top = unpacked.lone_folder() if request.unwrap else None
            for old, new in list(_moves(top or draft, folder)):
                keep_owner(old, new)
                os.rename(old, new)
    return {"files": len(unpacked.sizes), "size_bytes": sum(unpacked.sizes.values())}


def _check_size(context: Context, members: int, size: int) -> None:
    if members > MAX_MEMBERS or size > context.disk_bytes:
        raise RpcError(
            "RESOURCE_EXHAUSTED",
            "ARCHIVE_TOO_LARGE",
            f"Nothing was unpacked: an archive may hold {MAX_MEMBERS:,} members, and as many "
            f"bytes as the sandbox's disk limit ({context.disk_bytes:,}).",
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
            raise _bad_archive(f"{shown(member.name)} is both a folder and a file")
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
            raise _bad_archive(f"the member {shown(name)} would land outside the folder")
        if len(parts) > MAX_DEPTH:
            raise _bad_archive(f"a member lies more than {MAX_DEPTH} folders deep")
        return "/".join([self._root, *parts])

    def _make_folder(self, path: str, member: Member) -> None:
        if path in self._folders:
            return
        if path in self.sizes:
            raise _bad_archive(f"the member {shown(member.name)} lies behind a link or a file")
        self._make_folder(os.path.dirname(path), member)
        os.mkdir(path, 0o755)
        self._folders.add(path)

    def _make_file(self, path: str, member: Member) -> None:
        if member.kind == stat.S_IFLNK:
            if not member.link:
                raise _bad_archive(f"the link {shown(member.name)} has no target")
            os.symlink(member.link, path)
        elif member.kind == stat.S_IFIFO:
            os.mkfifo(path, member.mode & 0o777)
        elif member.kind == HARD_LINK:
            if (original := self._path(member.link)) not in self.sizes:
                raise _bad_archive(f"{shown(member.name)} links to a file that the archive lacks")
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
        raise RpcError("PERMISSION_DENIED", "FILE_ACCESS", message)
    for entry in list(os.scandir(draft)):
        target = os.path.join(folder, entry.name)
        is_folder = entry.is_dir(follow_symlinks=False)
        if os.path.lexists(target) and stat.S_ISDIR(os.lstat(target).st_mode) != is_folder:
            kinds = ["a folder", "a file or link"]
            raise RpcError(
                "FAILED_PRECONDITION",
                "ARCHIVE_CONFLICT",
                f"Nothing was unpacked: {shown(target)} is {kinds[is_folder]}, and the archive has "
                f"{kinds[not is_folder]} there. Remove it first.",
            )
        if is_folder and os.path.lexists(target):
            yield from _moves(entry.path, target)
        else:
            yield entry.path, target


def download_archive(request: "pb.DownloadArchiveRequest", context: Context) -> Json:
    folder = resolve(request.path, request.allow_outside_workspace)
    with (
        open_folder(folder),
        tarfile.open(fileobj=context.sink, mode="w|", bufsize=CHUNK_BYTES // 4) as archive,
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
                raise RpcError("PERMISSION_DENIED", "FILE_ACCESS", message) from None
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


def _bad_archive(why: str) -> RpcError:
    return RpcError("INVALID_ARGUMENT", "BAD_ARCHIVE", f"Nothing was unpacked: {why}.")


@contextmanager
def _reading(file: BinaryIO, check_size: Callable[[int, int], None]) -> Iterator[Iterator[Member]]:
    """`check_size` gets a count of members and their bytes, as soon as the archive tells them."""
    magic = file.read(6)
    file.seek(0)
    try:
        if magic.startswith((b"PK\3\4", b"PK\5\6")):
            yield _zip_members(file, check_size)
        else:
            names = [name for start, name in _COMPRESSORS.items() if magic.startswith(start)]
            yield _tar_members(import_module(names[0]).open(file) if names else file, check_size)
    except (RpcError, MemoryError):
        raise
    except Exception as error:  # each format and compressor has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise
        raise _bad_archive(
            f"this is not a whole tar (plain, gzip, bzip2 or xz) or zip archive ({error})"
        ) from None


class _TarSource:
    """Bounds what tarfile reads at once, and keeps the last block for a look at the ending."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is too long")
        self.last_read = self._stream.read(size)
        return self.last_read


def _tar_members(stream: BinaryIO, check_size: Callable[[int, int], None]) -> Iterator[Member]:
    source: Any = _TarSource(stream)
    total = 0
    with tarfile.open(fileobj=source, mode="r:", encoding="utf-8") as archive:
        for count, info in enumerate(archive, 1):  # the headers alone, before a byte is written
            if info.size < 0:
                raise tarfile.ReadError("a size is negative")
            total += info.size
            check_size(count, total)
        # tarfile takes a missing or damaged header for the end.
        if source.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short or damaged")
        stream.read(MAX_PADDING_BYTES)  # a compressor checks its sum at the very end
        for info in archive:
            kind = _TAR_KINDS.get(info.type, stat.S_IFREG)
            content = partial(archive.extractfile, info)
            yield Member(info.name, kind, info.mode, info.size, content, info.linkname, info.mtime)


def _zip_members(file: BinaryIO, check_size: Callable[[int, int], None]) -> Iterator[Member]:
    import zipfile

    with zipfile.ZipFile(file) as archive:
        infos = archive.infolist()
        check_size(len(infos), sum(info.file_size for info in infos))
        for info in infos:
            if info.flag_bits & _ZIP_ENCRYPTED:
                raise _bad_archive("the archive needs a password")
            name = info.filename
            if not info.flag_bits & _ZIP_UTF8:
                with suppress(UnicodeError):  # macOS writes UTF-8 and doesn't say so
                    name = name.encode("cp437").decode()
            mode = 0
            if info.create_system in _ZIP_UNIX_SYSTEMS:
                mode = info.external_attr >> 16
            else:
                name = name.replace("\\", "/")
            content = partial(archive.open, info)
            if name.endswith("/"):
                yield Member(name, stat.S_IFDIR, mode or 0o755, 0, content)
            elif stat.S_ISLNK(mode):
                with content() as link:
                    target = os.fsdecode(link.read(MAX_LINK_BYTES))
                yield Member(name, stat.S_IFLNK, mode, 0, content, target)
            else:
                yield Member(name, stat.S_IFREG, mode & 0o777 or 0o644, info.file_size, content)
