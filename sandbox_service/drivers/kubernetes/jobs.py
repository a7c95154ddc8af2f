"""An instance's Jobs, each with one pod: started, watched and deleted.

A bare pod would stay listed after it had ended. A Job has the cluster remove it, with no service.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Set
from contextlib import asynccontextmanager, suppress

from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import RETRY_SECONDS, engine_down
from sandbox_service.drivers.kubernetes import failures
from sandbox_service.drivers.kubernetes.api import CALL_SECONDS, ApiServer, Json
from sandbox_service.drivers.kubernetes.pod import INSTANCE_LABEL, SANDBOX_LABEL, Pod
from workcell._server.logs import log
from workcell.errors import WorkcellError

# Some causes of a delay show only in events, which are looked at this often.
EVENT_POLL_SECONDS = 3


class Jobs:
    def __init__(
        self, api: ApiServer, instance_id: str, start_seconds: float, tasks: BackgroundTasks
    ) -> None:
        self._api = api
        self._selector = f"{INSTANCE_LABEL}={instance_id}"
        self._start_seconds = start_seconds
        self._tasks = tasks
        self._pods: dict[str, Pod] = {}  # By their Jobs' names.
        self._is_current = False
        self._changed = asyncio.Event()

    async def open(self) -> None:
        self._tasks.spawn(self._keep_watching(await self._list()))

    @property
    def pods(self) -> list[Pod]:
        if not self._is_current:
            raise engine_down()
        return [*self._pods.values()]

    def of_sandbox(self, sandbox_id: str) -> Pod | None:
        return next((pod for pod in self.pods if pod.sandbox_id == sandbox_id), None)

    @asynccontextmanager
    async def starting(self, manifest: Json) -> AsyncIterator[str]:
        """Gives the Job's name. It outlives the block, and loses its deadline, only on success."""
        name = manifest["metadata"]["name"]
        try:
            await self._api.create("jobs", manifest)
            yield name
            await self._api.patch(f"jobs/{name}", {"spec": {"activeDeadlineSeconds": None}})
        except BaseException:
            await asyncio.wait([self._tasks.spawn(self.delete(name))])
            raise

    @asynccontextmanager
    async def temporary(self, manifest: Json) -> AsyncIterator[str]:
        name = manifest["metadata"]["name"]
        try:
            await self._api.create("jobs", manifest)
            yield name
        finally:
            self._tasks.spawn(self.delete(name))

    async def wait(self, job: str, is_ready: Callable[[Pod], bool]) -> Pod:
        """Raises the cause as soon as it is clear that the pod won't get there."""
        clock = asyncio.get_running_loop().time
        deadline, last, warning = clock() + self._start_seconds, None, ""
        while clock() < deadline:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(EVENT_POLL_SECONDS, deadline - clock())):
                    while True:
                        pod = self._pods.get(job)
                        if pod and is_ready(pod):
                            return pod
                        if last := pod or last:
                            failures.check(last, has_gone=not pod)
                        await self._changed.wait()
            if event := await self._last_warning(last.name if last else job):
                failures.check_event(event)
                warning = event.get("message", "")
        raise failures.too_slow(last, warning, self._start_seconds)

    async def delete(self, job: str) -> None:
        """It doesn't wait for the node, so end what runs there first."""
        await self._api.delete(f"jobs/{job}", propagationPolicy="Background")
        if pod := self._pods.get(job):
            await self._api.delete(f"pods/{pod.name}", gracePeriodSeconds=0)
        try:
            async with asyncio.timeout(CALL_SECONDS):
                while pod and job in self._pods:
                    await self._changed.wait()
        except TimeoutError:
            raise engine_down() from None

    async def delete_all(self, keep: Set[str]) -> None:
        """But for those of these sandboxes."""
        jobs = (await self._api.get("jobs", labelSelector=self._selector))["items"]
        found = (job["metadata"] for job in jobs)
        names = [each["name"] for each in found if each["labels"].get(SANDBOX_LABEL) not in keep]
        await asyncio.gather(*map(self.delete, names))

    async def _last_warning(self, name: str) -> Json | None:
        selector = f"involvedObject.name={name},type=Warning"
        events = (await self._api.get("events", fieldSelector=selector))["items"]
        return max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)

    async def _list(self) -> str:
        """Gives the version from which to watch."""
        found = await self._api.get("pods", labelSelector=self._selector)
        self._pods = {pod.job: pod for pod in map(Pod, found["items"]) if not pod.is_removed}
        self._is_current = True
        self._announce()
        return str(found["metadata"]["resourceVersion"])

    async def _keep_watching(self, version: str) -> None:
        while True:
            try:
                version = version or await self._list()
                query = {"labelSelector": self._selector, "resourceVersion": version}
                async for event in self._api.watch("pods", **query):
                    pod = Pod(event["object"])
                    if event["type"] == "DELETED" or pod.is_removed:
                        self._pods.pop(pod.job, None)
                    else:
                        self._pods[pod.job] = pod
                    self._announce()
            except WorkcellError as error:
                log.warning("pods_not_watched", cause=error.message)
                self._is_current = False
                await asyncio.sleep(RETRY_SECONDS)
            version = ""

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
