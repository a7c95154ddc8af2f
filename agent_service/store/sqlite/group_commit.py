"""Lets the small transactions that wait for one thread share a commit, and the trip to it."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from agent_service.store.database import LARGE_WRITE_BYTES, T, Transaction

# However little a transaction writes, it takes a page of the log.
MIN_COUNTED_BYTES = 4096

Commit = Callable[[Transaction[Any]], Any]


@dataclass
class _Member:
    transaction: Transaction[Any]
    size: int
    commit_alone: Commit
    done: asyncio.Future[Any]
    result: Any = None
    error: BaseException | None = None


class GroupCommit:
    """Nothing waits for company: a group is what arrived while the last one was being committed."""

    def __init__(self, thread: Executor, commit: Commit) -> None:
        self._thread = thread
        self._commit = commit
        self._waiting: deque[_Member] = deque()
        self._is_busy = False

    async def run(self, transaction: Transaction[T], size: int, commit_alone: Commit) -> T:
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Member(transaction, max(size, MIN_COUNTED_BYTES), commit_alone, done))
        if not self._is_busy:
            self._start_next()
        return await done

    def _start_next(self) -> None:
        group: list[_Member] = []
        room = LARGE_WRITE_BYTES
        while self._waiting and (not group or self._waiting[0].size <= room):
            if not (member := self._waiting.popleft()).done.cancelled():
                group.append(member)
                room -= member.size
        self._is_busy = bool(group)
        if group:
            try:
                self._thread.submit(self._work, group, asyncio.get_running_loop())
            except RuntimeError as error:  # the database has been closed
                for member in group:
                    member.error = error
                asyncio.get_running_loop().call_soon(self._finish, group)

    def _work(self, group: list[_Member], loop: asyncio.AbstractEventLoop) -> None:
        if len(group) == 1 or not self._commit_together(group):
            for member in group:
                try:
                    member.result = member.commit_alone(member.transaction)
                except BaseException as error:
                    member.error = error
        loop.call_soon_threadsafe(self._finish, group)

    def _commit_together(self, group: list[_Member]) -> bool:
        """A failure undoes them all. Run again one by one, each then has its own outcome."""
        try:
            results = self._commit(lambda c: [member.transaction(c) for member in group])
        except BaseException:
            return False
        for member, result in zip(group, results, strict=True):
            member.result = result
        return True

    def _finish(self, group: list[_Member]) -> None:
        for member in group:
            if member.done.cancelled():
                continue
            if member.error:
                member.done.set_exception(member.error)
            else:
                member.done.set_result(member.result)
        self._start_next()
