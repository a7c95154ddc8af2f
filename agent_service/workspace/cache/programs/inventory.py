"""Fingerprints the untouched workspace, and brings a cached one up to date with another."""

import hashlib
import json
import os
import shutil
import stat
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

FOLDER = "/tmp/.workcell-setup-cache"
INCOMING = f"{FOLDER}/incoming"
_INVENTORY = f"{FOLDER}/inventory.json"
# They decide which of the setup's files stay out of the patch, so they count though it reads none.
_IGNORE_RULES = ("/.gitignore", "/.git/info/outer-ignore")
_REFRESH_INDEX = (
    *("git", "-c", "safe.directory=*", "-c", "core.fsmonitor=false"),
    *("-c", "core.hooksPath=/dev/null", "update-index", "-q", "--refresh"),
)

Inventory = dict[str, list[str]]
"""By path: what a command can learn without reading the file, and a digest of the rest."""


def survey() -> dict[str, str]:
    """Workspaces with the same `layout` differ only in git's files and in what files hold."""
    _save(inventory := dict(_walk(".")))
    layout = {
        path: fingerprint if f"/{path}".endswith(_IGNORE_RULES) else fingerprint[0]
        for path, fingerprint in inventory.items()
        if not _is_in_git(path) or f"/{path}".endswith(_IGNORE_RULES)
    }
    return {"layout": _digest(layout), "content": _digest(inventory)}


def fingerprints(names: list[str]) -> dict[str, str]:
    """As the survey found them. The names are those of ListFileUse, where `.git` is for many."""
    groups: defaultdict[str, Inventory] = defaultdict(dict)
    for path, fingerprint in _load().items():
        groups[os.fsencode(path).decode(errors="replace")][path] = fingerprint
        if _is_in_git(path):
            groups[".git"][path] = fingerprint
    return {name: _digest(groups[name]) for name in names}


def update() -> str:
    """Takes over the files in INCOMING that differ from the survey's. Gives the new `content`.

    The others keep their times, and whatever the setup did to them.
    """
    os.makedirs(INCOMING, exist_ok=True)
    old, incoming = _load(), dict(_walk(INCOMING))
    has_git = any(map(_is_in_git, incoming))  # or else any repository here is the image's
    new = {path: each for path, each in old.items() if not (has_git and _is_in_git(path))}
    # Outside git's folders the layout is the same, and an image's folder keeps its own mode.
    new |= {path: each for path, each in incoming.items() if each[1] or _is_in_git(path)}
    for path in sorted(old, reverse=True):
        if new.get(path) != old[path] and not _is_folder(old[path]):
            os.unlink(path)
        elif new.get(path) != old[path]:
            with suppress(OSError):  # the setup has put a file in it
                os.rmdir(path)
    changed = sorted(path for path in new if new[path] != old.get(path))
    for path in changed:
        if _is_folder(new[path]):
            os.makedirs(path, exist_ok=True)
        else:
            shutil.copy2(f"{INCOMING}/{path}", path, follow_symlinks=False)
    shutil.rmtree(INCOMING)
    _save(new)
    if ".git/index" in changed:  # It has the incoming files' times.
        with suppress(OSError):
            subprocess.run(_REFRESH_INDEX, capture_output=True)
    return _digest(new)


def _walk(top: str) -> Iterator[tuple[str, list[str]]]:
    folders = [""]
    while folders:
        folder = folders.pop()
        for entry in list(os.scandir(f"{top}/{folder}")):
            path, status = folder + entry.name, entry.stat(follow_symlinks=False)
            shape, content = stat.filemode(status.st_mode), ""
            if stat.S_ISDIR(status.st_mode):
                folders.append(f"{path}/")
            elif stat.S_ISLNK(status.st_mode):
                shape += os.readlink(entry.path)
            elif stat.S_ISREG(status.st_mode):
                shape += "" if status.st_size else " empty"
                content = _content(entry.path, is_index=_is_in_git(path) and entry.name == "index")
            yield path, [shape, content]


def _content(path: str, *, is_index: bool) -> str:
    with open(path, "rb") as file:
        if is_index:
            return hashlib.sha256(_without_file_status(file.read())).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()


def _without_file_status(index: bytes) -> bytes:
    """Git's index has each file's times and inode, so two clones of one commit differ there.

    One in any format but versions 2 and 3 with SHA-1 is left as it is.
    """
    body = bytearray(index[:-20])
    is_known = index[:8] in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")
    if not is_known or hashlib.sha1(body).digest() != index[-20:]:
        return index
    start = 12
    for _ in range(int.from_bytes(body[8:12])):
        body[start : start + 24] = bytes(24)  # up to the mode
        body[start + 28 : start + 40] = bytes(12)
        name = start + (64 if body[start + 60] & 0x40 else 62)
        start += (body.index(0, name) - start + 8) // 8 * 8
    return bytes(body)


def _is_in_git(path: str) -> bool:
    return "/.git/" in f"/{path}"


def _is_folder(fingerprint: list[str]) -> bool:
    return fingerprint[0].startswith("d")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _save(inventory: Inventory) -> None:
    os.makedirs(FOLDER, exist_ok=True)
    with open(_INVENTORY, "w") as file:
        file.write(json.dumps(inventory))


def _load() -> Inventory:
    with open(_INVENTORY) as file:
        return dict(json.load(file))
