"""Small files that are whole or absent after any crash. These functions block."""

import os
from pathlib import Path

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
    _sync_folder(path.parent)


def rename_durably(path: Path, new_path: Path) -> None:
    path.rename(new_path)
    _sync_folder(path.parent)


def private(path: str, flags: int) -> int:
    """An `opener` for files that only this user may read."""
    return os.open(path, flags, 0o600)


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
