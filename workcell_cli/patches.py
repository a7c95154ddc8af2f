"""Applies a patch to the user's folder, whole or not at all, or keeps it."""

import os
import re
import shlex
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from workcell._client.folder import PackedFolder, fingerprints
from workcell._client.git import blank_repository, git, repository_prefix
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, WorkcellError
from workcell.settings import Settings


def save(task_id: str, diff: bytes) -> Path:
    name = re.sub(r"[^\w-]", "_", task_id)
    path = Settings.load().data_dir / "patches" / f"{name}.patch"
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.write_bytes(diff)
    except OSError:  # the patch was paid for, so any place is better than none
        with tempfile.NamedTemporaryFile(prefix=name, suffix=".patch", delete=False) as file:
            file.write(diff)
        return Path(file.name)
    return path.absolute()


def apply_command(folder: Path, patch: Path, *options: str) -> str:
    """What the user can type. In a repository's subfolder, a plain `git apply` skips every file."""
    command = ["git"] if folder.resolve() == Path.cwd() else ["git", "-C", str(folder)]
    command += ["apply", *options]
    with suppress(WorkcellError):
        if prefix := repository_prefix(folder):
            command.append(f"--directory={prefix}")
    return shlex.join([*command, str(patch)])


def undo_notice(packed: PackedFolder, folder: Path, task_id: str, patch: pb.Patch) -> str:
    """Keeps an applied patch that may have the only copy of some work, as after a `git stash`."""
    if not (changed := sorted(packed.uncommitted.intersection(patch.changed_files))):
        return ""
    more = f" and {len(changed) - 1} more" if changed[1:] else ""
    command = apply_command(folder, save(task_id, patch.diff), "--reverse")
    return f"You had uncommitted changes in {changed[0]}{more}. To undo the patch: {command}"


class Checkout:
    """The user's folder, with what it held when it was uploaded."""

    def __init__(self, folder: Path, uploaded: dict[str, str]) -> None:
        self.folder = folder
        self.applied = b""
        self._expected = uploaded

    def apply(self, diff: bytes) -> None:
        """Leaves the folder as uploaded plus `diff`, which replaces any diff applied before."""
        if changed := self._changed_files():
            more = f" and {len(changed) - 1} more" if changed[1:] else ""
            raise FailedPreconditionError(
                "FOLDER_CHANGED", f"The folder has changed meanwhile ({changed[0]}{more})."
            )
        steps = [(self.applied, ["--reverse"]), (diff, [])]
        with blank_repository() as repository, tempfile.TemporaryDirectory() as backup:
            command = [*repository, "apply", "--whitespace=nowarn"]
            touched = {name for patch, _ in steps if patch for name in self._names(command, patch)}
            originals = _Originals(self.folder, touched, Path(backup))
            try:
                for patch, direction in steps:
                    if patch:
                        git(self.folder, *command, *direction, stdin=patch)
            except WorkcellError:
                # Git checks the whole patch first, but stops half-way if a write fails.
                originals.restore()
                raise
            originals.keep_permissions()
        self.applied = diff
        self._expected = fingerprints(self.folder)

    def _names(self, command: list[str], patch: bytes) -> set[str]:
        # A rename lists only its new name, so the patch is read in both directions.
        listing = b"".join(
            git(self.folder, *command, "--numstat", "-z", *direction, stdin=patch)
            for direction in ([], ["--reverse"])
        )
        names = {os.fsdecode(entry.split(b"\t", 2)[2]) for entry in listing.split(b"\0") if entry}
        for name in names:
            if {"", "..", ".git"} & set(name.lower().split("/")):
                raise FailedPreconditionError("BAD_PATCH", f"A patch may not change {name}.")
        return names

    def _changed_files(self) -> list[str]:
        differences = fingerprints(self.folder).items() ^ self._expected.items()
        return sorted({name for name, _ in differences if not _is_our_output(self.folder / name)})


def _is_our_output(path: Path) -> bool:
    """As in `workcell run ... > run.log`."""
    with suppress(OSError):
        return any(os.path.samestat(path.lstat(), os.fstat(stream)) for stream in (1, 2))
    return False


class _Originals:
    """Copies of the files that a patch touches. No link is followed, before or after the patch."""

    def __init__(self, folder: Path, names: set[str], backup: Path) -> None:
        self._paths = [folder.resolve() / name for name in sorted(names)]
        self._copies = {
            path: Path(shutil.copy2(path, backup / str(number), follow_symlinks=False))
            for number, path in enumerate(self._paths)
            if _is_file_or_link(path)
        }
        paths = {each for path in self._paths for each in (path, *path.parents)}
        self._new_folders = sorted(p for p in paths if os.path.islink(p) or not os.path.isdir(p))

    def restore(self) -> None:
        for path in self._paths:
            if _is_file_or_link(path) and not self._is_intact(path):
                path.unlink()
        for folder in reversed(self._new_folders):
            if folder.resolve() == folder:
                with suppress(OSError):
                    folder.rmdir()
        for path, copy in self._copies.items():
            if not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(copy, path, follow_symlinks=False)

    def keep_permissions(self) -> None:
        """Git writes each file anew, which would open a private one to everybody."""
        for path, copy in self._copies.items():
            if _is_file_or_link(path) and not path.is_symlink() and not copy.is_symlink():
                old = stat.S_IMODE(copy.stat().st_mode)
                if (old ^ path.stat().st_mode) & stat.S_IXUSR:
                    old = old & ~0o111 if old & stat.S_IXUSR else old | (old & 0o444) >> 2
                path.chmod(old)

    def _is_intact(self, path: Path) -> bool:
        if not (copy := self._copies.get(path)):
            return False
        now, before = path.lstat(), copy.lstat()
        return (now.st_mtime_ns, now.st_size) == (before.st_mtime_ns, before.st_size)


def _is_file_or_link(path: Path) -> bool:
    return path.parent.resolve() == path.parent and (os.path.islink(path) or os.path.isfile(path))
