"""Where things are in a sandbox."""

import os

# The driver sets it for the guest, and no command sees it.
WORKDIR_VARIABLE = "WORKCELL_GUEST_WORKDIR"
WORKSPACE = os.environ.get(WORKDIR_VARIABLE, "/workspace")
HOME = "/home/sandbox"
STATE = "/.workcell/state"
# Made as the sandbox starts, if its image has files in the workspace.
IMAGE_MARK = f"{STATE}/from-image"
KERNELS = f"{STATE}/kernels"
# Made as the sandbox expires, if its files are not to be kept.
EXPIRED_MARK = f"{STATE}/expired"
LEDGER = f"{STATE}/ledger"
FOLDER_STATUS = f"{STATE}/folder-status"
TRACKED = f"{STATE}/tracked"
# These are true only of the sandbox that wrote them.
NOT_CHECKPOINTED = (EXPIRED_MARK, LEDGER, FOLDER_STATUS, TRACKED)
# Each is a volume on the engine's disk, as the workspace is: a tmpfs would count as memory.
WRITABLE = (HOME, "/tmp", STATE)
TOOLCHAINS = "/opt/workcell/toolchains"
# A login shell's /etc/profile replaces the PATH.
PROFILE = "/etc/profile.d/00-workcell.sh"
PROFILE_TEXT = f"""[ ! -d {TOOLCHAINS}/bin ] || PATH={TOOLCHAINS}/bin:$PATH
PATH=$HOME/.local/bin:$PATH
"""
# Each start copies the image's home into a volume, where it counts towards the disk limit.
MAX_COPIED_HOME_BYTES = 128 << 20
# Programs must be able to write to these, so an empty one is better than a link to the image's.
HOME_CACHES = (".cache", ".npm")
# Starts the name of whatever is still being written. Snapshots skip it.
DRAFT_PREFIX = ".workcell-draft-"

TOOLBOX_MOUNT = "/.workcell/toolbox"
TOOLBOX = f"{TOOLBOX_MOUNT}/ready"

# Above the range from which Linux picks ports, and no well-known program's default.
PROXY_PORT = 61928
KERNEL_SERVER_PORT = 61929
RELAY_PORT = 61930
KEEPER_PORT = 61931

# On gVisor, forks fail this far past the process limit, so that the guest can see it was passed.
SPARE_PROCESSES = 64


def tool(name: str) -> list[str]:
    """Runs a toolbox program through the toolbox's own loader, so the image needs no libc."""
    return [f"{TOOLBOX}/ld.so", "--library-path", f"{TOOLBOX}/lib", f"{TOOLBOX}/bin/{name}"]
