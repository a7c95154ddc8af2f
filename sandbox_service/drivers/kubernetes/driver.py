"""Sandboxes as locked-down pods.

A running sandbox's files are in its pod's volume, and a stopped one's are with the service. If
both exist, a stop or a resumption was cut short, and the service's copy is the one that counts.
"""

import asyncio
import time
from collections.abc import Callable, Set
from contextlib import aclosing, suppress
from ipaddress import ip_network
from weakref import WeakValueDictionary

from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers import runtimes
from sandbox_service.drivers.base import Capabilities, Driver, ImageInfo, R, engine_down, files_lost
from sandbox_service.drivers.kubernetes import failures
from sandbox_service.drivers.kubernetes.api import ApiServer, RefusedError, refusals_as_outages
from sandbox_service.drivers.kubernetes.canary import Canary, UnsafeClusterError
from sandbox_service.drivers.kubernetes.images import Images, ProbedImage
from sandbox_service.drivers.kubernetes.jobs import Jobs
from sandbox_service.drivers.kubernetes.manifests import Manifests, program
from sandbox_service.drivers.kubernetes.paused import PausedFiles
from sandbox_service.drivers.kubernetes.pod import GUEST, KEEPER, SEED, Pod
from sandbox_service.drivers.kubernetes.streams import (
    ExecError,
    ExecTransport,
    output_of,
    stream_output,
)
from sandbox_service.egress.rules import Network
from sandbox_service.instance import Instance
from sandbox_service.settings import SandboxSettings
from sandbox_service.transport import relay
from sandbox_service.transport.channel import Receiver
from workcell._server.logs import log
from workcell.errors import (
    ConfigurationError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    WorkcellError,
)
from workcell.sandbox import v1 as pb

CANARY_SECONDS = 15 * 60
CANARY_RETRY_SECONDS = 30
# Of a pod's processes, these are for the keeper, the relay and the runtime.
SPARE_PROCESSES = 64
END_SECONDS = 15
# A container's end shows in its pod's status within this long.
STATUS_SECONDS = 15
CONNECT_RETRY_SECONDS = 0.25
MEASURE_SECONDS = 120
SAVE_SECONDS = 30 * 60
SAVE_RETRY_SECONDS = 2
NODES_FRESH_SECONDS = 60
_CURE = (
    "On Kubernetes a sandbox has no root, and no image is built. Build an image that has what you "
    "need, push it where the nodes can pull it, and name it as the image."
)


