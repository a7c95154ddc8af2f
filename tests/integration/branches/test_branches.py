"""Plans that are tried at the same time, and what the task makes of them."""

import uuid

import pytest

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
from tests.integration.projects.forge import serving_git
from tests.support.services import eventually
from tests.support.stack import DONE, bash, call, refusal, together, workspace
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow
STAMP = "cat /proc/sys/kernel/random/uuid >/tmp/stamp"
# Like a database, it can't start on the files of one that is running.
SERVICE = {"command": "mkdir /tmp/lock && touch /tmp/up && sleep 600", "ready": "test -e /tmp/up"}


async def test_the_first_verified_patch_wins_and_stops_the_rest(stack):
    go = Gate()
    task = branched(
        stack,
        [ENDLESS],
        [go(bash("ls; echo 42 >answer")), {"text": "It was one short."}],
        [WRONG, DONE],
        before=[bash("touch early"), call("read_file", path="answer")],
        max_check_rounds=1,
    )
    await until_seen(task, "tool_output", condition=is_waiting)
    await until_seen(task, "branch_ended")
    go.set()
    result = (await task.finish()).assert_succeeded().result

    assert (result.verified, result.output) == (True, "It was one short.")
    assert result.patch.changed_files == ["answer"] and b"+42" in result.patch.diff
    assert (endings(task), chosen(task)) == (["BRANCH_STOPPED", True, "CHECKS_FAILED"], [2])
    assert "can only read" in result.trace[0].error
    assert of_branch(task, 2, "tool_result")[0].output == "answer"
    assert "branch stopped" in of_branch(task, 1, "tool_result")[0].error
    assert of_branch(task, 1, "tool_output")[0].text == "waiting\n"
    assert sorted(entry.branch for entry in result.trace) == [0, 0, 0, 1, 2, 3]
    assert [len(of_branch(task, n, "check")) for n in range(4)] == [1, 0, 1, 1]
    assert [each.steps for each in result.branches] == [1, 2, 2] and result.steps == 8
    planning = sum(turn.usage.cost_usd for turn in of_branch(task, 0, "model_turn"))
    spent = sum(each.usage.cost_usd for each in result.branches)
    assert planning + spent == pytest.approx(result.usage.cost_usd)
    stored = [event.sequence for event in task.events if event.sequence]
    assert stored == list(range(1, len(stored) + 1))
    await until_tidy(stack, task)

    # A follow-up has the winner's conversation and sandbox, and a rewind can have a loser's.
    look = [bash("cat answer; ls"), FIX, DONE]
    onwards = await stack.run(look, continue_task_id=task.id, branches=1)
    assert onwards.assert_succeeded().result.trace[0].output == "42\nanswer"
    assert onwards.of("sandbox_changed")[0] == of_branch(task, 2, "sandbox_changed")[0]
    assert "one short" in onwards.told and "branch stopped" not in onwards.told
    at = {"continue_task_id": task.id, "at_sequence": result.branches[0].last_sequence}
    rewound = await stack.run(look, branches=1, **at)
    assert rewound.assert_succeeded().result.trace[0].output == "41\nanswer\ntried"
    assert "branch stopped" in rewound.told and "one short" not in rewound.told


@pytest.mark.parametrize(
    "fields",
    [{}, {"no_setup_cache": True}, {"no_setup_cache": True, "services": [SERVICE]}],
    ids=["cached", "uncached", "service"],
)
async def test_the_setup_runs_once_for_all_branches(stack, fields):
    show = "cat /tmp/stamp" + "; grep -qs ^sleep /proc/*/cmdline" * ("services" in fields)
    go = Gate()
    looks = [bash(show), go(GIVE_UP)]
    task = branched(stack, looks, looks, looks, setup=[f"{STAMP} # {uuid.uuid4()}"], **fields)
    await until_seen(task, "tool_result", 4)
    go.set()
    await task.finish()

    stamps = [of_branch(task, n, "tool_result")[0].output for n in (1, 2, 3)]
    assert len(stamps[0]) == 36 and stamps[1] == stamps[2]
    assert stamps[0] == stamps[1] or "services" in fields
    assert not any(event.branch and event.HasField("setup") for event in task.events)


async def test_a_follow_up_forks_a_setup_that_ran_on_the_agents_changes(stack):
    fields = {"setup": [f"cp answer /tmp/built; {STAMP}"], "workspace": workspace(FILES)}
    first = await stack.run([WRONG, call("run_setup"), DONE], **fields)
    look = bash("cat answer /tmp/built /tmp/stamp")
    go, plans = Gate(), {"continue_task_id": first.id, "checks": [CHECK], "branches": 2}
    task = branched(stack, [look, GIVE_UP], [look, go(FIX), DONE], **plans)
    await task.until("branch_ended")
    go.set()

    result = (await task.finish()).result
    seen = [of_branch(task, n, "tool_result")[0].output for n in (1, 2)]
    assert seen[0] == seen[1] and seen[0].startswith("43\n43\n")
    assert result.verified and b"-43\n+42" in result.turn_patch.diff
    await until_tidy(stack, task)


