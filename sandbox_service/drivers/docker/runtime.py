"""The runtime that the operator asked for, and whether the engine really uses it."""

from pathlib import PurePosixPath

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
        if found := await self._engine.find(self._engine.api.inspect_container, container):
            given = found["HostConfig"].get("Runtime")
            in_use = self._default if given in (None, "", "oci") else given
            if in_use != self.asked:
                raise wrong_runtime(self.asked, repr(in_use))
