"""The images that the service saves from its builder sandboxes."""

import posixpath
from functools import partial
from typing import Any

from docker.errors import APIError, NotFound

from sandbox_service.drivers.base import ImageInfo
from sandbox_service.drivers.docker.deriving import commit, editable
from sandbox_service.drivers.docker.engine import Engine, explain
from workcell._server.archives import tar_of
from workcell.errors import FailedPreconditionError

SAVED_REPOSITORY = "workcell/saved"
OWNER_LABEL = "workcell.owner"


def saved_name(key: str) -> str:
    return f"{SAVED_REPOSITORY}:{key}"


def _family_label(key: str) -> str:
    """Every image that is built on the saved one inherits it."""
    return f"workcell.saved.{key}"


class SavedImages:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def find(self, key: str) -> str | None:
        found = await self._engine.find(self._engine.api.inspect_image, saved_name(key))
        return str(found["Id"]) if found else None

    async def save(
        self, container: str, key: str, owner: str, base: ImageInfo, folder: str | None
    ) -> None:
        labels = {OWNER_LABEL: owner, _family_label(key): "1"}
        save = partial(self._save, container, saved_name(key), labels, base, folder)
        try:
            await self._engine.long_call(save)
        except APIError as error:
            message = f"Docker can't save the image: {explain(error)}."
            raise FailedPreconditionError("INSTALL_FAILED", message) from None

    async def owned_by(self, owner: str) -> list[str]:
        filters = {"label": f"{OWNER_LABEL}={owner}"}
        found = await self._engine.call(self._engine.list_images, SAVED_REPOSITORY, filters=filters)
        oldest_first = sorted(found, key=lambda each: each["Created"])
        tags = (tag.partition(":") for each in oldest_first for tag in each["RepoTags"])
        return [key for repository, _, key in tags if repository == SAVED_REPOSITORY]

    def remove(self, key: str) -> None:
        """With the images built on it. It blocks, and raises APIError if a container has one."""
        api, filters = self._engine.api, {"label": _family_label(key)}
        while family := self._engine.list_images(all=True, filters=filters):
            parents = {each["ParentId"] for each in family}
            for leaf in (each for each in family if each["Id"] not in parents):
                try:
                    api.remove_image(leaf["Id"])
                except NotFound:  # Another service is removing it too.
                    return

    def _save(
        self, source: str, name: str, labels: dict[str, str], base: ImageInfo, folder: str | None
    ) -> None:
        if folder is None:
            commit(self._engine, source, name, labels)
            return
        api: Any = self._engine.slow_api
        parent = posixpath.dirname(folder)
        with editable(self._engine, base) as container:
            api.put_archive(container, "/", tar_of([(parent[1:], None)]))
            api.put_archive(container, parent, api.get_archive(source, folder)[0])
            commit(self._engine, container, name, labels)
