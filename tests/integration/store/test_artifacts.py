"""Artifacts share what they have in common, and go in pieces. On both databases."""

import asyncio
import random
from itertools import pairwise

import pytest
from sqlalchemy import event as hooks
from sqlalchemy import func, select, text

from agent_service.interruptions import StoreUnavailableError
from agent_service.store import Store, schema
from agent_service.store.accounts import Accounts
from agent_service.store.artifacts import CHUNK_BYTES, CHUNKS_A_DELETION
from agent_service.store.sqlite.database import PAGE_BYTES, SqliteDatabase
from agent_service.store.vault import Vault
from tests.integration.store.test_store import TENANT, claimed, count, event, finish
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError

MIB = 1024 * 1024
CONTENT = (
    *(schema.artifacts, schema.artifact_chunks, schema.artifact_parts, schema.artifact_uses),
    *(schema.shared_chunks, schema.shared_chunk_data, schema.continuations),
    *(schema.tasks, schema.events, schema.requests),
)


async def read(store, artifact_id, start=0, end=None, tenant=TENANT):
    return b"".join([each async for each in store.artifacts.read(tenant, artifact_id, start, end)])


async def charged(database, tenant=TENANT):
    return (await Accounts(database, None).of(tenant)).stored_bytes


async def assert_nothing_is_left(database):
    assert [table.name for table in CONTENT if await count(database, table)] == []
    assert await charged(database) == 0


async def in_pieces(data, chance):
    start = 0
    while start < len(data):
        yield data[start : (start := start + chance.choice([1, 5000, 300_000, 900_000]))]


def edited(data, chance):
    at = chance.randrange(len(data) + 1)
    return data[:at] + chance.randbytes(chance.randrange(99)) + data[at + chance.randrange(99) :]


@pytest.mark.parametrize("sealed", [False, True])
async def test_a_new_version_costs_its_change_and_any_range_reads_back(store, database, sealed):
    chance, claim = random.Random(2), await claimed(store)
    data = chance.randbytes(MIB) + bytes(200_000) + chance.randbytes(MIB)
    await store.artifacts.put(TENANT, data, claim=claim, sealed=sealed)

    for _ in range(5):
        data, before = edited(data, chance), await charged(database)
        pieces = in_pieces(data, chance)
        artifact_id = await store.artifacts.put(TENANT, pieces, claim=claim, sealed=sealed)

        assert 0 < await charged(database) - before < 50_000
        assert await read(store, artifact_id) == data
        for _ in range(8):
            start, end = sorted(chance.randrange(len(data) + 9) for _ in range(2))
            assert await read(store, artifact_id, start, end) == data[start:end]
    await finish(store, claim)
    await store.deletion.delete(claim.task_id)
    await assert_nothing_is_left(database)


@pytest.mark.parametrize("size", [0, 1, 8191, 8192, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES])
async def test_every_size_reads_back(store, size):
    data, claim = random.Random(size).randbytes(size), await claimed(store)
    for content, owner in [(data, None), (data, claim), (in_pieces(data, random.Random(1)), claim)]:
        assert await read(store, await store.artifacts.put(TENANT, content, claim=owner)) == data


async def test_nothing_is_shared_between_tenants_or_between_sealed_and_plain(store, database):
    data = random.Random(3).randbytes(100_000)
    stored = select(schema.shared_chunk_data.c.data)
    sealed = await store.artifacts.put(TENANT, data, sealed=True, shared=True)
    assert not any(data[:100] in row.data for row in await database.all(stored))

    plain = await store.artifacts.put(TENANT, data, shared=True)
    others = await store.artifacts.put("other", data, shared=True)

    assert await charged(database) > 2 * len(data) and await charged(database, "other") > len(data)
    await store.artifacts.delete(TENANT, plain)
    assert not await database.all(select(schema.artifacts).where(schema.artifacts.c.id == plain))
    assert await read(store, sealed) == await read(store, others, tenant="other") == data


