"""Tokens, quotas and the webhook hold across replicas."""

import asyncio
import json

import pytest

from tests.integration.cluster.support import ASK, as_tenant
from tests.integration.telemetry.support import Receiver
from tests.integration.tenants import slots
from tests.integration.tenants.support import Tenant
from tests.integration.tenants.walk import (
    AGENT,
    PRIVATE,
    assert_found_by_owner,
    belongings,
    walk_rpcs,
)
from tests.support import command
from tests.support.cluster import running_cluster
from tests.support.sandboxes import refused
from tests.support.services import eventually
from tests.support.stack import DONE, bash, call, refusal
from workcell.sandbox import v1 as sandbox_pb

pytestmark = pytest.mark.slow

LIMITS = {"*": {"requests_per_second": 1000}, "busy": {"running_tasks": 3}}
LIMITS |= {"spender": {"daily_usd": 1}, "hoarder": {"stored_bytes": 1_000_000}}


@pytest.fixture(scope="module")
async def receiver():
    async with Receiver().running() as running:
        yield running


@pytest.fixture(scope="module")
async def cluster(postgres, temporal, receiver, tmp_path_factory):
    variables = receiver.variables | {"WORKCELL_TENANT_LIMITS": json.dumps(LIMITS)}
    folder = tmp_path_factory.mktemp("tenants")
    async with running_cluster(postgres, temporal, folder, **variables) as running:
        yield running


async def token(cluster, *arguments):
    environment = cluster.replicas[0].agent.environment
    ended = await command.run(command.WORKCELL, "token", *arguments, env=environment)
    assert ended.code == 0, ended
    return ended.out.strip()


async def on_each_replica(cluster, name):
    secret = await token(cluster, "create", name)
    tenants = [Tenant(replica, name, name, secret) for replica in cluster.replicas]

    async def knows_it(tenant):
        listing = tenant.sandboxes.ListSandboxes(sandbox_pb.ListSandboxesRequest())
        return (await listing.code()).name == "OK"

    for tenant in tenants:
        await eventually(lambda tenant=tenant: knows_it(tenant))
    return tenants


def account(cluster, tenant):
    used = "SELECT sum(running_tasks), sum(stored_bytes), sum(usd) FROM accounts"
    return cluster.sql(f"{used} WHERE split_part(tenant, '/', 1) = %s", tenant)[0]


async def test_a_token_works_and_is_revoked_on_every_replica_and_sidecar(cluster):
    first, second = await on_each_replica(cluster, "leaver")
    task = first.agent.start([call("ask"), DONE], **ASK)
    await task.until("input_needed")
    watcher = second.agent.watch(task.id)
    await watcher.until("input_needed")

    await token(cluster, "revoke", "leaver")

    for tenant, stream in ((first, task), (second, watcher)):
        assert (await refusal(stream.finish())).reason == "BAD_TOKEN"
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            await tenant.sandboxes.ListSandboxes(sandbox_pb.ListSandboxesRequest())


async def test_a_tenants_schedules_pause_while_all_of_its_tokens_are_revoked(cluster):
    await token(cluster, "create", "lapsed")
    await token(cluster, "revoke", "lapsed")
    operator = as_tenant(cluster.replicas[0], "lapsed")
    task = {"goal": operator.script([DONE])}
    made = await operator.rpc("CreateSchedule", timing={"interval": {"seconds": 1}}, task=task)

    async def has(field):
        [schedule] = (await operator.rpc("ListSchedules")).schedules
        return schedule.last_task_id if field == "task" else schedule.last_error.reason

    assert await eventually(lambda: has("error"), 30) == "TENANT_REVOKED"
    assert not await has("task")
    await token(cluster, "create", "renewed", "--tenant", "lapsed")
    await eventually(lambda: has("task"))
    await operator.rpc("DeleteSchedule", schedule_id=made.schedule.id)


async def test_every_rpc_keeps_tenants_apart_with_schedules_too(cluster):
    (owner, _), (stranger, _) = await asyncio.gather(
        *(on_each_replica(cluster, name) for name in ("owner", "stranger"))
    )
    _, ids = await belongings(owner)
    timing = {"interval": {"seconds": 86400}}
    made = await owner.agent.rpc("CreateSchedule", timing=timing, task={"goal": PRIVATE})
    ids["schedule_id"] = made.schedule.id

    channel = cluster.replicas[1].channel
    no_console = {"CreateConsoleLink": "FAILED_PRECONDITION"}
    named = await walk_rpcs(channel, AGENT, ids, owner, stranger, no_console)
    await assert_found_by_owner(channel, named, owner)


async def test_tasks_that_start_together_on_two_replicas_cannot_pass_the_limit(cluster):
    tenants = await on_each_replica(cluster, "busy")
    tasks = [tenant.agent.start([call("ask"), DONE], **ASK) for tenant in tenants * 8]
    await asyncio.gather(*(task.until("input_needed") for task in tasks), return_exceptions=True)

    assert len([task for task in tasks if task.events]) == account(cluster, "busy")[0] == 3
    assert (await refusal(tenants[0].agent.run([DONE]))).reason == "TENANT_RUNNING_TASKS"


async def test_spend_adds_up_exactly_and_each_end_is_published_once(cluster, receiver):
    tenants = await on_each_replica(cluster, "spender")
    turns = [call("math", expression=f"{n} + 1") | {"usage": {"cost": 1 / 32}} for n in range(40)]
    tasks = [tenant.agent.start(turns, tools=["math"]) for tenant in tenants * 3]
    await asyncio.gather(*(task.finish() for task in tasks), return_exceptions=True)
    tasks = [task for task in tasks if task.events]

    assert {task.result.error.reason for task in tasks} == {"TENANT_DAILY_USD"}
    spent = sum(task.result.usage.cost_usd for task in tasks)
    assert 1 <= spent == account(cluster, "spender")[2] < 1 + len(tasks) / 32
    await eventually(lambda: not cluster.sql("SELECT id FROM outbox"))
    assert [receiver.tries.count(f"{task.id}-{task.sequence}") for task in tasks] == [1] * len(
        tasks
    )


async def test_stored_bytes_hold_and_all_come_back(cluster):
    agents = [tenant.agent for tenant in await on_each_replica(cluster, "hoarder")]
    uploads = (agent.upload(bytes(300_000)) for agent in agents * 4)
    kept = [
        each
        for each in await asyncio.gather(*uploads, return_exceptions=True)
        if isinstance(each, str)
    ]
    assert len(kept) == 3
    tasks = await asyncio.gather(*(agent.run([bash("seq 100 >file"), DONE]) for agent in agents))

    await asyncio.gather(
        *(agent.rpc("DeleteTask", task_id=t.id) for agent, t in zip(agents, tasks, strict=True)),
        *(agents[0].rpc("DeleteArtifact", artifact_id=each) for each in kept),
    )
    assert account(cluster, "hoarder")[:2] == (0, 0)


async def test_slots_are_shared_fairly(postgres, temporal, tmp_path):
    async with running_cluster(postgres, temporal, tmp_path, **slots.settings(2)) as cluster:
        await slots.check_sharing(cluster.replicas)
