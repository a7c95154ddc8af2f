"""Which of the files that an image has in the workspace belong to its project.

A project that was built in place lies among caches and build output. In the first snapshot, those
would reach the patch as soon as a command rebuilt them.
"""

import os

from ..layout import IMAGE_MARK, WORKSPACE, tool
from .context import git_dir

LIST_SECONDS = 120


def image_time_ns() -> int:
    """What last changed before this came with the image. 0 if the workspace started empty."""
    return os.stat(IMAGE_MARK).st_mtime_ns if os.path.exists(IMAGE_MARK) else 0


def committed_paths() -> list[bytes]:
    """From the index of the project's repository, none of whose configuration is read."""
    from .programs import ProgramError, running

    variables = {"GIT_DIR": git_dir(), "GIT_INDEX_FILE": f"{WORKSPACE}/.git/index"}
    argv = [*tool("git"), "ls-files", "-z"]
    try:
        with running(argv, WORKSPACE, LIST_SECONDS, variables=variables) as git:
            return list(iter(git.read_field, b""))
    except ProgramError:  # There is no index that git can read, so the ignore rules decide.
        return []
