"""Runs git in a folder, without running anything that the folder's repository names."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

TIMEOUT_SECONDS = 300

_INERT = ["-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}"]
_OFFLINE = {"LC_ALL": "C", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}


class GitError(Exception):
    pass


@dataclass(frozen=True)
class Git:
    folder: Path
    variables: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, *arguments: str, stdin: bytes = b"", may_find_none: bool = False) -> bytes:
        """`may_find_none` accepts exit code 1, by which many commands say so."""
        # Inside a hook, GIT_DIR and its like name another repository.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith(("GIT_CONFIG", "GIT_CEILING"))
        }
        try:
            done = subprocess.run(
                ["git", "-C", self.folder, *_INERT, *arguments],
                input=stdin,
                capture_output=True,
                env={**environment, **_OFFLINE, **self.variables},
                timeout=TIMEOUT_SECONDS,
                start_new_session=True,  # Ctrl-C must not stop it half-way through a patch
            )
        except subprocess.TimeoutExpired:
            raise GitError(f"git does not finish in {self.folder}.") from None
        if done.returncode not in (0, int(may_find_none)):
            said = " ".join(done.stderr.decode(errors="replace").split())
            raise GitError(f"git failed in {self.folder}: {said}")
        return done.stdout

    def text(self, *arguments: str, given: Iterable[str] = (), may_find_none: bool = False) -> str:
        """`given` are the lines of its input."""
        output = self(*arguments, stdin=_joined(given, b"\n"), may_find_none=may_find_none)
        return os.fsdecode(output).removesuffix("\n")

    def lines(self, *arguments: str, given: Iterable[str] = ()) -> list[str]:
        output = self.text(*arguments, given=given)
        return output.split("\n") if output else []

    def fields(
        self, *arguments: str, given: Iterable[str] = (), may_find_none: bool = False
    ) -> list[str]:
        """For commands with `-z`, whose input and output have a NUL after each field."""
        output = self(*arguments, stdin=_joined(given, b"\0"), may_find_none=may_find_none)
        return os.fsdecode(output).split("\0")[:-1]

    def contents(self, ids: Iterable[str]) -> dict[str, bytes]:
        """Of objects that exist."""
        output = self("cat-file", "--batch", stdin=_joined(ids, b"\n"))
        found, at = {}, 0
        while at < len(output):
            start = output.index(b"\n", at) + 1
            object_id, _, size = output[at:start].decode().split()
            found[object_id] = output[start : start + int(size)]
            at = start + int(size) + 1
        return found


def _joined(texts: Iterable[str], end: bytes) -> bytes:
    return b"".join(os.fsencode(text) + end for text in texts)
