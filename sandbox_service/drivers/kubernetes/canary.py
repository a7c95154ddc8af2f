"""Proves what a pod's spec can't demand: that it has no network, and a limit on its processes.

Three pods listen. One is confined as a sandbox is. The other two are open, and must reach each
other, or a failure to reach them would prove nothing.
"""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from sandbox_service.drivers.kubernetes.api import ApiServer
from sandbox_service.drivers.kubernetes.canary_program import PORT
from sandbox_service.drivers.kubernetes.failures import failed
from sandbox_service.drivers.kubernetes.jobs import Jobs
from sandbox_service.drivers.kubernetes.manifests import CANARY, Manifests
from sandbox_service.drivers.kubernetes.pod import ROLE_LABEL, Pod
from sandbox_service.drivers.kubernetes.streams import ExecError, output_of
from sandbox_service.settings import MIB, SandboxSettings
from workcell.errors import FailedPreconditionError

RUN_SECONDS = 120
LISTEN_ATTEMPTS = 10
LISTEN_RETRY_SECONDS = 0.5
# A pod's limit may be this many times the most that a sandbox may ask for.
MAX_LIMIT_RATIO = 2
MEMORY_BYTES, THREAD_BYTES = 128 * MIB, 64 << 10
_PROGRAM = Path(__file__).with_name("canary_program.py").read_text()
_LOOPBACK = "127.0.0.1"


class UnsafeClusterError(FailedPreconditionError):
    def __init__(self, message: str) -> None:
        super().__init__("CLUSTER_UNSAFE", message)


class Canary:
    def __init__(
        self, api: ApiServer, jobs: Jobs, manifests: Manifests, settings: SandboxSettings
    ) -> None:
        self._api = api
        self._jobs = jobs
        self._manifests = manifests
        self._most_threads = MAX_LIMIT_RATIO * settings.max_processes

    async def run(self) -> int:
        """Gives the number of processes that a pod can have, or raises UnsafeClusterError."""
        try:
            async with AsyncExitStack() as stack:
                start = partial(self._start, stack)
                confined_job, control_job = await start(is_confined=True), await start()
                confined = await self._listening(confined_job)
                # The limit is its node's. A runtime with a kernel of its own would hide that.
                target = await self._listening(await start(node=confined.node))
                await self._check_network(confined, target, await self._listening(control_job))
                return await self._find_process_limit(target)
        except ExecError as error:
            raise failed(f"the canary could not run ({error})") from None

    async def _start(
        self, stack: AsyncExitStack, *, is_confined: bool = False, node: str = ""
    ) -> str:
        memory = MEMORY_BYTES + self._most_threads * THREAD_BYTES
        manifest = self._manifests.canary(_PROGRAM, memory, node, is_confined=is_confined)
        return await stack.enter_async_context(self._jobs.temporary(manifest))

    async def _listening(self, job: str) -> Pod:
        pod = await self._jobs.wait(job, lambda pod: pod.runs(CANARY) and bool(pod.addresses))
        for _ in range(LISTEN_ATTEMPTS):
            if await self._reached(pod, [_LOOPBACK]):
                return pod
            await asyncio.sleep(LISTEN_RETRY_SECONDS)
        raise ExecError("it does not listen")

    async def _check_network(self, confined: Pod, target: Pod, control: Pod) -> None:
        # A network plugin may take a moment to let a new pod in.
        for _ in range(LISTEN_ATTEMPTS):
            if is_open := await self._reached(control, target.addresses) == {*target.addresses}:
                break
        leaks = await asyncio.gather(
            self._reached(confined, target.addresses), self._reached(control, confined.addresses)
        )
        if any(leaks):
            way = "reach another pod" if leaks[0] else "be reached from another pod"
            raise UnsafeClusterError(
                f"A sandbox on this cluster can {way}, so none is started. Add a NetworkPolicy "
                f"that denies all traffic to and from pods labelled {ROLE_LABEL}=sandbox. If the "
                "cluster ignores policies, set WORKCELL_KUBERNETES_NETWORK=cut."
            )
        if not is_open:
            raise UnsafeClusterError(
                "Nothing proves that a sandbox has no network, since the canaries can't reach "
                f"each other either. Let pods labelled {ROLE_LABEL}={CANARY} connect to each "
                f"other, and accept TCP port {PORT} from the whole namespace."
            )

    async def _reached(self, pod: Pod, addresses: list[str]) -> set[str]:
        argv = _command("reach", *addresses)
        return {*(await output_of(self._api, pod.name, CANARY, argv, RUN_SECONDS)).decode().split()}

    async def _find_process_limit(self, pod: Pod) -> int:
        argv = _command("threads", str(self._most_threads))
        count = int(await output_of(self._api, pod.name, CANARY, argv, RUN_SECONDS))
        if count >= self._most_threads:
            raise UnsafeClusterError(
                f"A sandbox on this cluster can start {count} processes and more, so none is "
                "started. On the nodes that run sandboxes, set the kubelet's podPidsLimit a little "
                "above WORKCELL_MAX_PROCESSES, and below twice that."
            )
        return count


def _command(*arguments: str) -> list[str]:
    return ["python3", "-I", "-S", "-c", _PROGRAM, *arguments]
