"""Finds which files commands read and wrote, from their access and change times."""

import base64
import json
import marshal
import os
import stat
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from subprocess import PIPE
from typing import TYPE_CHECKING

from ..frames import RpcError
from ..layout import STATE, TRACKED, WORKSPACE
from .context import Context, Json, draft_name, lock
from .ignores import CACHE_MARKERS, is_cache
from .patches import changes_between
from .programs import git
from .snapshots import CLOCK_TICK_NS, EXECUTABLE, FILE

if TYPE_CHECKING:
    from workcell.sandbox import v1 as pb

# For each of the three lists, as JSON: together they fit a reply of 1 MiB.
MAX_LIST_BYTES = 300_000
# Older than whatever is written next, so that a cache keyed by the time is not trusted.
PLACEHOLDER_AGE_SECONDS = 2
MAX_HEAD_BYTES = 4096

_GIT = b".git"


def track_files(request: "pb.TrackFilesRequest", context: Context) -> Json:
    top = os.fsencode(WORKSPACE) + b"/"
    if patched := request.placeholder_snapshot_id:
        _write_placeholders(top, request.base_snapshot_id, patched)
    stamps, reliable = {}, _keeps_access_times(top)
    for path, status in _walk(top, into_caches=True):
        try:
            # Even `relatime` renews an access time that is as old as this.
            os.utime(top + path, ns=(0, status.st_mtime_ns), follow_symlinks=False)
            stamps[path] = _stamp(os.lstat(top + path))
        except OSError:
            reliable = False
    with open(TRACKED, "wb") as file:
        marshal.dump((stamps, reliable), file)
    with suppress(FileNotFoundError):
        os.unlink(f"{STATE}/file-use")
    time.sleep(CLOCK_TICK_NS / 1e9)  # or a change could get the time that its file has now
    return {}


def list_file_use(request: "pb.ListFileUseRequest", context: Context) -> Json:
    """The first answer is kept, so that a repeat does not see what came after."""
    kept = f"{STATE}/file-use"
    with lock("tracking"):
        if not os.path.exists(kept):
            with open(f"{kept}.draft", "w") as draft:
                json.dump(_file_use(), draft)
            os.rename(draft.name, kept)
    with open(kept, "rb") as file:
        context.sink.write(file.read())
    return {}


def _file_use() -> Json:
    try:
        with open(TRACKED, "rb") as file:
            stamps, reliable = marshal.load(file)
    except FileNotFoundError:
        raise RpcError("FAILED_PRECONDITION", "NOT_TRACKING", "Call TrackFiles first.") from None
    top = os.fsencode(WORKSPACE) + b"/"
    reliable = reliable and not _commands_are_running()
    read: dict[bytes, None] = {}
    changed = []
    for path, stamp in stamps.items():
        in_git = _GIT in path.split(b"/")[:-1]
        try:
            status = os.lstat(top + path)
            # A file that was moved, linked or given a time may have been read with no other trace.
            was_changed, was_read = _stamp(status) != stamp, status.st_atime_ns != 0
        except OSError:
            was_changed = was_read = True
        if was_changed or was_read:
            read[_GIT if in_git and not _outlasts_commit(top, path, was_changed) else path] = None
        if was_changed and not in_git:
            changed.append(path)
    created = [path for path, _ in _walk(top, into_caches=False) if path not in stamps]
    listed = _encoded(list(read))
    return {
        "read_paths": listed,
        "reads_complete": reliable and len(listed) == len(read),
        "changed_paths": _encoded(changed),
        "created_paths": _encoded(created),
    }


def _outlasts_commit(top: bytes, path: bytes, was_changed: bool) -> bool:
    """Even `git config --global` reads these two, and learns nothing of the files from them."""
    if path == b".git/HEAD" and not was_changed:
        with open(top + path, "rb") as head:
            kind, _, branch = head.readline(MAX_HEAD_BYTES).strip().partition(b" ")
        # A look at the branch must show as a read too, which takes a file with something in it.
        refs = (top + b".git/" + name for name in (branch, b"packed-refs"))
        return kind == b"ref:" and any(os.path.isfile(r) and os.path.getsize(r) for r in refs)
    return path == b".git/config"


def _encoded(paths: list[bytes]) -> list[str]:
    listed, room = [], MAX_LIST_BYTES
    for path in paths:
        text = base64.b64encode(path).decode()
        if (room := room - len(text) - len('"", ')) < 0:
            break
        listed.append(text)
    return listed


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_ctime_ns


def _walk(top: bytes, *, into_caches: bool) -> Iterator[tuple[bytes, os.stat_result]]:
    """All but folders, the shallowest first."""
    folders = deque([b""])
    while folders:
        folder = folders.popleft()
        with suppress(OSError), os.scandir(top + folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
            if not into_caches:
                if folder and any(entry.name in CACHE_MARKERS for entry in entries):
                    continue
                entries = [e for e in entries if e.name != _GIT and not is_cache(e.name)]
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(folder + entry.name + b"/")
                else:
                    yield folder + entry.name, status


def _keeps_access_times(top: bytes) -> bool:
    canary = top + draft_name().encode()
    with open(canary, "w+b", buffering=0) as file:
        try:
            file.write(b"x")
            os.utime(file.fileno(), (0, time.time()))
            os.pread(file.fileno(), 1, 0)
            return os.fstat(file.fileno()).st_atime_ns != 0
        finally:
            os.unlink(canary)


def _commands_are_running() -> bool:
    """One may read a file at any later time. Zombies, and our own programs, will not."""
    worker = os.getpid()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            state, parent, *_ = file.read().rpartition(b")")[2].split()
            # The guest and its relay have no parent.
            if int(pid) != worker and int(parent) not in (0, worker) and state != b"Z":
                return True
    return False


def _write_placeholders(top: bytes, base: str, patched: str) -> None:
    """Looking at a file's size leaves no trace, so each gets the size that it is going to have."""
    changes = changes_between(base, patched)
    old = time.time() - PLACEHOLDER_AGE_SECONDS
    with git("cat-file", "--batch-check=%(objectsize)", stdin=PIPE) as program:
        for change in changes:
            if change.mode not in (FILE, EXECUTABLE):
                continue
            program.send(change.blob_id + b"\n")
            size = int(program.output.readline())
            with suppress(FileNotFoundError):
                mode = stat.S_IMODE(os.lstat(top + change.path).st_mode)
                os.unlink(top + change.path)  # it may be a hard link
                with open(top + change.path, "xb") as file:
                    file.truncate(size)
                    os.fchmod(file.fileno(), mode)
                    os.utime(file.fileno(), (old, old))
