"""Checkpoints, forks and pauses, while the sandbox service dies at seeded random moments.

Sometimes its containers die with it, as in a reboot.
"""

import asyncio
import itertools
import os
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import grpc
import pytest
from docker.errors import APIError

from tests.chaos.workload import BROKEN, RETRY_SECONDS
from tests.integration.checkpoints.support import (
    ROOT_ALLOWED,
    checkpoint,
    checkpoints,
    delete_checkpoint,
    fork,
    lasting_service,
    leftovers,
    pause,
    resume,
    sandbox_ids,
)
from tests.support.sandboxes import Stub, containers_of, create
from tests.support.services import eventually
from workcell.errors import from_rpc_error

SEED = 1
KILLS = int(os.environ.get("CHAOS_KILLS", 60))
LONGEST_CALM_SECONDS = 3
REBOOT_SHARE = 0.25
FILES = 300
FILL = f"for n in $(seq {FILES}); do echo $n >$n; done; echo made >>log"
COUNT = "ls | wc -l; cat log"


async def insist(call, box=None):
    """Repeats a call as a client would, and resumes the sandbox if a reboot has paused it."""
    while True:
        try:
            return await call()
        except grpc.aio.AioRpcError as error:
            reason = from_rpc_error(error).reason
            if reason == "SANDBOX_PAUSED":
                await insist(partial(resume, box))
            elif error.code() not in BROKEN or reason == "SERVICE_FAULT":
                raise
        await asyncio.sleep(RETRY_SECONDS)


async def delete(call):
    """The first try may have worked, and lost only its reply."""
    try:
        await insist(call)
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            raise


async def change(box, command, tally):
    """True if it ran to its end. A reboot may cut it short, but it never starts again."""
    ran = await insist(partial(box.run, command, exec_id=command), box)
    tally["commands cut short"] += ran.reason == "KILLED"
    assert ran.reason == "KILLED" or ran.code == 0, ran
    return ran.reason != "KILLED"


async def one_round(stub, number, tally):
    """Every other one has a writable root, whose checkpoints go through the guest."""
    spec = {"writable_root": bool(number % 2)}
    origin = await insist(partial(create, stub, f"origin-{number}", **spec))
    if await change(origin, FILL, tally):
        if number % 3 == 0:
            await insist(partial(pause, origin))
        made = await insist(partial(checkpoint, origin, request_id=str(number)), origin)
        assert [each.id for each in await insist(partial(checkpoints, stub))] == [made.id]
        child = await insist(partial(fork, stub, made, f"fork-{number}"))
        await delete(partial(delete_checkpoint, stub, made))
        has_ended = await change(child, "echo forked >>log", tally)
        await insist(partial(pause, child))
        whole = f"{FILES + 1}\nmade\n"
        assert await insist(partial(origin.output, COUNT), origin) == whole
        found = await insist(partial(child.output, COUNT), child)
        assert found == f"{whole}forked\n" or (found == whole and not has_ended)
        await delete(child.delete)
        tally["checkpoints"] += 1
    await delete(origin.delete)
    assert await insist(partial(sandbox_ids, stub)) == set()


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_nothing_is_partial_lost_repeated_or_leaked(tmp_path, engine):
    chance, numbers, tally = random.Random(SEED), itertools.count(), Counter()
    is_ending = False

    async def caller(stub):
        while not is_ending:
            await one_round(stub, next(numbers), tally)

    def kill_containers():
        for container in containers_of(service):
            with suppress(APIError):  # It has stopped by itself.
                engine.api.kill(container["Id"])

    async with lasting_service(tmp_path, **ROOT_ALLOWED) as (service, stub):
        await (await create(stub)).delete()  # The toolbox is filled once, in peace.
        async with asyncio.TaskGroup() as group:
            for tenant in ("a", "b", "c"):
                group.create_task(caller(Stub(stub.channel, tenant)))
            for _ in range(KILLS):
                await asyncio.sleep(chance.uniform(0, LONGEST_CALM_SECONDS))
                await service.kill()
                if chance.random() < REBOOT_SHARE:
                    await asyncio.to_thread(kill_containers)
                    tally["reboots"] += 1
                await service.start()
            is_ending = True
        with suppress(TimeoutError):
            await eventually(lambda: not leftovers(service))
        leaked = leftovers(service)

    print(f"\n{KILLS} kills, {dict(tally)}, {len(leaked)} containers, volumes or files leaked")
    assert tally["checkpoints"] and leaked == []
    assert '"level": "error"' not in service.log()
