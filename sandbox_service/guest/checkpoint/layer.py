"""Copies a sandbox's folders into a layer that forks can share.

A driver runs it outside the sandbox, as a user who may read every file and give it any owner.
"""

import errno
import json
import os
import sys
from collections.abc import Iterable, Iterator

from ..disk import ENTRY_BYTES
from ..kernel import sync_file_system
from ..layout import FOLDER_STATUS, NOT_CHECKPOINTED, STATE
from .reading import Chunks, Entry, Item, read_folder
from .writing import write_folder


class _Refused(Exception):
    """The argument is the outcome's name."""


class _Budget:
    def __init__(self, layer: str, most_bytes: int, reserve_bytes: int) -> None:
        self.used = 0
        self._layer = layer
        self._most_bytes = most_bytes
        self._reserve_bytes = reserve_bytes

    def charging(self, items: Iterable[Item]) -> Iterator[Item]:
        for entry, chunks in items:
            self._charge(ENTRY_BYTES)
            yield entry, self._charging_data(chunks)

    def _charging_data(self, chunks: Chunks) -> Chunks:
        paid = ENTRY_BYTES
        for offset, data in chunks:
            self._charge(max(0, len(data) - paid))
            paid = max(0, paid - len(data))
            yield offset, data

    def _charge(self, size: int) -> None:
        self.used += size
        if self.used > self._most_bytes:
            raise _Refused("too_large")
        disk = os.statvfs(self._layer)
        if disk.f_bavail * disk.f_frsize < self._reserve_bytes:
            raise _Refused("disk_low")


def fill(layer: str, folders: dict[str, list[str]], most_bytes: int, reserve_bytes: int) -> int:
    """`folders` has, for each of the sandbox's, where to read it and its name in the layer."""
    budget = _Budget(layer, most_bytes, reserve_bytes)
    tops: dict[str, Entry] = {}
    for folder, (source, name) in folders.items():
        skipped = {os.path.relpath(path, folder) for path in NOT_CHECKPOINTED}
        tops[folder], _ = next(read_folder(source, skipped))
        tops[folder]["names"] = []
        os.mkdir(target := f"{layer}/{name}")
        write_folder(target, budget.charging(read_folder(source, skipped)), set())
    # An overlay's top folder has the status of the upper layer's, so the fork's guest sets it.
    with open(f"{layer}/{folders[STATE][1]}/{os.path.basename(FOLDER_STATUS)}", "x") as file:
        json.dump(tops, file)
    sync_file_system(layer)
    return budget.used


def main() -> None:
    """Takes the arguments of `fill` as JSON, and prints the outcome as JSON."""
    outcome: dict[str, object]
    try:
        outcome = {"outcome": "saved", "size": fill(**json.loads(sys.argv[1]))}
    except _Refused as refused:
        outcome = {"outcome": str(refused)}
    except OSError as error:
        is_full = error.errno == errno.ENOSPC
        outcome = {"outcome": "disk_low" if is_full else "failed", "cause": error.strerror}
    print(json.dumps(outcome))
