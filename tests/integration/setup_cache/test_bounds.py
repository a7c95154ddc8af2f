"""Entries expire and are bounded, and a task never depends on there being room for one."""

import asyncio
import json

import pytest

from tests.integration.cluster.support import as_tenant
from tests.integration.setup_cache.support import CHECK, FIX, INSTALL, Project, entries, uses
from tests.support.services import eventually
from tests.support.stack import another_agent, running_stack
from workcell.sandbox import v1 as sandbox_pb

pytestmark = pytest.mark.slow

MIB = 1024**2


@pytest.fixture(scope="module")
async def small(tmp_path_factory):
    limits = {"one": {"checkpoints": 1}, "none": {"checkpoint_bytes": 1}, "tight": {"sandboxes": 1}}
    limits |= {"single": {"checkpoints": 1}, "modest": {"checkpoint_bytes": 3 * MIB}}
    async with running_stack(
        tmp_path_factory.mktemp("small"),
        {"WORKCELL_TENANT_LIMITS": json.dumps(limits), "WORKCELL_POOL_SIZE": 0},
        WORKCELL_SETUP_CACHE_ENTRIES=2,
        WORKCELL_SETUP_CACHE_BYTES=5 * MIB,
        WORKCELL_KEEP_SANDBOX_SECONDS=0,
    ) as stack:
        yield stack


def writing(stack, mebibytes):
    return Project(stack, f"head -c {mebibytes * MIB} /dev/urandom >~/large")


async def test_the_oldest_entries_make_way(small):
    projects = [Project(small) for _ in range(3)]
    for project in projects:
        await project.run()

    assert len(await entries(small)) == 2
    assert [uses(await projects[n].run())[0] for n in (1, 0)] == ["HIT", "MISS NO_ENTRY"]


async def test_the_entries_stay_within_their_bytes(small):
    tenant = as_tenant(small, "large")
    tasks = [await writing(tenant, size).run() for size in (3, 3, 6)]

    assert [uses(task)[-1] for task in tasks] == ["STORED", "STORED", "NOT_STORED TOO_LARGE"]
    assert [each.size_bytes // MIB for each in await entries(tenant)] == [3]


async def test_a_full_quota_costs_an_older_entry_or_the_caching_but_never_the_task(small):
    one, none = as_tenant(small, "one"), as_tenant(small, "none")
    await Project(one).run()
    replacing = await Project(one).run()
    refused = await Project(none).run(FIX, checks=[CHECK])

    assert uses(replacing)[-1] == "STORED"
    assert "NOT_STORED TENANT_CHECKPOINT_BYTES" in uses(refused) and refused.result.verified


async def test_an_entry_that_can_never_fit_the_quota_costs_no_other(small):
    tenant = as_tenant(small, "modest")
    await writing(tenant, 1).run()
    large = await writing(tenant, 4).run()

    assert uses(large)[-1] == "NOT_STORED TENANT_CHECKPOINT_BYTES"
    assert len(await entries(tenant)) == 1


async def test_entries_make_way_for_the_tenants_own_checkpoints_and_never_the_reverse(small):
    tenant = as_tenant(small, "single")
    await Project(tenant).run()
    stub, metadata = tenant.sandbox_stub, tenant.metadata
    made = await stub.CreateSandbox(sandbox_pb.CreateSandboxRequest(), metadata=metadata)
    request = sandbox_pb.CreateCheckpointRequest(sandbox_id=made.sandbox.id)
    await stub.CreateCheckpoint(request, metadata=metadata)

    assert not await entries(tenant)
    assert uses(await Project(tenant).run())[-1] == "NOT_STORED TENANT_CHECKPOINTS"


async def test_a_tenant_with_room_for_one_sandbox_is_not_kept_waiting_for_a_second(small):
    tight = as_tenant(small, "tight")
    project = Project(tight)
    await project.run()
    same = await project.run()
    later = await project.run(files={"source": "later\n"})

    assert uses(same) == ["HIT"] and uses(later.assert_succeeded())[0] == "MISS TENANT_SANDBOXES"


async def test_use_does_not_keep_a_result_fresh_and_an_unused_entry_is_deleted(stack, tmp_path):
    async with another_agent(stack, tmp_path, WORKCELL_SETUP_CACHE_SECONDS=5) as own:
        project = Project(tenant := as_tenant(own, "brief"), INSTALL)
        await project.run()

        async def misses():
            await asyncio.sleep(1)
            return [use for use in uses(await project.run()) if use != "HIT"]

        async def is_empty():
            return not await entries(tenant)

        assert await eventually(misses) == ["MISS EXPIRED", "STORED"]
        await eventually(is_empty)
