"""Branches in a tenant with little room, across restarts, and on the command line."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from agent_service.store.sqlite.database import DATABASE_FILE
from tests.integration.branches.support import (
    CHECK,
    ENDLESS,
    FILES,
    FIX,
    GIVE_UP,
    SOLVES,
    WRONG,
    Gate,
    branched,
    chosen,
    endings,
    is_waiting,
    of_branch,
    propose,
    until_seen,
    until_tidy,
)
from tests.integration.tenants.support import Operator, audit
from tests.support import command
from tests.support.folders import write
from tests.support.services import TOKEN, clean_environment, eventually
from tests.support.stack import DONE, bash, call, docker, running_stack, together, workspace
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow
GATED = "echo ran >>runs; echo waiting; until [ -e /tmp/go ]; do sleep 0.05; done; cat runs"
TENANTS = {
    "*": {"sandboxes": 2, "checkpoints": 0},
    "full": {"stored_bytes": 300_000},
    "poor": {"daily_usd": 1e-9},
}
LIMITS = {"WORKCELL_TENANT_LIMITS": json.dumps(TENANTS)}


@pytest.fixture(scope="module")
async def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("branches")
    async with running_stack(folder, LIMITS | {"WORKCELL_POOL_SIZE": 0}, **LIMITS) as stack:
        yield stack
        assert '"level": "error"' not in stack.agent.log()


def sandbox_of(task, branch):
    """The first branch has the task's own."""
    changes = of_branch(task, 0, "sandbox_changed") + of_branch(task, branch, "sandbox_changed")
    return changes[-1].sandbox_id


async def restart(stack, task):
    await stack.agent.kill()
    await stack.agent.start()
    task.reconnect()


async def test_after_a_crash_each_branch_attaches_to_its_own_command(own):
    task = branched(own, [bash(GATED), GIVE_UP], [bash(GATED), *SOLVES], [ENDLESS])
    await until_seen(task, "tool_output", 3, is_waiting)

    await restart(own, task)
    await own.exec_in(sandbox_of(task, 1), "touch /tmp/go")
    await task.until("branch_ended")
    await restart(own, task)
    await own.exec_in(sandbox_of(task, 2), "touch /tmp/go")
    await task.finish()

    assert (endings(task), chosen(task)) == (["GAVE_UP", True, "BRANCH_STOPPED"], [2])
    assert [of_branch(task, n, "tool_result")[0].output for n in (1, 2)] == ["waiting\nran"] * 2
    assert len(task.requests) == task.result.steps == 7
    assert len(task.of("branch_started")) == 3
    await until_tidy(own, task)


@pytest.mark.parametrize(
    "write",
    [
        "INSERT ON events WHEN NEW.kind = 'branch_ended'",
        "UPDATE ON sandboxes WHEN NEW.keep_until = 0 AND EXISTS "
        "(SELECT 1 FROM events WHERE kind = 'branch_ended')",
    ],
)
async def test_a_run_that_stops_as_a_branch_ends_neither_loses_nor_keeps_a_sandbox(tmp_path, write):
    def change_database(statement):
        with closing(sqlite3.connect(tmp_path / DATABASE_FILE)) as database:
            database.execute(statement)

    async def first_is_deleted():
        return sandbox_of(task, 1) not in await stack.sandboxes()

    async with running_stack(tmp_path, {"WORKCELL_POOL_SIZE": 0}) as stack:
        # Unlike RAISE, this gives the kind of error that a failing database does.
        change_database(f"CREATE TRIGGER fail BEFORE {write} BEGIN SELECT json('{{'); END")
        go, give_up = Gate(), Gate()
        task = branched(stack, [bash("true"), give_up(GIVE_UP)], [FIX, go(DONE)])
        await task.until("files_changed")
        give_up.set()
        await eventually(lambda: "run_failed" in stack.agent.log())
        change_database("DROP TRIGGER fail")
        await eventually(first_is_deleted)
        go.set()

        assert endings(await task.finish()) == ["GAVE_UP", True]
        assert pb.SANDBOX_STATE_LOST not in [each.state for each in task.of("sandbox_changed")]


async def test_waiting_branches_are_cancelled_after_a_restart(own):
    task = branched(own, SOLVES, SOLVES, permission_mode=pb.PERMISSION_MODE_ASK)
    await until_seen(task, "input_needed", 2)
    await restart(own, task)
    await own.rpc("CancelTask", task_id=task.id)

    assert endings(await task.finish()) == ["CANCELLED"] * 2
    await until_tidy(own, task)


