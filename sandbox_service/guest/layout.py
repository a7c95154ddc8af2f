"""Where things are in a sandbox."""

WORKSPACE = "/workspace"
HOME = "/home/sandbox"
STATE = "/.workcell/state"
# Each is a volume on the engine's disk: a tmpfs would count as memory.
WRITABLE = (WORKSPACE, HOME, "/tmp", STATE)
# Starts the name of whatever is still being written. Snapshots skip it.
DRAFT_PREFIX = ".workcell-draft-"

TOOLBOX_MOUNT = "/.workcell/toolbox"
TOOLBOX = f"{TOOLBOX_MOUNT}/ready"

# Above the range from which Linux picks ports, and no well-known program's default.
PROXY_PORT = 61928


def tool(name: str) -> list[str]:
    """Runs a toolbox program through the toolbox's own loader, so the image needs no libc."""
    return [f"{TOOLBOX}/ld.so", "--library-path", f"{TOOLBOX}/lib", f"{TOOLBOX}/bin/{name}"]
