"""What git does with snapshots: reading from them, and making and applying patches."""

import base64
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import PIPE
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from ..frames import DIFF_HEADER, RpcError
from ..layout import DRAFT_PREFIX, STATE, WORKSPACE
from .context import CHUNK_BYTES, Context, Json, lock, shown
from .excluded_edits import version_for_disk
from .files import copy, keep_owner, postdate
from .objects import ObjectWriter
from .programs import Program, ProgramError, git
from .snapshots import EXECUTABLE, FILE, SYMLINK, History, record

if TYPE_CHECKING:
    from workcell.sandbox import v1 as pb

MAX_PATHSPECS = 100  # with more changed files, git compares everything and we pick
MAX_READ_BYTES = 700_000  # in base64, it fits a reply of 1 MiB

FOLDER_MODE = b"040000"
_KINDS = {
    FILE: "SNAPSHOT_ENTRY_KIND_FILE",
    EXECUTABLE: "SNAPSHOT_ENTRY_KIND_FILE",
    SYMLINK: "SNAPSHOT_ENTRY_KIND_SYMLINK",
    FOLDER_MODE: "SNAPSHOT_ENTRY_KIND_FOLDER",
}
_ABSENT = b"000000"
_DIFF_TREE = ("diff-tree", "-r", "-z", "--raw", "--no-renames")


class Change(NamedTuple):
    path: bytes
    mode: bytes
    blob_id: bytes


def diff(request: "pb.DiffRequest", context: Context) -> Json:
    old = request.from_snapshot_id
    new = request.to_snapshot_id or record(context)["snapshot_id"]
    since = request.changed_since_snapshot_id or old
    with _snapshots(old, new, since):
        wanted, pathspecs = None, []
        if since != old:
            wanted = {change.path for change in changes_between(since, new)}
            if not wanted:
                _require_snapshot(old)
                return {}
            if len(wanted) <= MAX_PATHSPECS:
                pathspecs = list(map(os.fsdecode, wanted))
        options = ("--patch", "--binary", "--full-index")
        with git(*_DIFF_TREE, *options, old, new, "--", *pathspecs) as program:
            paths = [change.path for change in _read_changes(program)]
            for path, data in _pieces(program, paths):
                if wanted is None or path in wanted:
                    context.sink.write(DIFF_HEADER.pack(len(path), len(data)) + path + data)
    for path in sorted((wanted or set()).difference(paths)):
        context.sink.write(DIFF_HEADER.pack(len(path), 0) + path)
    return {}


def _pieces(program: Program, paths: list[bytes]) -> Iterator[tuple[bytes, bytearray]]:
    """Splits git's patch by file. A change of type has the same header twice, and is one file."""
    upcoming = iter(paths)
    path, header, piece, starts_line = b"", b"", bytearray(), True
    while line := program.output.readline(CHUNK_BYTES):
        is_next_file = starts_line and line.startswith(b"diff --git ") and line != header
        if piece and (is_next_file or len(piece) + len(line) > CHUNK_BYTES):
            yield path, piece
            piece = bytearray()
        if is_next_file:
            path, header = next(upcoming), line
        piece += line
        starts_line = line.endswith(b"\n")
    if piece:
        yield path, piece


def read_snapshot(request: "pb.ReadSnapshotRequest", context: Context) -> Json:
    snapshot_id, path = request.snapshot_id, os.path.normpath(request.path)
    if os.path.isabs(path) or path.split("/")[0] == "..":
        raise RpcError("INVALID_ARGUMENT", "BAD_PATH", "Give a path within the workspace.")
    with _snapshots(snapshot_id):
        entry = [FOLDER_MODE, b"tree", snapshot_id.encode()]
        if path != ".":
            with git("ls-tree", "-z", "--long", snapshot_id, "--", path) as program:
                entry = program.output.read().partition(b"\t")[0].split()
        reply: Json = {}
        if entry:
            data, size = _read_entry(entry)
            encoded = base64.b64encode(data).decode()
            reply = {"kind": _KINDS[entry[0]], "data": encoded, "size_bytes": size}
    return context.long_reply(reply)


