"""A pod's end: by expiry with no service, by eviction, for memory, and before it begins."""

import asyncio
from datetime import timedelta
from functools import partial

import pytest

from tests.integration.checkpoints.support import is_paused, resume
from tests.kubernetes.driver.support import is_empty, kill_guest, lasting_service_in, pod_of
from tests.support.sandboxes import MIB, Stub, create, refused
from tests.support.services import eventually
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.slow


async def test_the_cluster_removes_an_expired_sandbox_whose_service_was_killed(cluster, tmp_path):
    async with lasting_service_in(cluster, tmp_path) as service, service.channel() as channel:
        box = await create(Stub(channel), ttl=timedelta(seconds=5))
        await box.run("sleep 300", exec_id="server", background=True)
        await service.kill()
    assert not await is_empty(cluster)
    await eventually(partial(is_empty, cluster))


async def test_a_sandbox_whose_pod_is_evicted_is_paused_with_its_files(
    shared_cluster, served, stub
):
    async with await create(stub) as box:
        await box.output("echo kept >file")
        name = pod_of(shared_cluster, served[0], box)["metadata"]["name"]
        await asyncio.to_thread(shared_cluster.kubectl, "delete", "pod", name, "--wait=false")
        await eventually(partial(is_paused, box))
        await resume(box)
        assert await box.output("cat file") == "kept\n"


async def test_a_sandbox_comes_back_when_its_node_kills_all_of_it_for_memory(
    shared_cluster, served, stub
):
    """As under cgroup v2. This node kills only the hog, so the test kills the rest."""
    async with await create(stub, limits={"memory_bytes": 64 * MIB}) as box:
        pod = pod_of(shared_cluster, served[0], box)
        await box.run("echo kept >file; dd if=/dev/zero of=/dev/null bs=256M")
        running = box.exec("echo; sleep 300")
        await running.read()
        await asyncio.to_thread(kill_guest, pod)
        assert (await running.read()).exit.reason == pb.EXIT_REASON_OUT_OF_MEMORY
        assert await box.output("cat file") == "kept\n"
        assert pod_of(shared_cluster, served[0], box)["metadata"]["uid"] != pod["metadata"]["uid"]


async def test_a_namespaces_quota_is_a_typed_refusal(shared_cluster, stub):
    await (await create(stub)).delete()
    shared_cluster.kubectl("create", "quota", "none", "--hard=pods=0")
    try:
        await eventually(lambda: "pods: " in shared_cluster.kubectl("get", "quota", "none"))
        with refused("RESOURCE_EXHAUSTED", "CLUSTER_FULL") as error:
            await create(stub)
    finally:
        shared_cluster.kubectl("delete", "quota", "none")
    assert "exceeded quota" in error.message
