"""Searching, paging and counting tasks, of one tenant or of all."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, exists, func, or_, select, tuple_

from agent_service.request_rules import MAX_ID_CHARS, TASK_ID
from agent_service.store.database import Database, Filter
from agent_service.store.inboxes import ANSWER_PREFIX
from agent_service.store.schema import events, inbox, labels, long_goals, tasks
from workcell._server.filters import query_words, time_range
from workcell._server.paging import bad_page_token
from workcell.agent import v1 as pb

MAX_PINNED_TASKS = 100
"""Those that `waiting_first` puts on top. Each page token lists them."""
_SEPARATOR = "~"
_ID_PREFIX = "task_"
# Times are shown in whole microseconds, and a task must match the one that it was shown with.
_ROUNDING_SECONDS = 0.5e-6

_GOAL = func.coalesce(
    select(long_goals.c.goal).where(long_goals.c.task_id == tasks.c.id).scalar_subquery(),
    tasks.c.goal,
)
_UNFINISHED = tasks.c.finished_at.is_(None)
# Not by its status, which stays RUNNING while one branch waits. Every question is settled through
# the inbox, also one that expires or is withdrawn.
_NEEDS_ANSWER = _UNFINISHED & (
    select(func.count())
    .where(events.c.task_id == tasks.c.id, events.c.kind == "input_needed")
    .scalar_subquery()
    > select(func.count())
    .where(inbox.c.task_id == tasks.c.id, inbox.c.key.startswith(ANSWER_PREFIX))
    .scalar_subquery()
)


class TaskLists:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def page(
        self, tenant: str | None, asked: pb.ListTasksRequest, limit: int
    ) -> list[tuple[Row[Any], str]]:
        """Each task comes with the token that goes on after it.

        The tasks on top are chosen once and travel in the token. Were they chosen for each page, a
        task that is answered meanwhile would come twice, and one that begins to wait not at all.
        """
        by_status_time = asked.order_by_status_time
        key = [tasks.c.status_at, tasks.c.id] if by_status_time else [tasks.c.id]
        ordered = select(tasks).where(*_filters(tenant, asked)).order_by(*(c.desc() for c in key))
        if asked.page_token:
            position, pinned = _parse_token(asked)
            later = ordered.where(tuple_(*key) < position)
        else:
            position, later = (), ordered
            waiting = ordered.where(_NEEDS_ANSWER).limit(MAX_PINNED_TASKS)
            pinned = [row.id for row in await self._read(waiting)] if asked.waiting_first else []
        rows: list[Row[Any]] = []
        if pinned and (not position or position[-1] in pinned):
            rows += await self._read(later.where(tasks.c.id.in_(pinned)).limit(limit))
            later = ordered
        rest = later.where(tasks.c.id.not_in(pinned)) if pinned else later
        rows += await self._read(rest.limit(limit - len(rows)))
        suffix = "".join(_SEPARATOR + each.removeprefix(_ID_PREFIX) for each in pinned)
        return [
            (row, f"{row.status_at!r}-{row.id}{suffix}" if by_status_time else row.id + suffix)
            for row in rows
        ]

    async def count(self, tenant: str | None, asked: pb.ListTasksRequest) -> int:
        counting = select(func.count()).select_from(tasks).where(*_filters(tenant, asked))
        return int((await self._read(counting))[0][0])

    async def needing_answers(self, task_ids: Collection[str]) -> set[str]:
        query = select(tasks.c.id).where(tasks.c.id.in_(task_ids), _NEEDS_ANSWER)
        return {row.id for row in await self._read(query)} if task_ids else set()

    async def queues(self) -> list[pb.QueueStatus]:
        """The unfinished tasks of each tenant that has any."""
        status = tasks.c.status
        is_queued = status == pb.TASK_STATUS_QUEUED
        counting = select(
            tasks.c.tenant,
            func.count().filter(is_queued).label("queued"),
            func.count().filter(status == pb.TASK_STATUS_RUNNING).label("running"),
            func.count().filter(status == pb.TASK_STATUS_WAITING).label("waiting"),
            func.min(tasks.c.created_at).filter(is_queued).label("oldest"),
        )
        queues = []
        for row in await self._database.all(counting.where(_UNFINISHED).group_by(tasks.c.tenant)):
            queue = pb.QueueStatus(
                tenant=row.tenant, queued=row.queued, running=row.running, waiting=row.waiting
            )
            if row.oldest:
                queue.oldest_queued_time.FromMicroseconds(int(row.oldest * 1e6))
            queues.append(queue)
        return queues

    async def whole_queue(self) -> pb.QueueStatus:
        return sum_of_queues(await self.queues())

    async def _read(self, query: Select[Any]) -> Sequence[Row[Any]]:
        """A search may read every task, so it keeps off the thread that serves the journals."""
        return await self._database.search(lambda connection: connection.execute(query).all())


def sum_of_queues(queues: Collection[pb.QueueStatus]) -> pb.QueueStatus:
    times = (queue.oldest_queued_time for queue in queues if queue.queued)
    return pb.QueueStatus(
        queued=sum(queue.queued for queue in queues),
        running=sum(queue.running for queue in queues),
        waiting=sum(queue.waiting for queue in queues),
        oldest_queued_time=min(times, key=lambda each: each.ToNanoseconds(), default=None),
    )


def _filters(tenant: str | None, asked: pb.ListTasksRequest) -> Iterator[Filter]:
    yield ~tasks.c.deleted
    if tenant:
        yield tasks.c.tenant == tenant
    if asked.status:
        yield _has_status(asked.status)
    if asked.HasField("min_status_time"):
        earliest = asked.min_status_time.seconds + asked.min_status_time.nanos / 1e9
        yield tasks.c.status_at >= earliest - _ROUNDING_SECONDS
    start, end = time_range(asked)
    if math.isfinite(start):
        yield tasks.c.created_at >= start - _ROUNDING_SECONDS
    if math.isfinite(end):
        yield tasks.c.created_at < end - _ROUNDING_SECONDS
    own = labels.c.task_id == tasks.c.id
    for name, value in asked.labels.items():
        yield exists().where(own, labels.c.name == name, labels.c.value == value)
    for word in query_words(asked.query):
        if TASK_ID.fullmatch(word):
            yield tasks.c.id == word
        else:
            in_label = exists().where(own, _contains(labels.c.name + "=" + labels.c.value, word))
            yield or_(_contains(tasks.c.id, word), _contains(_GOAL, word), in_label)


def _has_status(status: int) -> Filter:
    """Whoever looks for the tasks that wait must also find one of which only a branch does."""
    is_running = tasks.c.status == pb.TASK_STATUS_RUNNING
    if status == pb.TASK_STATUS_WAITING:
        return (tasks.c.status == status) | (is_running & _NEEDS_ANSWER)
    if status == pb.TASK_STATUS_RUNNING:
        return is_running & ~_NEEDS_ANSWER
    return tasks.c.status == status


def _contains(text: ColumnElement[str], word: str) -> Filter:
    """SQLite knows the case of ASCII alone, and PostgreSQL that of its locale's letters."""
    if word.isascii():
        return text.icontains(word, autoescape=True)
    return text.regexp_match("".join(map(_in_any_case, word)))


def _in_any_case(character: str) -> str:
    """A pattern that Python's regular expressions and PostgreSQL's read alike."""
    forms = {each for each in (character, character.lower(), character.upper()) if len(each) == 1}
    return f"[{''.join(sorted(forms))}]" if len(forms) > 1 else re.escape(character)


def _parse_token(asked: pb.ListTasksRequest) -> tuple[tuple[Any, ...], list[str]]:
    """The key of the last task that was shown, and the tasks on top."""
    last, *pinned = parts = asked.page_token.split(_SEPARATOR, MAX_PINNED_TASKS)
    if not all(part.isprintable() and len(part) <= MAX_ID_CHARS for part in parts):
        raise bad_page_token()
    pinned = [_ID_PREFIX + each for each in pinned]
    if not asked.order_by_status_time:
        return (last,), pinned
    moment, _, task_id = last.partition("-")
    with suppress(ValueError):
        if task_id and math.isfinite(float(moment)):
            return (float(moment), task_id), pinned
    raise bad_page_token()
