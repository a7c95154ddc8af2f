"""Tenants share the engine's sandboxes, disk and memory."""

import asyncio
import json
import shutil
from contextlib import closing
from datetime import timedelta

import docker
import pytest

from sandbox_service.lifecycle.quotas import Slots
from tests.support.sandboxes import MIB, Stub, create, is_running, private_service, refused
from tests.support.services import eventually

LIMITS = {
    "writer": {"sandbox_disk_bytes": 64 * MIB},
    "hog": {"sandbox_memory_bytes": 150 * MIB},
}
TIMEOUT = timedelta(seconds=60)


def filling(mib):
    return f"for i in $(seq 1000); do head -c {mib * MIB} /dev/zero >$i || exit; sleep 0.01; done"


def allocating(mib):
    return f"dd if=/dev/zero bs={mib}M count=1 | sleep 300"


@pytest.fixture(scope="module")
async def as_tenant(tmp_path_factory):
    variables = {
        "WORKCELL_TENANT_LIMITS": json.dumps(LIMITS),
        "WORKCELL_TOTAL_MEMORY_BYTES": 300 * MIB,
    }
    async with private_service(tmp_path_factory.mktemp("shares"), **variables) as (_, stub):
        yield lambda name: Stub(stub.channel, name)


async def test_a_tenants_sandboxes_share_its_disk_quota(as_tenant):
    writer = as_tenant("writer")
    async with await create(writer) as first, await create(writer) as second:
        await first.output(f"head -c {48 * MIB} /dev/zero >big")

        async def is_stopped():
            return (await second.run(f"head -c {24 * MIB} /dev/zero >a; sleep 0.3")).code

        async def is_refused():
            try:
                await (await create(writer)).delete()
            except Exception as error:
                return "sandbox_disk_bytes" in str(error)

        async def can_write():
            return not (await second.run("echo ok >b")).code

        await eventually(is_stopped)
        assert (await second.run(filling(1))).reason == "DISK_LIMIT"
        await eventually(is_refused)
        async with await create(as_tenant("bystander")) as bystander:
            await bystander.output(f"head -c {80 * MIB} /dev/zero >big")
        await first.output("rm big")
        await eventually(can_write)


async def test_the_tenant_that_fills_the_disk_is_stopped_while_others_can_write(tmp_path):
    with closing(docker.from_env()) as client:
        disk = client.info()["DockerRootDir"]
    room = 1024 * MIB
    for attempt in range(5):  # Again, if other tests moved the free space meanwhile.
        reserve = shutil.disk_usage(disk).free - room
        variables = {"WORKCELL_HOST_RESERVE_BYTES": reserve}
        async with private_service(tmp_path / str(attempt), **variables) as (_, stub):
            greedy, quiet = [await create(Stub(stub.channel, name)) for name in ("greedy", "quiet")]
            assert (await greedy.run(filling(32), timeout=TIMEOUT)).reason == "DISK_LIMIT"
            wrote = await quiet.run(f"head -c {8 * MIB} /dev/zero >file; sleep 0.2")
            used = int((await greedy.output("du -sk")).split()[0]) * 1024
            if abs(shutil.disk_usage(disk).free + used - reserve - room) < 100 * MIB:
                assert (wrote.code, wrote.reason) == (0, "EXITED")
                assert used > room / 2
                return
    pytest.skip("The engine's disk is too busy to tell.")


@pytest.mark.parametrize(
    ("small", "large", "other", "mib"),
    [("hog", "hog", "bystander", (60, 110, 115)), ("large", "large", "bystander", (90, 110, 130))],
    ids=["its quota", "the engine's memory"],
)
async def test_the_largest_sandbox_of_the_largest_user_loses_its_commands(
    as_tenant, small, large, other, mib
):
    async with (
        await create(as_tenant(small)) as spared,
        await create(as_tenant(large)) as stopped,
        await create(as_tenant(other)) as bystander,
    ):
        await spared.run(allocating(mib[0]), background=True, exec_id="hold")
        await bystander.run(allocating(mib[2]), background=True, exec_id="hold")

        assert (await stopped.run(allocating(mib[1]), timeout=TIMEOUT)).reason == "OUT_OF_MEMORY"
        assert await stopped.output("echo ok") == "ok\n"
        assert await is_running(spared, "dd if")
        assert await is_running(bystander, "dd if")


async def test_a_tenant_with_no_sandbox_gets_one_from_the_reserve_and_else_the_next():
    slots = Slots(32)
    for _ in range(30):
        await slots.acquire("greedy")
    more = asyncio.create_task(slots.acquire("greedy"))
    await asyncio.sleep(0)
    await slots.acquire("first")
    await slots.acquire("first")
    late = asyncio.create_task(slots.acquire("second"))
    await asyncio.sleep(0)
    assert not late.done()

    slots.release("greedy")
    await late
    assert not more.done()
    for tenant in ("first", "first", "second"):
        slots.release(tenant)
    await more


async def test_a_full_service_keeps_no_slot_for_a_caller_who_left(tmp_path):
    variables = {"WORKCELL_MAX_SANDBOXES": 1, "WORKCELL_SANDBOX_WAIT_SECONDS": 0}
    async with private_service(tmp_path, **variables) as (_, stub):
        async with await create(stub):
            with refused("RESOURCE_EXHAUSTED", "TOO_MANY_SANDBOXES"):
                await create(Stub(stub.channel, "late"))
        await create(stub)
