"""Which paths outside the workspace are installed libraries, which a reader may be let into.

The list leaves out the rest of the home folder and /tmp, and all of /etc, where a setup or an
image may have left a token.
"""

import os
import re

from ..frames import RpcError
from ..layout import STATE, TOOLBOX_MOUNT, WORKSPACE
from .context import is_in_workspace, resolve, shown

_PACKAGES = re.compile(r"/(site-packages|dist-packages|node_modules)/")
_OTHER_LIBRARIES = re.compile(
    r"^/usr/(local/)?(lib|lib64|share)/"
    r"|/(include|lib/(python3[\d.]*t?|ruby|rustlib|jvm)|gems)/"
    r"|/(go(-[\d.]+)?/src|pkg/mod)/"
    r"|/\.?cargo/(registry/src|git/checkouts/[^/]+/[^/]+)/"
    r"|/\.m2/repository/|/\.gradle/caches/modules-2/"
)
_NEVER = re.compile(rf"^(/(proc|sys|dev|etc|run)|{re.escape(STATE)}|{re.escape(TOOLBOX_MOUNT)})/")
# Names that may hold a token. A package that was installed from git has its remote's URL, and
# Maven and npm keep their global settings among their own files.
CLOSED_NAMES = (".git", ".netrc", ".npmrc", "npmrc", "pip.conf", "settings.xml")


def is_library(real: str) -> bool:
    path = f"{real}/"
    if is_in_workspace(real):
        return bool(_PACKAGES.search(path, len(WORKSPACE)))
    if _NEVER.search(path) or not set(CLOSED_NAMES).isdisjoint(real.split("/")):
        return False
    return bool(_PACKAGES.search(path) or _OTHER_LIBRARIES.search(path))


def resolve_for_reading(path: str, allow_libraries: bool, allow_outside: bool = False) -> str:
    """A library must be named by its real path, so that the caller's rules see what is read."""
    if allow_outside or not allow_libraries:
        return resolve(path, allow_outside)
    real = resolve(path, allow_outside=True)
    if is_in_workspace(real):
        return real
    if not is_library(real):
        message = (
            f"{shown(real)} is outside {WORKSPACE}, and is not part of an installed library, such "
            "as one in site-packages, node_modules or /usr/include."
        )
    elif real != os.path.normpath(os.path.join(WORKSPACE, path)):
        message = f"{path} leads to {shown(real)}, outside {WORKSPACE}. Give that path instead."
    else:
        return real
    raise RpcError("PERMISSION_DENIED", "OUTSIDE_WORKSPACE", message)