def _read_entry(entry: list[bytes]) -> tuple[bytes, int]:
    if entry[1] == b"tree":
        with git("ls-tree", "-r", "-z", "--name-only", entry[2].decode()) as program:
            paths = sorted(iter(program.read_field, b""), key=lambda path: path.count(b"/"))
        listing = b"".join(path + b"\0" for path in paths)
        return listing[: listing.rfind(b"\0", 0, MAX_READ_BYTES) + 1], len(listing)
    with git("cat-file", "blob", entry[2].decode()) as program:
        data = program.output.read(MAX_READ_BYTES)
        program.stop()
    return data, int(entry[3])


def apply_patch(request: "pb.ApplyPatchRequest", context: Context) -> Json:
    base = request.base_snapshot_id
    with _snapshots(base), TemporaryDirectory(dir=STATE) as scratch:
        with open(f"{scratch}/patch", "w+b") as patch:
            if not copy(context.source, patch, context.disk_bytes):
                _require_snapshot(base)
                return {"snapshot_id": base}
            patch.seek(0)
            with lock(History.LOCK):  # or git could count on an object that is then discarded
                result = _patched_tree(base, patch, f"{scratch}/index")
        changes = changes_between(base, result)
        for change in changes:
            if change.mode not in (FILE, EXECUTABLE, SYMLINK, _ABSENT):
                raise _does_not_apply(f"{shown(change.path)} is a submodule, not a file")
        if not request.snapshot_only:
            _check_out(changes)
    return {"snapshot_id": result}


def _patched_tree(base: str, patch: BinaryIO, index: str) -> str:
    """Git patches an index, never the workspace, and refuses paths in `.git` or outside."""
    with git("read-tree", base, index=index):
        pass
    try:
        with git("apply", "--cached", "--whitespace=nowarn", stdin=patch, index=index):
            pass
        with git("write-tree", index=index) as program:
            return program.output.read().decode().strip()
    except ProgramError as error:
        raise _does_not_apply(re.sub(r"(?m)^(error|fatal): ", "", error.stderr)) from None


def _check_out(changes: list[Change]) -> None:
    """All that can fail comes first, and then only removals and renames are left."""
    top = os.fsencode(WORKSPACE)
    with lock(History.LOCK), TemporaryDirectory("", DRAFT_PREFIX, WORKSPACE) as drafts:
        history = History()
        changes = _with_excluded_edits(history, changes)
        written = [change for change in changes if change.mode != _ABSENT]
        with git("cat-file", "--batch=%(objectsize)", stdin=PIPE) as program:
            for number, change in enumerate(written):
                _write_blob(program, change, f"{drafts}/{number}")
        for change in changes:
            _require_writable(top, change.path)
        for change in written:
            history.track(change.path)
        history.save()

        for change in changes:
            if change.mode == _ABSENT:
                _delete(top, change.path)
        for number, change in enumerate(written):
            _remove_obstacle(top, change.path)
            draft, target = f"{drafts}/{number}", os.path.join(top, change.path)
            postdate(draft, target)
            keep_owner(draft, target)
            os.rename(draft, target)


def _with_excluded_edits(history: History, changes: list[Change]) -> list[Change]:
    objects, merged = ObjectWriter(), []
    for path, mode, blob_id in changes:
        if path in history.edits:
            recorded = None if mode == _ABSENT else (mode, bytes.fromhex(blob_id.decode()))
            on_disk = version_for_disk(objects, history.edits, path, recorded)
            mode, blob_id = (on_disk[0], on_disk[1].hex().encode()) if on_disk else (_ABSENT, b"")
        merged.append(Change(path, mode, blob_id))
    return merged


