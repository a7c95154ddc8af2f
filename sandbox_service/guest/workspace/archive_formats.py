"""Reads tar and zip archives, as the usual programs write them, into one kind of member."""

import os
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import IO, Any, BinaryIO

from .context import Refusal

MAX_HEADER_BYTES = 1024 * 1024  # tarfile reads a long name or a pax header whole
MAX_LINK_BYTES = 4096
MAX_PADDING_BYTES = 16 * 1024 * 1024

HARD_LINK = -1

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


def bad_archive(why: str) -> Refusal:
    return Refusal("INVALID_ARGUMENT", "BAD_ARCHIVE", f"Nothing was unpacked: {why}.")


@contextmanager
def reading(file: BinaryIO, check_size: Callable[[int, int], None]) -> Iterator[Iterator[Member]]:
    """`check_size` gets a count of members and their bytes, as soon as the archive tells them."""
    magic = file.read(6)
    file.seek(0)
    try:
        if magic.startswith((b"PK\3\4", b"PK\5\6")):
            yield _zip_members(file, check_size)
        else:
            names = [name for start, name in _COMPRESSORS.items() if magic.startswith(start)]
            yield _tar_members(import_module(names[0]).open(file) if names else file, check_size)
    except (Refusal, MemoryError):
        raise
    except Exception as error:  # each format and compressor has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise
        raise bad_archive(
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
                raise bad_archive("the archive needs a password")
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
