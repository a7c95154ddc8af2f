"""Fills the current folder from a URL: a commit, its history, submodules and LFS files."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from agent_service.workspace.fetching import remote
from agent_service.workspace.fetching.lfs import LargeFiles
from agent_service.workspace.fetching.remote import FetchError
from workcell._common.history.ancestors import MAX_COMMITS, MAX_OLDER_BYTES
from workcell._common.history.export import BRANCH_IF_DETACHED, export
from workcell._common.history.git import Git, GitError
from workcell._common.history.index import SUBMODULE, SourceIndex

MAX_SUBMODULES = 100
# History comes in steps, so that one which is too large or too slow loses only itself.
DEPTHS = (10, 100, MAX_COMMITS)
STEP_SECONDS = 60

_SHA256_DIGITS = 64


@dataclass
class Clone:
    """The fields of `GitSource`, but for the credential."""

    url: str
    ref: str
    max_commits: int
    no_submodules: bool
    no_lfs: bool
    _submodules: int = 0
    _large_files: LargeFiles = field(default_factory=LargeFiles)

    def into(self, folder: Path) -> str:
        """Gives the commit."""
        with _on_failure(
            f"Can't fetch {self.ref} from {self.url}. Check the URL, the ref and the credential. "
            "If the credential has expired, send a fresh one in workspace.git.credential."
        ):
            branch, digits = _look_up(folder, self.url, self.ref)
            url = _check_out(folder, self.url, self.ref, branch, digits)
        commit = Git(folder).text("rev-parse", "HEAD")
        commits = min(self.max_commits or MAX_COMMITS, MAX_COMMITS)
        _deepen(folder, url, commit, commits)
        self._complete(folder, url, commits)
        return commit

    def _complete(self, folder: Path, url: str, commits: int) -> None:
        git = Git(folder)
        entries = SourceIndex(git).entries
        if not self.no_lfs:
            with _on_failure(f"Can't fetch the LFS files of {url}. To go without, set git.no_lfs."):
                self._large_files.fetch(git, url)
        pinned = {path: entry.id for path, entry in entries.items() if entry.mode == SUBMODULE}
        if pinned and ".gitmodules" in entries and not self.no_submodules:
            for path, named in _submodule_urls(git).items():
                if path in pinned:
                    self._add_submodule(folder / path, named, url, pinned[path])
        with tempfile.TemporaryDirectory() as draft:
            export(folder, entries.keys() - pinned.keys(), Path(draft, "git"), max_commits=commits)
            shutil.rmtree(folder / ".git")
            shutil.move(Path(draft, "git"), folder / ".git")

    def _add_submodule(self, folder: Path, named: str, parent: str, commit: str) -> None:
        with _on_failure(
            f"Can't fetch the submodule {folder.relative_to(Path.cwd())}. If its host needs a "
            "token, give it in credentials. To go without submodules, set git.no_submodules."
        ):
            self._submodules += 1
            if self._submodules > MAX_SUBMODULES:
                raise FetchError(f"There are more than {MAX_SUBMODULES} submodules.")
            if folder.resolve() != folder:
                raise FetchError("Its path leads through a link.")
            url = remote.web_url(named, parent)
            url = _check_out(folder, url, commit, BRANCH_IF_DETACHED, len(commit))
        self._complete(folder, url, 1)


@contextmanager
def _on_failure(advice: str) -> Iterator[None]:
    try:
        yield
    except (FetchError, GitError) as error:
        raise FetchError(f"{advice}\n{error}") from None


def _look_up(folder: Path, url: str, ref: str) -> tuple[str, int]:
    """The branch to be on, and the length of the repository's ids."""
    listing, _ = remote.git(folder, "ls-remote", "--symref", "--", url, "HEAD", ref)
    lines = (line.partition("\t") for line in listing.split("\n"))
    refs = {name: value for value, _, name in lines if not value.startswith("ref: ")}
    default = re.search(r"^ref: (refs/heads/\S+)\tHEAD$", listing, re.MULTILINE)
    branch = default[1] if default and ref == "HEAD" else ""
    named = "refs/heads/" + ref.removeprefix("refs/heads/")
    if named in refs and f"refs/tags/{ref}" not in refs:  # a tag wins, as in `git fetch`
        branch = named
    return branch or BRANCH_IF_DETACHED, max(map(len, refs.values())) or len(ref)


def _check_out(folder: Path, url: str, ref: str, branch: str, digits: int) -> str:
    """Gives the URL after any redirect, from which those of submodules and LFS follow."""
    algorithm = "sha256" if digits == _SHA256_DIGITS else "sha1"
    remote.git(folder, "init", "--quiet", "--template=", f"--object-format={algorithm}")
    # Given a name to store it under, git also fetches the tags on what it gets.
    _, said = remote.git(folder, "fetch", "--quiet", "--depth=1", "--", url, f"{ref}:refs/fetched")
    name = branch.removeprefix("refs/heads/")
    remote.git(folder, "checkout", "--quiet", "-B", name, "refs/fetched^{commit}", "--")
    moved = re.search(r"^warning: redirecting to (https?://\S+)", said, re.MULTILINE)
    return moved[1] if moved else url


def _deepen(folder: Path, url: str, commit: str, commits: int) -> None:
    with suppress(FetchError):
        for depth in DEPTHS:
            held = int(Git(folder).text("rev-list", "--count", "HEAD"))
            if held >= commits or not (folder / ".git/shallow").exists():
                return
            remote.git(
                folder,
                *("-c", "fetch.unpackLimit=1"),  # one file, so that its limit is the step's
                *("fetch", "--quiet", "--no-recurse-submodules", f"--depth={min(depth, commits)}"),
                *("--", url, f"+{commit}:refs/fetched"),
                seconds=STEP_SECONDS,
                max_bytes=MAX_OLDER_BYTES,
            )


def _submodule_urls(git: Git) -> dict[str, str]:
    """By path. As in `git clone --recurse-submodules`, `update = none` leaves one out."""
    submodules: dict[str, dict[str, str]] = {}
    for setting in git.fields("config", "-z", "--list", "--blob", "HEAD:.gitmodules"):
        key, _, value = setting.partition("\n")
        section, _, name = key.rpartition(".")
        submodules.setdefault(section, {})[name] = value
    return {
        each["path"].rstrip("/"): each["url"]
        for each in submodules.values()
        if {"path", "url"} <= each.keys() and each.get("update") != "none"
    }


def _clear(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def main() -> None:
    _clear(Path.cwd())  # of an earlier try
    try:
        print(Clone(**json.loads(sys.argv[1])).into(Path.cwd()))
    except (FetchError, GitError) as error:
        sys.exit(str(error))
