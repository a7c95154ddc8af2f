"""Sandboxes as locked-down Docker containers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Set
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from docker.errors import APIError, NotFound
from docker.types import Mount

from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import (
    FEATURES,
    Capabilities,
    Driver,
    ImageInfo,
    R,
    engine_down,
    files_lost,
    shared_memory_bytes,
    writable_folders,
)
from sandbox_service.drivers.docker.caches import Caches
from sandbox_service.drivers.docker.connections import KEY_LABEL, Connections
from sandbox_service.drivers.docker.engine import (
    INSTANCE_LABEL,
    LOCK_LABEL,
    SANDBOX_LABEL,
    Engine,
    explain,
)
from sandbox_service.drivers.docker.host import Host
from sandbox_service.drivers.docker.images import Images
from sandbox_service.drivers.docker.inspection import Inspector
from sandbox_service.drivers.docker.layers import Layers
from sandbox_service.drivers.docker.overlays import LAYER_MOUNT
from sandbox_service.drivers.docker.runtime import Runtime
from sandbox_service.drivers.docker.saved_images import SavedImages, saved_name
from sandbox_service.drivers.docker.toolbox import Toolbox
from sandbox_service.drivers.docker.volumes import Volumes
from sandbox_service.drivers.runtimes import host_limits
from sandbox_service.egress.rules import Network
from sandbox_service.guest import layout
from sandbox_service.instance import Instance, is_abandoned
from sandbox_service.settings import SandboxSettings
from sandbox_service.transport import relay
from sandbox_service.transport.channel import Receiver
from workcell._server.workdir import workdir_of
from workcell.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    WorkcellError,
)
from workcell.sandbox import v1 as pb

NAME_PREFIX = "workcell-"
REMOVAL_SECONDS = 60
REMOVAL_POLL_SECONDS = 0.02
# How long closing waits for the containers of dead instances to be removed.
SWEEP_WAIT_SECONDS = 10
_HOSTNAME = "sandbox"
# What dpkg, `su` and `chown` need, and KILL for the guest to end other users' processes. Without
# SYS_PTRACE and SYS_RESOURCE, root can't reach into the guest or lift its own limits.
_ROOT_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "SETGID", "SETUID", "KILL"]

# Gives the mounts for a sandbox's writable folders.
_Mounts = Callable[[Set[str]], Awaitable[list[Mount]]]


def kernel_parameters(engine: dict[str, Any]) -> dict[str, str]:
    """Frees System V memory with its last user. Before Linux 6.9 only the host's root may ask."""
    return {} if _has_user_namespace(engine) else {"kernel.shm_rmid_forced": "1"}


def can_skip_networking(engine: dict[str, Any], runtime: str | None) -> bool:
    """Before version 28 the engine runs a copy of itself to set up even the network `none`.

    That is a third of a start. Without it, runc still makes the namespace and its loopback, but
    /etc/hosts must be mounted from the engine's own disk.
    """
    major = engine["ServerVersion"].partition(".")[0]
    return (
        major in map(str, range(20, 28))
        and (runtime or engine["DefaultRuntime"]) == "runc"
        and engine["OperatingSystem"] != "Docker Desktop"
        and not _has_user_namespace(engine)
    )


def _refusal(image: ImageInfo, error: APIError) -> WorkcellError:
    kind = InvalidArgumentError if error.status_code == 400 else FailedPreconditionError
    return kind(
        "SANDBOX_REFUSED", f"Docker can't start a sandbox from {image.name}: {explain(error)}."
    )


def _has_user_namespace(engine: dict[str, Any]) -> bool:
    return bool({"name=rootless", "name=userns"} & {*(engine.get("SecurityOptions") or [])})


