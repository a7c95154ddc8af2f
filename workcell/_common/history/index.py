"""Builds the index, so that `git status` says in the sandbox what it says in the folder."""

import hashlib
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from workcell._common.history.git import Git

SUBMODULE = "160000"


class Entry(NamedTuple):
    mode: str
    id: str


class SourceIndex:
    """What the folder's own repository tracks."""

    def __init__(self, source: Git) -> None:
        self.entries: dict[str, Entry] = {}
        self.sparse: set[str] = set()
        for line in source.fields("ls-files", "-z", "-t", "--stage"):
            facts, _, path = line.partition("\t")
            flag, mode, object_id, _ = facts.split()
            self.entries[path] = Entry(mode, object_id)
            if flag == "S":
                self.sparse.add(path)


class Index:
    def __init__(self, git: Git, entries: dict[str, Entry]) -> None:
        self._git = git
        self._entries = entries
        lines = (f"{mode} {object_id}\t{path}" for path, (mode, object_id) in entries.items())
        git.fields("update-index", "-z", "--index-info", given=lines)
        # To look at a submodule, git would run itself there, with that one's configuration.
        git("update-index", "-q", "--ignore-submodules", "--refresh")
        self.modified = set(git.fields("diff-files", "-z", "--name-only", "--ignore-submodules"))

    def remove(self, paths: Collection[str]) -> None:
        self._update(["--force-remove"], paths)

    def stage(self, paths: Collection[str]) -> list[str]:
        """Takes the files as they are on disk, and gives their object ids."""
        self._update(["--add", "--replace"], paths)
        listed = self._git.fields("ls-files", "-z", "--stage") if paths else []
        lines = (line.partition("\t") for line in listed)
        return [facts.split()[1] for facts, _, path in lines if path in paths]

    def filtered(self, paths: Iterable[str]) -> set[str]:
        """Those that git stores in another form, as with LFS or encryption."""
        answers = self._git.fields("check-attr", "-z", "--stdin", "filter", given=paths)
        pairs = zip(answers[::3], answers[2::3], strict=True)
        return {path for path, name in pairs if name not in ("unspecified", "unset")}

    def pin(self, filtered: Collection[str]) -> None:
        """Has git leave these alone, or `git checkout` would put pointers in their place."""
        stored = self._git.contents({self._entries[path].id for path in filtered})
        pinned = [p for p in filtered if not self._differs(p, stored[self._entries[p].id])]
        self._update(["--skip-worktree"], pinned)
        self.modified.difference_update(pinned)

    def _differs(self, path: str, stored: bytes) -> bool:
        """Only an LFS pointer can tell."""
        pointer = re.match(rb"version \S+\noid sha256:(\w{64})\n", stored)
        if not pointer or (self._git.folder / path).is_symlink():
            return False
        with (self._git.folder / path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() != pointer[1].decode()

    def _update(self, options: list[str], paths: Collection[str]) -> None:
        if paths:
            self._git.fields("update-index", *options, "-z", "--stdin", given=paths)
