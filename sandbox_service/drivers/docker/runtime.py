"""The runtime that the operator asked for, and whether the engine really uses it."""

from pathlib import PurePosixPath

from sandbox_service.drivers.docker import podman
from sandbox_service.drivers.docker.engine import Engine
from sandbox_service.drivers.runtimes import names_gvisor, wrong_runtime
from workcell.errors import ConfigurationError


class Runtime:
    def __init__(self, engine: Engine, asked: str | None) -> None:
        self.asked = asked
        self._engine = engine
        self._default = PurePosixPath(engine.info["DefaultRuntime"]).name
        listed = engine.info["Runtimes"]
        if asked and engine.is_podman:
            # Podman lists runtimes that are not installed, and ignores a container's choice.
            if asked != self._default:
                raise ConfigurationError(
                    f"Podman runs every container on its default runtime, {self._default!r}. Make "
                    f"{asked!r} the default in containers.conf, or unset WORKCELL_RUNTIME."
                )
        elif asked and asked not in listed:
            raise ConfigurationError(
                f"Docker has no runtime {asked!r}. Add it, or unset WORKCELL_RUNTIME."
            )
        name = asked or self._default
        entry = listed.get(name) or {}
        program = entry.get("runtimeType") or PurePosixPath(entry.get("path", "")).name
        self.is_gvisor = names_gvisor(name) or names_gvisor(program)

    async def check(self, container: str) -> None:
        """Comes before a start, since even the guest's start can run an image's own code."""
        if not self.asked:
            return
        in_use = await self._engine.find(self._runtime_of, container)
        if in_use not in (None, self.asked):
            raise wrong_runtime(self.asked, repr(in_use))

    def _runtime_of(self, container: str) -> str:
        """It blocks."""
        api = self._engine.api
        if self._engine.is_podman:
            return podman.runtime_of(api, container)
        return api.inspect_container(container)["HostConfig"].get("Runtime") or self._default
