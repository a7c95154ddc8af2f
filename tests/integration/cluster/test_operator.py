"""Any replica tells the operator about the whole cluster."""

import uuid

import pytest

from tests.integration.cluster.support import as_tenant
from tests.support import command
from tests.support.sandboxes import Stub, create
from tests.support.services import TOKEN, clean_environment, eventually
from tests.support.stack import DONE
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow


async def test_usage_and_the_models_health_cover_every_replica(cluster):
    one, two = cluster.replicas
    tenant, model = uuid.uuid4().hex, f"health/{uuid.uuid4().hex}"
    one.model.add_model(model)
    for replica in cluster.replicas:
        async with await create(Stub(replica._sandbox_channel, tenant)) as box:
            await box.output("sleep 1")

    async def seconds_at(replica):
        return (await replica.rpc("GetUsage", tenant=tenant)).total.sandbox_seconds

    async def is_counted():
        return await seconds_at(one) >= 2

    await eventually(is_counted)
    assert await seconds_at(two) == await seconds_at(one)
    await as_tenant(one, tenant).run([DONE | {"faults": [503]}], model={"primary": model})
    assert (await two.rpc("GetUsage", tenant=tenant)).total.succeeded_tasks == 1

    async def agree():
        for replica in cluster.replicas:
            status = await replica.rpc("GetStatus")
            calls = [(m.calls, m.failed_calls) for m in status.models if m.name == model]
            if (status.replicas, status.task_slots, calls) != (2, 100, [(2, 1)]):
                return False
        return status.is_cluster

    await eventually(agree)


async def test_the_operator_lists_and_deletes_any_tenants_schedule(cluster, tmp_path):
    one, two = cluster.replicas
    asked = {"timing": {"cron": "30 6 1 7 *"}, "task": pb.RunTaskRequest(goal="Goal.")}
    owners = [as_tenant(one, uuid.uuid4().hex) for _ in range(2)]
    older, newer = [(await each.rpc("CreateSchedule", **asked)).schedule for each in owners]

    async def workcell(*arguments):
        environment = clean_environment(WORKCELL_DATA_DIR=tmp_path, WORKCELL_TOKEN=TOKEN)
        server = ("--server", two.agent.address)
        return await command.run(
            command.WORKCELL, "schedules", *arguments, *server, env=environment
        )

    first = await two.rpc("ListSchedules", all_tenants=True, page_size=1)
    rest = await two.rpc("ListSchedules", all_tenants=True, page_token=first.next_page_token)
    assert [*first.schedules, rest.schedules[0]] == [newer, older]
    assert [*(await two.rpc("ListSchedules", tenant=older.tenant)).schedules] == [older]
    assert "add --all-tenants" in (await workcell("list")).err
    assert f"{newer.id}  {newer.tenant}" in (await workcell("list", "--all-tenants")).out
    for owner, schedule in zip(owners, (older, newer), strict=True):
        assert (await workcell("rm", schedule.id)).code == 0
        assert not (await owner.rpc("ListSchedules")).schedules
