"""A conversation takes linear room, and any of its tasks outlives any other. On both databases."""

import asyncio
import json
import random
from dataclasses import replace

import pytest

from agent_service.store import schema
from agent_service.store.continuations import Continuation
from tests.integration.store.test_artifacts import assert_nothing_is_left, charged, read
from tests.integration.store.test_store import TENANT, claimed, count, draft, finish, race
from workcell.errors import NotFoundError


async def continued(store, parent_id, initial=b"{}", inherited=()):
    task = replace(
        draft(artifact_ids=inherited), continuation=Continuation(parent_id, initial, sealed=False)
    )
    await store.tasks.create(task)
    return await store.tasks.claim(task.id)


async def test_each_turn_costs_the_same_whatever_the_origin_carries(store, database):
    chance, claim = random.Random(1), await claimed(store)
    initial = {"messages": [], "report": chance.randbytes(500_000).hex(), "outputs": []}
    totals = []
    for _ in range(30):
        initial["outputs"].append(await store.artifacts.put(TENANT, b"output", claim=claim))
        initial["messages"].append(chance.randbytes(10_000).hex())
        await finish(store, claim)
        whole = json.dumps(initial).encode()
        claim = await continued(store, claim.task_id, whole, initial["outputs"])
        totals.append(await charged(database))

    assert await store.events.initial_state(claim.task_id) == whole
    assert (totals[-1] - totals[-11]) / 10 < 20_000 + 25_000
    assert await count(database, schema.artifact_uses) == 3 * 30


@pytest.mark.parametrize("seed", range(4))
async def test_an_artifact_lives_exactly_as_long_as_a_task_needs_it(store, database, seed):
    chance, needs, made = random.Random(seed), {}, set()

    async def add_task():
        if needs:
            parent_id = chance.choice(list(needs))
            inherited = [each for each in needs[parent_id] if chance.random() < 0.8]
            claim = await continued(store, parent_id, inherited=inherited)
        else:
            claim, inherited = await claimed(store), []
        made.add(own := await store.artifacts.put(TENANT, b"data", claim=claim))
        needs[claim.task_id] = [*inherited, own]
        await finish(store, claim)

    async def delete_some():
        doomed = chance.sample(list(needs), min(len(needs), chance.randint(1, 3)))
        await asyncio.gather(*map(store.deletion.delete, doomed))
        for task_id in doomed:
            del needs[task_id]
        outcomes = await race(*(read(store, each) for each in made))
        alive = {each for each, outcome in zip(made, outcomes, strict=True) if outcome is bytes}
        assert alive == {each for ids in needs.values() for each in ids}

    for _ in range(20):
        await (add_task() if chance.random() < 0.8 else delete_some())
    while needs:
        await delete_some()
    await assert_nothing_is_left(database)


async def test_a_task_that_crosses_its_parents_deletion_is_whole_or_refused(store, database):
    for pause in range(8):
        parent = await claimed(store)
        artifact_id = await store.artifacts.put(TENANT, b"data", claim=parent)
        await finish(store, parent)
        starting = asyncio.create_task(continued(store, parent.task_id, inherited=[artifact_id]))
        await asyncio.sleep(pause * 0.004)
        await store.deletion.delete(parent.task_id)
        try:
            child = await starting
        except NotFoundError:
            continue
        assert await read(store, artifact_id) == b"data"
        await finish(store, child)
        await store.deletion.delete(child.task_id)

    await assert_nothing_is_left(database)
