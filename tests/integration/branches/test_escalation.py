"""Models that are tried in turn."""

import json

import pytest

from tests.integration.branches.support import (
    CHECK,
    FILES,
    FIX,
    GIVE_UP,
    SOLVES,
    WRONG,
    chosen,
    endings,
    of_branch,
    propose,
)
from tests.support.stack import DONE, bash, call, refusal, workspace
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow
CHEAP, MIDDLE, STRONG = "openai/gpt-6-luna", "scripted/blind", "anthropic/claude-sonnet-5.5"
SECRET = "s3cr3t-9f8e7d6c5b4a"


def by_model(**scripts):
    """Turns that depend on the model that is asked."""
    names = {CHEAP: "cheap", MIDDLE: "middle", STRONG: "strong"}
    longest = max(map(len, scripts.values()))
    return [lambda body, n=n: scripts[names[body["model"]]][n] for n in range(longest)]


def run(stack, turns, models=(CHEAP, STRONG), **fields):
    defaults = {"workspace": workspace(FILES), "checks": [CHECK], "max_check_rounds": 1}
    return stack.run(turns, model={"escalation": models}, **defaults | fields)


def opening(request):
    return json.dumps(request["messages"][1]["content"])


def attempts(task):
    return [(each.model, each.previous_error.reason) for each in task.of("attempt_started")]


async def test_each_model_starts_over_with_what_the_earlier_ones_learnt(stack):
    turns = by_model(
        cheap=[WRONG, {"text": "It is 43, surely."}],
        middle=[bash("touch junk"), GIVE_UP],
        strong=[bash("cat answer; ls; echo 42 >answer"), DONE],
    )
    task = await run(stack, turns, [CHEAP, MIDDLE, STRONG])

    result = task.assert_succeeded().result
    assert task.of("started")[0].model == CHEAP
    assert attempts(task) == [(MIDDLE, "CHECKS_FAILED"), (STRONG, "GAVE_UP")]
    assert result.verified and result.trace[-1].output == "41\nanswer"
    told = opening(task.requests[-1])
    for lesson in (CHEAP, "+43", "It is 43, surely.", "leads nowhere", "It changed: junk"):
        assert lesson in told
    costs = {model: usage.cost_usd for model, usage in result.usage_by_model.items()}
    for model in (CHEAP, MIDDLE, STRONG):
        own = [turn.usage.cost_usd for turn in task.of("model_turn") if turn.model == model]
        assert len(own) == 2 and costs[model] == pytest.approx(sum(own))
    assert sum(costs.values()) == pytest.approx(result.usage.cost_usd)

    # A follow-up starts on the cheapest again, unless it names its own models.
    for model, asked in [
        ({}, [CHEAP, MIDDLE, STRONG]),
        ({"primary": STRONG}, [STRONG]),
        ({"escalation": [MIDDLE]}, [MIDDLE]),
    ]:
        onwards = await stack.run([GIVE_UP], continue_task_id=task.id, model=model)
        assert [each["model"] for each in onwards.requests] == asked


async def test_a_model_that_succeeds_is_the_only_one_asked(stack):
    task = await run(stack, SOLVES)

    assert task.result.verified and list(task.result.usage_by_model) == [CHEAP]


async def test_each_model_has_its_attempts_and_the_last_failure_is_the_tasks(stack):
    turns = by_model(cheap=[call("math", expression="1")] * 10, strong=[GIVE_UP])
    task = await run(stack, turns, attempts=2, tools=["math", "give_up"])

    assert attempts(task) == [(CHEAP, "STUCK"), (STRONG, "STUCK"), (STRONG, "GAVE_UP")]
    assert task.result.error.reason == "GAVE_UP"


@pytest.mark.parametrize(("max_steps", "share"), [(0, 100), (60, 30), (25, 20)])
async def test_a_model_that_wanders_leaves_the_next_its_share_of_the_steps(stack, max_steps, share):
    wanders = [call("math", expression=f"{n} + 1") for n in range(200)]
    turns = by_model(cheap=wanders, strong=[DONE])
    fields = {"tools": ["math"], "budget": {"max_steps": max_steps}}
    task = await stack.run(turns, model={"escalation": [CHEAP, STRONG]}, **fields)

    assert attempts(task) == [(STRONG, "STUCK")]
    assert task.assert_succeeded().result.steps == share + 1


