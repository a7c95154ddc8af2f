"""The operator sees and acts on every tenant's work, and nobody else does."""

import copy
import json
import uuid

import pytest

from tests.integration.cluster.support import ASK, ASKS, Pause, as_tenant
from tests.support.sandboxes import Stub, create, refused
from tests.support.services import eventually
from tests.support.stack import DONE, bash, refusal
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

pytestmark = pytest.mark.slow


async def test_only_the_operator_looks_beyond_its_tenant(frontend, ann, bob):
    task = await ann.agent.run([DONE])
    scoped = copy.copy(frontend.stack)
    token = (
        await frontend.stack.rpc("CreateScopedToken", task_id=(await scoped.run([DONE])).id)
    ).token
    scoped.metadata = (("authorization", f"Bearer {token}"),)
    callers = [(bob.agent, "OPERATOR_ONLY"), (scoped, "OUT_OF_SCOPE")]
    callers += [(as_tenant(frontend.stack, bob.name), "OPERATOR_ONLY")]

    for caller, reason in callers:
        assert (await refusal(caller.rpc("GetStatus"))).reason == reason
        for whose in ({"tenant": ann.name}, {"all_tenants": True}):
            for method in ("ListTasks", "GetUsage", "ListSchedules"):
                assert (await refusal(caller.rpc(method, **whose))).reason == reason
            for path in ("/sandboxes", "/sandbox-usage"):
                reply = await frontend.http.get(path, params=whose, headers=dict(caller.metadata))
                assert reply.status_code == 403 and reason in reply.text
    with refused("PERMISSION_DENIED", "OPERATOR_ONLY"):
        await bob.sandboxes.ListSandboxes(sandbox_pb.ListSandboxesRequest(all_tenants=True))
    assert not (await bob.agent.rpc("GetUsage", group_by=["tenant"])).rows
    assert [t.id for t in (await ann.agent.rpc("ListTasks", tenant=ann.name)).tasks] == [task.id]
    assert not (await frontend.stack.rpc("ListTasks", query=task.id)).tasks
    assert (
        await refusal(frontend.stack.rpc("GetTask", task_id=task.id))
    ).reason == "TASK_NOT_FOUND"


async def test_tasks_are_filtered_and_those_that_wait_come_first(frontend, ann, bob):
    labels = {"run": uuid.uuid4().hex}
    waiting = ann.agent.start(ASKS, labels=labels, **ASK)
    needed = await waiting.until("input_needed")
    older, newer = [await each.agent.run([DONE], labels=labels) for each in (bob, ann)]

    async def listed(**fields):
        reply = await frontend.stack.rpc("ListTasks", query=labels["run"], count=True, **fields)
        assert reply.total_size == len(reply.tasks)
        return reply.tasks

    first, second, third = await listed(all_tenants=True, waiting_first=True)
    assert [(t.id, t.tenant, t.needs_answer) for t in (first, second, third)] == [
        (waiting.id, ann.name, True),
        (newer.id, ann.name, False),
        (older.id, bob.name, False),
    ]
    assert [*await listed(all_tenants=True)] == [second, third, first]
    assert [*await listed(tenant=ann.name, status=pb.TASK_STATUS_SUCCEEDED)] == [second]
    between = {"start_time": third.create_time, "end_time": second.create_time}
    assert [*await listed(all_tenants=True, **between)] == [third]
    await waiting.answer(needed, output="7")
    assert not any(task.needs_answer for task in await listed(all_tenants=True))
    await waiting.finish()


async def test_sandboxes_of_all_tenants_with_or_without_those_of_tasks(frontend, ann, bob):
    relay = Stub(frontend.stack.channel)

    async def listed(**fields):
        reply = await relay.ListSandboxes(sandbox_pb.ListSandboxesRequest(**fields))
        return [each for each in reply.sandboxes if each.tenant in (ann.name, bob.name)]

    task = await ann.agent.run([bash("true"), DONE], sandbox={"env": {"PLAN": "private"}})
    async with await create(bob.sandboxes, labels={"team": "Billing"}) as box:
        (own,) = await listed(all_tenants=True)
        assert (own.id, own.tenant) == (box.id, bob.name)
        assert await listed(tenant=bob.name, query="TEAM=bill", start_time={"seconds": 1}) == [own]
        assert not await listed(all_tenants=True, query="team=search")
        assert not await listed(all_tenants=True, end_time={"seconds": 1})
        assert not await listed()
        (kept,) = await listed(all_tenants=True, include_tasks=True, query=task.id)
    assert (kept.tenant, kept.task_id) == (ann.name, task.id)
    assert kept.spec.image and "private" not in str(kept)


