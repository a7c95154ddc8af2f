"""Finds out whether a workspace is a branch that some task published."""

import os
import re
import subprocess

MAX_COMMITS = 500
# The header that `publishing` gives each commit. In git's listing, a message's lines are indented.
_PUBLISHED_TO = re.compile(r"^workcell-branch (.+)$", re.MULTILINE)


def is_published(git: list[str]) -> bool:
    """Whether its last commit is an agent's, or an earlier one was pushed to this very branch.

    One that has been merged into another branch is the caller's own.
    """

    def ask(*arguments: str) -> str:
        done = subprocess.run([*git, "-c", "safe.directory=*", *arguments], capture_output=True)
        return done.stdout.decode(errors="replace")

    if not os.path.exists(".git"):
        return False
    last, _, earlier = ask("rev-list", "--header", f"-{MAX_COMMITS}", "HEAD", "--").partition("\0")
    branch = ask("symbolic-ref", "-q", "HEAD").strip().removeprefix("refs/heads/")
    return bool(_PUBLISHED_TO.search(last)) or branch in _PUBLISHED_TO.findall(earlier)
