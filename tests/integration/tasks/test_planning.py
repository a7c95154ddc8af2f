"""Plans, PLAN mode, repetition and sub-agents."""

import asyncio

from tests.support.stack import DONE, bash, call, together, workspace
from workcell.agent import v1 as pb

STEPS = [
    {"id": "1", "text": "Find the bug", "state": "in_progress"},
    {"id": "2", "text": "Fix it", "depends_on": ["1"]},
]


def tools_in(body):
    return {tool["function"]["name"] for tool in body["tools"]}


async def test_a_plan_is_checked_shown_and_kept_through_compaction(stack):
    small = stack.model.add_model("nobody/small", window=16_000)
    cycle = [{"id": "1", "text": "a", "depends_on": ["2"]}, STEPS[1]]
    task = await stack.run(
        [
            call("todo_write", steps=cycle),
            call("todo_write", steps=[STEPS[0], STEPS[1] | {"state": "done"}]),
            call("todo_write", steps=STEPS),
            *(bash(f"seq {n} 2500") for n in range(8)),
            DONE,
        ],
        model=pb.ModelOptions(primary=small, fallback=""),
    )

    trace = task.assert_succeeded().result.trace
    assert "depend on each other" in trace[0].error and "can't start before" in trace[1].error
    (plan,) = task.of("plan")
    assert (plan.steps[0].state, plan.steps[1].depends_on) == (
        pb.PLAN_STEP_STATE_IN_PROGRESS,
        ["1"],
    )
    assert task.of("compacted")
    assert "2. [pending] Fix it (after 1)" in task.requests[-1]["messages"][1]["content"]


async def test_plan_mode_only_reads_until_the_plan_is_approved(stack):
    write = bash("echo x >>new")
    task = stack.start(
        [
            together(write, call("execute", argv=["ls"])),
            call("exit_plan", plan="Delete everything."),
            together(write, call("exit_plan", plan="Add one file.")),
            write,
            DONE,
        ],
        workspace=workspace({"old": ""}),
        permission_mode=pb.PERMISSION_MODE_PLAN,
    )

    await task.answer(await task.until("input_needed"), deny="Too much.")
    second = await task.until("input_needed")
    await task.answer(second, approve=True)
    result = (await task.finish()).assert_succeeded().result

    assert second.preview == "Add one file."
    assert [bool(entry.error) for entry in result.trace] == [True, False, True, True, False, False]
    assert result.patch.diff.endswith(b"@@ -0,0 +1 @@\n+x\n")


async def test_an_agent_that_repeats_itself_is_told_to_replan_then_stopped(stack):
    task = await stack.run([bash("echo same")] * 30)

    assert (task.result.error.reason, task.result.steps) == ("STUCK", 10)
    assert task.told.count("re-plan") == 1


async def test_so_is_one_that_keeps_failing_in_the_same_way(stack):
    turns = [bash(f"echo 'no such module, in 0.{n}s'; exit 1 # try {n}") for n in range(30)]

    assert (await stack.run(turns)).result.error.reason == "STUCK"


async def test_nor_do_clocks_timings_or_a_long_output_hide_a_repeat(stack):
    task = await stack.run([bash('date +%T; echo "took $RANDOM ms"; seq 9000')] * 12)

    assert (task.result.error.reason, task.result.steps) == ("STUCK", 10)


async def test_searches_that_find_nothing_are_not_being_stuck(stack):
    task = await stack.run([*(bash(f"grep word{n} /dev/null") for n in range(12)), DONE])

    assert task.assert_succeeded().of("user_message") == []


async def test_running_the_same_tests_after_each_new_edit_is_not_being_stuck(stack):
    turns = [turn for n in range(12) for turn in (bash(f"echo {n} >>code"), bash("echo passed"))]

    assert (await stack.run([*turns, DONE])).assert_succeeded().of("user_message") == []


async def test_going_back_and_forth_is(stack):
    task = await stack.run([bash("echo a >code"), bash("echo b >code")] * 20)

    assert task.result.error.reason == "STUCK"


async def test_a_sub_agent_has_a_fresh_context_in_the_same_sandbox(stack):
    sub_goal = stack.script([bash("cat /tmp/mark; echo sub >made"), {"text": "I made it."}])
    task = await stack.run(
        [bash("echo parent >/tmp/mark"), call("task", goal=sub_goal, model="cheaper"), DONE]
    )

    result, asked = task.assert_succeeded().result, stack.model.requests_for(sub_goal)
    assert [entry.output for entry in result.trace[1:]] == ["I made it.", "parent"]
    assert (result.steps, result.patch.changed_files) == (5, ["made"])
    assert (asked[0]["model"], len(asked[0]["messages"])) == ("openai/gpt-6-luna", 2)
    assert "cat /tmp/mark" not in str(task.requests[-1])
    tagged = {e.parent_call_id for e in task.events if e.HasField("model_turn")}
    assert tagged == {"", result.trace[1].call_id}


async def test_read_only_sub_agents_run_in_parallel_and_cannot_write(stack):
    both = asyncio.Barrier(2)

    async def meet(_):
        await both.wait()
        return together(bash("touch made"), call("execute", argv=["touch", "made"]))

    goals = [stack.script([meet, DONE]) for _ in range(2)]
    task = await stack.run([together(*(call("task", goal=g, read_only=True) for g in goals)), DONE])

    result = task.assert_succeeded().result
    assert [bool(entry.error) for entry in result.trace] == [False] * 2 + [True] * 4
    assert sorted(turn.step for turn in task.of("model_turn")) == [1, 2, 3, 4, 5, 6]
    assert "bash" not in tools_in(stack.model.requests_for(goals[0])[0])


async def test_sub_agents_have_a_depth_limit_and_share_the_budget(stack):
    deepest = stack.script([bash(f"echo {n}") for n in range(9)])
    middle = stack.script([call("task", goal=deepest)])
    task = await stack.run([call("task", goal=middle)], budget=pb.Budget(max_steps=4))

    assert (task.result.error.reason, task.result.steps) == ("MAX_STEPS", 4)
    assert "task" in tools_in(stack.model.requests_for(middle)[0])
    assert "task" not in tools_in(stack.model.requests_for(deepest)[0])
    assert len(task.of("tool_call")) == len(task.of("tool_result"))


async def test_a_sub_agent_asks_like_its_parent_and_is_cancelled_with_it(stack):
    sub_goal = stack.script([bash("echo started; sleep 300")])
    task = stack.start([call("task", goal=sub_goal)], permission_mode=pb.PERMISSION_MODE_ASK)

    needed = await task.until("input_needed")
    await task.answer(needed, approve=True)
    await task.until("tool_output")
    await stack.rpc("CancelTask", task_id=task.id)

    assert needed.name == "bash"
    assert (await task.finish()).result.status == pb.TASK_STATUS_CANCELLED
    assert [result.name for result in task.of("tool_result")] == ["bash", "task"]
