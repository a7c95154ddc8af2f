"""What the store promises, on both databases. PostgreSQL really runs these races at once."""

import asyncio
import random
import time
import uuid

import pytest
from sqlalchemy import func, select

from agent_service.interruptions import FencedError, StoreUnavailableError
from agent_service.store import schema
from agent_service.store.artifacts import CHUNK_BYTES
from agent_service.store.events import Ending, StoredEvent, UnreadInboxError
from agent_service.store.inboxes import InboxMessage
from agent_service.store.leases import SandboxRef
from agent_service.store.memories import Entry, Space
from agent_service.store.tasks import NewTask
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, NotFoundError

TENANT = "tenant"
ROUNDS = 12
SPACE = Space(TENANT, "space")


def event(task_id, sequence, **kind):
    return StoredEvent(pb.Event(task_id=task_id, sequence=sequence, **kind), b"{}")


def draft(task_id="", request_id="", goal="Goal.", artifact_ids=()):
    task_id = task_id or f"task_{uuid.uuid4().hex}"
    request = pb.RunTaskRequest(request_id=request_id, goal=goal)
    started = event(task_id, 1, started={"goal": goal})
    return NewTask(task_id, TENANT, request, "hash", True, {}, started, artifact_ids, 0)


async def claimed(store, **fields):
    await store.tasks.create(task := draft(**fields))
    return await store.tasks.claim(task.id)


async def finish(store, claim, inbox_read=None, kept="", keep_until=0):
    last = event(claim.task_id, 2, finished={"result": {"status": pb.TASK_STATUS_SUCCEEDED}})
    await store.events.append(claim, last, Ending(inbox_read, kept, keep_until))


async def race(*calls):
    """The kind of each outcome."""
    return [type(each) for each in await asyncio.gather(*calls, return_exceptions=True)]


async def count(database, table):
    return (await database.first(select(func.count()).select_from(table)))[0]


async def test_an_earlier_claim_can_write_nothing(store, database):
    old = await claimed(store)
    new = await store.tasks.claim(old.task_id)
    sandbox, said = SandboxRef("box"), event(old.task_id, 2, user_message={})

    outcomes = await race(
        store.events.append(old, said, None),
        store.artifacts.put(TENANT, b"data", claim=old),
        store.leases.acquire(old, sandbox),
        store.leases.release(old, sandbox),
        store.leases.take(old, sandbox, "task_other"),
        store.tasks.mark_waiting(old),
        store.tasks.confirm(old),
        store.tasks.choose_sidecar(old, "here"),
        store.notes.append(old, "key", "proposal", "text"),
        store.memories.add(old, SPACE, Entry("key", "text")),
    )

    assert set(outcomes) == {FencedError}
    for table in (schema.artifacts, schema.sandboxes, schema.notes, schema.memories):
        assert await count(database, table) == 0
    await store.events.append(new, said, None)


async def test_a_worker_that_was_dispatched_earlier_cannot_claim_later(store):
    await store.tasks.create(task := draft())
    successor = await store.tasks.claim(task.id, dispatched_at=20)

    with pytest.raises(FencedError):
        await store.tasks.claim(task.id, dispatched_at=10)

    await finish(store, successor)
    assert await store.tasks.claim(task.id, dispatched_at=30) is None


async def test_an_event_whose_commit_went_unseen_restarts_the_run(store):
    claim = await claimed(store)
    await store.events.append(claim, first := event(claim.task_id, 2, plan={}), None)

    with pytest.raises(StoreUnavailableError):
        await store.events.append(claim, event(claim.task_id, 2, user_message={}), None)

    assert await store.events.page(claim.task_id, 1) == [first]


async def test_one_request_id_makes_one_task(store):
    made = await asyncio.gather(*(store.tasks.create(draft(request_id="r")) for _ in range(ROUNDS)))

    assert made.count(True) == 1


async def test_an_inbox_is_searched_by_key_and_by_any_bytes_of_a_body(store):
    task_id = (await claimed(store)).task_id
    wanted = [InboxMessage("a/é%", b"text"), InboxMessage("b", b"\0\xff" + "é%.".encode())]
    for message in [*wanted, InboxMessage("a/éx", "é".encode()), InboxMessage("cancel")]:
        await store.inboxes.post(task_id, message)

    assert set(await store.inboxes.mentioning(task_id, "é%")) == set(wanted)


async def test_a_repeated_message_is_in_the_inbox_once(store):
    task_id = (await claimed(store)).task_id
    messages = [InboxMessage(f"key-{n % ROUNDS}", b"%d" % n) for n in range(2 * ROUNDS)]

    firsts = await asyncio.gather(*(store.inboxes.post(task_id, message) for message in messages))

    read = await store.inboxes.read(task_id)
    assert len(read) == ROUNDS and set(read) == set(firsts)
    assert await store.inboxes.read(task_id, 5) == read[5:]


async def test_a_task_never_succeeds_over_an_unread_message(store):
    for _ in range(ROUNDS):
        claim = await claimed(store)
        outcomes = await race(
            store.inboxes.post(claim.task_id, InboxMessage("k")), finish(store, claim, 0)
        )

        assert outcomes in ([InboxMessage, UnreadInboxError], [FailedPreconditionError, type(None)])