async def test_a_setup_that_leaves_a_process_runs_for_each_branch(stack):
    go = Gate()
    looks = [bash("grep -qs ^sleep /proc/*/cmdline && echo running"), go(GIVE_UP)]
    task = branched(stack, looks, looks, setup=["sleep 600 >/dev/null 2>&1 &"])
    await until_seen(task, "tool_result", 3)
    go.set()
    await task.finish()

    assert [of_branch(task, n, "tool_result")[0].output for n in (1, 2)] == ["running"] * 2


async def test_with_no_branch_verified_the_result_is_the_closest(stack):
    half = [bash("echo 42 >answer"), DONE]
    fields = {"checks": [CHECK, "test -e more"], "max_check_rounds": 1}
    task = await branched(stack, [GIVE_UP], [WRONG, DONE], half, **fields).finish()

    result = task.result
    assert (result.error.reason, result.verified) == ("CHECKS_FAILED", False)
    assert "branch 3 came closest" in result.error.message
    assert (endings(task), chosen(task)) == (["GAVE_UP", "CHECKS_FAILED", "CHECKS_FAILED"], [3])
    assert b"+42" in result.patch.diff and [c.passed for c in result.checks] == [True, False]

    # The follow-up inherits `branches`, and each of its branches has that patch.
    more = [bash("cat answer; touch more"), DONE]
    again = await branched(stack, [GIVE_UP], [GIVE_UP], more, continue_task_id=task.id).finish()
    assert again.assert_succeeded().result.patch.changed_files == ["answer", "more"]
    assert again.result.turn_patch.changed_files == ["more"]
    assert of_branch(again, 3, "tool_result")[0].output == "42"


async def test_a_branch_that_changes_nothing_does_not_win(stack):
    go = Gate()
    task = branched(stack, [DONE], [go(FIX), DONE], checks=["true"])
    await task.until("branch_ended")
    go.set()

    assert (await task.finish()).result.verified
    assert (endings(task), chosen(task)) == ([False, True], [2])


async def test_the_budget_is_shared_and_an_answer_is_still_checked_once_it_is_spent(stack):
    go, answered = Gate(), Gate()
    slow_check = f"{CHECK} && sleep 1"
    wanders = [answered(bash("true")), *[bash("true")] * 5]
    task = branched(stack, wanders, [FIX, go(DONE)], checks=[slow_check], budget={"max_steps": 4})
    await until_seen(task, "tool_result", 2)
    go.set()
    await task.until("model_turn")
    answered.set()

    assert (await task.finish()).assert_succeeded().result.steps == 4
    assert endings(task) == ["MAX_STEPS", True]


async def test_cancelling_stops_every_branch_and_keeps_a_patch(stack):
    task = branched(stack, [Gate()(DONE)], [ENDLESS], [ENDLESS])
    await until_seen(task, "tool_output", 2, is_waiting)
    await stack.rpc("CancelTask", task_id=task.id)
    result = (await task.finish()).result

    assert result.status == pb.TASK_STATUS_CANCELLED
    assert (endings(task), chosen(task)) == (["CANCELLED"] * 3, [2])
    assert result.patch.changed_files == ["tried"]
    assert len(task.of("tool_call")) == len(task.of("tool_result"))
    await until_tidy(stack, task)


async def test_a_cancelled_task_prefers_a_patch_to_a_branch_that_changed_nothing(stack):
    task = branched(stack, [DONE], [ENDLESS], checks=["true"])
    await until_seen(task, "branch_ended")
    await until_seen(task, "tool_output", condition=is_waiting)
    await stack.rpc("CancelTask", task_id=task.id)

    assert (await task.finish()).result.patch.changed_files == ["tried"]


async def test_the_turn_that_proposes_is_finished_before_any_branch_starts(stack):
    turn = together(propose(stack, SOLVES, [GIVE_UP]), call("lookup"), bash("touch early"))
    lookup = {"name": "lookup", "read_only": True}
    task = stack.start(
        [turn], workspace=workspace(FILES), checks=[CHECK], branches=2, client_tools=[lookup]
    )
    await task.answer(await task.until("input_needed"), output="Found.")
    await task.until("branch_started")

    names = [each.name for each in of_branch(task, 0, "tool_result")]
    assert names == ["propose_plans", "lookup", "bash"]
    assert (await task.finish()).assert_succeeded().result.patch.changed_files == ["answer"]


