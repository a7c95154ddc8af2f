"""Checkpoints as volumes that forks share, where the engine can mount overlays.

A layer is a whole copy, also of a fork. So no layer needs another, and a fork is never more than
one layer deep.
"""

import asyncio
import json
import secrets
from collections.abc import Set
from contextlib import suppress

from docker.errors import APIError, NotFound
from docker.types import Mount

from sandbox_service.drivers.base import NoRoomError, checkpoint_failed, files_lost
from sandbox_service.drivers.docker import overlays
from sandbox_service.drivers.docker.engine import (
    DATA_DIR_LABEL,
    LAYER_LABEL,
    NEVER_PRUNED,
    SANDBOX_LABEL,
    Engine,
    explain,
)
from sandbox_service.drivers.docker.inspection import Inspector, for_helper
from sandbox_service.drivers.docker.volumes import Volumes
from sandbox_service.settings import SandboxSettings
from workcell._server.logs import log

COPY_SECONDS = 30 * 60
PROBE_SECONDS = 120
_LAYER = "/layer"
_FILL = "from guest.checkpoint.layer import main; main()"
# To give each copy its original's owner, times and mode.
_COPYING_CAPABILITIES = ("CHOWN", "FOWNER", "FSETID")


def _name(layer_id: str) -> str:
    return f"workcell-layer-{layer_id}"


class Layers:
    def __init__(
        self, engine: Engine, volumes: Volumes, inspector: Inspector, settings: SandboxSettings
    ) -> None:
        self._engine = engine
        self._volumes = volumes
        self._inspector = inspector
        self._reserve_bytes = settings.host_reserve_bytes
        # Those of a shared folder belong to no instance, so none takes them along when it ends.
        shared = settings.checkpoint_dir
        self._labels = {DATA_DIR_LABEL: str(shared)} if shared else engine.labels
        # Podman ignores the options that make a mount an overlay.
        may_be_possible = settings.checkpoint_overlays and not engine.is_podman
        self._are_possible = None if may_be_possible else False
        self._probing = asyncio.Lock()

    async def are_possible(self) -> bool:
        """Not with Podman or a rootless engine, before Linux 4.19, or on some file systems."""
        async with self._probing:
            if self._are_possible is None:
                self._are_possible = await self._probe()
        return self._are_possible

    async def save(self, sandbox_id: str, layer_id: str, most_bytes: int) -> int:
        if not (sources := for_helper(await self._volumes.mounts_of(sandbox_id))):
            raise files_lost("The sandbox")
        folders = {f: [mount["Target"], overlays.folder_key(f)] for f, mount in sources.items()}
        labels = {LAYER_LABEL: layer_id, overlays.FOLDERS_LABEL: json.dumps(sorted(folders))}
        layer = Mount(
            _LAYER,
            _name(layer_id),
            no_copy=True,
            labels=self._labels | labels,
            driver_config=NEVER_PRUNED,
        )
        job = {"layer": _LAYER, "folders": folders, "most_bytes": most_bytes}
        arguments = [json.dumps(job | {"reserve_bytes": self._reserve_bytes})]
        try:
            printed = await self._inspector.run(
                _FILL, arguments, [layer, *sources.values()], COPY_SECONDS, _COPYING_CAPABILITIES
            )
        except APIError as error:
            raise checkpoint_failed(explain(error)) from None
        finally:
            self._volumes.sweep_soon()  # The sandbox may have ended while its volumes were there.
        match json.loads(printed or "{}"):
            case {"outcome": "saved", "size": int(size)}:
                return size
            case {"outcome": "too_large" | "disk_low" as outcome}:
                raise NoRoomError(is_disk_low=outcome == "disk_low")
            case failure:
                raise checkpoint_failed(failure.get("cause", "the copy was cut short"))

    async def new_mounts(self, sandbox_id: str, layer_id: str, folders: Set[str]) -> list[Mount]:
        """An image that has changed may have folders that the layer lacks."""
        layer = await self._engine.find(self._engine.api.inspect_volume, _name(layer_id))
        if not layer:
            raise files_lost("The checkpoint")
        shared = folders & {*json.loads(layer["Labels"][overlays.FOLDERS_LABEL])}
        labels = self._engine.labels | {SANDBOX_LABEL: sandbox_id}
        return [
            *overlays.new_mounts(sandbox_id, layer["Mountpoint"], shared, labels),
            *self._volumes.new_mounts(sandbox_id, folders - shared),
        ]

    async def remove(self, layer_id: str) -> bool:
        """The engine doesn't know that stopped forks need it, so their labels say."""
        api, name = self._engine.api, _name(layer_id)
        try:
            forks = await self._engine.call(api.volumes, {"label": f"{overlays.BASE_LABEL}={name}"})
            if forks["Volumes"]:
                return False
            with suppress(NotFound):
                await self._engine.slow_call(lambda: self._engine.slow_api.remove_volume(name))
        except APIError:  # The helper that was filling it has not gone yet.
            return False
        return True

    async def _probe(self) -> bool:
        """Mounts an empty overlay, of volumes that pass for a sandbox's so that none is left."""
        engine, owner = self._engine, secrets.token_hex(12)
        labels = engine.labels | {SANDBOX_LABEL: owner}
        try:
            made = [await engine.call(engine.api.create_volume, labels=labels) for _ in range(3)]
            config = overlays.overlay(*(volume["Mountpoint"] for volume in made))
            mount = Mount(_LAYER, None, no_copy=True, labels=labels, driver_config=config)
            await self._inspector.run("pass", [], [mount], PROBE_SECONDS)
        except APIError as error:
            log.info("no_overlays", cause=explain(error))
            return False
        finally:
            await self._volumes.remove(owner)
        return True
