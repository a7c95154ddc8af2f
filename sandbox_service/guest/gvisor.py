"""What the guest has to know when its kernel is gVisor."""

import ctypes
import os
import resource
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .frames import RpcError

# No image can fake it, since /proc is mounted over the image's own.
IS_GVISOR = os.path.exists("/proc/sentry-meminfo")

_libc = ctypes.CDLL(None)
# `struct sysinfo`, with its total memory, its free memory and its count of threads.
_SYSINFO = struct.Struct("32xQQ32xH30x")


def limit_processes(most: int) -> None:
    """Makes forks fail before the host's limit is reached, which gVisor would die of."""
    # It counts each user apart. On Linux it would count that user's processes in every sandbox.
    resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
    # Only root may set it, and only root's commands can have several users.
    with suppress(OSError), open("/sys/fs/cgroup/pids/pids.max", "w") as limit:
        limit.write(str(most))


def check_storage(folders: list[str]) -> None:
    """gVisor's overlay keeps changes to itself, so a pause or a saved image would lose them."""
    with open("/proc/mounts", "rb") as table:
        overlays = {os.fsdecode(line.split()[1]) for line in table if line.split()[2] == b"overlay"}
    if hidden := sorted(overlays & {*folders}):
        message = (
            f"gVisor keeps the changes to {hidden[0]} in an overlay, where they can't be saved. "
            "Have the operator add --overlay2=none to the runtime's arguments."
        )
        raise RpcError("FAILED_PRECONDITION", "SANDBOX_REFUSED", message)


def memory_and_threads() -> tuple[int, int]:
    """The whole sandbox's, at one moment. A fork bomb's processes end before /proc can be read."""
    info = ctypes.create_string_buffer(_SYSINFO.size)
    _libc.sysinfo(info)
    total, free, threads = _SYSINFO.unpack_from(info)
    return total - free, threads


@contextmanager
def all_stopped() -> Iterator[None]:
    """A fork bomb outruns signals to one process after another, but not one signal to all."""
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGCONT)
