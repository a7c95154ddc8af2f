"""Makes a new `.git` for a folder. Nothing is copied but the objects and refs that are chosen."""

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from workcell._common.history.ancestors import MAX_COMMITS, cut_history, tags_on
from workcell._common.history.git import Git
from workcell._common.history.index import SUBMODULE, Entry, Index, SourceIndex
from workcell._common.history.leaks import GitObject, Leaks

# Rules from above a part of a repository. The caller writes it, if there are any.
OUTER_ATTRIBUTES = "info/outer-attributes"
# Every git command reads HEAD. If that names a branch, a commit leaves it as it is, and so
# verification need not take a setup that only calls `git config` to depend on the patch.
BRANCH_IF_DETACHED = "refs/heads/workcell"

# Unpacked files have new inodes and owners, so only their time and size can match the index.
_CONFIG = f"""[user]
name = Workcell
email = workcell@localhost
[gc]
auto = 0
[core]
bare = false
checkStat = minimal
trustctime = false
attributesFile = .git/{OUTER_ATTRIBUTES}
"""
_SHA256 = "repositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256\n"
# How files on disk differ from git's copies. Without these, all of them could seem modified.
_FILE_FORMAT = r"^core\.(autocrlf|eol|filemode|symlinks)$"
_FILE_FORMAT_VALUES = {*"true false yes no on off 1 0 input lf crlf native".split()}
_NO_CONFIGURATION = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_COUNT": "0",
    "GIT_CONFIG_PARAMETERS": "",
    "HOME": os.devnull,
    "XDG_CONFIG_HOME": os.devnull,
}


class TooLargeError(Exception):
    """The current commit alone does not fit."""


@dataclass(frozen=True)
class Exported:
    size_bytes: int
    """Of the current commit's files and the staged ones."""
    uncommitted: set[str]
    submodules: set[str]


def export(
    folder: Path,
    sent: Collection[str],
    target: Path,
    *,
    max_commits: int = MAX_COMMITS,
    max_bytes: float = float("inf"),
) -> Exported:
    """`sent` are the folder's files that the sandbox gets. `max_bytes` bounds `size_bytes`."""
    source = Git(folder)
    git = _borrowing_repository(source, target)
    prefix = source.text("rev-parse", "--show-prefix")
    head = source.text("rev-parse", "-q", "--verify", "HEAD^{commit}", may_find_none=True)
    tracked = SourceIndex(source)
    leaks = Leaks(source, sent, tracked.entries)

    committed, sizes = _committed(git, head, prefix)
    kept = {
        p: e for p, e in committed.items() if p in sizes and (p in sent or p not in tracked.sparse)
    }
    if (size := sum(sizes[path] for path in kept)) > max_bytes:
        raise TooLargeError
    index = Index(git, kept)
    submodules = {path for path, entry in kept.items() if entry.mode == SUBMODULE}
    differing = (p for p in kept.keys() - submodules if p in index.modified or p not in sent)
    suspects = [GitObject(kept[path].id, path) for path in differing]
    leaking = leaks.among(git, suspects + [GitObject(head)] * bool(head))
    index.remove(withheld := {path for _, path in leaking if path})
    kept = {path: entry for path, entry in kept.items() if path not in withheld}

    refs = {}
    if head and not (prefix or leaking) and kept == committed:
        commits = cut_history(git, target / "shallow", head, leaks, max_commits)
        refs = tags_on(commits, source, git, leaks)
    else:
        (target / "shallow").unlink(missing_ok=True)
        head = _lone_commit(git, head, prefix) if kept else ""
    branch = source.text("symbolic-ref", "-q", "HEAD", may_find_none=True)
    branch = branch if branch.startswith("refs/heads/") else BRANCH_IF_DETACHED
    refs |= {branch: head} if head else {}

    # What the user staged may hold a secret that the file has lost since, so the file is staged.
    staged = {p for p, entry in tracked.entries.items() if p in sent and entry != kept.get(p)}
    changed = index.modified.intersection(kept, sent)
    filtered = index.filtered(staged | changed)
    index.pin(filtered & changed)
    index.remove(kept.keys() - tracked.entries.keys())
    staged_size = sum((folder / path).lstat().st_size for path in staged - filtered)
    fits = size + staged_size <= max_bytes
    staged_ids = index.stage(staged - filtered) if fits else []

    _stop_borrowing(git, target, [*refs.values(), *staged_ids])
    _write(target / "HEAD", f"ref: {branch}\n")
    packed = "".join(f"{refs[ref]} {ref}\n" for ref in sorted(refs))
    _write(target / "packed-refs", f"# pack-refs with: \n{packed}")
    if head:  # An image's own repository may lie beneath, and its loose ref would win.
        (target / branch).parent.mkdir(parents=True, exist_ok=True)
        _write(target / branch, f"{head}\n")
    uncommitted = index.modified | {path for path in sent if path not in kept}
    return Exported(size + staged_size * fits, uncommitted, submodules)


