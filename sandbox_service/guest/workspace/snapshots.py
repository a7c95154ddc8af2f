"""Records the workspace as a git tree. Only files whose status changed are read again."""

import marshal
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ..frames import RpcError
from ..layout import DRAFT_PREFIX, STATE, WORKSPACE
from .context import CHUNK_BYTES, Context, Json, clipped, is_in_workspace, lock, shown
from .excluded_edits import Edits, Version, recorded_version
from .ignores import (
    CACHE_MARKERS,
    GitIgnores,
    git_refuses,
    has_outer_rules,
    is_cache,
    keep_outer_rules,
)
from .image_files import committed_paths, image_time_ns
from .objects import ObjectWriter

if TYPE_CHECKING:
    from workcell.sandbox import v1 as pb

MAX_EXCLUDED_PATHS = 100
MAX_EXCLUDED_PATH_BYTES = 200
MAX_DEPTH = 200  # folders below this are left out: the walk recurses
WHOLE_FILE_BYTES = 4 * 1024 * 1024  # a larger file is never in memory at once
# A file that changed within a tick of its file system's clock can change again with no new time.
CLOCK_TICK_NS = 20_000_000
WHOLE_SECONDS_TICK_NS = 2_000_000_000

NEW_FILES_EXCLUDE, NEW_FILES_EXCLUDE_CHANGES = 1, 2
FILE, EXECUTABLE, SYMLINK, FOLDER = b"100644", b"100755", b"120000", b"40000"

# A mode, an object id, and what tells whether they still hold. For a file, that is its stamp. For a
# folder: its records by name, the paths that git said to ignore, and a stamp of the rules it used.
# Plain tuples, because marshal loads 20,000 of them in a few milliseconds.
Record = tuple[bytes, bytes, Any]
# The names to look at, by folder. None stands for all.
Focus = dict[bytes, "Focus"] | None

_NO_FOLDER: Record = (FOLDER, b"", ({}, frozenset(), 0))
_EMPTY_TREE = bytes.fromhex("4b825dc642cb6eb9a060e54bf8d69288fbee4904")
_DRAFT_PREFIX = DRAFT_PREFIX.encode()


class History:
    """What earlier snapshots decided. Paths of folders end in a slash. Hold the lock to use it."""

    LOCK = "snapshots"

    def __init__(self) -> None:
        self._path = f"{STATE}/history"
        self.root: Record | None = None
        self.tracked: set[bytes] = set()  # recorded whenever they exist, even if not in `root`
        self.excluded: set[bytes] = set()
        self.made: set[bytes] = set()  # folders whose first files are excluded, but no later ones
        self.edits: Edits = {}  # `root` has them, and the snapshots that callers get do not
        if os.path.exists(self._path):
            with open(self._path, "rb") as file:
                stored = marshal.loads(file.read())
            self.root, self.tracked, self.excluded, self.made, self.edits = stored

    def save(self) -> None:
        with open(f"{self._path}.draft", "wb") as draft:
            marshal.dump((self.root, self.tracked, self.excluded, self.made, self.edits), draft)
        os.rename(draft.name, self._path)

    def track(self, path: bytes) -> None:
        self.tracked.add(path)
        self.tracked.update(path[: end + 1] for end, byte in enumerate(path) if byte == ord("/"))


def snapshot(request: "pb.SnapshotRequest", context: Context) -> Json:
    return record(context, request.new_files, request.paths, request.forget_earlier)


def record(
    context: Context, new_files: int = 0, paths: Iterable[str] = (), forget_earlier: bool = False
) -> Json:
    with lock(History.LOCK):
        history = History()
        before = (history.root, len(history.excluded), dict(history.edits))
        objects = ObjectWriter()
        if not history.root:
            keep_outer_rules()
        try:
            with _Walk(context, history, objects, new_files) as walk:
                focus = _focus(paths) if history.root else None
                rules = int(has_outer_rules())
                root = walk.folder(b"", history.root or _NO_FOLDER, focus, rules, closed=False)
            assert root
            if new_files == NEW_FILES_EXCLUDE_CHANGES and history.root:
                _exclude_edits(history.edits, b"", history.root, root)
            recorded = {
                path: recorded_version(objects, history.edits, path, _version(root, path))
                for path in history.edits
            }
            tree = _with_files(objects, root, recorded)
        except BaseException:
            objects.discard()
            raise
        history.root = root
        if (root, len(history.excluded), history.edits) != before:
            history.save()
        if forget_earlier:
            edited = (
                each for old, new, last in history.edits.values() for each in (old, new, *last)
            )
            objects.keep_only({*_ids(root), *_ids(tree), *(each[1] for each in edited if each)})
    left_out = sorted(walk.left_out)[:MAX_EXCLUDED_PATHS]
    return {
        "snapshot_id": tree[1].hex(),
        "excluded_paths": [clipped(shown(path), MAX_EXCLUDED_PATH_BYTES) for path in left_out],
    }


def _version(record: Record | None, path: bytes = b"") -> Version:
    for name in filter(None, path.split(b"/")):
        record = _children(record).get(name)
    return (record[0], record[1]) if record and record[0] != FOLDER else None


