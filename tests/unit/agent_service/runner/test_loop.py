"""The loop, from a stored task to its result, with a fake model and fake sandboxes."""

import asyncio
import threading

import pytest
import sqlalchemy as sa

from agent_service.journal.inbox import MESSAGE_PREFIX, answer_key
from agent_service.journal.repetition import STOP_AT_REPEATS, WARN_AT_REPEATS
from agent_service.journal.state import REBUILT
from agent_service.model.protocol import ModelError
from agent_service.runner.loop import REPETITION_WARNING
from agent_service.store.inboxes import CANCEL_KEY, InboxMessage
from agent_service.tools.permissions.policy import DENY, Decision, Policy
from tests.unit.agent_service.runner.fakes import calls, says
from workcell.agent import v1 as pb

DONE = says("Done.")
ASK = pb.PERMISSION_MODE_ASK


def bash(command):
    return calls("bash", command=command)


async def answer(runner, **fields):
    needed = (await runner.events())[-1].input_needed
    body = pb.AnswerToolCallRequest(**fields).SerializeToString()
    await runner.post(answer_key(needed.call_id, needed.kind), body)


async def test_an_answer_needs_no_sandbox(runner):
    result = await runner.run(DONE)

    assert (result.status, result.output) == (pb.TASK_STATUS_SUCCEEDED, "Done.")
    assert not runner.services.sandboxes.created


async def test_a_calls_result_goes_back_to_the_model(runner, model):
    result = await runner.run(bash("echo hello"), DONE)

    assert [event.WhichOneof("kind") for event in await runner.events()] == [
        *("started", "model_turn", "tool_call", "sandbox_changed", "tool_result"),
        *("model_turn", "finished"),
    ]
    assert model.histories[1][-1].text == "hello"
    assert (result.steps, result.usage.prompt_tokens) == (2, 200)


@pytest.mark.parametrize(("command", "together"), [("echo 1", True), ("echo " + "x" * 600, False)])
async def test_a_turn_shares_its_commit_with_a_call_that_is_quick_to_judge(
    runner, store, command, together
):
    lengths, counting = set(), sa.text("SELECT count(*) FROM events")
    sa.event.listen(store.database._engine, "commit", lambda c: lengths.add(c.scalar(counting)))
    result = await runner.run(bash(command), DONE)

    _, turn, announced, *_ = await runner.events()
    assert (turn.sequence not in lengths) == together and announced.sequence in lengths
    assert (announced.tool_call.call_id, announced.tool_call.step) == ("call_2_1", 1)
    assert [entry.output for entry in result.trace] == [command.removeprefix("echo ")]


async def test_a_turn_is_stored_before_the_artifact_of_its_oversized_call(runner, store):
    lengths = set()
    counting = sa.text("SELECT count(*) FROM events WHERE NOT EXISTS (SELECT 1 FROM artifacts)")
    sa.event.listen(store.database._engine, "commit", lambda c: lengths.add(c.scalar(counting)))
    await runner.run(calls("read_file", path="a", padding="x" * 1_000_000), DONE)

    _, turn, announced, *_ = await runner.events()
    assert announced.clipped_artifact_id and turn.sequence in lengths


@pytest.mark.parametrize(
    "turn", [bash(")+" * 200), calls("write_file", path="a/" * 10_000, content="")]
)
async def test_a_call_that_is_slow_to_judge_is_judged_off_the_event_loop(runner, monkeypatch, turn):
    threads = []

    def decide(*_):
        threads.append(threading.current_thread())
        return Decision(DENY, "the test")

    monkeypatch.setattr(Policy, "decide", decide)
    await runner.run(turn, DONE)

    assert threads and threading.current_thread() not in threads


async def test_a_bad_call_is_a_result_and_no_failure(runner):
    result = await runner.run(calls("fly"), calls("bash", script="x"), bash("rm -rf /"), DONE)

    unknown, invalid, denied = (entry.error for entry in result.trace)
    assert "no tool 'fly'" in unknown and "not valid" in invalid and "not permitted" in denied
    assert result.status == pb.TASK_STATUS_SUCCEEDED


