"""Small files that are whole or absent after any crash. These functions block."""

import os
from pathlib import Path

from workcell._server.disk import sync_to_disk

DRAFT_SUFFIX = ".draft"


def write_durably(path: Path, content: bytes) -> None:
    draft = path.with_suffix(DRAFT_SUFFIX)
    with open(draft, "wb", opener=private) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    rename_durably(draft, path)


def remove_durably(path: Path) -> None:
    path.unlink(missing_ok=True)
    sync_to_disk(path.parent)


def rename_durably(path: Path, new_path: Path) -> None:
    path.rename(new_path)
    sync_to_disk(path.parent)


def private(path: str, flags: int) -> int:
    """An `opener` for files that only this user may read."""
    return os.open(path, flags, 0o600)
