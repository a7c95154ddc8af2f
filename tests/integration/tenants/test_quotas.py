"""Each of a tenant's limits. The front ends' support.py sets them, by the tenant's name."""

import asyncio

import grpc

from tests.integration.tenants.support import sql
from tests.support.sandboxes import Stub, collect, create, private_service, refused
from tests.support.services import eventually
from tests.support.stack import DONE, bash, call, refusal, workspace
from workcell import Client
from workcell._server.throttle import BURST_SECONDS
from workcell.agent import v1 as pb
from workcell.errors import ResourceExhaustedError
from workcell.sandbox import v1 as sandbox_pb

ASKS = [call("ask"), DONE]
ASK = {"client_tools": [pb.ClientTool(name="ask")]}


async def exhausted(awaitable):
    error = await refusal(awaitable)
    assert isinstance(error, ResourceExhaustedError), error
    assert "WORKCELL_TENANT_LIMITS" in error.message
    return error.reason


def math_turn(number, **fields):
    return call("math", expression=f"{number} + 1") | fields


async def test_the_rate_is_shared_by_a_tenants_tokens_and_front_ends(frontend, operator):
    first, second, other = [await operator.tenant(name) for name in ("hasty", "hasty", "")]
    await first.agent.rpc("ListTasks")

    assert await exhausted(second.agent.rpc("ListTasks")) == "TENANT_REQUESTS_PER_SECOND"
    assert (await frontend.http.get("/tasks", headers=first.headers)).status_code == 429
    await other.agent.rpc("ListTasks")


async def test_the_client_waits_out_the_rate(frontend, operator):
    tenant = await operator.tenant("paced")
    task = await tenant.agent.run([DONE])
    async with Client(frontend.agent.address, token=tenant.token, plaintext=True) as client:
        found = await asyncio.gather(*(client.get(task.id) for _ in range(2 * BURST_SECONDS + 1)))

    assert {each.id for each in found} == {task.id}


async def test_open_calls_are_bounded(operator):
    agent = (await operator.tenant("watchful")).agent
    task = agent.start(ASKS, **ASK)
    await task.until("input_needed")
    assert await exhausted(agent.rpc("ListTasks")) == "TENANT_OPEN_CALLS"

    task.stream.cancel()

    async def has_room():
        listing = agent.stub.ListTasks(pb.ListTasksRequest(), metadata=agent.metadata)
        return await listing.code() == grpc.StatusCode.OK

    await eventually(has_room)


async def test_tasks_that_start_together_cannot_pass_the_limit(operator):
    agent = (await operator.tenant("busy")).agent
    requests = [pb.RunTaskRequest(goal=agent.script(ASKS), request_id=n, **ASK) for n in "abcde"]
    tasks = [agent.submit(request) for request in requests]
    await asyncio.gather(*(task.until("input_needed") for task in tasks), return_exceptions=True)
    first, _ = [task for task in tasks if task.events]

    assert await exhausted(agent.run([DONE])) == "TENANT_RUNNING_TASKS"
    repeat = agent.submit(requests[tasks.index(first)])
    await repeat.until("input_needed")
    await agent.rpc("CancelTask", task_id=repeat.id)
    await first.finish()
    (await agent.run([DONE])).assert_succeeded()


async def test_stored_bytes_are_bounded_and_all_come_back_on_deletion(frontend, operator):
    agent = (await operator.tenant("hoarder")).agent
    kept = await agent.upload(bytes(1_000_000))
    for size in (510_000, 2_000_000):  # in its only chunk, and in a middle one
        assert await exhausted(agent.upload(bytes(size))) == "TENANT_STORED_BYTES"
    big = workspace({"big": bytes(600_000)})
    assert await exhausted(agent.run([DONE], workspace=big)) == "TENANT_STORED_BYTES"

    turns = [bash("seq 20000 | tee numbers"), *ASKS]
    task = agent.start(turns, workspace=workspace({"a": "b"}), secrets=["a-secret"], **ASK)
    needed = await task.until("input_needed")
    long = agent.rpc("SendMessage", task_id=task.id, text="x" * 500_000)
    assert await exhausted(long) == "TENANT_STORED_BYTES"
    await task.answer(needed, output="7")
    (await task.finish()).assert_succeeded()

    await agent.rpc("DeleteTask", task_id=task.id)
    await agent.rpc("DeleteArtifact", artifact_id=kept)
    used = "SELECT stored_bytes, running_tasks FROM accounts WHERE tenant = 'hoarder'"
    assert sql(frontend.agent, used) == [(0, 0)]