async def test_the_command_line_shows_and_acts_on_a_tenants_task(workcell, ann, bob):
    task = ann.agent.start(ASKS, **ASK)
    await task.until("input_needed")
    await ann.agent.run([DONE])

    plain = await workcell("tasks", "list", "--search", task.goal)
    assert not plain.out and "no tasks of your own. Tenants have 1: add --all-tenants" in plain.err
    assert (await workcell("tasks", "list", token=bob.token)).err == "No tasks.\n"
    everyones = await workcell("tasks", "list", "--all-tenants", "--since", "1h")
    assert everyones.out.split()[:3] == [task.id, ann.name, "waiting"]
    early = await workcell("tasks", "list", "--tenant", ann.name, "--until", "2020-01-01")
    assert (early.out, early.err) == ("", "No tasks.\n")

    for arguments, token in (((), bob.token), (("--tenant", bob.name), None)):
        options = {"token": token} if token else {}
        missed = await workcell("tasks", "cancel", task.id, *arguments, **options)
        assert missed.code == 2 and "There is no task" in missed.err
    assert f"Tenant: {ann.name}" in (await workcell("tasks", "show", task.id)).out
    assert "cancelled" in (await workcell("tasks", "cancel", task.id)).out
    assert (await workcell("tasks", "delete", task.id)).code == 0
    assert len((await ann.agent.rpc("ListTasks")).tasks) == 1


async def test_the_command_line_shows_and_acts_on_tenants_sandboxes(workcell, ann, bob):
    label = uuid.uuid4().hex
    boxes = [await create(each.sandboxes, labels={"run": label}) for each in (ann, bob)]

    assert "Tenants have 2" in (await workcell("sandboxes", "list", "--search", label)).err
    listed = await workcell("sandboxes", "list", "--all-tenants", "--search", label)
    assert [line.split()[:2] for line in listed.out.splitlines()] == [
        ["ID", "TENANT"],
        [boxes[1].id, bob.name],
        [boxes[0].id, ann.name],
    ]
    assert (await workcell("sandboxes", "exec", boxes[0].id, after=("--", "echo hi"))).out == "hi\n"
    assert (await workcell("sandboxes", "rm", boxes[0].id, token=bob.token)).code == 1
    removed = await workcell("sandboxes", "rm", *(box.id for box in boxes))
    assert removed.code == 0 and removed.out.count("deleted") == 2


async def test_the_status_has_the_queue_and_each_models_health(frontend, workcell, ann):
    stack, held = frontend.stack, Pause()
    for name in ("status/down", "status/up"):
        stack.model.add_model(name)
    stack.model.set_outage("status/down", 503)
    await ann.agent.run([DONE], model={"primary": "status/down", "fallback": "status/up"})
    running, waiting = ann.agent.start([held]), ann.agent.start(ASKS, **ASK)
    needed = await waiting.until("input_needed")
    await eventually(held.asked.is_set)

    status = await stack.rpc("GetStatus")
    shown = await workcell("status")

    assert pb.QueueStatus(tenant=ann.name, running=1, waiting=1) in status.tenants
    assert (status.replicas, status.task_slots, status.is_cluster) == (1, 50, False)
    assert status.models[0].is_primary and status.models[1].is_fallback
    down, up = (each for each in status.models if each.name.startswith("status/"))
    assert (down.calls, down.failed_calls, down.breaker) == (3, 3, pb.BREAKER_STATE_OPEN)
    assert (up.calls, up.failed_calls, up.breaker) == (1, 0, pb.BREAKER_STATE_CLOSED)
    lines = [line.split() for line in shown.out.splitlines()]
    assert [ann.name, "1", "1", "0", "-"] in lines
    assert ["status/down", "open", "MODEL_UNAVAILABLE"] in [line[:3] for line in lines]
    assert json.loads((await workcell("status", "--json")).out)["replicas"] == 1
    held.go.set()
    await waiting.answer(needed, output="7")
    for task in (running, waiting):
        await task.finish()