class DockerDriver(Driver):
    def __init__(self, instance: Instance, settings: SandboxSettings) -> None:
        """It blocks, and raises ConfigurationError if the engine is missing or unfit."""
        self._engine = engine = Engine(instance)
        self._runtime = Runtime(engine, settings.runtime)
        self._connections = Connections(engine, is_gvisor=self._runtime.is_gvisor)
        self._images = Images(engine, settings)
        self._volumes = Volumes(engine)
        self._saved = SavedImages(engine)
        self._caches = Caches(engine, self._saved, settings.data_dir)
        self._toolbox = Toolbox(engine, self._images, settings.toolbox_image)
        self._inspector = Inspector(engine, self._toolbox)
        self._layers = Layers(engine, self._volumes, self._inspector, settings)
        self._tasks = BackgroundTasks()
        self._can_skip_networking = can_skip_networking(engine.info, settings.runtime)
        self._host = Host(engine, self._toolbox)
        self.capabilities = Capabilities(FEATURES, engine.info["NCPU"], engine.info["MemTotal"])

    async def open(self) -> None:
        _, leftovers = await self._list_own()
        self._sweep = self._tasks.spawn(self._remove_abandoned())
        self._tasks.spawn(self._remove_all(leftovers))
        self._tasks.spawn(self._volumes.keep_sweeping())
        self._tasks.spawn(self._caches.keep_sweeping())

    async def close(self, keep: Set[str]) -> None:
        await asyncio.wait([self._sweep], timeout=SWEEP_WAIT_SECONDS)
        await self._tasks.cancel()
        await self._engine.finish_calls()
        running, others = await self._list_own()
        await self._remove_all(others)
        await asyncio.gather(*map(self.remove, {*running, *await self.list_stored()} - keep))
        await self._volumes.sweep()

    async def default_image(self) -> str:
        return await self._images.default_name()

    def is_default_image(self, name: str) -> bool:
        return self._images.is_default(name)

    async def resolve_image(self, name: str) -> ImageInfo:
        return await self._images.find(name)

    async def has_image(self, image: ImageInfo) -> bool:
        return bool(await self._engine.find(self._engine.api.inspect_image, image.id))

    async def installer_image(self) -> ImageInfo:
        return await self._images.own()

    async def home_in(self, image: ImageInfo, spec: pb.SandboxSpec) -> str:
        return (await self._images.derived(image, spec)).home

    async def save_image(
        self, sandbox_id: str, key: str, owner: str, base: ImageInfo, folder: str | None
    ) -> None:
        await self._saved.save(NAME_PREFIX + sandbox_id, key, owner, base, folder)

    async def find_saved_image(self, key: str) -> str | None:
        if found := await self._saved.find(key):
            await self._caches.note_use(saved_name(key))
        return found

    async def list_saved_images(self, owner: str) -> list[str]:
        return await self._saved.owned_by(owner)

    async def remove_saved_image(self, key: str) -> None:
        with suppress(APIError):
            await self._engine.call(self._saved.remove, key)

    async def start(
        self,
        sandbox_id: str,
        image: ImageInfo,
        spec: pb.SandboxSpec,
        new_receiver: Callable[[], R],
        layer: str = "",
    ) -> R:
        async def mounts(folders: Set[str]) -> list[Mount]:
            if layer:
                return await self._layers.new_mounts(sandbox_id, layer, folders)
            return self._volumes.new_mounts(sandbox_id, folders)

        return await self._launch(sandbox_id, image, spec, new_receiver, mounts, self.remove)

    async def stop(self, sandbox_id: str) -> None:
        """A writable root is part of its container, which therefore stays."""
        api, name = self._engine.api, NAME_PREFIX + sandbox_id
        try:
            found = await self._engine.find(api.inspect_container, name)
            if found and not found["HostConfig"]["ReadonlyRootfs"]:
                await self._engine.call(api.stop, name, timeout=0)
            elif found:
                await self._remove(name)
        except APIError:
            raise engine_down() from None
        # Another mount namespace may hold on to one, which would keep the next from mounting.
        await self._volumes.remove(sandbox_id, only_overlays=True)

    async def resume(
        self, sandbox_id: str, image: ImageInfo, spec: pb.SandboxSpec, new_receiver: Callable[[], R]
    ) -> R:
        own = await self._volumes.mounts_of(sandbox_id)
        kept = {mount["Target"] for mount in own}
        if not kept >= {workdir_of(spec), *layout.WRITABLE}:
            raise files_lost("The sandbox")
        if spec.writable_root:
            try:
                return await self._run(NAME_PREFIX + sandbox_id, new_receiver())
            except NotFound:
                raise files_lost("The sandbox") from None
            except APIError as error:
                raise _refusal(image, error) from None

        async def mounts(folders: Set[str]) -> list[Mount]:
            return own + self._volumes.new_mounts(sandbox_id, folders - kept)

        return await self._launch(sandbox_id, image, spec, new_receiver, mounts, self.stop)

    async def can_save_layer(self, spec: pb.SandboxSpec) -> bool:
        return not spec.writable_root and await self._layers.are_possible()

    async def save_layer(self, sandbox_id: str, layer: str, most_bytes: int) -> int:
        return await self._layers.save(sandbox_id, layer, most_bytes)

    async def remove_layer(self, layer: str) -> bool:
        return await self._layers.remove(layer)

    async def connect(self, sandbox_id: str, receiver: Receiver) -> None:
        await self._runtime.check(NAME_PREFIX + sandbox_id)  # The setting may be newer than it.
        await self._connections.connect(NAME_PREFIX + sandbox_id, receiver)

    async def list_running(self) -> list[str]:
        return (await self._list_own())[0]

    async def list_stored(self) -> list[str]:
        return list(await self._volumes.list_sandboxes())

    async def is_running(self, sandbox_id: str) -> bool:
        inspect = self._engine.api.inspect_container
        try:
            found = await self._engine.find(inspect, NAME_PREFIX + sandbox_id)
        except APIError:
            raise engine_down() from None
        return bool(found and found["State"]["Running"])

    async def was_killed(self, sandbox_id: str) -> bool:
        """An engine kills too, as it shuts down or starts after a crash, but then logs a stop."""
        events = await self._events_of_run(sandbox_id, ["kill", "stop"])
        return bool(events) and events[-1]["Action"] == "kill"

    async def ran_out_of_memory(self, sandbox_id: str) -> bool:
        """The engine logs `oom` for a single process too, after which the guest may just expire."""
        events = await self._events_of_run(sandbox_id, ["oom", "kill", "die"])
        codes = {each["Actor"]["Attributes"].get("exitCode") for each in events}
        return {each["Action"] for each in events} == {"oom", "die"} and "0" not in codes

    async def host_networks(self) -> list[Network]:
        return await self._host.networks()

    async def measure_disk(self, sandbox_id: str) -> int | None:
        with suppress(UnavailableError):
            mounts = await self._volumes.mounts_of(sandbox_id)
            if mounts and (measured := await self._measure(sandbox_id, mounts)):
                return measured[0]
        return None

    async def measure_stopped(self, sandbox_id: str) -> int | None:
        if not (mounts := await self._volumes.mounts_of(sandbox_id)):
            return None
        size, has_expired = await self._measure(sandbox_id, mounts) or (0, False)
        return None if has_expired else size

    async def remove(self, sandbox_id: str) -> None:
        await self._remove(NAME_PREFIX + sandbox_id)
        await self._volumes.remove(sandbox_id)

    async def _events_of_run(self, sandbox_id: str, actions: list[str]) -> list[dict[str, Any]]:
        """Those since its last start."""
        ask = partial(self._engine.recent_events, NAME_PREFIX + sandbox_id, ["start", *actions])
        try:
            events = await self._engine.call(ask)
        except APIError:  # A proxy in front of the engine may not allow it.
            return []
        return [*takewhile(lambda each: each["Action"] != "start", reversed(events))][::-1]

    async def _measure(self, sandbox_id: str, mounts: list[Mount]) -> tuple[int, bool] | None:
        try:
            return await self._inspector.measure(NAME_PREFIX + sandbox_id, mounts)
        finally:
            self._volumes.sweep_soon()  # The sandbox may have ended while its volumes were there.

    async def _list_own(self) -> tuple[list[str], list[str]]:
        """This instance's running sandboxes, and its containers that hold nothing to keep."""
        running, others, instance_id = [], [], self._engine.labels[INSTANCE_LABEL]
        for container in await self._list(f"{INSTANCE_LABEL}={instance_id}"):
            name = "".join(container["Names"][:1]).removeprefix("/")
            if name.startswith(NAME_PREFIX) and container["State"] in ("running", "paused"):
                running.append(name.removeprefix(NAME_PREFIX))
            elif not container["Labels"].get(SANDBOX_LABEL) or container["State"] == "created":
                others.append(container["Id"])
        return running, others

    async def _remove_all(self, containers: Iterable[str]) -> None:
        await asyncio.gather(*map(self._remove, containers))

    async def _remove_abandoned(self) -> None:
        locks = {each["Id"]: each["Labels"][LOCK_LABEL] for each in await self._list(LOCK_LABEL)}
        dead = [name for name in locks if await asyncio.to_thread(is_abandoned, locks[name])]
        await self._remove_all(dead)

    async def _launch(
        self,
        sandbox_id: str,
        image: ImageInfo,
        spec: pb.SandboxSpec,
        new_receiver: Callable[[], R],
        mounts_for: _Mounts,
        undo: Callable[[str], Awaitable[None]],
    ) -> R:
        self.capabilities.check(spec)
        create = partial(self._create, sandbox_id, image, spec, mounts_for)
        try:
            return await self._run(await create(verify=False), new_receiver())
        except APIError:  # The toolbox or the derived image may have been pruned, or not be ready.
            await undo(sandbox_id)
        try:
            return await self._run(await create(verify=True), new_receiver())
        except APIError as error:
            raise _refusal(image, error) from None

    async def _create(
        self,
        sandbox_id: str,
        image: ImageInfo,
        spec: pb.SandboxSpec,
        mounts_for: _Mounts,
        *,
        verify: bool,
    ) -> str:
        name = NAME_PREFIX + sandbox_id
        toolbox = await self._toolbox.volume(verify=verify)
        derived = await self._images.derived(image, spec, verify=verify)
        await self._caches.note_use(toolbox.name, derived.name)
        writable = writable_folders(image, spec, derived.home)
        mounts = [toolbox.mount(), *await mounts_for(writable)]
        if spec.run_as_root:  # Nothing can be hidden from it.
            mounts = [each for each in mounts if each["Target"] != LAYER_MOUNT]
        if skips_networking := self._can_skip_networking and not spec.writable_root:
            mounts.append(Mount("/etc/hosts", toolbox.hosts_file, "bind", read_only=True))
        # Commands get the image's values back.
        no_loader_options = {variable: "" for variable in image.env if variable.startswith("LD_")}
        key = self._connections.new_key()
        guest = relay.guest_command(key)
        await self._engine.call(
            self._engine.create_container,
            derived.name,
            name=name,
            hostname=_HOSTNAME,
            network_disabled=skips_networking,
            entrypoint=guest[:1],
            command=guest[1:],
            user=derived.user,
            working_dir="/",
            environment=no_loader_options | {layout.WORKDIR_VARIABLE: workdir_of(spec)},
            healthcheck={"test": ["NONE"]},
            stop_signal="SIGKILL",
            stdin_open=True,
            detach=True,  # Else the first hang-up closes the guest's input.
            labels=self._engine.labels | {SANDBOX_LABEL: sandbox_id, KEY_LABEL: key or ""},
            host_config=self._confinement(spec, mounts),
        )
        return name

    async def _run(self, name: str, receiver: R) -> R:
        await self._runtime.check(name)
        await self._connections.start(name, receiver)
        return receiver

    def _confinement(self, spec: pb.SandboxSpec, mounts: list[Mount]) -> Any:
        limits, on_host = spec.limits, host_limits(spec.limits, self._runtime.is_gvisor)
        for_root = _ROOT_CAPABILITIES + self._connections.root_capabilities
        return self._engine.api.create_host_config(
            runtime=self._runtime.asked,
            network_mode="none",
            extra_hosts={_HOSTNAME: "127.0.0.1"},
            ipc_mode="private",
            cgroupns="private",  # So that the guest finds its own counters under cgroup v2.
            cap_drop=["ALL"],
            cap_add=for_root if spec.run_as_root else None,
            security_opt=["no-new-privileges"],
            read_only=not spec.writable_root,
            mounts=mounts,
            mem_limit=on_host.memory_bytes,
            memswap_limit=on_host.memory_bytes,
            shm_size=shared_memory_bytes(limits.memory_bytes),
            sysctls=kernel_parameters(self._engine.info),
            nano_cpus=int(limits.cpus * 1e9),
            pids_limit=on_host.processes,
            log_config={"type": "none"},  # Else the engine writes every frame to its disk.
            auto_remove=not spec.writable_root,
        ) | {"Init": False}  # The guest must be PID 1, whatever the engine's default.

    async def _list(self, label: str) -> list[dict[str, Any]]:
        containers = self._engine.api.containers
        return list(await self._engine.call(containers, all=True, filters={"label": label}))

    async def _remove(self, container: str) -> None:
        """The engine refuses while it is itself removing a container whose guest has exited."""
        remove = self._engine.api.remove_container
        with suppress(TimeoutError):
            async with asyncio.timeout(REMOVAL_SECONDS):
                while True:
                    try:
                        with suppress(NotFound):
                            await self._engine.call(remove, container, v=True, force=True)
                    except APIError:
                        await asyncio.sleep(REMOVAL_POLL_SECONDS)
                    else:
                        self._volumes.sweep_soon()
                        return
        raise UnavailableError("REMOVAL_FAILED", "Docker has not removed the sandbox. Try again.")
