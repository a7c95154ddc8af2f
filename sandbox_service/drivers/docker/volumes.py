"""The volumes that hold sandboxes' files: labelled, so that none is ever lost track of."""

import asyncio
import posixpath
from collections.abc import Iterable
from contextlib import suppress

from docker.errors import APIError
from docker.types import Mount

from sandbox_service.drivers.docker.engine import INSTANCE_LABEL, LOCK_LABEL, Engine, explain
from sandbox_service.guest import layout
from sandbox_service.instance import is_abandoned
from workcell._server.logs import log
from workcell.errors import UnavailableError

# Between two sweeps, however many sandboxes end meanwhile.
SWEEP_PAUSE_SECONDS = 2
MEASURE_SECONDS = 120
MAX_MEASUREMENTS = 2
_MEASURED = "/measured"


def anonymous_volumes(paths: Iterable[str], labels: dict[str, str]) -> list[Mount]:
    """Also for an image's own VOLUMEs, which the engine would make with no labels."""
    return [Mount(path, None, labels=labels) for path in sorted({*map(posixpath.normpath, paths)})]


class Volumes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_due = asyncio.Event()
        self._measuring = asyncio.Semaphore(MAX_MEASUREMENTS)

    def sweep_soon(self) -> None:
        self._is_due.set()

    async def keep_sweeping(self) -> None:
        """An engine that restarts removes its containers, and leaves their volumes."""
        while True:
            self._is_due.clear()
            try:
                await self.sweep()
            except UnavailableError:
                self.sweep_soon()
            await asyncio.sleep(SWEEP_PAUSE_SECONDS)
            await self._is_due.wait()

    async def sweep(self) -> None:
        """Removes those that no container has, of this instance or of a dead ephemeral one."""
        api, call = self._engine.api, self._engine.call
        try:
            found = await call(api.volumes, {"label": INSTANCE_LABEL, "dangling": True})
        except APIError as error:
            raise UnavailableError("ENGINE_UNAVAILABLE", explain(error)) from None
        for volume in found["Volumes"] or []:
            labels = volume["Labels"]
            is_own = labels[INSTANCE_LABEL] == self._engine.labels[INSTANCE_LABEL]
            if is_own or await asyncio.to_thread(is_abandoned, labels.get(LOCK_LABEL, "")):
                with suppress(APIError):  # The engine is removing it too.
                    await call(api.remove_volume, volume["Name"])

    async def measure(self, container: str, image_id: str, toolbox: Mount) -> int | None:
        """The bytes that a container stores, with the folders that its own user can't read."""
        async with self._measuring:
            try:
                return await self._measure(container, image_id, toolbox)
            except (APIError, UnavailableError, ValueError) as error:
                log.info("disk_not_measured", container=container, cause=str(error))
                return None
            finally:
                self.sweep_soon()  # The sandbox may have ended while its volumes were mounted here.

    async def _measure(self, container: str, image_id: str, toolbox: Mount) -> int:
        api, call, labels = self._engine.api, self._engine.call, self._engine.labels
        found = await call(api.inspect_container, container)
        mounts = [
            Mount(f"{_MEASURED}/{n}", name, read_only=True, no_copy=True, labels=labels)
            for n, name in enumerate(each["Name"] for each in found["Mounts"] if each["RW"])
        ]
        code = "import sys; from guest.disk import total; print(total(sys.argv[1:]))"
        in_volumes = await self._engine.output_of(
            image_id,
            MEASURE_SECONDS,
            {"mounts": [toolbox, *mounts], "cap_add": ["DAC_OVERRIDE"]},
            entrypoint=[*layout.tool("python3"), "-I", "-S", "-c", code],
            command=[mount["Target"] for mount in mounts],
            user="0:0",
        )
        if found["HostConfig"]["ReadonlyRootfs"]:
            return int(in_volumes)
        # No other container can mount a writable root, so the engine measures that.
        [sized] = await call(api.containers, size=True, filters={"id": found["Id"]})
        return int(in_volumes) + int(sized.get("SizeRw", 0))
