"""The read-only volume that brings the guest, Python, git and ripgrep to any image."""

import asyncio
import hashlib
from typing import NamedTuple

from docker.errors import APIError
from docker.types import Mount

from sandbox_service.drivers.base import ImageInfo
from sandbox_service.drivers.docker.engine import Engine, explain
from sandbox_service.drivers.docker.images import Images
from sandbox_service.drivers.docker.volumes import anonymous_volumes
from sandbox_service.drivers.toolbox import SOURCE, pack_sources
from sandbox_service.guest import layout
from workcell._server.logs import log
from workcell.errors import FailedPreconditionError

TOOLBOX_LABEL = "workcell.toolbox"
TOOLBOX_PREFIX = "workcell-toolbox-"
FILL_TIMEOUT_SECONDS = 600


class ToolboxVolume(NamedTuple):
    name: str
    hosts_file: str  # A path on the engine's machine.
    image_id: str

    def mount(self) -> Mount:
        """The label is for a volume that has been pruned, which the engine then makes again."""
        labels = {TOOLBOX_LABEL: self.image_id}
        return Mount(layout.TOOLBOX_MOUNT, self.name, read_only=True, no_copy=True, labels=labels)


class Toolbox:
    def __init__(self, engine: Engine, images: Images, image_name: str | None) -> None:
        self._engine = engine
        self._images = images
        self._image_name = image_name
        self._sources = pack_sources()
        self._lock = asyncio.Lock()
        self._volume: ToolboxVolume | None = None

    async def volume(self, *, verify: bool = False) -> ToolboxVolume:
        """A volume that exists is taken to be full, unless told to `verify`, which takes longer.

        It may not be: another instance may be filling it, or it was pruned and came back empty.
        """
        if self._volume and not verify:
            return self._volume
        async with self._lock:
            image = await self._images.find(self._image_name or await self._images.default_name())
            digest = hashlib.sha256(image.id.encode() + self._sources).hexdigest()
            volume = f"{TOOLBOX_PREFIX}{digest[:16]}"
            if verify or not await self._engine.find(self._engine.api.inspect_volume, volume):
                await self._fill(volume, image)
            found = await self._engine.call(self._engine.api.inspect_volume, volume)
            hosts = f"{layout.TOOLBOX}/hosts".replace(layout.TOOLBOX_MOUNT, found["Mountpoint"])
            self._volume = ToolboxVolume(volume, hosts, image.id)
            return self._volume

    async def _fill(self, volume: str, image: ImageInfo) -> None:
        log.info("filling_toolbox", volume=volume, image=image.name)
        engine, api = self._engine, self._engine.api
        mount = Mount(layout.TOOLBOX_MOUNT, volume, labels={TOOLBOX_LABEL: image.id})
        async with engine.helper(
            image.id,
            {"mounts": [mount, *anonymous_volumes(image.volumes, engine.labels)]},
            entrypoint=["python3", "-I", f"{SOURCE}/fill_toolbox.py"],
            command=[f"{SOURCE}/guest", layout.TOOLBOX],
            user="0:0",
        ) as helper:
            try:
                await engine.call(api.put_archive, helper, "/", self._sources)
                if await engine.run(helper, FILL_TIMEOUT_SECONDS) == 0:
                    return
                last_line = await engine.call(api.logs, helper, tail=1)
                cause = last_line.decode(errors="replace").strip()
            except APIError as error:
                cause = explain(error)
        raise FailedPreconditionError(
            "TOOLBOX_UNUSABLE",
            f"Can't take the sandbox's tools from the image {image.name}: {cause}. Set "
            "WORKCELL_TOOLBOX_IMAGE to one with Python 3.11 or newer, git and ripgrep.",
        )
