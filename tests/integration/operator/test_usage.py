"""GetUsage against what tasks report and what the clock says."""

import asyncio
import csv
import time
from collections import Counter

import pytest

from tests.integration.branches.support import GIVE_UP, SOLVES, Gate, branched
from tests.integration.cluster.support import Pause, as_tenant
from tests.support.sandboxes import Stub, collect, create
from tests.support.services import TOKEN
from tests.support.stack import DONE, bash, call, refusal, running_stack
from workcell import Client
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

pytestmark = pytest.mark.slow
PAID = {"usage": {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.25}}


async def total_of(caller):
    (row,) = (await caller.rpc("GetUsage")).rows
    return row


async def test_every_kind_of_task_counts_once_and_deleting_changes_nothing(frontend, ann):
    agent, go = ann.agent, Gate()
    for name in ("usage/first", "usage/second"):
        agent.model.add_model(name)
    assert (await total_of(agent)).tasks == 0
    first = await agent.run([bash("true"), DONE], request_id="once")
    sub_agent = call("task", goal=agent.script([DONE]), model="cheaper")
    billed = {"kind": "empty", "model": "usage/first", "times": "always"} | PAID
    branches = branched(agent, [GIVE_UP], [go(SOLVES[0]), DONE])
    await branches.until("branch_ended")
    go.set()
    tasks = [
        first,
        await branches.finish(),
        await agent.run([DONE], continue_task_id=first.id),
        await agent.run([DONE], continue_task_id=first.id, at_sequence=first.sequence - 2),
        await agent.run([sub_agent, DONE]),
        await agent.run(
            [DONE | {"faults": [billed]}],
            model={"primary": "usage/first", "fallback": "usage/second"},
        ),
        await agent.run([GIVE_UP]),
    ]
    repeated = agent.submit(pb.RunTaskRequest(goal=first.goal, request_id="once"))
    assert (await repeated.finish()).id == first.id

    tokens = Counter()
    for task in tasks:
        for model, spent in task.result.usage_by_model.items():
            tokens[model] += spent.prompt_tokens + spent.completion_tokens
    usage = await agent.rpc("GetUsage", group_by=["model"])
    assert {row.model: row.tokens for row in usage.rows if row.model} == tokens
    assert len(tokens) == 4 and tokens["usage/first"] >= 110
    primary = first.of("model_turn")[0].model
    assert {r.model: r.tasks for r in usage.rows if r.tasks} == {primary: 6, "usage/second": 1}
    total = usage.total
    assert (total.succeeded_tasks, total.failed_tasks, total.verified_tasks) == (6, 1, 1)
    assert total.cost_usd == pytest.approx(sum(task.result.usage.cost_usd for task in tasks))

    for task in tasks:
        await agent.rpc("DeleteTask", task_id=task.id)
    after = await agent.rpc("GetUsage", group_by=["model"])
    assert after.rows[1:] == usage.rows[1:]
    assert after.total.sandbox_seconds >= total.sandbox_seconds > 0


async def test_a_callers_own_sandbox_counts_only_while_it_runs(ann, bob):
    async def seconds():
        return (await total_of(ann.agent)).sandbox_seconds

    began = time.time()
    box = await create(ann.sandboxes)  # straight at the sandbox service
    await box.output("sleep 1")
    await ann.sandboxes.PauseSandbox(sandbox_pb.PauseSandboxRequest(sandbox_id=box.id))
    assert 1 <= (paused := await seconds()) <= time.time() - began
    await asyncio.sleep(0.3)
    assert await seconds() == paused

    await ann.sandboxes.ResumeSandbox(sandbox_pb.ResumeSandboxRequest(sandbox_id=box.id))
    await box.output("sleep 0.5")
    await box.delete()
    await collect(ann.sandboxes.Exec(sandbox_pb.ExecRequest(command="sleep 0.5")))
    assert paused + 1 <= (ended := await seconds()) <= time.time() - began
    assert await seconds() == ended
    assert (await total_of(bob.agent)).sandbox_seconds == 0


async def test_killing_either_service_loses_nothing_and_counts_nothing_twice(tmp_path):
    async with running_stack(tmp_path, {"WORKCELL_POOL_SIZE": 0}) as stack:
        held, ann = Pause(DONE | PAID), as_tenant(stack, "ann")
        began = time.time()
        box = await create(Stub(stack._sandbox_channel, "ann"))
        created = time.time()
        await total_of(ann)
        task = stack.start([bash("true") | PAID, held])
        await held.asked.wait()
        await task.until("tool_result")

        await stack.agent.kill()
        await stack.sandbox.kill()
        held.go.set()
        await stack.sandbox.start()
        await stack.agent.start()
        (await stack.watch(task.id).finish()).assert_succeeded()
        await stack.sandboxes()  # the channel has found the new service
        alive = time.time() - created
        await box.delete()

        total = await total_of(stack)
        assert (total.tasks, total.tokens, total.cost_usd) == (1, 220, 0.5)
        assert alive <= (seconds := (await total_of(ann)).sandbox_seconds) <= time.time() - began
        await stack.sandbox.kill()
        assert (await total_of(ann)).sandbox_seconds == seconds


async def test_the_command_line_the_client_and_http_agree(frontend, workcell, ann, bob):
    formula = '=HYPERLINK("http://example.com","x")'
    frontend.stack.model.add_model(formula)
    await ann.agent.run([DONE | PAID], model={"primary": formula})
    await bob.agent.run([DONE | PAID])

    table = [line.split()[:6] for line in (await workcell("usage")).out.splitlines()]
    for tenant in (ann, bob):
        assert [tenant.name, "1", "1", "0", "110", "0.2500"] in table
    assert table[-1][0] == "Total"
    own = await workcell("usage", "--by", "tenant,model", "--csv", "--since", "1d", token=ann.token)
    (row,) = [row for row in csv.DictReader(own.out.splitlines()) if row["model"]]
    assert (row["tenant"], row["model"], row["cost_usd"]) == (ann.name, f"'{formula}", "0.250000")
    assert (await workcell("usage", "--until", "2020-01-01")).err == "Nothing was used.\n"
    assert (
        "Only the operator" in (await workcell("usage", "--tenant", bob.name, token=ann.token)).err
    )

    fields = {"group_by": ["tenant", "day", "model"], "page_size": 2}
    async with Client(frontend.agent.address, token=TOKEN) as client:
        whole = await client.usage(**fields)
        client.tenant = bob.name
        assert (await client.usage()).total.tokens == 110
    assert sum(row.tokens for row in whole.rows) == whole.total.tokens >= 220
    reply = (await frontend.http.get("/usage", params=fields)).json()
    assert [row["tenant"] for row in reply["rows"]] == [row.tenant for row in whole.rows[:2]]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"group_by": ["week"]}, "tenant, day, model"),
        ({"tenant": "Not a name"}, "not a tenant's name"),
        ({"tenant": "ann", "all_tenants": True}, "not both"),
        ({"start_time": {"seconds": 9}, "end_time": {"seconds": 1}}, "before start_time"),
        ({"group_by": ["day"], "page_token": "WyJ4Il0="}, "page_token"),
        ({"group_by": ["day"], "page_token": "é"}, "page_token"),
    ],
)
async def test_a_bad_request_is_told_why(frontend, fields, said):
    error = await refusal(frontend.stack.rpc("GetUsage", **fields))
    assert error.code.name == "INVALID_ARGUMENT" and said in error.message
