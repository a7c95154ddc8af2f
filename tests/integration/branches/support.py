"""Tasks whose model proposes plans, and follows a script of its own on each."""

import asyncio
import uuid

from tests.support.services import AUTH, eventually
from tests.support.stack import DONE, bash, call, workspace
from workcell.sandbox import v1 as sandbox_pb

FILES = {"answer": "41\n"}
CHECK = "grep -qx 42 answer"
FIX = bash("echo 42 >answer")
WRONG = bash("echo 43 >answer")
GIVE_UP = call("give_up", reason="This way leads nowhere.")
ENDLESS = bash("echo endless >tried; echo waiting; sleep 600")
SOLVES = [FIX, DONE]


def propose(stack, *scripts):
    """The turn that proposes a plan for each of these lists of turns."""
    plans = [f"Plan {uuid.uuid4().hex}." for _ in scripts]
    for plan, turns in zip(plans, scripts, strict=True):
        stack.model.script(plan, turns)
    return call("propose_plans", plans=plans)


def branched(stack, *scripts, before=(), **fields):
    defaults = {"workspace": workspace(FILES), "checks": [CHECK], "branches": len(scripts)}
    if "continue_task_id" in fields:
        defaults = {}
    return stack.start([*before, propose(stack, *scripts)], **defaults | fields)


class Gate(asyncio.Event):
    """Holds back the model's turns until the test sets it."""

    def __call__(self, turn):
        async def held(_request):
            await self.wait()
            return turn

        return held


def of_branch(task, branch, kind):
    return [getattr(e, kind) for e in task.events if e.branch == branch and e.HasField(kind)]


def endings(task):
    return [each.error.reason or each.verified for each in task.result.branches]


def chosen(task):
    return [each.branch for each in task.result.branches if each.chosen]


async def until_seen(task, kind, count=1, condition=lambda _: True):
    """Unlike `until`, it counts what was read before, as branches' events come in any order."""
    while sum(map(condition, task.of(kind))) < count:
        await task.until(kind)


def is_waiting(piece):
    return "waiting" in piece.text


async def until_tidy(stack, task, kept=1):
    """The task has left no checkpoint, and only the sandbox for its follow-up."""

    async def is_tidy():
        request = sandbox_pb.ListCheckpointsRequest()
        listed = await stack.sandbox_stub.ListCheckpoints(request, metadata=AUTH)
        made = [*(await stack.sandboxes()).values()]
        leased = [each for each in listed.checkpoints if task.id in str(each.labels)]
        return not leased and sum(task.id in each.request_id for each in made) == kept

    await eventually(is_tidy)
