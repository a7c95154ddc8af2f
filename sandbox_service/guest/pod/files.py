"""Programs that the service runs by exec, to save, restore and measure a pod's files."""

import os
import stat
import sys
from contextlib import ExitStack, suppress

from ..checkpoint import archive
from ..disk import total
from ..layout import IMAGE_MARK, TRACKED
from . import keeper
from .paths import RESTORED_MARK, TREE


def save() -> None:
    """Ends the guest first. Prints nothing if that had given up its files."""
    keeper.end()
    if not keeper.has_expired():
        with suppress(OSError):  # It goes by change times, which no copy keeps.
            os.unlink(TREE + TRACKED)
        archive.pack(sys.stdout.buffer, [TREE], 0)


def restore() -> None:
    archive.unpack(sys.stdin.buffer)
    with suppress(FileNotFoundError):  # As for a fork, whose files are all new too.
        os.utime(TREE + IMAGE_MARK, follow_symlinks=False)
    os.mkdir(RESTORED_MARK)


def measure() -> None:
    """It has only the sandbox's own rights, so it opens each closed folder for a moment."""
    pending = [TREE]
    with ExitStack() as opened:
        while pending:
            with suppress(OSError):
                mode = os.lstat(path := pending.pop()).st_mode
                if stat.S_ISDIR(mode) and mode & 0o500 != 0o500:
                    os.chmod(path, mode | 0o500)
                    opened.callback(_close_again, path, mode)
                with os.scandir(path) as entries:
                    pending += [e.path for e in entries if e.is_dir(follow_symlinks=False)]
        print(total([TREE]))


def _close_again(path: str, mode: int) -> None:
    with suppress(OSError):
        if os.lstat(path).st_mode == mode | 0o500:  # Else a command has changed it meanwhile.
            os.chmod(path, mode)
