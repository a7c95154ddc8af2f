"""Searching and paging tasks, on both databases."""

import asyncio
import random
import threading
from dataclasses import replace

import pytest

from agent_service.journal.inbox import answer_key
from agent_service.store import schema
from agent_service.store.inboxes import InboxMessage
from agent_service.store.tasks import GOAL_PREVIEW_CHARS, SEARCHED_GOAL_CHARS
from tests.integration.store.test_migrations import migrate_again
from tests.integration.store.test_store import draft, event
from tests.support.services import WAIT_SECONDS
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError


async def found(store, tenant=None, **fields):
    return [
        row.id for row, _ in await store.task_lists.page(tenant, pb.ListTasksRequest(**fields), 99)
    ]


async def test_a_query_matches_words_as_they_are_in_any_case(store):
    whole = "task_" + "ab" * 13
    for task_id, tenant, goal, labels in (
        ("task_1", "ann", "Fix the Flaky parser 100%", {"Ticket": "42"}),
        ("task_2", "bob", "Réparer l'ÉCOLE (a.b) under_score back\\slash", {}),
        (whole, "bob", "fix 1000 underxscore", {"team": "Ørsted"}),
    ):
        await store.tasks.create(replace(draft(task_id, goal=goal), tenant=tenant, labels=labels))

    for query, expected in {
        "FIX": [whole, "task_1"],
        " flaky\tticket=42 ": ["task_1"],
        "flaky école": [],
        "100%": ["task_1"],
        "under_score": ["task_2"],
        "k\\s": ["task_2"],
        "L'école": ["task_2"],
        "é.arer": [],
        "é[(*\\": [],
        "øRSTED": [whole],
        "ABAB": [whole],
        whole: [whole],
    }.items():
        assert await found(store, query=query) == expected, query
    assert await found(store, "ann", query="fix") == ["task_1"]


@pytest.mark.parametrize("is_migrated", [False, True])
async def test_a_query_reaches_far_into_a_long_goal(store, database, is_migrated):
    start = "Mend it.".ljust(GOAL_PREVIEW_CHARS - 3, "\0") + "straddles ÉCOLE"
    goal = start.ljust(SEARCHED_GOAL_CHARS - len("last")) + "last beyond"
    await store.tasks.create(draft("task_1", goal=goal))
    await store.tasks.create(draft("task_2", goal="Mend it."))
    if is_migrated:
        await migrate_again(database, "0008", schema.long_goals)

    assert await found(store, query="mend Straddles école last") == ["task_1"]
    assert await found(store, query="beyond") == []


async def test_slow_searches_do_not_hold_up_a_write(store, database):
    over = threading.Event()
    searching = asyncio.gather(*(database.search(lambda _: over.wait()) for _ in range(20)))
    await asyncio.sleep(0)
    try:
        async with asyncio.timeout(WAIT_SECONDS / 3):
            assert await store.tasks.create(draft("task_1"))
    finally:
        over.set()
        await searching


@pytest.mark.parametrize("by_status_time", [False, True])
async def test_pages_have_each_task_once_while_tasks_begin_and_cease_to_wait(store, by_status_time):
    chance, ids = random.Random(7), [f"task_{number:02}" for number in range(24)]
    claims, asked, waiting = {}, dict.fromkeys(ids, 0), set()

    async def toggle(task_id):
        """A branch's question, which leaves the status as it is."""
        if task_id in waiting:
            key = answer_key(str(asked[task_id]), pb.INPUT_KIND_APPROVAL)
            await store.inboxes.post(task_id, InboxMessage(key, b"yes"))
        else:
            asked[task_id] += 1
            question = event(task_id, 1 + asked[task_id], input_needed={"branch": 1})
            await store.events.append(claims[task_id], question, None)
        waiting.symmetric_difference_update([task_id])

    for task_id, tenant in zip(ids, ["ann", "bob"] * 12, strict=True):
        await store.tasks.create(replace(draft(task_id), tenant=tenant))
        claims[task_id] = await store.tasks.claim(task_id)
    for task_id in chance.sample(ids, 7):
        await toggle(task_id)
    expected = sorted(ids, key=lambda each: (each in waiting, each), reverse=True)

    request, seen = pb.ListTasksRequest(waiting_first=True, order_by_status_time=by_status_time), []
    while page := await store.task_lists.page(None, request, 3):
        seen += [row.id for row, _ in page]
        request.page_token = page[-1][1]
        for task_id in chance.sample(ids, 5):
            await toggle(task_id)
        assert await store.task_lists.needing_answers(ids) == waiting
        assert set(await found(store, status=pb.TASK_STATUS_WAITING)) == waiting
        assert set(await found(store, status=pb.TASK_STATUS_RUNNING)) == set(ids) - waiting

    assert seen == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"query": "nul\0"},
        {"query": "a " * 9},
        {"page_token": "task_1~\0"},
        {"page_token": "task_1" + "~a" * 300},
        {"start_time": {"seconds": 2}, "end_time": {"seconds": 1}},
        {"end_time": {"seconds": 2**62}},
    ],
)
async def test_a_bad_filter_is_refused(store, fields):
    with pytest.raises(InvalidArgumentError):
        await found(store, **fields)
