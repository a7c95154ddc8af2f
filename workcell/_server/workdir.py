"""The workspace's path in a sandbox, on which both services must agree."""

import re

from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as pb

DEFAULT_WORKDIR = "/workspace"
MAX_WORKDIR_CHARS = 255
# It goes into prompts, scripts and mounts as it is, so it has nothing that would need quoting.
_PLAIN_PATH = re.compile(r"(/(?!\.\.?(/|$))[A-Za-z0-9_.+@-]+)+")
# The workspace may not hold these, nor be inside one.
_RESERVED = (
    "/.workcell",
    "/dev",
    "/etc",
    "/home/sandbox",
    "/opt/workcell",
    "/proc",
    "/sys",
    "/tmp",
)


def workdir_of(spec: pb.SandboxSpec) -> str:
    return spec.workdir.removesuffix("/") or DEFAULT_WORKDIR


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def check_workdir(spec: pb.SandboxSpec) -> None:
    path = workdir_of(spec)
    if spec.workdir == "/" or len(path) > MAX_WORKDIR_CHARS or not _PLAIN_PATH.fullmatch(path):
        raise InvalidArgumentError(
            "BAD_WORKDIR",
            f"workdir is a folder's absolute path, such as /testbed, of up to {MAX_WORKDIR_CHARS} "
            "letters, digits and `_.+@-`, with no `.` or `..` part.",
        )
    for reserved in _RESERVED:
        if is_within(path, reserved) or is_within(reserved, path):
            message = f"workdir can't be {path}, since the sandbox needs {reserved} for itself."
            raise InvalidArgumentError("BAD_WORKDIR", message)