class KubernetesDriver(Driver):
    def __init__(self, instance: Instance, settings: SandboxSettings) -> None:
        """It blocks, and raises ConfigurationError if a setting is missing."""
        if not (settings.sandbox_image and settings.kubernetes_namespace):
            raise ConfigurationError(
                "On Kubernetes, set WORKCELL_KUBERNETES_NAMESPACE to a namespace that is only for "
                "sandboxes, and WORKCELL_SANDBOX_IMAGE to an image that the nodes can pull."
            )
        self._settings = settings
        self._default_image = settings.sandbox_image
        self._tasks = tasks = BackgroundTasks()
        self._api = api = ApiServer(settings.kubernetes_namespace)
        self._jobs = jobs = Jobs(api, instance.id, settings.kubernetes_start_timeout_seconds, tasks)
        self._manifests = manifests = Manifests(instance, settings)
        self._images = Images(api, jobs, manifests, tasks)
        self._canary = Canary(api, jobs, manifests, settings)
        self._paused = PausedFiles(instance.folder / "paused", settings.host_reserve_bytes)
        self._saving: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._refusal: WorkcellError | None = None  # Of every new sandbox.
        self._most_processes = 0
        self._nodes: tuple[float, list[Network]] = (0, [])
        self._is_open = False
        # The scheduler shares out the machines, so the ceilings are the only bounds.
        memory_bytes = settings.max_memory_bytes * settings.max_sandboxes
        enforced = {"memory_bytes", "cpus", "processes"}
        self.capabilities = Capabilities(enforced, settings.max_cpus, memory_bytes, _CURE)

    async def open(self) -> None:
        """Raises if the cluster is unsafe. If that stays unknown, it serves only what exists."""
        await self._api.open()
        try:
            await self._jobs.open()
            await self._check_cluster()
            is_unsafe = isinstance(self._refusal, UnsafeClusterError)
            if self._refusal and (is_unsafe or not await self.list_stored()):
                raise self._refusal
        except BaseException:
            with suppress(WorkcellError):
                await self._jobs.delete_all({*await self.list_stored()})
            await self._tasks.cancel()
            await self._api.close()
            raise
        self._is_open = True
        self._tasks.spawn(self._keep_checking())

    async def close(self, keep: Set[str]) -> None:
        if not self._is_open:
            return
        try:
            await asyncio.gather(*map(self.remove, {*await self.list_stored()} - keep))
            await self._jobs.delete_all(keep)
        finally:
            self._is_open = False
            await self._tasks.cancel()
            await self._api.close()

    async def default_image(self) -> str:
        return self._default_image

    def is_default_image(self, name: str) -> bool:
        return name == self._default_image

    async def resolve_image(self, name: str) -> ImageInfo:
        self._require_safety()  # Here too, since a sandbox from a pool is never started again.
        return (await self._images.by_name(name)).info

    async def has_image(self, image: ImageInfo) -> bool:
        self._require_safety()
        return bool(await self._images.by_content(image))

    async def installer_image(self) -> ImageInfo:
        raise InvalidArgumentError("SANDBOX_REFUSED", _CURE)

    async def home_in(self, image: ImageInfo, spec: pb.SandboxSpec) -> str:
        return (await self._probed(image)).home(spec)

    async def save_image(
        self, sandbox_id: str, key: str, owner: str, base: ImageInfo, folder: str | None
    ) -> None:
        raise InvalidArgumentError("SANDBOX_REFUSED", _CURE)

    async def find_saved_image(self, key: str) -> str | None:
        return None

    async def list_saved_images(self, owner: str) -> list[str]:
        return []

    async def remove_saved_image(self, key: str) -> None:
        """None is ever saved."""

    async def start(
        self,
        sandbox_id: str,
        image: ImageInfo,
        spec: pb.SandboxSpec,
        new_receiver: Callable[[], R],
        layer: str = "",
    ) -> R:
        if layer:
            raise files_lost("The checkpoint")
        await self._launch(sandbox_id, image, spec, is_resumed=False)
        await self.connect(sandbox_id, receiver := new_receiver())
        return receiver

    async def stop(self, sandbox_id: str) -> None:
        with refusals_as_outages():
            async with self._saving.setdefault(sandbox_id, asyncio.Lock()):
                pod = self._jobs.of_sandbox(sandbox_id)
                if pod and pod.runs(KEEPER) and sandbox_id not in self._paused.sizes:
                    try:
                        await self._save(pod)
                    except UnavailableError:
                        if not pod.is_overdue:  # Otherwise the files have gone with their node.
                            raise
            if pod:
                await self._jobs.delete(pod.job)

    async def resume(
        self, sandbox_id: str, image: ImageInfo, spec: pb.SandboxSpec, new_receiver: Callable[[], R]
    ) -> R:
        await self.stop(sandbox_id)
        if sandbox_id not in self._paused.sizes:
            raise files_lost("The sandbox")
        await self._launch(sandbox_id, image, spec, is_resumed=True)
        await self._paused.remove(sandbox_id)
        await self.connect(sandbox_id, receiver := new_receiver())
        return receiver

    async def can_save_layer(self, spec: pb.SandboxSpec) -> bool:
        return False

    async def save_layer(self, sandbox_id: str, layer: str, most_bytes: int) -> int:
        raise AssertionError("No layer is asked of a driver that can't save one.")

    async def remove_layer(self, layer: str) -> bool:
        return True

    async def connect(self, sandbox_id: str, receiver: Receiver) -> None:
        """Only its status tells a pod that has ended from one whose node is out of reach."""
        deadline = time.monotonic() + STATUS_SECONDS
        while (pod := self._jobs.of_sandbox(sandbox_id)) and pod.runs(KEEPER):
            with refusals_as_outages():
                socket = await self._api.exec(pod.name, KEEPER, relay.RELAY_COMMAND, has_input=True)
            if socket:
                transport = ExecTransport(socket, receiver)
                transport.write(relay.greeting(pod.key))
                receiver.connection_made(transport)
                self._tasks.spawn(transport.run())
                return
            if time.monotonic() > deadline:
                log.warning("node_not_answering", sandbox_id=sandbox_id, node=pod.node)
                raise engine_down()
            await asyncio.sleep(CONNECT_RETRY_SECONDS)
        receiver.connection_lost(None)

    async def list_running(self) -> list[str]:
        return [pod.sandbox_id for pod in self._jobs.pods if pod.sandbox_id and _is_live(pod)]

    async def list_stored(self) -> list[str]:
        return [*{*self._paused.sizes, *(pod.sandbox_id for pod in self._jobs.pods)} - {""}]

    async def is_running(self, sandbox_id: str) -> bool:
        return bool((pod := self._jobs.of_sandbox(sandbox_id)) and _is_live(pod))

    async def was_killed(self, sandbox_id: str) -> bool:
        """A deletion can't be told from a node's drain, after which the files are wanted."""
        return False

    async def ran_out_of_memory(self, sandbox_id: str) -> bool:
        """Under cgroup v2, a node kills the whole container when one process runs out."""
        pod = self._jobs.of_sandbox(sandbox_id)
        ended = pod.state(GUEST, "terminated") if pod and pod.runs(KEEPER) else {}
        # The reason stays after any earlier kill of one command.
        return bool(ended.get("reason") == "OOMKilled" and ended["exitCode"])

    async def host_networks(self) -> list[Network]:
        if time.monotonic() >= self._nodes[0]:
            self._nodes = (time.monotonic() + NODES_FRESH_SECONDS, await self._node_addresses())
        return self._nodes[1]

    async def measure_disk(self, sandbox_id: str) -> int | None:
        with suppress(WorkcellError, ExecError, ValueError):
            if pod := self._jobs.of_sandbox(sandbox_id):
                argv = program("files", "measure")
                return int(await output_of(self._api, pod.name, KEEPER, argv, MEASURE_SECONDS))
        return None

    async def measure_stopped(self, sandbox_id: str) -> int | None:
        return self._paused.sizes.get(sandbox_id)

    async def remove(self, sandbox_id: str) -> None:
        if pod := self._jobs.of_sandbox(sandbox_id):
            if pod.runs(KEEPER):  # It is quicker than the node, which kills them in any case.
                with suppress(ExecError, UnavailableError, RefusedError):
                    argv = program("keeper", "end")
                    await output_of(self._api, pod.name, KEEPER, argv, END_SECONDS)
            with refusals_as_outages():
                await self._jobs.delete(pod.job)
        async with self._saving.setdefault(sandbox_id, asyncio.Lock()):
            await self._paused.remove(sandbox_id)

    async def _launch(
        self, sandbox_id: str, image: ImageInfo, spec: pb.SandboxSpec, *, is_resumed: bool
    ) -> None:
        self.capabilities.check(spec)
        self._require_safety()
        is_gvisor = runtimes.names_gvisor(self._settings.runtime)
        if runtimes.host_limits(spec.limits, is_gvisor).processes > self._most_processes:
            raise InvalidArgumentError(
                "SANDBOX_REFUSED",
                f"limits.processes needs more than the {self._most_processes} that a pod can have "
                "here. Ask for fewer, or have the operator raise the kubelet's podPidsLimit.",
            )
        probed = await self._probed(image)
        plan = probed.plan(spec, is_resumed=is_resumed)
        manifest = self._manifests.sandbox(sandbox_id, image, probed.reference, spec.limits, plan)
        await self._api.create("configmaps", self._manifests.sources)
        async with self._jobs.starting(manifest) as job:
            if is_resumed:
                await self._restore(await self._jobs.wait(job, lambda pod: pod.runs(SEED)))
            pod = await self._jobs.wait(job, _is_live)
            if (asked := self._settings.runtime) and pod.runtime_class != asked:
                raise runtimes.wrong_runtime(asked, pod.runtime_class or "the cluster's default")
            # A digest fixes the content, which another node may list under another of its names.
            if "@" not in probed.reference and pod.image_id(GUEST) != image.id:
                self._images.forget(probed)
                raise failures.failed(f"its node has other content under the name {image.name}")

    async def _probed(self, image: ImageInfo) -> ProbedImage:
        if found := await self._images.by_content(image):
            return found
        raise failures.unknown_image(image.name, "the name has come to mean other content")

    async def _save(self, pod: Pod) -> None:
        """After a failure the files are still in the pod, and the caller tries again."""
        archive = stream_output(self._api, pod.name, KEEPER, program("files", "save"))
        try:
            async with asyncio.timeout(SAVE_SECONDS), aclosing(archive):
                await self._paused.save(pod.sandbox_id, archive)
        except (ExecError, OSError) as error:
            log.warning("files_not_saved", sandbox_id=pod.sandbox_id, cause=str(error))
            await asyncio.sleep(SAVE_RETRY_SECONDS)
            raise engine_down() from None

    async def _restore(self, pod: Pod) -> None:
        argv, source = program("files", "restore"), self._paused.read(pod.sandbox_id)
        seconds = self._settings.kubernetes_start_timeout_seconds
        try:
            await output_of(self._api, pod.name, SEED, argv, seconds, source)
        except FileNotFoundError:
            raise files_lost("The sandbox") from None
        except ExecError as error:
            # Its container exits once the files are there, which may cut off the exit status.
            log.info("restore_cut_off", sandbox_id=pod.sandbox_id, cause=str(error))
            try:
                async with asyncio.timeout(END_SECONDS):
                    await self._jobs.wait(pod.job, lambda pod: not pod.runs(SEED))
            except TimeoutError:
                raise failures.failed("its files could not be copied in") from None

    def _require_safety(self) -> None:
        if self._refusal:
            raise FailedPreconditionError(self._refusal.reason, self._refusal.message)

    async def _check_cluster(self) -> None:
        """A check that can't be run leaves the last one's verdict."""
        try:
            self._most_processes = await self._canary.run() - SPARE_PROCESSES
            self._refusal = None
        except WorkcellError as error:
            log.error("canary_failed", reason=error.reason, cause=error.message)
            if isinstance(error, UnsafeClusterError) or not self._most_processes:
                self._refusal = error

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(CANARY_RETRY_SECONDS if self._refusal else CANARY_SECONDS)
            await self._check_cluster()

    async def _node_addresses(self) -> list[Network]:
        try:
            nodes = (await self._api.get("/api/v1/nodes", resourceVersion="0"))["items"]
        except RefusedError as error:
            raise FailedPreconditionError(
                "HOST_UNREACHABLE",
                f"The nodes' addresses can't be read, so no public one is reached. {error.message} "
                "List them in WORKCELL_EGRESS_OWN_ADDRESSES, and set "
                "WORKCELL_EGRESS_ASK_ENGINE=false.",
            ) from None
        listed = (each for node in nodes for each in node["status"].get("addresses", []))
        return [ip_network(each["address"]) for each in listed if each["type"].endswith("IP")]


def _is_live(pod: Pod) -> bool:
    return pod.runs(GUEST) and pod.runs(KEEPER) and not pod.is_ending
