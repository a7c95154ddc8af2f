"""Runs in an image, and prints what a sandbox needs to know of it. No cluster's API tells."""

import json
import os
import re
import sys
from contextlib import suppress

from .. import accounts, layout
from ..disk import total

# A container runtime's or the driver's mounts. Any other is a VOLUME of the image.
_NOT_VOLUMES = re.compile(r"/$|/(proc|sys|dev|\.workcell|(var/)?run/secrets)(/|$)")
_NOT_THE_IMAGES = re.compile(r"HOSTNAME$|KUBERNETES_(SERVICE_|PORT)")


def main() -> None:
    """Its argument is the image's USER, or is empty if that is who runs this."""
    user = sys.argv[1] or f"{os.getuid()}:{os.getgid()}"
    owner = accounts.find_account(user, *map(accounts.read_file, accounts.FILES))
    env = _environment()
    home = os.path.normpath(env.get("HOME") or (owner.home if owner else "/"))
    is_owners = owner and home != "/" and os.path.isdir(home) and os.lstat(home).st_uid == owner.uid
    home = home if is_owners and home not in layout.WRITABLE else ""
    facts = {
        "env": env,
        "workdir": os.getcwd().removesuffix("/"),
        "volumes": _volumes(),
        "user": user,
        "account": owner if owner and owner.name and owner.uid else None,
        "home": home,
        "home_bytes": total([home]) if home else 0,
    }
    json.dump(facts, sys.stdout)


def _environment() -> dict[str, str]:
    """As the runtime gave it, since Python adds to its own."""
    with open("/proc/self/environ", errors="replace") as file:
        pairs = (entry.partition("=")[::2] for entry in file.read().split("\0") if entry)
    env = {name: value for name, value in pairs if not _NOT_THE_IMAGES.match(name)}
    me = accounts.find_account(str(os.getuid()), accounts.read_file(accounts.FILES[0]), "")
    if me and env.get("HOME") == me.home:  # The runtime's default.
        del env["HOME"]
    return env


def _volumes() -> list[str]:
    found = set()
    with open("/proc/self/mountinfo", errors="replace") as table:
        for line in table:
            path = re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), line.split()[4])
            with suppress(OSError):
                if not _NOT_VOLUMES.match(path) and " - tmpfs " not in line and os.path.isdir(path):
                    found.add(path)
    return sorted(found)
