"""What the guest does to its files as a sandbox starts from a checkpoint, and as it expires."""

import json
import os
from contextlib import suppress

from .layout import EXPIRED_MARK, FOLDER_STATUS, IMAGE_MARK, STATE


def finish_layered_start() -> None:
    from .checkpoint.writing import set_status

    with open(FOLDER_STATUS, "rb") as file:
        tops = json.load(file)
    os.unlink(FOLDER_STATUS)
    mark_inherited_files()
    for folder, entry in tops.items():
        with suppress(OSError):  # The image has changed, and no longer has it.
            set_status(folder, entry)


def mark_inherited_files() -> None:
    """Copies are all new, so the image's would pass for files that the caller has put there."""
    with suppress(FileNotFoundError):
        os.utime(IMAGE_MARK)


def discard_files(folders: list[str]) -> None:
    """Frees the disk even if no service is there. The mark tells the next one not to keep it."""
    from .checkpoint.writing import remove_tree

    for folder in folders:
        with suppress(OSError):
            os.close(os.open(EXPIRED_MARK, os.O_CREAT | os.O_NONBLOCK))
        with suppress(OSError, RecursionError):
            remove_tree(f"{STATE}/git" if folder == STATE else folder)