async def test_memory_and_notes_count_as_stored_until_they_are_deleted(frontend, operator):
    tenant = await operator.tenant()
    agent, fact = tenant.agent, call("remember", text="A fact ü.")
    turns = [fact, fact, call("governance_note", proposal_id="7", note="Note."), DONE]
    task = await agent.run(turns, tools=["governance_note"], memory="space")
    await agent.rpc("DeleteTask", task_id=task.id)
    used = f"SELECT stored_bytes FROM accounts WHERE tenant = '{tenant.name}'"
    assert sql(frontend.agent, used) == [(len("A fact ü.Note."),)]

    [entry] = (await agent.rpc("ListMemoryEntries", memory="space")).entries
    await agent.rpc("DeleteMemoryEntry", memory="space", entry_id=entry.id)
    assert sql(frontend.agent, used) == [(len("Note."),)]


async def test_a_task_that_fills_the_storage_is_stopped(operator):
    agent = (await operator.tenant("talker")).agent
    task = await agent.run([math_turn(1, text="word " * 25_000), DONE], tools=["math"])

    assert (task.result.error.reason, task.result.steps) == ("TENANT_STORED_BYTES", 1)


async def test_spend_stops_every_task_outlives_deletion_and_ends_with_the_day(frontend, operator):
    agent = (await operator.tenant("spender")).agent
    bystander = agent.start([call("ask") | {"usage": {"cost": 0}}, DONE], **ASK)
    needed = await bystander.until("input_needed")

    costly = [math_turn(number, usage={"cost": 0.4}) for number in range(9)]
    task = await agent.run(costly, tools=["math"])
    assert (task.result.error.reason, task.result.steps) == ("TENANT_DAILY_USD", 3)
    await bystander.answer(needed, output="7")
    assert (await bystander.finish()).result.error.reason == "TENANT_DAILY_USD"
    await agent.rpc("DeleteTask", task_id=task.id)
    assert await exhausted(agent.run([DONE])) == "TENANT_DAILY_USD"

    sql(frontend.agent, "UPDATE accounts SET day = day - 1 WHERE tenant = 'spender'")
    (await agent.run([DONE | {"usage": {"cost": 0.25}}])).assert_succeeded()
    assert sql(frontend.agent, "SELECT usd FROM accounts WHERE tenant = 'spender'") == [(0.25,)]


async def test_a_model_with_no_price_is_no_way_round(operator):
    agent = (await operator.tenant("unpriced")).agent
    turns = [math_turn(number, usage={"prompt_tokens": 600}) for number in range(9)]
    task = await agent.run(
        turns, tools=["math"], model=pb.ModelOptions(primary="scripted/unpriced")
    )

    assert (task.result.error.reason, task.result.steps) == ("TENANT_DAILY_UNPRICED_TOKENS", 2)


async def test_the_operator_has_no_account(frontend):
    (await frontend.stack.run([DONE])).assert_succeeded()
    await frontend.stack.upload(b"data")

    assert sql(frontend.agent, "SELECT * FROM accounts WHERE tenant = 'operator'") == []


async def test_one_tenant_cannot_take_all_sandboxes(tmp_path):
    limits = '{"*": {"sandboxes": 1}}'
    async with private_service(tmp_path, WORKCELL_TENANT_LIMITS=limits) as (_, operator):
        greedy, other = Stub(operator.channel, "greedy"), Stub(operator.channel, "other")
        tries = await asyncio.gather(*(create(greedy) for _ in range(3)), return_exceptions=True)
        (box,) = [each for each in tries if not isinstance(each, Exception)]
        throwaway = sandbox_pb.ExecRequest(command="true")
        with refused("RESOURCE_EXHAUSTED", "TENANT_SANDBOXES"):
            await collect(greedy.Exec(throwaway))
        await asyncio.gather(create(other), create(operator), create(operator))

        await box.delete()
        for _ in range(2):
            assert (await collect(greedy.Exec(throwaway))).code == 0