def _write_blob(program: Program, change: Change, draft: str) -> None:
    program.send(change.blob_id + b"\n")
    if not (header := program.output.readline()):
        raise EOFError
    left = int(header)
    if change.mode == SYMLINK:
        target = program.output.read(left)
        if not target or b"\0" in target:
            raise _does_not_apply(f"the link {shown(change.path)} has no valid target")
        os.symlink(target, draft)
    else:
        with open(draft, "wb") as file:
            os.fchmod(file.fileno(), 0o755 if change.mode == EXECUTABLE else 0o644)
            while left:
                left -= file.write(program.read_some(min(left, CHUNK_BYTES)))
    program.output.readline()


def _real_folders(top: bytes, path: bytes) -> tuple[bytes, list[bytes]]:
    """The deepest folder above the path that is reached through no symlink, and the names left."""
    folder, names = top, path.split(b"/")
    while len(names) > 1 and _is_folder(os.path.join(folder, names[0])):
        folder = os.path.join(folder, names.pop(0))
    return folder, names


def _is_folder(path: bytes) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _require_writable(top: bytes, path: bytes) -> None:
    folder, names = _real_folders(top, path)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise _does_not_apply(f"the folder {shown(folder)} is not writable")
    longest_name, longest_path = (os.pathconf(top, name) for name in ("PC_NAME_MAX", "PC_PATH_MAX"))
    if max(map(len, names)) > longest_name or len(os.path.join(top, path)) >= longest_path:
        raise _does_not_apply(f"this name is too long: {shown(path)}")


def _delete(top: bytes, path: bytes) -> None:
    folder, names = _real_folders(top, path)
    if len(names) > 1:
        return
    with suppress(FileNotFoundError, IsADirectoryError):
        os.unlink(os.path.join(top, path))
    with suppress(OSError):  # as `git apply` does, until a folder isn't empty
        while folder != top:
            os.rmdir(folder)
            folder = os.path.dirname(folder)


def _remove_obstacle(top: bytes, path: bytes) -> None:
    """Removes a file or link that stands where a folder must, or a folder where the file must."""
    folder, names = _real_folders(top, path)
    obstacle = os.path.join(folder, names[0])
    if len(names) > 1:
        with suppress(FileNotFoundError):
            os.unlink(obstacle)
        os.makedirs(os.path.join(folder, *names[:-1]))
    elif _is_folder(obstacle):
        shutil.rmtree(obstacle)


def changes_between(old: str, new: str) -> list[Change]:
    with _snapshots(old, new), git(*_DIFF_TREE, old, new, "--") as program:
        return _read_changes(program)


def _read_changes(program: Program) -> list[Change]:
    """Reads `:MODE MODE ID ID STATUS` and a path for each file, up to an empty field or the end."""
    changes = []
    while status := program.read_field():
        _, mode, _, blob_id, _ = status.split()
        changes.append(Change(program.read_field(), mode, blob_id))
    return changes


@contextmanager
def _snapshots(*ids: str) -> Iterator[None]:
    """Looks the ids up only if git fails, which saves a process on every step."""
    for snapshot_id in ids:
        if not re.fullmatch("[0-9a-f]{40}", snapshot_id):
            raise _unknown(snapshot_id)
    try:
        yield
    except ProgramError:
        for snapshot_id in ids:
            _require_snapshot(snapshot_id)
        raise


def _require_snapshot(snapshot_id: str) -> None:
    try:
        with git("cat-file", "-e", snapshot_id + "^{tree}"):
            pass
    except ProgramError:
        raise _unknown(snapshot_id) from None


def _unknown(snapshot_id: str) -> RpcError:
    message = f"This sandbox has no snapshot {snapshot_id!r}. A snapshot lives where it was taken."
    return RpcError("NOT_FOUND", "SNAPSHOT_NOT_FOUND", message)


def _does_not_apply(why: str) -> RpcError:
    message = f"The patch does not apply, and nothing was changed: {why}"
    return RpcError("FAILED_PRECONDITION", "PATCH_DOES_NOT_APPLY", message)
