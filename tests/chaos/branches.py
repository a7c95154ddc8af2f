"""A task with three branches, of which one fails, one wins and one has to be stopped."""

import time
import uuid
from collections import Counter

from tests.support.services import AUTH
from tests.support.stack import DONE, bash, call, workspace
from workcell._server.labels import LEASE_LABEL
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

STEPS = 3
# An agent that hears of lost changes after its answer is asked again.
ANSWERS = [DONE] * 3


def branched_request(stack, asked_at, *, variant):
    """`asked_at` gets the time at which each branch's each turn was last asked for."""

    def script(branch, also, ending):
        def timed(index, turn):
            def answer(_):
                asked_at[branch, index] = time.time()
                return turn | {"delay_seconds": 0.02}

            return answer

        # No command can run twice unseen, nor in another branch's sandbox.
        turns = [bash(f"echo {branch}-{n} >>log; {also}; cat log") for n in range(STEPS)]
        plan = f"Plan {uuid.uuid4().hex}."
        stack.model.script(plan, [timed(*each) for each in enumerate([*turns, *ending])])
        return plan

    plans = [
        script(1, "true", ANSWERS),
        script(2, "touch solved", ANSWERS),
        script(3, "true", [bash("sleep 600", timeout_seconds=600), *ANSWERS]),
    ]
    return pb.RunTaskRequest(
        request_id=uuid.uuid4().hex,
        goal=stack.script([call("propose_plans", plans=plans)]),
        workspace=workspace({"log": ""}),
        setup=["echo set-up >>/tmp/set-up"],
        checks=["test $(wc -l </tmp/set-up) = 1 && test -e solved"],
        max_check_rounds=1,
        branches=3,
        no_setup_cache=variant % 2 == 0,
        permission_mode=pb.PERMISSION_MODE_ASK if variant % 3 == 1 else pb.PERMISSION_MODE_AUTO,
    )


def judge_branches(task, asked_at, tally):
    result = task.result
    outcomes = [each.verified and each.chosen for each in result.branches]
    if not result.verified or outcomes != [False, True, False]:
        tally.lost.append(f"{task.id}: {result.error.message or result.branches}")
    kinds = Counter(event.WhichOneof("kind") for event in task.events)
    counts = [kinds[kind] for kind in ("branch_started", "branch_ended", "branch_chosen")]
    if counts != [3, 3, 1] or kinds["tool_call"] != kinds["tool_result"]:
        tally.run_twice.append(f"{task.id}: {kinds}")

    added = [line[1:] for line in result.patch.diff.decode().split("\n") if line[:2] == "+2"]
    logs = [(each.branch, each.output.split()) for each in result.trace if each.branch]
    for branch, lines in [*logs, (2, added)]:
        lines = [line for line in lines if line[:1].isdigit() and line[1:2] == "-"]
        if len(lines) != len(set(lines)) or any(line[0] != str(branch) for line in lines):
            tally.run_twice.append(f"{task.id}: branch {branch} has {lines}")
    was_lost = any(each.state == pb.SANDBOX_STATE_LOST for each in task.of("sandbox_changed"))
    if not was_lost and len(added) != STEPS:
        tally.lost.append(f"{task.id}: {added}")

    taken = Counter()
    for event in task.events:
        if event.branch and event.HasField("model_turn"):
            turn = (event.branch, taken[event.branch])
            taken[event.branch] += 1
            if asked_at[turn] > event.time.ToMicroseconds() / 1e6:
                tally.asked_twice.append(f"{task.id}: turn {turn}")


async def leased_checkpoints(stack):
    """Those that tasks made for their branches. The setup cache's are meant to stay."""
    request = sandbox_pb.ListCheckpointsRequest()
    listed = await stack.sandbox_stub.ListCheckpoints(request, metadata=AUTH, wait_for_ready=True)
    return [each.id for each in listed.checkpoints if LEASE_LABEL in each.labels]