async def test_ids_sort_by_their_bytes_and_a_goal_may_hold_anything(store):
    ids = ["task_0b", "task_a9", "task_aa", "task_ab", "task_f0"]
    for task_id in ids:
        await store.tasks.create(draft(task_id, goal="nul \0 and 🦉"))

    assert [
        row.id for row, _ in await store.task_lists.page(TENANT, pb.ListTasksRequest(), 9)
    ] == ids[::-1]
    later = pb.ListTasksRequest(page_token="task_ab")
    assert [row.id for row, _ in await store.task_lists.page(TENANT, later, 2)] == ids[2:0:-1]
    by_time = pb.ListTasksRequest(order_by_status_time=True)
    (_, by_time.page_token), *rest = await store.task_lists.page(TENANT, by_time, 9)
    assert await store.task_lists.page(TENANT, by_time, 9) == rest
    assert await store.task_lists.count(TENANT, by_time) == len(ids)
    assert (await store.tasks.request(ids[0])).goal == "nul \0 and 🦉"
    assert set(
        await race(store.tasks.get(TENANT, "\0"), store.tasks.create(draft(artifact_ids=["\0"])))
    ) == {NotFoundError}


@pytest.mark.parametrize("sealed", [False, True])
async def test_any_range_of_an_artifact_reads_back(store, sealed):
    chance = random.Random(1)
    data = chance.randbytes(2 * CHUNK_BYTES + 7)
    artifact_id = await store.artifacts.put(TENANT, data, sealed=sealed)
    edges = [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES, len(data)]

    for start, end in [(a, b) for a in edges for b in edges if a <= b] + [(0, None)]:
        pieces = [piece async for piece in store.artifacts.read(TENANT, artifact_id, start, end)]
        assert b"".join(pieces) == data[start:end], (start, end)
    with pytest.raises(NotFoundError):
        await anext(store.artifacts.read("stranger", artifact_id))


async def test_an_artifact_is_either_used_or_deleted(store):
    for _ in range(ROUNDS):
        artifact_id = await store.artifacts.put(TENANT, b"data")
        using = store.tasks.create(draft(artifact_ids=[artifact_id]))
        outcomes = await race(using, store.artifacts.delete(TENANT, artifact_id))

        assert outcomes in ([bool, FailedPreconditionError], [NotFoundError, type(None)])


async def test_tasks_that_are_deleted_together_leave_no_artifact_and_no_charge(store, database):
    for _ in range(ROUNDS // 2):
        shared = [await store.artifacts.put(TENANT, b"data") for _ in range(2)]
        claims = [await claimed(store, artifact_ids=ids) for ids in (shared, shared[::-1])]
        await asyncio.gather(*(finish(store, claim) for claim in claims))
        await asyncio.gather(*(store.deletion.delete(claim.task_id) for claim in claims * 2))

    assert await count(database, schema.artifacts) == await count(database, schema.events) == 0
    account = await store.accounts.of(TENANT)
    assert (account.stored_bytes, account.running_tasks) == (0, 0)


async def test_one_continuation_gets_a_kept_sandbox_and_each_sidecar_keeps_its_own(store):
    kept = {}
    for name, address in [("old", "a"), ("new", "a"), ("far", "b")]:
        claim = kept[name] = await claimed(store)
        await store.leases.acquire(claim, SandboxRef(name, address))
        await finish(store, claim, kept=name, keep_until=time.time() + 600 + len(kept))

    assert [row.id for row in await store.leases.due("a", most_kept=1)] == ["old"]
    heirs = [await claimed(store) for _ in range(4)]
    sandbox, parent = SandboxRef("new", "a"), kept["new"].task_id
    taken = await asyncio.gather(*(store.leases.take(heir, sandbox, parent) for heir in heirs))
    assert taken.count(True) == 1
    assert not await store.leases.take(heirs[0], SandboxRef("old", "a"), kept["old"].task_id)


async def test_notes_keep_their_order_and_cached_replies_their_bound(store, database):
    claim = await claimed(store)
    for key in "abab":
        await store.notes.append(claim, key, "proposal", key)
        await store.replies.put(TENANT, key, key.encode(), 60, max_entries=1)

    assert [row.text for row in await store.notes.page(TENANT, "proposal", 0, 9)] == ["a", "b"]
    assert await store.notes.page(TENANT, "proposal", 10**18 - 1, 9) == []
    assert [await store.replies.get(TENANT, key) for key in "ab"] == [None, b"b"]


async def test_memory_is_found_by_rare_words_and_by_vectors(store):
    claim = await claimed(store)
    texts = ["Café builds use src/main.py.", *(f"Use tool {n}." for n in range(8))]
    for text in texts:
        await store.memories.add(claim, SPACE, Entry(text, text))
        await store.memories.add(claim, Space(TENANT, "other"), Entry(text, text))
    await store.memories.set_vectors(SPACE, "m", {texts[1]: [0.6, 0.8], texts[2]: [1.0, 0.0]})
    await store.memories.set_vectors(SPACE, "m", {texts[3]: [1.0, 0.0, 0.0]})

    async def search(words, vector=None):
        rows, by_words, by_vector = await store.memories.search(SPACE, words, "m", vector, 0)
        scores = by_vector if vector else by_words
        return {row.text: scores[row.id] for row in sorted(rows, key=lambda row: -scores[row.id])}

    for word in ("cafe", "CAFÉ", "building", "main"):
        assert list(await search([word, "'\\ & !"])) == texts[:1]
    ranked = await search(["tool", "main"])
    assert len(ranked) == len(texts) and next(iter(ranked)) == texts[0]
    assert await search([], [0.0, 1.0]) == pytest.approx({texts[1]: 0.8, texts[2]: 0}, abs=1e-6)