def _children(record: Record | None) -> dict[bytes, Record]:
    return record[2][0] if record and record[0] == FOLDER else {}


def _ids(record: Record) -> Iterator[bytes]:
    yield record[1]
    for each in _children(record).values():
        yield from _ids(each)


def _exclude_edits(edits: Edits, path: bytes, old: Record | None, new: Record | None) -> None:
    if old and new and old[:2] == new[:2]:
        return
    if before := _version(old):
        before = edits[path][2][1] if path in edits else before
        edits[path] = (before, _version(new), (_version(new), before))
    for name, each in _children(old).items():
        _exclude_edits(edits, os.path.join(path, name), each, _children(new).get(name))


def _with_files(objects: ObjectWriter, folder: Record, files: dict[bytes, Version]) -> Record:
    """The folder with these files in place of its own."""
    if not files:
        return folder
    records = dict(_children(folder))
    below: dict[bytes, dict[bytes, Version]] = {}
    for path, version in files.items():
        name, slash, rest = path.partition(b"/")
        if slash:
            below.setdefault(name, {})[rest] = version
        elif version:
            records[name] = (*version, None)
        elif _version(records.get(name)):
            del records[name]
    for name, within in below.items():
        if any(within.values()) or _children(records.get(name)):
            records[name] = _with_files(objects, records.get(name, _NO_FOLDER), within)
    return FOLDER, objects.add(b"tree", _tree(records)), (records, frozenset(), 0)


def _focus(paths: Iterable[str]) -> Focus:
    focus: dict[bytes, Any] = {}
    for path in paths:
        parent, name = os.path.split(os.path.join(WORKSPACE, path))
        link = os.path.normpath(os.path.join(os.path.realpath(parent), name))
        for real in filter(is_in_workspace, {link, os.path.realpath(link)}):
            *folders, last = os.fsencode(os.path.relpath(real, WORKSPACE)).split(b"/")
            if last in (b".", b".gitignore"):  # new rules can bring in files anywhere
                return None
            level = focus
            for folder in folders:
                if (level := level.setdefault(folder, {})) is None:
                    break
            else:
                level[last] = None
    return focus or None


