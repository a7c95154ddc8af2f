"""Makes what has been written outlast a loss of power."""

import os
from pathlib import Path


def sync_to_disk(path: Path) -> None:
    """A file's content, or a folder's entries. It blocks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
