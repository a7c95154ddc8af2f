"""The read-only volume that brings the guest, Python, git and ripgrep to any image."""

import asyncio
import hashlib
import io
import tarfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog
from docker.errors import APIError, NotFound
from docker.types import Mount

from sandbox_service import guest
from sandbox_service.drivers.docker.engine import Engine, explain
from sandbox_service.drivers.docker.images import Image, Images
from sandbox_service.drivers.docker.volumes import anonymous_volumes
from sandbox_service.guest import layout
from workcell.errors import FailedPreconditionError

TOOLBOX_LABEL = "workcell.toolbox"
TOOLBOX_PREFIX = "workcell-toolbox-"
FILL_TIMEOUT_SECONDS = 600
_SOURCE = "/workcell-source"

log = structlog.get_logger()


class Volume(NamedTuple):
    name: str
    hosts_file: str  # A path on the engine's machine.
    image_id: str

    def mount(self) -> Mount:
        """The label is for a volume that has been pruned, which the engine then makes again."""
        labels = {TOOLBOX_LABEL: self.image_id}
        return Mount(layout.TOOLBOX_MOUNT, self.name, read_only=True, no_copy=True, labels=labels)


class Toolbox:
    def __init__(self, engine: Engine, images: Images, labels: dict[str, str]) -> None:
        self._engine = engine
        self._images = images
        self._labels = labels
        self._sources = _pack_sources()
        self._lock = asyncio.Lock()
        self._volume: Volume | None = None

    async def volume(self, *, verify: bool = False) -> Volume:
        """A volume that exists is taken to be full, unless told to `verify`, which takes longer.

        It may not be: another instance may be filling it, or it was pruned and came back empty.
        """
        if self._volume and not verify:
            return self._volume
        async with self._lock:
            image = await self._images.find(await self._images.toolbox_name())
            digest = hashlib.sha256(image.id.encode() + self._sources).hexdigest()
            volume = f"{TOOLBOX_PREFIX}{digest[:16]}"
            if verify or not await self._exists(volume):
                await self._fill(volume, image)
            found = await self._engine.call(self._engine.api.inspect_volume, volume)
            hosts = f"{layout.TOOLBOX}/hosts".replace(layout.TOOLBOX_MOUNT, found["Mountpoint"])
            self._volume = Volume(volume, hosts, image.id)
            return self._volume

    async def _exists(self, volume: str) -> bool:
        try:
            await self._engine.call(self._engine.api.inspect_volume, volume)
        except NotFound:
            return False
        return True

    async def _fill(self, volume: str, image: Image) -> None:
        log.info("filling_toolbox", volume=volume, image=image.name)
        api, call = self._engine.api, self._engine.call
        mount = Mount(layout.TOOLBOX_MOUNT, volume, labels={TOOLBOX_LABEL: image.id})
        container = await call(
            api.create_container,
            image.id,
            entrypoint=["python3", "-I", f"{_SOURCE}/fill_toolbox.py"],
            command=[f"{_SOURCE}/guest", layout.TOOLBOX],
            user="0:0",
            labels=self._labels,
            use_config_proxy=False,
            host_config=api.create_host_config(
                mounts=[mount, *anonymous_volumes(image.volumes, self._labels)],
                network_mode="none",
                log_config={"type": "json-file"},
            ),
        )
        try:
            await call(api.put_archive, container, "/", self._sources)
            await call(api.start, container)
            ended = await self._engine.long_call(partial(api.wait, container, FILL_TIMEOUT_SECONDS))
            if not ended["StatusCode"]:
                return
            cause = (await call(api.logs, container, tail=1)).decode(errors="replace").strip()
        except APIError as error:
            cause = explain(error)
        finally:
            await call(api.remove_container, container, v=True, force=True)
        raise FailedPreconditionError(
            "TOOLBOX_UNUSABLE",
            f"Can't take the sandbox's tools from the image {image.name}: {cause}. Set "
            "WORKCELL_TOOLBOX_IMAGE to one with Python 3.11 or newer, git and ripgrep.",
        )


def _pack_sources() -> bytes:
    """The same bytes for the same code, since they name the volume."""
    filler, packed = Path(__file__).with_name("fill_toolbox.py"), io.BytesIO()
    package = Path(guest.__file__).parents[1]
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in [filler, *sorted(package.glob("guest/**/*.py"))]:
            content = path.read_bytes()
            name = path.name if path == filler else path.relative_to(package)
            member = tarfile.TarInfo(f"{_SOURCE[1:]}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()
