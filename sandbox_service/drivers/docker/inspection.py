"""Runs the toolbox's Python on a sandbox's volumes, from outside, where it may read them all."""

import asyncio
from collections.abc import Sequence

from docker.errors import APIError
from docker.types import Mount

from sandbox_service.drivers.docker import overlays
from sandbox_service.drivers.docker.engine import Engine
from sandbox_service.drivers.docker.toolbox import Toolbox
from sandbox_service.guest import layout
from workcell._server.logs import log
from workcell.errors import FailedPreconditionError, InvalidArgumentError

MEASURE_SECONDS = 120
MAX_MEASUREMENTS = 2
_MEASURE = (
    "import os, sys; from guest.disk import total; "
    "print(total(sys.argv[2:]), os.path.lexists(sys.argv[1]))"
)


def path_in_helper(folder: str) -> str:
    return f"/inspected/{overlays.folder_key(folder)}"


def for_helper(mounts: list[Mount]) -> dict[str, Mount]:
    """By the sandbox's folder. They are side by side, and reading leaves no access time."""
    moved = {}
    for mount in mounts:
        if (folder := mount["Target"]) not in (overlays.SKELETON, overlays.LAYER_MOUNT):
            moved[folder] = Mount(path_in_helper(folder), mount["Source"], read_only=True)
            moved[folder]["VolumeOptions"] = mount["VolumeOptions"]
    return moved


class Inspector:
    def __init__(self, engine: Engine, toolbox: Toolbox) -> None:
        self._engine = engine
        self._toolbox = toolbox
        self._measuring = asyncio.Semaphore(MAX_MEASUREMENTS)

    async def run(
        self,
        code: str,
        arguments: Sequence[str],
        mounts: Sequence[Mount],
        seconds: float,
        capabilities: Sequence[str] = (),
    ) -> str:
        """Gives what the code prints."""
        toolbox = await self._toolbox.volume()
        return await self._engine.output_of(
            toolbox.image_id,
            seconds,
            {"mounts": [toolbox.mount(), *mounts], "cap_add": ["DAC_OVERRIDE", *capabilities]},
            entrypoint=[*layout.tool("python3"), "-I", "-S", "-X", "utf8", "-c", code],
            command=list(arguments),
            user="0:0",
        )

    async def measure(self, container: str, mounts: list[Mount]) -> tuple[int, bool] | None:
        """The bytes that a sandbox stores, and whether it has the EXPIRED_MARK. None on failure."""
        moved = [*for_helper(mounts).values()]
        mark = layout.EXPIRED_MARK.replace(layout.STATE, path_in_helper(layout.STATE))
        arguments = [mark, *(mount["Target"] for mount in moved)]
        try:
            async with self._measuring:
                size, marked = (await self.run(_MEASURE, arguments, moved, MEASURE_SECONDS)).split()
                return int(size) + await self._root_bytes(container), marked == "True"
        except (APIError, ValueError, FailedPreconditionError, InvalidArgumentError) as error:
            log.info("disk_not_measured", container=container, cause=str(error))
            return None

    async def _root_bytes(self, container: str) -> int:
        """No other container can mount a writable root, so the engine measures that."""
        api = self._engine.api
        found = await self._engine.find(api.inspect_container, container)
        if not found or found["HostConfig"]["ReadonlyRootfs"]:
            return 0
        [sized] = await self._engine.call(
            api.containers, all=True, size=True, filters={"id": found["Id"]}
        )
        return int(sized.get("SizeRw", 0))