async def test_the_budget_is_checked_before_each_turn(runner, model):
    result = await runner.run(bash("echo 1"), bash("echo 2"), DONE, budget=pb.Budget(max_steps=2))

    assert result.error.reason == "MAX_STEPS"
    assert model.replies == [DONE]


async def test_a_model_that_fails_ends_the_task_with_its_reason(runner):
    result = await runner.run(ModelError("MODEL_UNAVAILABLE", "Both are down."))

    assert (result.status, result.error.reason) == (pb.TASK_STATUS_FAILED, "MODEL_UNAVAILABLE")


async def test_an_agent_that_repeats_itself_is_warned_and_then_stopped(runner, model):
    result = await runner.run(*(bash("false no") for _ in range(STOP_AT_REPEATS)))

    assert model.histories[WARN_AT_REPEATS][-1].text == REPETITION_WARNING
    assert (result.error.reason, result.steps) == ("STUCK", STOP_AT_REPEATS)


async def test_giving_up_ends_the_task_with_the_agents_reason(runner, model):
    result = await runner.run(calls("give_up", reason="No way."), DONE)

    assert (result.error.reason, result.error.message) == ("GAVE_UP", "No way.")
    assert model.replies == [DONE]


async def test_a_sub_agent_has_its_own_history_and_shares_the_budget(runner, model):
    result = await runner.run(calls("task", goal="Count them."), says("Three."), DONE)

    [brief] = model.histories[1]
    assert brief.text.endswith("Count them.")
    assert (model.histories[2][-1].text, result.steps) == ("Three.", 3)


async def test_a_call_waits_for_its_approval(runner, sandboxes):
    await runner.admit(bash("echo 1"), bash("echo 2"), DONE, permission_mode=ASK)

    assert await runner.work() and not sandboxes[0].commands
    await answer(runner, deny="Not that.")
    assert await runner.work()
    await answer(runner, approve=True)
    assert await runner.work() is None

    assert "Not that." in (await runner.result()).trace[0].error
    assert [*sandboxes[0].commands.values()] == ["echo 2"]


async def test_a_worker_that_is_stopped_in_a_command_is_resumed_in_it(runner, model, sandboxes):
    await runner.admit(bash("sleep once"), DONE)
    worker = asyncio.create_task(runner.work())
    await sandboxes[0].sleeping.wait()
    worker.cancel()
    await asyncio.wait([worker])

    sandboxes[0].wake.set()
    await runner.work()

    assert [entry.output for entry in (await runner.result()).trace] == ["once"]
    assert (len(sandboxes[0].commands), len(model.histories)) == (1, 2)


async def test_a_command_whose_sandbox_is_lost_is_not_repeated(runner, model, sandboxes):
    result = await runner.run(bash("crash"), bash("echo again"), DONE)

    assert "outcome is unknown" in result.trace[0].error
    assert "sandbox was replaced" in model.histories[1][-1].text
    assert [*sandboxes[1].commands.values()] == ["echo again"]


async def test_a_call_that_an_older_guest_refuses_runs_in_a_new_sandbox(runner, model, sandboxes):
    sandboxes[0].is_outdated = True
    result = await runner.run(bash("echo new"), DONE)

    assert result.trace[0].output == "new"
    assert model.histories[1][-1].text == REBUILT


async def test_cancelling_kills_the_command_and_closes_its_call(runner, sandboxes):
    await runner.admit(bash("sleep"))
    worker = asyncio.create_task(runner.work())
    await sandboxes[0].sleeping.wait()
    await runner.post(CANCEL_KEY)
    await worker

    result = await runner.result()
    assert result.status == pb.TASK_STATUS_CANCELLED and sandboxes[0].was_killed
    assert "stopped before this call finished" in result.trace[0].error


async def test_a_message_that_crosses_the_answer_is_still_read(runner, model):
    async def answer_as_the_caller_writes():
        message = InboxMessage(f"{MESSAGE_PREFIX}1", b"One more thing.")
        await runner.services.store.inboxes.post(runner.task_id, message)
        return DONE

    result = await runner.run(answer_as_the_caller_writes, says("That too."))

    assert (model.histories[1][-1].text, result.output) == ("One more thing.", "That too.")
