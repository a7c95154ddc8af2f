"""Sandboxes that are started before anyone asks. Each serves one caller, once."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from sandbox_service.drivers.base import ImageInfo
from sandbox_service.lifecycle.sandbox import LiveSandbox
from workcell._server.logs import log
from workcell._server.workdir import workdir_of
from workcell.errors import WorkcellError
from workcell.sandbox import v1 as pb

# Starting a container takes the CPU and the engine from the caller who has just been served.
REFILL_DELAY_SECONDS = 0.05
RETRY_SECONDS = 30


def _pool_key(spec: pb.SandboxSpec) -> tuple[object, ...]:
    """What is fixed when a container starts. The rest of a spec is set when it is claimed."""
    limits = spec.limits
    sizes = (limits.memory_bytes, limits.cpus, limits.processes, limits.disk_bytes)
    image = (spec.image, {*spec.packages}, {*spec.toolchains})
    return (*image, workdir_of(spec), spec.run_as_root, spec.writable_root, *sizes)


class Pool:
    def __init__(self, spec: pb.SandboxSpec, size: int) -> None:
        self.spec = spec
        self.ready: list[LiveSandbox] = []
        self._size = size
        self._has_room = asyncio.Event()

    def take(self, spec: pb.SandboxSpec, image: ImageInfo) -> LiveSandbox | None:
        while self.ready and _pool_key(spec) == _pool_key(self.spec):
            sandbox = self.ready[0]
            self._forget(sandbox)
            if sandbox.image and sandbox.image.id == image.id:
                return sandbox
            sandbox.end()  # The name has moved to a newer image.
        return None

    async def keep_full(self, start: Callable[[pb.SandboxSpec], Awaitable[LiveSandbox]]) -> None:
        while True:
            while len(self.ready) < self._size:
                try:
                    sandbox = await start(self.spec)
                except WorkcellError as error:
                    log.warning("pool_not_filled", image=self.spec.image, cause=error.message)
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                sandbox.on_end.append(partial(self._forget, sandbox))
                self.ready.append(sandbox)
            log.debug("pool_full", image=self.spec.image)
            self._has_room.clear()
            await self._has_room.wait()
            await asyncio.sleep(REFILL_DELAY_SECONDS)

    def _forget(self, sandbox: LiveSandbox) -> None:
        if sandbox in self.ready:
            self.ready.remove(sandbox)
            self._has_room.set()