class _Walk(ExitStack):
    def __init__(
        self, context: Context, history: History, objects: ObjectWriter, new_files: int
    ) -> None:
        super().__init__()
        self.left_out: list[bytes] = []
        self._top = os.fsencode(WORKSPACE) + b"/"
        self._history = history
        self._objects = objects
        self._ignores = GitIgnores(self)
        self._exclude_new = bool(new_files)
        self._exclude_folders = new_files == NEW_FILES_EXCLUDE
        self._takes_all = history.root is None and not new_files
        self._image_ns = image_time_ns() if self._takes_all else 0
        for path in committed_paths() if self._image_ns else ():
            history.track(path)
        self._started_ns = time.time_ns()
        self._room = context.disk_bytes // 2  # the files take the other half

    def folder(
        self, path: bytes, old: Record, focus: Focus, rules: int, closed: bool
    ) -> Record | None:
        """`rules` stamps the .gitignore files above. A closed folder takes no new files."""
        old_records, old_ignored, old_rules = old[2]
        with os.scandir(self._top + path) as listing:
            entries = {entry.name: entry for entry in listing}
        entries.pop(b".git", None)
        markers = (entries[name] for name in CACHE_MARKERS if name in entries)
        if path and not all(map(self._is_given, markers)):
            if old is _NO_FOLDER and path not in self._history.tracked:
                self.left_out.append(path)
                return None
            closed = True
        closed = closed or path in self._history.excluded
        if b".gitignore" in entries:
            rules = self._rules(rules, entries[b".gitignore"])
        ignored = set(old_ignored if rules == old_rules else ())

        records, left_out_before = {}, len(self.left_out)
        if focus is not None:
            records = {name: each for name, each in old_records.items() if name not in focus}
            entries = {name: entries[name] for name in focus if name in entries}
        for name, entry in entries.items():
            is_folder = entry.is_dir(follow_symlinks=False)
            known = old_records.get(name)
            if known and (known[0] == FOLDER) != is_folder:
                known = None
            if not known and not self._admits(path, entry, ignored, rules, closed):
                continue
            try:
                if is_folder:
                    within = focus[name] if focus and known else None
                    below = path + name + b"/"
                    new = self.folder(below, known or _NO_FOLDER, within, rules, closed)
                else:
                    new = self._file(entry, known)
            except (FileNotFoundError, NotADirectoryError):  # a running command removed it
                continue
            except PermissionError:
                self.left_out.append(path + name)
                new = known
            if new:
                records[name] = new

        if path in self._history.made and self.left_out[left_out_before:] and _no_files(records):
            self.left_out[left_out_before:] = [path]
        if old is not _NO_FOLDER and records == old_records:
            tree_id = old[1]
        else:
            tree_id = self._objects.add(b"tree", _tree(records))
            for name, each in old_records.items():
                if name not in records or (records[name][0] == FOLDER) != (each[0] == FOLDER):
                    self._history.tracked.update(_paths(path + name, each))
        return FOLDER, tree_id, (records, ignored, rules if ignored else 0)

    def _admits(
        self,
        folder: bytes,
        entry: os.DirEntry[bytes],
        ignored: set[bytes],
        rules: int,
        closed: bool,
    ) -> bool:
        """Whether to record a name that the last snapshot lacks."""
        name, is_folder = entry.name, entry.is_dir(follow_symlinks=False)
        path = folder + name + b"/" * is_folder
        if name.startswith(_DRAFT_PREFIX):
            return False
        if git_refuses(name, entry.is_symlink()) or folder.count(b"/") > MAX_DEPTH:
            pass
        elif self._is_given(entry):
            return True
        elif path in self._history.tracked:
            if is_folder and is_cache(name):  # back for the files that are tracked, and no others
                self._history.excluded.add(path)
            return True
        elif closed or path in self._history.excluded or is_cache(name):
            pass
        elif (
            (self._exclude_folders and not _is_empty(entry.path))
            if is_folder
            else self._exclude_new
        ):
            self._history.excluded.add(path)
        elif rules and (path in ignored or self._ignores.names(folder + name)):
            ignored.add(path)
            if self._exclude_new and not _is_empty(entry.path):  # the rules may change
                self._history.excluded.add(path)
        else:
            if self._exclude_new:
                self._history.made.add(path)
            return True
        self.left_out.append(path)
        return False

    def _is_given(self, entry: os.DirEntry[bytes]) -> bool:
        """The first snapshot takes all that the caller put there, whatever the rules say."""
        if not (self._takes_all and self._image_ns):
            return self._takes_all
        try:
            return entry.stat(follow_symlinks=False).st_ctime_ns >= self._image_ns
        except FileNotFoundError:
            return False

    def _rules(self, above: int, entry: os.DirEntry[bytes]) -> int:
        try:
            stamp = self._stamp(entry.stat(follow_symlinks=False))
        except FileNotFoundError:
            return above
        return hash((above, stamp or self._started_ns))

    def _stamp(self, status: os.stat_result) -> int | None:
        """Differs whenever the file does. None if it changed too lately to be sure of that."""
        changed_ns = status.st_ctime_ns
        tick_ns = CLOCK_TICK_NS if changed_ns % 1_000_000_000 else WHOLE_SECONDS_TICK_NS
        if changed_ns + tick_ns > self._started_ns:
            return None
        return hash((changed_ns, status.st_mtime_ns, status.st_size, status.st_ino))

    def _file(self, entry: os.DirEntry[bytes], known: Record | None) -> Record | None:
        status = entry.stat(follow_symlinks=False)
        stamp = self._stamp(status)
        if known and stamp and stamp == known[2]:
            return known
        if stat.S_ISLNK(status.st_mode) and not git_refuses(entry.name, True):
            return SYMLINK, self._objects.add(b"blob", os.readlink(entry.path)), stamp
        if not stat.S_ISREG(status.st_mode):
            self.left_out.append(entry.path.removeprefix(self._top))
            return None
        self._room -= status.st_size
        if self._room < 0:
            raise RpcError(
                "RESOURCE_EXHAUSTED",
                "DISK_LIMIT",
                "A snapshot keeps a copy of each file, and there is no room for one of "
                f"{shown(entry.path)}. Remove large files, or raise the sandbox's disk limit.",
            )
        descriptor = os.open(entry.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            chunks = _chunks(descriptor, status.st_size)
            if status.st_size <= WHOLE_FILE_BYTES:
                blob_id = self._objects.add(b"blob", b"".join(chunks))
            else:
                blob_id = self._objects.add_large_blob(status.st_size, chunks)
        except EOFError:  # a running command cut it short; the next snapshot reads it again
            return known
        finally:
            os.close(descriptor)
        return EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE, blob_id, stamp


def _chunks(descriptor: int, size: int) -> Iterator[bytes]:
    while size:
        if not (chunk := os.read(descriptor, min(size, CHUNK_BYTES))):
            raise EOFError
        size -= len(chunk)
        yield chunk


def _tree(records: dict[bytes, Record]) -> bytes:
    """Git orders a folder as if its name ended in a slash, and has no empty ones."""
    lines = sorted(
        (name + b"/" * (mode == FOLDER), b"%s %s\0%s" % (mode, name, object_id))
        for name, (mode, object_id, _) in records.items()
        if object_id != _EMPTY_TREE
    )
    return b"".join(line for _, line in lines)


def _paths(path: bytes, record: Record) -> Iterator[bytes]:
    if record[0] != FOLDER:
        yield path
        return
    yield path + b"/"
    for name, each in record[2][0].items():
        yield from _paths(path + b"/" + name, each)


def _no_files(records: dict[bytes, Record]) -> bool:
    return all(each[1] == _EMPTY_TREE for each in records.values())


def _is_empty(folder: bytes) -> bool:
    try:
        with os.scandir(folder) as listing:
            return next(listing, None) is None
    except OSError:
        return False