async def test_a_message_reaches_every_branch(stack):
    go = Gate()
    task = branched(stack, [bash("true"), go(WRONG), GIVE_UP], [FIX, go(DONE), DONE])
    await until_seen(task, "tool_result", 3)
    await stack.rpc("SendMessage", task_id=task.id, text="Mind the newline.")
    go.set()
    await task.finish()

    assert task.result.verified
    told = [[each.text for each in of_branch(task, n, "user_message")] for n in (0, 1, 2)]
    assert told == [[], ["Mind the newline."], ["Mind the newline."]]


async def test_a_branch_waits_for_its_approval_while_the_others_go_on(stack):
    go = Gate()
    task = branched(stack, [WRONG], [FIX, go(DONE)], SOLVES, permission_mode=pb.PERMISSION_MODE_ASK)
    await until_seen(task, "input_needed", 3)
    asked = {needed.branch: needed for needed in task.of("input_needed")}
    await task.answer(asked[2], approve=True)
    await task.until("files_changed")  # its worker is now held by the model
    pending = (await stack.rpc("GetTask", task_id=task.id)).task.pending_inputs
    assert sorted(needed.branch for needed in pending) == [1, 3]
    await task.answer(asked[3], approve=True)
    await task.finish()

    assert (endings(task), chosen(task)) == (["BRANCH_STOPPED", "BRANCH_STOPPED", True], [3])
    assert [answer.accepted for answer in of_branch(task, 1, "input_answered")] == [False]
    assert "effect" not in of_branch(task, 1, "tool_result")[0].error
    assert (await refusal(task.answer(asked[1], approve=True))).reason == "ALREADY_ANSWERED"


async def test_a_task_counts_as_waiting_only_while_all_its_branches_do(stack):
    asks, answers, lookup = Gate(), Gate(), call("lookup")
    turns = [asks(lookup), answers(FIX), DONE]
    task = branched(stack, [lookup], turns, client_tools=[{"name": "lookup"}])

    async def is_asleep():
        return (await stack.rpc("GetTask", task_id=task.id)).task.status == pb.TASK_STATUS_WAITING

    await task.until("input_needed")
    assert not await is_asleep()
    asks.set()
    needed = await task.until("input_needed")
    await eventually(is_asleep)
    await task.answer(needed, output="Found.")
    await task.until("input_answered")
    assert not await is_asleep()
    answers.set()
    assert (await task.finish()).result.verified


async def test_in_plan_mode_the_caller_approves_the_plans_and_runs_each_branchs_tools(stack):
    asks = call("lookup")
    turns = [
        call("propose_plans", plans=["Only one."]),
        propose(stack, [DONE], [DONE]),
        propose(stack, [asks, GIVE_UP], [asks, *SOLVES]),
    ]
    task = stack.start(
        turns,
        workspace=workspace(FILES),
        checks=[CHECK],
        branches=2,
        permission_mode=pb.PERMISSION_MODE_PLAN,
        client_tools=[{"name": "lookup"}],
    )
    await task.answer(await task.until("input_needed"), deny="Think again.")
    needed = await task.until("input_needed")
    assert turns[2]["tool_calls"][0]["arguments"]["plans"][1] in needed.preview
    await task.answer(needed, approve=True)
    await until_seen(task, "input_needed", 4)
    for needed in task.of("input_needed")[2:]:
        await task.answer(needed, output=f"For {needed.branch}.")

    assert (await task.finish()).result.verified
    assert "exactly 2 plans" in task.result.trace[0].error
    assert of_branch(task, 2, "tool_result")[0].output == "For 2."


async def test_a_model_that_proposes_nothing_is_reminded_once(stack):
    fields = {"workspace": workspace(FILES), "checks": ["true"], "branches": 2}
    same = call("propose_plans", plans=["Add one.", " add  ONE. "])
    task = await stack.run([{"text": "1. Add. 2. Multiply."}, same, {"text": "41."}], **fields)

    result = task.assert_succeeded().result
    assert (result.output, result.verified, result.branches) == ("41.", False, [])
    assert "propose_plans" in task.of("user_message")[0].text
    assert "same as another" in result.trace[0].error


async def test_only_the_winner_is_published(stack, tmp_path):
    with serving_git(tmp_path) as forge:
        repository, go = forge(), Gate()
        fields = {"workspace": repository.workspace(), "publish": {"branch": "fix"}}
        task = branched(stack, [ENDLESS], [go(FIX), DONE], **fields)
        await until_seen(task, "tool_output", condition=is_waiting)
        go.set()
        result = (await task.finish()).assert_succeeded().result

        assert result.published.commit == repository.git("rev-parse", "fix")
        assert repository.git("diff", "--name-only", "fix~", "fix") == "answer"
        assert len(of_branch(task, 0, "push")) == len(task.of("push")) == 2
