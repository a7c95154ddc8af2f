"""What the guest has to know when its kernel is gVisor."""

import os
import resource
from contextlib import suppress

from .frames import RpcError

# No image can fake it, since /proc is mounted over the image's own.
IS_GVISOR = os.path.exists("/proc/sentry-meminfo")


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