async def test_writers_and_deleters_of_the_same_chunks_lose_none(store, database):
    data = random.Random(4).randbytes(CHUNK_BYTES + 50_000)

    async def churn(number):
        for _ in range(4):
            own = data + b"%d" % number
            artifact_id = await store.artifacts.put(TENANT, own, shared=True)
            assert await read(store, artifact_id) == own
            await store.artifacts.delete(TENANT, artifact_id)

    await asyncio.gather(*map(churn, range(4)))

    await assert_nothing_is_left(database)


@pytest.fixture
def stored_at_each_commit(database):
    """The bytes of artifacts and events that are in the database, commit by commit."""
    blobs = (schema.artifact_chunks.c.data, schema.shared_chunk_data.c.data, schema.events.c.event)
    sizes = []

    def note(connection):
        sums = (select(func.coalesce(func.sum(func.length(blob)), 0)) for blob in blobs)
        sizes.append(sum(map(connection.scalar, sums)))

    def start():
        hooks.listen(database._engine, "commit", note)
        return sizes

    return start


async def large_task(store):
    chance = random.Random(5)
    upload = await store.artifacts.put(TENANT, chance.randbytes(6 * MIB))
    claim = await claimed(store, artifact_ids=[upload])
    await store.artifacts.put(TENANT, chance.randbytes(6 * MIB), claim=claim)
    for sequence in range(3, 33):
        said = event(claim.task_id, sequence, user_message={"text": "x" * 200_000})
        await store.events.append(claim, said, None)
    await finish(store, claim)
    return claim.task_id


@pytest.mark.parametrize("way", ["task", "artifact", "age"])
async def test_no_transaction_of_a_deletion_is_large(store, database, stored_at_each_commit, way):
    if way == "task":
        task_id = await large_task(store)
    else:
        upload = await store.artifacts.put(TENANT, bytes(9 * MIB))
    sizes = stored_at_each_commit()

    if way == "task":
        await store.deletion.delete(task_id)
    elif way == "artifact":
        await store.artifacts.delete(TENANT, upload)
    else:
        await store.artifacts.delete_unused(float("inf"), complete=True)

    assert sizes[0] >= 9 * MIB and sizes[-1] == 0
    most = (CHUNKS_A_DELETION + 1) * CHUNK_BYTES
    assert max(before - after for before, after in pairwise(sizes)) <= most
    await assert_nothing_is_left(database)


@pytest.mark.parametrize("commits", [1, 3, 7])
async def test_a_deletion_that_is_cut_short_is_finished_later(store, database, commits):
    task_id = await large_task(store)
    left = iter(range(commits))

    def fail_after_some(connection):
        if next(left, None) is None:
            raise StoreUnavailableError("STORE_UNAVAILABLE", "Gone.")

    hooks.listen(database._engine, "commit", fail_after_some)
    with pytest.raises(StoreUnavailableError):
        await store.deletion.delete(task_id)
    hooks.remove(database._engine, "commit", fail_after_some)

    assert await store.task_lists.page(TENANT, pb.ListTasksRequest(), 9) == []
    with pytest.raises(NotFoundError):
        await store.tasks.get(TENANT, task_id)
    await store.deletion.finish_deletions()
    await store.artifacts.finish_deletions()
    await assert_nothing_is_left(database)


async def test_a_draft_that_no_task_took_is_swept(store, database):
    draft = await store.artifacts.put(TENANT, bytes(MIB), draft=True)
    with pytest.raises(NotFoundError):
        await read(store, draft)

    await store.artifacts.delete_unused(float("inf"), complete=False)

    await assert_nothing_is_left(database)


async def test_a_file_shrinks_as_a_deletion_goes(tmp_path):
    """SQLite takes quadratic time to give many free pages back."""
    await (database := SqliteDatabase(tmp_path / "workcell.sqlite")).migrate()
    store, free_pages = Store(database, Vault("key")), []
    artifact_id = await store.artifacts.put(TENANT, bytes(12 * MIB))
    counting = text("PRAGMA freelist_count")
    hooks.listen(database._engine, "commit", lambda c: free_pages.append(c.scalar(counting)))

    await store.artifacts.delete(TENANT, artifact_id)

    assert 0 < max(free_pages) * PAGE_BYTES < 3 * MIB
    assert (tmp_path / "workcell.sqlite").stat().st_size < MIB
    await database.close()
