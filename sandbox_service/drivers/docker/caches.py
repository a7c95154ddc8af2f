"""Removes toolbox volumes, and derived and saved images, once they are long unused.

The engine records no last use, so a file's time does. Another service on the same engine is seen
only by its containers; it makes again whatever it misses.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from docker.errors import APIError, NotFound

from sandbox_service.drivers.docker.engine import Engine
from sandbox_service.drivers.docker.images import DERIVED_REPOSITORY
from sandbox_service.drivers.docker.saved_images import SAVED_REPOSITORY, SavedImages
from sandbox_service.drivers.docker.toolbox import TOOLBOX_PREFIX
from sandbox_service.settings import DAY_SECONDS
from workcell._server.logs import log
from workcell.errors import UnavailableError

UNUSED_SECONDS = 30 * DAY_SECONDS
FOLDER = "last-used"


class Caches:
    def __init__(self, engine: Engine, saved: SavedImages, data_dir: Path) -> None:
        self._engine = engine
        self._saved = saved
        self._folder = data_dir / FOLDER
        self._used_today: set[str] = set()

    async def note_use(self, *names: str) -> None:
        for name in {*names} - self._used_today:
            self._used_today.add(name)
            with suppress(OSError):  # A full disk must not keep a sandbox from starting.
                await asyncio.to_thread(self._touch, name)

    async def keep_sweeping(self) -> None:
        while True:
            try:
                await self._sweep()
            except (APIError, UnavailableError, OSError) as error:
                log.warning("caches_not_swept", cause=str(error))
            await asyncio.sleep(DAY_SECONDS)
            self._used_today.clear()

    async def _sweep(self) -> None:
        removals = await self._engine.call(self._removals)
        for name in await asyncio.to_thread(self._long_unused, {*removals}):
            try:
                if name not in self._used_today:
                    await self._engine.call(removals[name])
                    await asyncio.to_thread(self._record(name).unlink, missing_ok=True)
                    log.info("cache_removed", name=name)
            except NotFound:  # It went with the saved image that it was built on.
                continue
            except APIError:  # A container has it.
                await self.note_use(name)

    def _removals(self) -> dict[str, Callable[[], object]]:
        api, list_images = self._engine.api, self._engine.list_images
        volumes = [each["Name"] for each in api.volumes({"name": TOOLBOX_PREFIX})["Volumes"] or []]
        images = [*list_images(DERIVED_REPOSITORY), *list_images(SAVED_REPOSITORY)]
        tags = [tag for each in images for tag in each["RepoTags"]]
        return {
            name: partial(remove, name)
            for names, prefix, remove in [
                (volumes, TOOLBOX_PREFIX, api.remove_volume),
                (tags, f"{DERIVED_REPOSITORY}:", partial(api.remove_image, noprune=True)),
                (tags, f"{SAVED_REPOSITORY}:", lambda tag: self._saved.remove(tag.split(":")[1])),
            ]
            for name in names
            if name.startswith(prefix)
        }

    def _long_unused(self, names: set[str]) -> list[str]:
        """One that has no record counts as used now."""
        for name in names:
            if not self._record(name).exists():
                self._touch(name)
        long_ago = time.time() - UNUSED_SECONDS
        for record in {*self._folder.glob("*")} - {*map(self._record, names)}:
            if record.stat().st_mtime < long_ago:  # What it stood for was removed in another way.
                record.unlink()
        return [name for name in names if self._record(name).stat().st_mtime < long_ago]

    def _touch(self, name: str) -> None:
        self._folder.mkdir(exist_ok=True)
        self._record(name).touch()

    def _record(self, name: str) -> Path:
        return self._folder / quote(name, safe="")
