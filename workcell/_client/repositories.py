"""The `.git` folders that go with an upload: the folder's own, and those of repositories in it."""

import os
import shutil
from collections.abc import Collection
from itertools import chain
from pathlib import Path, PurePosixPath

from workcell._client.git import git_errors, is_ignored, repository_prefix
from workcell._client.outer_rules import outer_attributes, outer_ignores
from workcell._common.history.ancestors import MAX_COMMITS
from workcell._common.history.export import OUTER_ATTRIBUTES, TooLargeError, export
from workcell._common.history.git import Git

# Of the current commits together. More would not fit in a sandbox beside the files and a snapshot.
MAX_COMMITTED_BYTES = 256 * 1024 * 1024
MAX_REPOSITORIES = 100
# Git reads the first. A sandbox's snapshots read the second, once, before any command has run.
_IGNORE_FILES = ("info/exclude", "info/outer-ignore")
_CURE = " To upload the files without history, run `git config workcell.maxCommits 0` there."


def write_repositories(folder: Path, names: Collection[str], target: Path) -> set[str]:
    """Lays them out in `target` as in the workspace. Gives the files with uncommitted changes."""
    uncommitted, room = set[str](), MAX_COMMITTED_BYTES
    for inner, prefix in _repositories(folder, names):
        source, git_dir = Git(folder / inner), target / inner / ".git"
        sent = {name.removeprefix(inner) for name in names if name.startswith(inner)}
        _write_outer_rules(source.folder, prefix, git_dir)
        with git_errors(_CURE):
            if not (commits := _max_commits(source)) and not inner:
                break
            if not commits or not _is_own_repository(source):
                continue
            try:
                commits = 1 if inner else commits
                made = export(source.folder, sent, git_dir, max_commits=commits, max_bytes=room)
            except TooLargeError:
                shutil.rmtree(git_dir)
                _write_outer_rules(source.folder, prefix, git_dir)
                continue
        room -= made.size_bytes
        uncommitted -= {inner + name for name in sent}
        uncommitted |= {inner + name for name in made.uncommitted}
        for name in made.submodules:  # to git, one without a folder has been deleted
            if (path := source.folder / name).is_dir() and path.resolve() == path:
                (target / inner / name).mkdir(parents=True, exist_ok=True)
    return uncommitted


def _repositories(folder: Path, names: Collection[str]) -> list[tuple[str, str]]:
    """Outer ones first. Each is a path in the folder, and its path in its own repository."""
    prefix = repository_prefix(folder)
    found = [] if prefix is None or (prefix and is_ignored(folder)) else [("", prefix)]
    holders = {PurePosixPath(name.rpartition("/")[0]) for name in names}
    for inner in sorted({each for holder in holders for each in (holder, *holder.parents)}):
        has_git = inner.name and os.path.lexists(folder / inner / ".git")
        if has_git and len(found) < MAX_REPOSITORIES and repository_prefix(folder / inner) == "":
            found.append((f"{inner}/", ""))
    return found


def _write_outer_rules(folder: Path, prefix: str, git_dir: Path) -> None:
    files = dict.fromkeys(_IGNORE_FILES, outer_ignores(folder, prefix))
    for name, rules in (files | {OUTER_ATTRIBUTES: outer_attributes(folder, prefix)}).items():
        if rules:
            (git_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (git_dir / name).write_bytes(os.fsencode(rules))


def _max_commits(git: Git) -> int:
    asked = git.text("config", "--type=int", f"--default={MAX_COMMITS}", "workcell.maxCommits")
    return min(max(int(asked), 0), MAX_COMMITS)


def _is_own_repository(git: Git) -> bool:
    """A `.git` file or a link in a download could name any repository on this machine."""
    top, own, common = (
        (git.folder / git.text("rev-parse", option)).resolve()
        for option in ("--show-toplevel", "--git-dir", "--git-common-dir")
    )
    refs = chain(common.glob("*refs"), common.glob("ref*/**/*"), common.glob("reftable"))
    if any(path.is_symlink() and not path.resolve().is_relative_to(common) for path in refs):
        return False
    if common.is_relative_to(top):
        return True
    if own.parent.parent == common and (own / "gitdir").is_file():  # a linked worktree
        named = os.fsdecode((own / "gitdir").read_bytes()).removesuffix("\n")
        return (own / named).parent.resolve() == top
    submodule = git.text("config", "--local", "core.worktree", may_find_none=True)
    return bool(submodule) and (common / submodule).resolve() == top
