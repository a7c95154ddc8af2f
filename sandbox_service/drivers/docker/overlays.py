"""How a fork's folders are mounted: each is an overlay of its own changes on a shared layer.

One volume holds all of a fork's changes, and its labels say what they lie on. The engine fills it
from the image's SKELETON, which is the one way to make the folders that overlayfs needs, with their
owner, without running a container first. The overlays are volumes too, but store nothing.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from docker.types import DriverConfig, Mount

from sandbox_service.drivers.docker.engine import NEVER_PRUNED

SKELETON = "/.workcell/changes"
# Mounting the layer tells the engine that it is in use, so that nobody can remove it. Only root can
# enter the folder above, or commands could read the files that their fork has deleted.
ROOTS_FOLDER = "/.workcell/root-only"
LAYER_MOUNT = f"{ROOTS_FOLDER}/layer"
BASE_LABEL, FOLDERS_LABEL = "workcell.base", "workcell.folders"
# Without these, renaming one of the layer's folders gives EXDEV, setting a file's time copies its
# data, and a write through a hard link separates it from the file's other names.
_FEATURES = "redirect_dir=on,metacopy=on,index=on"
_CHANGES_SUFFIX = "changes"


def folder_key(folder: str) -> str:
    """Stands for it in the names of volumes, and of the folders in a layer."""
    return hashlib.sha256(folder.encode()).hexdigest()[:12]


def volume_name(sandbox_id: str, folder: str) -> str:
    return f"workcell-{sandbox_id}-{folder_key(folder)}"


def skeleton_folders(folders: Iterable[str]) -> list[str]:
    parts = ("", "/upper", "/work")
    return [f"{SKELETON}/{folder_key(each)}{part}" for each in sorted(folders) for part in parts]


def new_mounts(
    sandbox_id: str, layer_path: str, folders: Iterable[str], labels: dict[str, str]
) -> list[Mount]:
    """`layer_path` is the layer's on the engine's machine."""
    layer = PurePosixPath(layer_path).parent.name
    labels = labels | {BASE_LABEL: layer, FOLDERS_LABEL: json.dumps(sorted(folders))}
    return mounts(_beside(layer_path, f"workcell-{sandbox_id}-{_CHANGES_SUFFIX}"), labels)


def mounts(changes_path: str, labels: dict[str, str]) -> list[Mount]:
    """From the path and the labels of the volume of changes."""
    name, layer_path = (
        PurePosixPath(changes_path).parent.name,
        _beside(changes_path, labels[BASE_LABEL]),
    )
    own_labels = {key: labels[key] for key in labels.keys() - {BASE_LABEL, FOLDERS_LABEL}}
    # Read-only: the engine trusts these paths, so no command may turn one into a link.
    made = [Mount(SKELETON, name, read_only=True, labels=labels, driver_config=NEVER_PRUNED)]
    made.append(Mount(LAYER_MOUNT, labels[BASE_LABEL], read_only=True, no_copy=True))
    for folder in json.loads(labels[FOLDERS_LABEL]):
        key = folder_key(folder)
        changes = f"{changes_path}/{key}"
        config = overlay(f"{layer_path}/{key}", f"{changes}/upper", f"{changes}/work")
        volume = name.removesuffix(_CHANGES_SUFFIX) + key
        made.append(Mount(folder, volume, no_copy=True, labels=own_labels, driver_config=config))
    return made


def is_overlay(volume: dict[str, Any]) -> bool:
    return "device" in (volume["Options"] or {})


def overlay(lower: str, upper: str, work: str) -> DriverConfig:
    options = f"lowerdir={lower},upperdir={upper},workdir={work},{_FEATURES}"
    return DriverConfig("local", {"type": "overlay", "device": "overlay", "o": options})


def _beside(path: str, volume: str) -> str:
    """The path of another volume, which may not exist yet."""
    known = PurePosixPath(path)
    return str(known.parents[1] / volume / known.name)
