"""What a process keeps of a task that waits."""

import asyncio
from dataclasses import replace
from random import Random

import pytest
from sqlalchemy import delete, update

from agent_service.journal import waiting
from agent_service.journal.inbox import MESSAGE_PREFIX, answer_key
from agent_service.journal.journal import load_state
from agent_service.journal.waiting import WaitingTasks
from agent_service.store import schema
from tests.unit.agent_service.runner.fakes import calls, says
from workcell.agent import v1 as pb

TOOLS = [pb.ClientTool(name="look_up")]
# A save that finds no change empties `unsaved` with no event, and so shortens the notice of a loss.
NOT_FROM_EVENTS = {"unsaved", "loss", "last_encoded"}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if key not in NOT_FROM_EVENTS}
    if isinstance(value, list):
        return list(map(plain, value))
    if type(value).__module__.startswith("agent_service") and hasattr(value, "__dict__"):
        return plain(vars(value))
    return value


class Checked(WaitingTasks):
    """Holds all that it loads against a reading of the whole journal and inbox."""

    def __init__(self, differences):
        super().__init__()
        self.differences = differences

    async def load(self, store, claim):
        state, inbox = loaded = await super().load(store, claim)
        replayed = await load_state(store, claim.task_id)
        messages = [(each.key, each.body) for each in await store.inboxes.read(claim.task_id)]
        if plain(state) != plain(replayed) or [*inbox.items()] != messages:
            self.differences.append((plain(state), plain(replayed), dict(inbox), messages))
        assert state.unsaved.items() <= replayed.unsaved.items()
        return loaded


def checked(runner, differences):
    """The same task, as a process of its own would run it."""
    return replace(runner, services=replace(runner.services, waiting=Checked(differences)))


async def admit(runner, waits):
    look_ups = (calls("look_up", n=n) for n in range(waits))
    await runner.admit(*look_ups, says("Done."), client_tools=TOOLS)


async def answer(runner, output="Found."):
    *_, needed = (e.input_needed for e in await runner.events() if e.HasField("input_needed"))
    given = {"approve": True} if needed.kind == pb.INPUT_KIND_APPROVAL else {"output": output}
    body = pb.AnswerToolCallRequest(**given).SerializeToString()
    await runner.post(answer_key(needed.call_id, needed.kind), body)


async def rows_read_by_a_run(runner):
    store, rows = runner.services.store, []

    def counting(read):
        async def counted(*arguments, **options):
            rows.extend(found := await read(*arguments, **options))
            return found

        return counted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store.events, "page", counting(store.events.page))
        patch.setattr(store.inboxes, "read", counting(store.inboxes.read))
        await runner.work()
    return len(rows)


async def is_kept(runner):
    return await rows_read_by_a_run(runner) == 1  # its last event


@pytest.mark.parametrize("seed", range(6))
async def test_a_kept_state_is_that_of_a_replay_whichever_replica_went_on(runner, seed):
    random, differences = Random(seed), []
    kinds = [
        lambda n: [calls("look_up", n=n)],
        lambda n: [calls("bash", command=f"echo {n}")],
        lambda n: [calls("bash", command=f"false {n}")],
        lambda n: [calls("todo_write", steps=[{"id": "1", "text": f"Step {n}"}])],
        lambda n: [calls("task", goal="Help."), calls("bash", command=f"echo {n}"), says("Did.")],
    ]
    turns = [random.choice(kinds)(n) for n in range(12)]
    turns.insert(random.randrange(12), [calls("bash", command="crash")])
    replies = [*(reply for some in turns for reply in some), calls("look_up"), *[says("Done.")] * 2]
    await runner.admit(*replies, client_tools=TOOLS, permission_mode=pb.PERMISSION_MODE_ASK)
    replicas = [checked(runner, differences) for _ in range(2)]

    while await random.choice(replicas).work():
        if random.random() < 0.3:
            await runner.post(f"{MESSAGE_PREFIX}{random.random()}", b"Also this.")
        if random.random() < 0.8:
            await answer(runner)

    assert not differences
    assert (await runner.result()).status == pb.TASK_STATUS_SUCCEEDED


async def test_a_late_wait_reads_no_more_than_an_early_one(runner):
    await admit(runner, 10)
    await runner.work()
    rows = []
    for _ in range(9):
        await answer(runner)
        rows.append(await rows_read_by_a_run(runner))

    assert max(rows) == 3  # the last event, the last answer and the new one


@pytest.mark.parametrize("is_written_again", [False, True])
async def test_commits_that_the_database_lost_are_forgotten(runner, store, model, is_written_again):
    differences = []
    await admit(runner, 1)
    first, second = checked(runner, differences), checked(runner, differences)
    await first.work()
    later = schema.events.c.sequence > 1
    await store.database.run(lambda c: c.execute(delete(schema.events).where(later)))
    model.replies.insert(0, calls("look_up", other=True))
    if is_written_again:
        await second.work()

    assert await first.work()
    assert not differences


async def test_messages_that_the_database_lost_are_forgotten(runner, store):
    differences = []
    await admit(runner, 1)
    runner = checked(runner, differences)
    await runner.work()
    await runner.post(f"{MESSAGE_PREFIX}lost", b"Also this.")
    await runner.work()
    await store.database.run(lambda connection: connection.execute(delete(schema.inbox)))
    await answer(runner)

    assert await runner.work() is None
    assert not differences and (await runner.result()).output == "Done."


async def test_a_restored_task_is_read_again(runner, store):
    await admit(runner, 1)
    await runner.work()
    assert await is_kept(runner)

    await store.database.run(lambda c: c.execute(update(schema.tasks).values(generation="new")))
    assert not await is_kept(runner)


async def test_a_run_that_is_stopped_keeps_nothing(runner):
    asked = asyncio.Event()

    async def never():
        asked.set()
        await asyncio.Event().wait()

    await runner.admit(calls("look_up"), never, calls("look_up"), client_tools=TOOLS)
    await runner.work()
    await answer(runner)
    worker = asyncio.create_task(runner.work())
    await asked.wait()
    worker.cancel()
    await asyncio.wait([worker])

    assert len(await runner.events()) < await rows_read_by_a_run(runner)


async def test_the_oldest_makes_room_and_one_that_is_too_large_is_not_kept(runner, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_KEPT_BYTES", 800_000)
    tasks = [replace(runner) for _ in range(4)]
    for task, size in zip(tasks, (100_000, 100_000, 100_000, 280_000), strict=True):
        await task.admit(calls("look_up", padding="x" * size), client_tools=TOOLS)
        await task.work()

    assert [await is_kept(task) for task in reversed(tasks)] == [False, True, True, False]


async def test_nothing_is_kept_for_long(runner, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_KEPT_SECONDS", 0)
    await admit(runner, 1)
    await runner.work()
    await asyncio.sleep(0.01)

    assert not await is_kept(runner)
