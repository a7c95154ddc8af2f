"""Runs in a sandbox, on the standard library: commits the files whose names are on its input.

It uses plumbing, so that no hook runs and no other change is committed.
"""

import os
import subprocess
import sys

_SETTINGS = (
    *("safe.directory=*", "core.hooksPath=/dev/null", "core.fsmonitor=false"),
    *("user.name=Workcell", "user.email=workcell@localhost", "commit.gpgSign=false"),
)


def commit(folder: bytes, paths: list[bytes]) -> None:
    """A submodule's files are committed in it, and then its new commit in the one around it."""
    own, nested = [], dict[bytes, list[bytes]]()
    for path in paths:
        if inner := _nested_repository(folder, path):
            nested.setdefault(inner, []).append(path[len(inner) + 1 :])
        else:
            own.append(path)
    for inner, within in nested.items():
        commit(os.path.join(folder, inner), within)
    if not _is_repository(folder):
        return

    def git(*arguments: str, given: list[bytes] | None = None) -> str:
        command = ["git", *(word for each in _SETTINGS for word in ("-c", each)), *arguments]
        listing = b"".join(path + b"\0" for path in given or ())
        done = subprocess.run(command, cwd=folder, input=listing, stdout=subprocess.PIPE)
        return os.fsdecode(done.stdout).strip()

    for inner, within in nested.items():
        listed = git("--literal-pathspecs", "ls-files", "--stage", "--", os.fsdecode(inner))
        if listed.startswith("160000 "):
            own.append(inner)
        elif listed:  # this repository tracks those files too
            own += [os.path.join(inner, path) for path in within]
    # Removed first, or git would pass over a file that the index says to leave alone.
    git("update-index", "--force-remove", "-z", "--stdin", given=own)
    present = [path for path in own if path in nested or _is_file(os.path.join(folder, path))]
    git("update-index", "--add", "--replace", "-z", "--stdin", given=present)
    git("update-index", "-q", "--refresh")
    parent = git("rev-parse", "-q", "--verify", "HEAD")
    parents = ["-p", parent] if parent else []
    made = git("commit-tree", *parents, "-m", "Apply the patch", git("write-tree"))
    git("update-ref", "HEAD", made)


def _nested_repository(folder: bytes, path: bytes) -> bytes | None:
    above = (path[:end] for end, byte in enumerate(path) if byte == ord("/"))
    return next((each for each in above if _is_repository(os.path.join(folder, each))), None)


def _is_repository(folder: bytes) -> bool:
    git = os.path.join(folder, b".git")
    is_real = os.path.realpath(folder) == folder
    return is_real and (os.path.isfile(git) or os.path.isfile(os.path.join(git, b"HEAD")))


def _is_file(path: bytes) -> bool:
    is_real = os.path.realpath(parent := os.path.dirname(path)) == parent
    return is_real and (os.path.islink(path) or os.path.isfile(path))


if __name__ == "__main__":
    commit(os.getcwdb(), sys.stdin.buffer.read().split(b"\0")[:-1])