async def test_the_next_model_needs_its_own_plan_approved(stack):
    turns = by_model(
        cheap=[call("exit_plan", plan="Add one."), GIVE_UP],
        strong=[WRONG, call("exit_plan", plan="Write it anew."), *SOLVES],
    )
    mode = {"permission_mode": pb.PERMISSION_MODE_PLAN, "workspace": workspace(FILES)}
    task = stack.start(turns, model={"escalation": [CHEAP, STRONG]}, **mode)
    await task.answer(await task.until("input_needed"), approve=True)
    await task.until("attempt_started")

    assert "can only read" in (await task.until("tool_result")).error
    await task.answer(await task.until("input_needed"), approve=True)
    assert b"+42" in (await task.finish()).assert_succeeded().result.patch.diff


async def test_a_second_attempt_hears_which_plans_failed_and_needs_its_own_approved(stack):
    rounds = [propose(stack, [GIVE_UP], [GIVE_UP]), propose(stack, SOLVES, [GIVE_UP])]
    failed = rounds[0]["tool_calls"][0]["arguments"]["plans"]
    goal = f"{stack.script([])} Make the answer right, whatever it takes."
    stack.model.script(goal, [lambda _: rounds.pop(0)])
    request = {"workspace": workspace(FILES), "checks": [CHECK], "branches": 2, "attempts": 2}
    task = stack.submit(
        pb.RunTaskRequest(goal=goal, permission_mode=pb.PERMISSION_MODE_PLAN, **request)
    )
    await task.answer(await task.until("input_needed"), approve=True)
    await task.until("attempt_started")

    assert (await task.until("tool_call")).decision == pb.PERMISSION_ACTION_ASK
    await task.answer(await task.until("input_needed"), approve=True)
    assert (await task.finish()).result.verified
    assert all(plan in opening(task.requests[-1]) for plan in failed)


async def test_a_spent_budget_keeps_the_patch_and_asks_no_further_model(stack):
    task = await run(stack, [WRONG, DONE], budget={"max_steps": 2})

    assert (task.result.error.reason, attempts(task)) == ("MAX_STEPS", [])
    assert b"+43" in task.result.patch.diff


async def test_no_secret_reaches_the_next_model(stack):
    turns = by_model(cheap=[bash("cp key copy; cat key"), GIVE_UP], strong=[FIX, DONE])
    task = await run(stack, turns, workspace=workspace(FILES | {"key": SECRET}), secrets=[SECRET])

    assert task.result.verified and "It changed: copy" in opening(task.requests[-1])
    assert SECRET not in json.dumps(task.requests)


async def test_the_lessons_leave_room_in_a_small_window(stack):
    noisy = [bash(f"seq {n}000 {n}900 | tee out{n}") for n in (1, 2, 3)]
    turns = [*noisy, call("give_up", reason="No way. " * 500)]
    task = await run(stack, turns, [CHEAP, "scripted/small"], attempts=3)

    assert task.result.error.reason == "GAVE_UP" and len(attempts(task)) == 5
    assert opening(task.requests[-4]).count("An earlier attempt") == 3
    assert len(opening(task.requests[-4])) < 12_000


async def test_every_model_must_suit_the_request(stack):
    models = [CHEAP, "scripted/unpriced"]
    refused = await refusal(run(stack, [], models, budget={"max_cost_usd": 1}))

    assert refused.reason == "PRICE_UNKNOWN"


async def test_each_model_tries_its_own_branches(stack):
    failing = propose(stack, [GIVE_UP], [WRONG, DONE])
    plans = failing["tool_calls"][0]["arguments"]["plans"]
    solving = propose(stack, SOLVES, [GIVE_UP])
    # The lessons quote the plans that failed, so the goal must be the longer match.
    goal = f"{stack.script([])} Make the answer right, whatever it takes."
    stack.model.script(goal, by_model(cheap=[failing], strong=[solving]))
    request = {"workspace": workspace(FILES), "checks": [CHECK], "max_check_rounds": 1}
    task = await stack.submit(
        pb.RunTaskRequest(goal=goal, branches=2, model={"escalation": [CHEAP, STRONG]}, **request)
    ).finish()

    assert task.result.verified and chosen(task) == [2, 3]
    assert endings(task)[:3] == ["GAVE_UP", "CHECKS_FAILED", True]
    assert all(plan in opening(task.requests[-1]) for plan in plans)
    assert of_branch(task, 3, "model_turn")[0].model == STRONG
