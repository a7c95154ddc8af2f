"""The same rules for sharing slots, checked on one machine and in a cluster."""

import asyncio

from tests.integration.cluster.support import ENDLESS, as_tenant
from tests.support.services import eventually
from tests.support.stack import refusal

SLOTS = 4


def settings(replicas):
    return {
        "WORKCELL_MAX_RUNNING_TASKS": SLOTS // replicas,
        "WORKCELL_RESERVED_TASKS": 1,
        "WORKCELL_MAX_QUEUED_TASKS": 6,
    }


async def queued(caller):
    task = caller.start(ENDLESS)
    await task.until("started")
    return task


async def running(task):
    await task.until("started")
    await eventually(lambda: task.requests)
    return task


async def cancel(*tasks):
    for task in tasks:
        await task.stack.rpc("CancelTask", task_id=task.id)
    await asyncio.gather(*(task.finish() for task in tasks))


async def next_to_run(tasks):
    (first,) = await eventually(lambda: [task for task in tasks if task.requests])
    return first


async def check_sharing(replicas):
    greedy, modest = (as_tenant(replicas[0], name) for name in ("greedy", "modest"))
    occupying = [await running(greedy.start(ENDLESS)) for _ in range(SLOTS - 1)]
    modests = [await running(modest.start(ENDLESS))]
    backlog = [await queued(greedy) for _ in range(5)]
    second = await queued(modest)
    assert (await refusal(queued(greedy))).reason == "QUEUE_FULL"

    await cancel(occupying.pop())
    assert await next_to_run([*backlog, second]) is second

    backlog.append(await queued(greedy))
    newcomers = [as_tenant(replicas[-1], f"new-{n}") for n in range(len(replicas) + 1)]
    reserved = [await running(newcomer.start(ENDLESS)) for newcomer in newcomers[:-1]]
    late = await queued(newcomers[-1])
    assert late.requests == []

    await cancel(occupying.pop())
    assert await next_to_run([*backlog, late]) is late
    assert [task.requests for task in backlog] == [[]] * len(backlog)
    await cancel(*backlog, *occupying, *modests, second, *reserved, late)
