"""Runs git in a user's folder, without running anything that the folder's repository names."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workcell.errors import ConfigurationError, FailedPreconditionError

TIMEOUT_SECONDS = 300

_INERT = ["-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}"]
_EXACT_BYTES = "* -text -eol -crlf -filter -ident -working-tree-encoding\n"


def git(folder: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    # Inside a hook, GIT_DIR and its like name another repository.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith(("GIT_CONFIG", "GIT_CEILING"))
    }
    try:
        done = subprocess.run(
            ["git", "-C", folder, *_INERT, *arguments],
            input=stdin,
            capture_output=True,
            env=environment | {"LC_ALL": "C", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""},
            timeout=TIMEOUT_SECONDS,
            start_new_session=True,  # Ctrl-C must not stop it half-way through a patch
        )
    except FileNotFoundError:
        raise ConfigurationError("Working on a folder needs git. Install it.") from None
    except subprocess.TimeoutExpired:
        raise FailedPreconditionError("GIT_FAILED", f"git does not finish in {folder}.") from None
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())
        raise FailedPreconditionError("GIT_FAILED", f"git failed in {folder}: {said}")
    return done.stdout


def repository_prefix(folder: Path) -> str | None:
    """Such as `src/`; empty at the top of a repository, and None outside of one."""
    try:
        return os.fsdecode(git(folder, "rev-parse", "--show-prefix")).removesuffix("\n")
    except FailedPreconditionError as error:
        # Any other failure must stop us: that repository's ignore rules may be guarding secrets.
        if "not a git repository" in error.message:
            return None
        raise


@contextmanager
def blank_repository() -> Iterator[list[str]]:
    """Options that make any folder the top of an empty repository, which converts no file."""
    with tempfile.TemporaryDirectory(prefix="workcell-git-") as name:
        git(Path(name), "init", "--quiet", "--bare", "--template=")
        Path(name, "info").mkdir()
        Path(name, "info/attributes").write_text(_EXACT_BYTES)
        yield [f"--git-dir={name}", "--work-tree=."]