async def test_a_branchs_lost_sandbox_is_forked_again_with_its_changes(own):
    go = Gate()
    turns = [FIX, go(bash("true")), bash("cat answer /tmp/built"), DONE]
    fields = {"setup": ["echo built >/tmp/built"], "no_setup_cache": True}
    task = branched(own, [Gate()(DONE)], turns, **fields)
    await task.until("files_changed")
    container = await docker("ps", "-q", "--filter", f"name={sandbox_of(task, 2)}")
    await docker("rm", "--force", "--volumes", container.strip())
    go.set()

    assert (await task.finish()).result.verified
    assert of_branch(task, 2, "tool_result")[-1].output == "42\nbuilt"
    assert len(of_branch(task, 2, "setup")) == 1  # its verification's


async def test_branches_take_turns_in_a_tenant_with_two_sandboxes_and_no_checkpoints(own):
    tenant, go = (await Operator(own).tenant()).agent, Gate()
    # Whichever plans get the room first, both fail at first, and the third has to wait.
    turns = [WRONG, go(DONE), FIX, DONE]
    task = branched(tenant, turns, turns, turns, setup=["true"])
    await until_seen(task, "files_changed", 2)
    assert len({event.branch for event in task.events if event.HasField("model_turn")} - {0}) == 2
    go.set()

    assert (await task.finish()).result.verified
    states = [change.state for change in task.of("sandbox_changed")]
    assert pb.SANDBOX_STATE_RELEASED in states and pb.SANDBOX_STATE_LOST not in states


async def test_a_branch_that_has_no_room_until_the_caller_answers_lets_the_task_sleep(own):
    tenant = await Operator(own).tenant()
    asks = [WRONG, GIVE_UP]
    task = branched(tenant.agent, asks, asks, asks, permission_mode=pb.PERMISSION_MODE_ASK)
    await until_seen(task, "input_needed", 2)

    def refusals():
        return len(audit(own.sandbox, tenant=tenant.name, reason="TENANT_SANDBOXES"))

    async def is_asleep():
        before = refusals()
        await asyncio.sleep(1.5)
        return before and refusals() == before

    await eventually(is_asleep)
    for number in range(3):
        await until_seen(task, "input_needed", number + 1)
        await task.answer(task.of("input_needed")[number], deny="No.")

    assert endings(await task.finish()) == ["GAVE_UP"] * 3


async def test_a_waiting_branch_is_stopped_in_a_tenant_whose_storage_is_full(own):
    tenant, go = (await Operator(own).tenant("full")).agent, Gate()
    fills = [go(bash("head -c 600000 /dev/urandom | base64 >big")), Gate()(DONE)]
    task = branched(tenant, [call("lookup")], fills, client_tools=[{"name": "lookup"}])
    await task.until("input_needed")
    go.set()
    await task.until("files_changed")
    await tenant.rpc("CancelTask", task_id=task.id)

    assert (await task.finish()).result.patch.changed_files == ["big"]


async def test_a_tenant_that_cannot_pay_for_the_next_model_keeps_the_patch(own):
    tenant = (await Operator(own).tenant("poor")).agent
    model = {"escalation": ["openai/gpt-6-luna", "anthropic/claude-sonnet-5.5"]}
    task = await tenant.run([together(WRONG, GIVE_UP)], workspace=workspace(FILES), model=model)

    assert b"+43" in task.result.patch.diff and not task.of("attempt_started")


async def test_the_command_line_says_whose_each_line_is(own, tmp_path):
    cheap, strong = "openai/gpt-6-luna", "anthropic/claude-sonnet-5.5"
    plans = propose(own, [GIVE_UP], [bash("echo one; echo two; echo 42 >answer"), DONE])
    goal = own.script([lambda body: GIVE_UP if body["model"] == cheap else plans])
    ended = await command.run(
        *(command.WORKCELL, "run", goal, "--server", own.agent.address, "--check", CHECK),
        *("--branches", "2", "--escalation", f"{cheap},{strong}", "--no-setup", "--apply"),
        env=clean_environment(WORKCELL_TOKEN=TOKEN, WORKCELL_DATA_DIR=tmp_path / "data"),
        cwd=write(tmp_path / "project", FILES),
    )

    assert ended.code == 0, ended
    for text in (
        f"Attempt 2 on {strong}, after GAVE_UP\n",
        "branch 1 | GAVE_UP: This way leads nowhere.\n",
        "branch 2 |     one\nbranch 2 |     two\n",
        "branch 2 | Verified\nGoing on with branch 2\n\nDone.\n",
        f"\n    {cheap}: ",
    ):
        assert text in ended.out, ended.out
    assert (tmp_path / "project/answer").read_text() == "42\n"
