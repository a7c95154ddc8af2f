"""Lists a project's own files."""

import os
from collections.abc import Collection, Iterator

WORKSPACE = "/workspace"
_NOT_THE_PROJECTS = {".git", ".workcell-checks", "node_modules", "site-packages", "__pycache__"}


def walk(root: str, left_out: Collection[str] = ()) -> Iterator[os.DirEntry[str]]:
    """Regular files, in a fixed order. It follows no link."""
    folders = [root]
    while folders:
        try:
            entries = sorted(os.scandir(folders.pop()), key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                yield entry
            elif entry.is_dir(follow_symlinks=False) and not (
                entry.name in _NOT_THE_PROJECTS or entry.name in left_out
            ):
                folders.append(entry.path)
