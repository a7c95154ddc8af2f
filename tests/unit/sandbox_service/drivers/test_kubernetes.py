"""The Kubernetes driver, in states that a test's one-node cluster can't be brought into."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest
from aiohttp import WSMessage, WSMsgType

from sandbox_service.drivers.kubernetes import driver as kubernetes
from sandbox_service.drivers.kubernetes.api import RefusedError
from sandbox_service.drivers.kubernetes.manifests import IMAGE_USER
from sandbox_service.drivers.kubernetes.pod import GUEST
from sandbox_service.instance import Instance
from sandbox_service.lifecycle.specs import complete
from sandbox_service.settings import SandboxSettings
from sandbox_service.transport.channel import Receiver
from workcell.errors import FailedPreconditionError, UnavailableError
from workcell.sandbox import v1 as pb

BOX = "box"
DIGEST = "sha256:" + "a" * 64
FILES = b"the sandbox's files"
FACTS = {
    "env": {},
    "workdir": "",
    "volumes": [],
    "user": "0",
    "account": None,
    "home": "",
    "home_bytes": 0,
}


class Exec:
    """The WebSocket of a program that prints this, and succeeds."""

    def __init__(self, output):
        self._messages = (b"\1" + output, b'\3{"status": "Success"}')
        self.send_bytes, self.close = AsyncMock(), AsyncMock()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def __aiter__(self):
        for data in self._messages:
            yield WSMessage(WSMsgType.BINARY, data, None)


class Cluster:
    """Stands in for `ApiServer`. Each Job's pod has the Job's name, and runs at once."""

    def __init__(self):
        self.pods, self._events = {}, asyncio.Queue()
        self.image_id = f"registry.example.com/app@{DIGEST}"  # As the next pod's node lists it.
        self.is_node_up, self.refused = True, set()
        self.open = self.close = self.patch = AsyncMock()

    async def get(self, resource, **_):
        return {"items": [], "metadata": {"resourceVersion": "1"}}

    async def watch(self, resource, **_):
        while True:
            yield await self._events.get()
            self._events.task_done()

    async def create(self, resource, manifest):
        if resource == "jobs":
            pod, name = manifest["spec"]["template"], manifest["metadata"]["name"]
            running = {"imageID": self.image_id, "state": {"running": {"startedAt": "now"}}}
            statuses = [running | {"name": each["name"]} for each in pod["spec"]["containers"]]
            pod["metadata"]["name"], pod["spec"]["nodeName"] = name, "node"
            self.pods[name] = pod | {"status": {"containerStatuses": statuses}}
            await self._announce("ADDED", self.pods[name])

    async def delete(self, resource, **_):
        self._authorize("delete")
        if pod := self.pods.pop(resource.partition("/")[2], None):
            await self._announce("DELETED", pod)

    async def exec(self, pod, container, argv, *, has_input):
        self._authorize("exec")
        output = json.dumps(FACTS).encode() if container in (GUEST, IMAGE_USER) else FILES
        return Exec(output) if self.is_node_up else None

    async def evict(self, *, grace_left):
        [pod] = self.sandboxes
        due = datetime.now(UTC) + timedelta(seconds=grace_left)
        pod["metadata"]["deletionTimestamp"] = f"{due:%Y-%m-%dT%H:%M:%SZ}"
        await self._announce("MODIFIED", pod)

    @property
    def sandboxes(self):
        return [pod for name, pod in self.pods.items() if BOX in name]

    def _authorize(self, verb):
        if verb in self.refused:
            raise RefusedError(403, "forbidden")

    async def _announce(self, kind, pod):
        self._events.put_nowait({"type": kind, "object": pod})
        await self._events.join()


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(kubernetes, "ApiServer", lambda namespace: cluster)
    monkeypatch.setattr(kubernetes.Canary, "run", AsyncMock(return_value=4608))
    monkeypatch.setattr(kubernetes, "SAVE_RETRY_SECONDS", 0)
    monkeypatch.setattr(kubernetes, "STATUS_SECONDS", 0)
    return cluster


@pytest.fixture
def settings(tmp_path):
    return SandboxSettings(
        data_dir=tmp_path, sandbox_image="app", kubernetes_namespace="boxes", host_reserve_bytes=1
    )


@pytest.fixture
async def driver(cluster, settings):
    instance = Instance(settings, ephemeral=False)
    driver = kubernetes.KubernetesDriver(instance, settings)
    await driver.open()
    yield driver
    await driver.close(keep={BOX})
    instance.close()


@pytest.fixture
def start(driver, settings):
    async def start():
        image = await driver.resolve_image("app")
        await driver.start(BOX, image, complete(pb.SandboxSpec(), settings), Receiver)

    return start


async def test_a_pod_on_a_dead_node_is_given_up_only_after_its_grace(cluster, driver, start):
    await start()
    cluster.is_node_up = False
    with pytest.raises(UnavailableError):
        await driver.connect(BOX, Receiver())
    assert await driver.is_running(BOX)

    await cluster.evict(grace_left=300)
    with pytest.raises(UnavailableError):
        await driver.stop(BOX)
    assert cluster.sandboxes

    await cluster.evict(grace_left=-1)
    await driver.stop(BOX)
    assert not cluster.sandboxes and await driver.list_stored() == []


async def test_an_overdue_pod_that_still_answers_has_its_files_saved(cluster, driver, start):
    await start()
    await cluster.evict(grace_left=-1)

    await driver.stop(BOX)

    assert await driver.measure_stopped(BOX) == len(FILES)


@pytest.mark.parametrize("verb", ["exec", "delete"])
async def test_a_stop_that_is_refused_is_an_outage_and_loses_no_file(cluster, driver, start, verb):
    await start()
    cluster.refused = {verb}
    with pytest.raises(UnavailableError):
        await driver.stop(BOX)
    assert cluster.sandboxes

    cluster.refused = set()
    await driver.stop(BOX)
    assert not cluster.sandboxes and await driver.measure_stopped(BOX) == len(FILES)


async def test_a_pod_that_may_not_be_entered_is_still_removed(cluster, driver, start):
    await start()
    cluster.refused = {"exec"}

    await driver.remove(BOX)

    assert not cluster.sandboxes


async def test_a_node_may_list_a_digest_under_another_name(cluster, driver, start):
    await driver.resolve_image("app")
    cluster.image_id = f"mirror.example.com/app@{DIGEST}"

    await start()

    assert await driver.is_running(BOX)


async def test_a_node_with_other_content_under_a_tag_is_refused(cluster, driver, start):
    cluster.image_id = DIGEST  # It was loaded from a file, so only its tag can name it.
    await driver.resolve_image("app")
    cluster.image_id = "sha256:" + "b" * 64

    with pytest.raises(FailedPreconditionError, match="other content"):
        await start()

    assert not cluster.sandboxes
