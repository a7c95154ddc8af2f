"""Runs in the sandbox's image before the guest, and fills the pod's volume.

A volume hides what the image has at its path, so that is copied in, and becomes the user's own.
"""

import json
import os
import sys
import time
from typing import TypedDict

from .. import accounts, layout
from ..checkpoint.reading import read_folder
from ..checkpoint.writing import write_folder
from ..disk import total
from .paths import OVERRIDES, RESTORED_MARK, TREE

BAD_WORKDIR_CODE = 3
OVERRIDDEN = (*accounts.FILES, layout.PROFILE)
_POLL_SECONDS = 0.02


class Plan(TypedDict):
    account: accounts.Account  # Its home is the sandbox's.
    is_stand_in: bool  # The image's own user can't be used.
    image_home: str  # To copy into the sandbox's, if that is another.
    workdir: str
    needs_whole_workdir: bool
    folders: list[str]
    is_resumed: bool


def main() -> None:
    plan: Plan = json.loads(sys.argv[1])
    _write_overrides(accounts.Account(*plan["account"]), plan["is_stand_in"])
    os.makedirs(TREE, exist_ok=True)
    if plan["is_resumed"]:
        while not os.path.exists(RESTORED_MARK):  # The Job's deadline bounds this.
            time.sleep(_POLL_SECONDS)
    else:
        _copy_from_image(plan)
    for folder in plan["folders"]:  # Or the node would make it, for root.
        os.makedirs(TREE + folder, exist_ok=True)


def _write_overrides(account: accounts.Account, is_stand_in: bool) -> None:
    passwd, group = map(accounts.read_file, accounts.FILES)
    texts = (
        *accounts.with_account(passwd, group, account, is_new=is_stand_in),
        layout.PROFILE_TEXT,
    )
    for path, text in zip(OVERRIDDEN, texts, strict=True):
        os.makedirs(os.path.dirname(OVERRIDES + path), exist_ok=True)
        with open(OVERRIDES + path, "w") as file:
            file.write(text)


def _copy_from_image(plan: Plan) -> None:
    workdir, folders = plan["workdir"], plan["folders"]
    _check_workdir(workdir)
    for folder in folders:
        is_nested = any(folder.startswith(f"{outer}/") for outer in folders)
        if is_nested or folder == layout.STATE or not _is_open_folder(folder):
            continue
        lost = [path for path in _copy(folder, folder) if path.startswith(f"{TREE}{workdir}/")]
        if lost and plan["needs_whole_workdir"]:
            name = os.path.normpath(lost[0]).removeprefix(TREE)
            _refuse(f"only another user can read {name!a}. Let everyone read it")
    if _is_open_folder(plan["image_home"]):
        _copy_home(plan["image_home"], workdir)
    for folder in folders:
        os.makedirs(TREE + folder, exist_ok=True)
    os.chmod(f"{TREE}/tmp", 0o1777)


def _check_workdir(workdir: str) -> None:
    try:
        os.listdir(workdir)
    except FileNotFoundError:
        pass
    except PermissionError:
        _refuse("it is private to another user. Let everyone read it")
    except OSError:
        _refuse("it is a link or a file. Give a folder's real path")
    if os.path.islink(workdir):
        _refuse("it is a link or a file. Give a folder's real path")


def _copy_home(home: str, workdir: str) -> None:
    """The smallest entries are copied, and the others become links to the image's."""
    os.makedirs(TREE + layout.HOME, exist_ok=True)
    paths = {name: f"{home}/{name}" for name in os.listdir(home)}
    sizes = {name: _size(path) for name, path in paths.items()}
    room, left_out = layout.MAX_COPIED_HOME_BYTES, set()
    for name in sorted(sizes, key=sizes.__getitem__):
        holds_workdir = f"{workdir}/".startswith(f"{paths[name]}/")
        if sizes[name] > room or holds_workdir or os.path.islink(paths[name]):
            left_out.add(name)
        else:
            room -= sizes[name]
    write_folder(TREE + layout.HOME, read_folder(home, left_out), set())
    os.chmod(TREE + layout.HOME, 0o755)
    for name in left_out - {*layout.HOME_CACHES}:
        os.symlink(paths[name], f"{TREE}{layout.HOME}/{name}")


def _copy(source: str, folder: str) -> list[str]:
    """Gives what this user could not read."""
    os.makedirs(TREE + folder, exist_ok=True)
    return write_folder(TREE + folder, read_folder(source, set()), set())


def _size(path: str) -> int:
    return total([path]) if _is_open_folder(path) else os.lstat(path).st_size


def _is_open_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path) and os.access(path, os.R_OK | os.X_OK)


def _refuse(cause: str) -> None:
    print(cause, file=sys.stderr)
    sys.exit(BAD_WORKDIR_CODE)
