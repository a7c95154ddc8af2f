"""A local folder as a workspace: which files go, and as what. Everything here blocks."""

import hashlib
import os
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import IO, Self

from pathspec import GitIgnoreSpec

from workcell._client.git import blank_repository, git, is_ignored, repository_prefix
from workcell._client.repositories import write_repositories
from workcell._common.folder_rules import LEFT_OUT, MAX_FOLDER_BYTES
from workcell.errors import FailedPreconditionError, InvalidArgumentError

_LEFT_OUT = GitIgnoreSpec.from_lines(LEFT_OUT)


@dataclass(frozen=True)
class PackedFolder:
    archive: IO[bytes]
    fingerprints: dict[str, str]
    """Of the files alone, so a commit changes none."""
    uncommitted: set[str]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.archive.close()


def pack(folder: Path, *, with_history: bool = True) -> PackedFolder:
    """A tar of what git would track or add, as it is on disk now."""
    packed = PackedFolder(tempfile.TemporaryFile(), {}, set())  # noqa: SIM115
    with tarfile.open(fileobj=packed.archive, mode="w") as tar:
        # This member tells the service not to unwrap a lone top folder.
        top = tarfile.TarInfo(".")
        top.type, top.mode = tarfile.DIRTYPE, 0o755
        tar.addfile(top)
        for member, content in _members(folder):
            tar.addfile(member, BytesIO(content))
            packed.fingerprints[member.name] = _fingerprint(member, content)
        if with_history:
            with tempfile.TemporaryDirectory(prefix="workcell-git-") as name:
                made = Path(name)
                changed = write_repositories(folder.resolve(), packed.fingerprints, made)
                packed.uncommitted.update(changed)
                for path in sorted(made.iterdir()):
                    tar.add(path, path.name, filter=_without_owner)
    return packed


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mode, member.mtime = 0o755 if member.isdir() else 0o644, int(member.mtime)
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def fingerprints(folder: Path) -> dict[str, str]:
    return {member.name: _fingerprint(member, content) for member, content in _members(folder)}


def _fingerprint(member: tarfile.TarInfo, content: bytes) -> str:
    return f"{member.mode:o} {hashlib.sha256(content).hexdigest()} {member.linkname}"


def _members(folder: Path) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    if not folder.is_dir():
        raise InvalidArgumentError("BAD_FOLDER", f"{folder} is not a folder. Check its path.")
    try:
        files = dict(_files(folder.resolve()))
        if sum(status.st_size for status in files.values()) > MAX_FOLDER_BYTES:
            raise InvalidArgumentError(
                "FOLDER_TOO_LARGE",
                f"{folder} has over {MAX_FOLDER_BYTES // 1024**2} MiB of files. Choose the "
                "project's own folder, or list the large files in its .gitignore.",
            )
        for name, status in sorted(files.items()):
            member, content = tarfile.TarInfo(name), b""
            member.mtime = int(status.st_mtime)
            if stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(folder / name)
            else:
                content = (folder / name).read_bytes()
                member.size = len(content)
                member.mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
            yield member, content
    except OSError as error:
        raise FailedPreconditionError(
            "UNREADABLE_FILE", f"Can't read the folder: {error}. Fix that, or have git ignore it."
        ) from None


def _files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    # Git's index may list files under a folder that has since become a link to somewhere else.
    is_real = cache(lambda parent: parent.resolve() == parent)
    for name in _names(folder):
        path = folder / name
        if not is_real(path.parent) or not os.path.lexists(path):
            continue
        status = path.lstat()
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield name, status
        elif (path / ".git").exists():  # a submodule, or a repository inside this one
            yield from ((f"{name}/{inner}", found) for inner, found in _files(path))


def _names(folder: Path) -> set[str]:
    def listed(*options: str) -> set[str]:
        names = {os.fsdecode(name).rstrip("/") for name in git(folder, *options).split(b"\0")}
        return {name for name in names if name not in ("", ".") and ".." not in name.split("/")}

    def addable(*repository: str) -> set[str]:
        names = listed(*repository, "ls-files", "-z", "--others", "--exclude-standard")
        return {name for name in names if not _LEFT_OUT.match_file(name)}

    if repository_prefix(folder) is not None:
        names = listed("ls-files", "-z", "--cached") | addable()
        if names or not is_ignored(folder):
            return names
    with blank_repository() as repository:
        return addable(*repository)
