"""The volumes that hold sandboxes' files: labelled, so that none is ever lost track of.

They have names, so they outlive their container. A sandbox has one for each writable folder, unless
it started from a layer: see `overlays`.
"""

import asyncio
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from docker.errors import APIError, NotFound
from docker.types import Mount

from sandbox_service.drivers.docker import overlays
from sandbox_service.drivers.docker.engine import (
    FOLDER_LABEL,
    INSTANCE_LABEL,
    LAYER_LABEL,
    LOCK_LABEL,
    NEVER_PRUNED,
    SANDBOX_LABEL,
    Engine,
    explain,
)
from sandbox_service.instance import is_abandoned
from workcell.errors import UnavailableError

# Between two sweeps, however many sandboxes end meanwhile.
SWEEP_PAUSE_SECONDS = 2


def anonymous_volumes(paths: Iterable[str], labels: dict[str, str]) -> list[Mount]:
    """Also for an image's own VOLUMEs, which the engine would make with no labels."""
    return [Mount(path, None, labels=labels) for path in sorted({*map(posixpath.normpath, paths)})]


class Volumes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_due = asyncio.Event()
        self._unwanted: set[str] = set()  # Removed sandboxes whose volumes a helper still had.

    def new_mounts(self, sandbox_id: str, folders: Iterable[str]) -> list[Mount]:
        """The engine makes each, with what the image has in that folder."""
        labels = self._engine.labels | {SANDBOX_LABEL: sandbox_id}
        return [
            Mount(
                each,
                overlays.volume_name(sandbox_id, each),
                labels=labels | {FOLDER_LABEL: each},
                driver_config=NEVER_PRUNED,
            )
            for each in sorted(folders)
        ]

    async def mounts_of(self, sandbox_id: str) -> list[Mount]:
        """For the files that it has, whether or not it runs."""
        mounts = []
        for volume in await self._list(f"{SANDBOX_LABEL}={sandbox_id}"):
            labels = volume["Labels"]
            if FOLDER_LABEL in labels:  # Even if it is empty now, the image must not fill it.
                mounts.append(Mount(labels[FOLDER_LABEL], volume["Name"], no_copy=True))
            elif (layer := labels.get(overlays.BASE_LABEL)) and await self._exists(layer):
                mounts += overlays.mounts(volume["Mountpoint"], labels)
        return mounts

    async def list_sandboxes(self) -> set[str]:
        """Those of this instance that have any."""
        found = await self._list(f"{INSTANCE_LABEL}={self._engine.labels[INSTANCE_LABEL]}")
        return {each["Labels"][SANDBOX_LABEL] for each in found if SANDBOX_LABEL in each["Labels"]}

    async def remove(self, sandbox_id: str, *, only_overlays: bool = False) -> None:
        found = await self._list(f"{SANDBOX_LABEL}={sandbox_id}")
        mounted = [each for each in found if overlays.is_overlay(each)]
        stored = [] if only_overlays else [each for each in found if each not in mounted]
        try:
            for volumes in (mounted, stored):  # An overlay's folders must outlast it.
                await asyncio.gather(*(self._remove(each["Name"]) for each in volumes))
            self._unwanted.discard(sandbox_id)
        except APIError:
            if not only_overlays:
                self._unwanted.add(sandbox_id)
                self.sweep_soon()

    def sweep_soon(self) -> None:
        self._is_due.set()

    async def keep_sweeping(self) -> None:
        while True:
            self._is_due.clear()
            try:
                await self.sweep()
            except UnavailableError:
                self.sweep_soon()
            await asyncio.sleep(SWEEP_PAUSE_SECONDS)
            await self._is_due.wait()

    async def sweep(self) -> None:
        """Removes this instance's leftovers, and all that a dead ephemeral one had.

        An engine that restarts removes the containers of helpers, and leaves their volumes.
        """
        for sandbox_id in [*self._unwanted]:
            await self.remove(sandbox_id)
        for volume in await self._list(INSTANCE_LABEL, dangling=True):
            labels = volume["Labels"]
            if INSTANCE_LABEL not in labels:  # Podman lists what passes either filter.
                continue
            if labels[INSTANCE_LABEL] == self._engine.labels[INSTANCE_LABEL]:
                is_leftover = labels.keys().isdisjoint({SANDBOX_LABEL, LAYER_LABEL})
            else:
                is_leftover = await asyncio.to_thread(is_abandoned, labels.get(LOCK_LABEL, ""))
            if is_leftover:
                with suppress(APIError):  # It is in use, or the engine is removing it too.
                    await self._remove(volume["Name"])

    async def _list(self, label: str, **filters: bool) -> list[dict[str, Any]]:
        try:
            found = await self._engine.call(self._engine.api.volumes, {"label": label, **filters})
        except APIError as error:
            raise UnavailableError("ENGINE_UNAVAILABLE", explain(error)) from None
        return list(found["Volumes"] or [])

    async def _exists(self, name: str) -> bool:
        return bool(await self._engine.find(self._engine.api.inspect_volume, name))

    async def _remove(self, name: str) -> None:
        with suppress(NotFound):
            await self._engine.call(self._engine.api.remove_volume, name)