def _borrowing_repository(source: Git, target: Path) -> Git:
    """It reads the source's objects, and heeds none of its configuration, grafts or remotes."""
    for name in ("objects/info", "objects/pack", "refs/heads", "refs/tags", "info", "hooks"):
        (target / name).mkdir(parents=True, exist_ok=True)
    common = source.folder / source.text("rev-parse", "--git-common-dir")
    (target / "objects/info/source").symlink_to(common / "objects")  # any path can be a link
    _write(target / "objects/info/alternates", "info/source\n")
    if (common / "shallow").is_file():
        shutil.copyfile(common / "shallow", target / "shallow")
    _write(target / "HEAD", f"ref: {BRANCH_IF_DETACHED}\n")

    config = _CONFIG
    for found in source.fields("config", "-z", "--get-regexp", _FILE_FORMAT, may_find_none=True):
        key, _, value = found.lower().partition("\n")
        if value in _FILE_FORMAT_VALUES:
            config += f"{key.removeprefix('core.')} = {value}\n"
    is_sha256 = source.text("rev-parse", "--show-object-format") == "sha256"
    _write(target / "config", config + _SHA256 * is_sha256)
    variables = {
        "GIT_DIR": str(target),
        "GIT_WORK_TREE": str(source.folder),
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": "core.attributesFile",
        "GIT_CONFIG_VALUE_0": str(target / OUTER_ATTRIBUTES),
    }
    return Git(source.folder, _NO_CONFIGURATION | variables)


def _stop_borrowing(git: Git, target: Path, wanted: list[str]) -> None:
    objects = target / "objects"
    if wanted:  # With one thread, the same history gives the same bytes, which are stored once.
        options = ("--quiet", "--revs", "--delta-base-offset", "--threads=1")
        git.text("pack-objects", *options, str(objects / "pack/pack"), given=wanted)
    for folder in objects.iterdir():
        if folder.name != "pack":
            shutil.rmtree(folder)


def _committed(git: Git, head: str, prefix: str) -> tuple[dict[str, Entry], dict[str, int]]:
    """The commit's files in the folder, and the sizes of those that a partial clone has too."""
    tree = head and git.text("rev-parse", "-q", "--verify", f"{head}:{prefix}", may_find_none=True)
    entries, sizes = {}, {}
    for line in git.fields("ls-tree", "-r", "-z", "--long", tree) if tree else ():
        facts, _, path = line.partition("\t")
        mode, _, object_id, size = facts.split()
        entries[path] = Entry(mode, object_id)
        if size.isdigit() or mode == SUBMODULE:
            sizes[path] = int(size) if size.isdigit() else 0
    return entries, sizes


def _lone_commit(git: Git, head: str, prefix: str) -> str:
    """Commits the index, with nothing of the real commit but its id and its date."""
    date = git.text("show", "--no-patch", "--format=%cI", head)
    dated = Git(git.folder, {**git.variables, "GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date})
    message = f"{prefix or 'The files'} as of commit {head}, without history"
    return dated.text("commit-tree", git.text("write-tree"), given=[message])


def _write(path: Path, text: str) -> None:
    path.write_bytes(os.fsencode(text))
