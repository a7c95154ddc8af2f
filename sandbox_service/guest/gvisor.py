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
# Fewer processes than this are soon counted, however busy they are.
_CROWD_PROCESSES = 32
_SAMPLE_SIZE = 5
_EVERY_PROCESS = -1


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
def busy_crowd_stopped() -> Iterator[None]:
    """Hundreds of busy processes leave the guest too little time to go through them one by one.

    So one signal stops their process group. Only if they share none does it stop every process,
    since SIGCONT will also wake those that were stopped before.
    """
    target = _busy_crowd()
    if target:
        with suppress(ProcessLookupError):
            os.kill(target, signal.SIGSTOP)
    try:
        yield
    finally:
        if target:
            with suppress(ProcessLookupError):
                os.kill(target, signal.SIGCONT)


def _busy_crowd() -> int | None:
    """What to signal, if most of a sample of the processes are running."""
    pids = sorted(map(int, filter(str.isdigit, os.listdir("/proc"))))
    if len(pids) < _CROWD_PROCESSES:
        return None
    sample = [pids[len(pids) * n // (_SAMPLE_SIZE + 1)] for n in range(1, _SAMPLE_SIZE + 1)]
    groups = [group for pid in sample if (group := _group_if_running(pid))]
    if len(groups) <= _SAMPLE_SIZE // 2:
        return None
    commonest = max(groups, key=groups.count)
    return -commonest if groups.count(commonest) > len(groups) // 2 else _EVERY_PROCESS


def _group_if_running(pid: int) -> int | None:
    with suppress(OSError, ValueError):
        stat = os.open(f"/proc/{pid}/stat", os.O_RDONLY)  # `open` makes twice the system calls.
        try:
            state, _, group = os.read(stat, 4096).rpartition(b")")[2].split()[:3]
        finally:
            os.close(stat)
        return int(group) if state in (b"R", b"D") else None
    return None
