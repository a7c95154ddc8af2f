"""Small disks for tests to fill."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest

MIB = 1024 * 1024


@contextmanager
def small_disk(folder, size):
    folder.mkdir(exist_ok=True)
    mounting = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=777", "tmpfs", folder]
    if subprocess.run(mounting, check=False).returncode:
        pytest.skip("Mounting a small disk needs root on Linux.")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def free(folder):
    return shutil.disk_usage(folder).free


def fill(folder, leaving=0):
    """As another program would. Gives the file."""
    with suppress(OSError), (folder / "filler").open("ab", buffering=0) as file:
        file.write(bytes(max(free(folder) - leaving, 0)))
    return folder / "filler"
