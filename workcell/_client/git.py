"""Git in a user's folder, with errors that are fit for the user."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workcell._common.history.git import Git, GitError
from workcell.errors import ConfigurationError, FailedPreconditionError

_EXACT_BYTES = "* -text -eol -crlf -filter -ident -working-tree-encoding\n"


def git(folder: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    try:
        with git_errors():
            return Git(folder)(*arguments, stdin=stdin)
    except FileNotFoundError:
        raise ConfigurationError("Working on a folder needs git. Install it.") from None


@contextmanager
def git_errors(cure: str = "") -> Iterator[None]:
    try:
        yield
    except GitError as error:
        raise FailedPreconditionError("GIT_FAILED", f"{error}{cure}") from None


def repository_prefix(folder: Path) -> str | None:
    """Such as `src/`; empty at the top of a repository, and None outside of one."""
    try:
        return os.fsdecode(git(folder, "rev-parse", "--show-prefix")).removesuffix("\n")
    except FailedPreconditionError as error:
        # Any other failure must stop us: that repository's ignore rules may be guarding secrets.
        if "not a git repository" in error.message:
            return None
        raise


def is_ignored(folder: Path) -> bool:
    """A project that lies in an ignored folder of some repository is no part of that repository."""
    try:
        git(folder, "check-ignore", "--quiet", f"../{folder.name}")
    except FailedPreconditionError:
        return False
    return True


@contextmanager
def blank_repository() -> Iterator[list[str]]:
    """Options that make any folder the top of an empty repository, which converts no file."""
    with tempfile.TemporaryDirectory(prefix="workcell-git-") as name:
        git(Path(name), "init", "--quiet", "--bare", "--template=")
        Path(name, "info").mkdir()
        Path(name, "info/attributes").write_text(_EXACT_BYTES)
        yield [f"--git-dir={name}", "--work-tree=."]
