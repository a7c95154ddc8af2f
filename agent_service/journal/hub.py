"""Tells a task's watchers and its worker that something happened.

It only saves them a wait: the store has the truth, and both go back to it at intervals.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from workcell.agent import v1 as pb

MAX_BUFFERED_BYTES = 2 * 1024 * 1024
EVENT_OVERHEAD_BYTES = 1024
POLL_SECONDS = 10


class Subscription:
    """Drops its oldest events when it is full, so that a slow reader slows nobody."""

    def __init__(self) -> None:
        self._events: deque[tuple[pb.Event, int, int]] = deque()
        self._bytes = 0
        self._woken = asyncio.Event()
        self._store_has_news = False
        self._poll_at = 0.0
        # One timer for as long as events keep coming, and not one for each token.
        self._alarm: asyncio.TimerHandle | None = None

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def push(self, event: pb.Event, after: int) -> None:
        size = event.ByteSize() + EVENT_OVERHEAD_BYTES
        self._events.append((event, after, size))
        self._bytes += size
        while self._bytes > MAX_BUFFERED_BYTES:
            self._bytes -= self._events.popleft()[2]
        self._woken.set()

    def wake(self) -> None:
        self._store_has_news = True
        self._woken.set()

    async def next(self) -> tuple[pb.Event, int] | None:
        """An event and the stored one that it follows, or None for "look in the store"."""
        if not self._events and not self._store_has_news:
            loop = asyncio.get_running_loop()
            self._poll_at = loop.time() + POLL_SECONDS
            self._alarm = self._alarm or loop.call_at(self._poll_at, self._ring, self._poll_at)
            self._woken.clear()
            await self._woken.wait()
        if not self._events:
            self._store_has_news = False
            return None
        event, after, size = self._events.popleft()
        self._bytes -= size
        return event, after

    def _ring(self, set_for: float) -> None:
        if self._poll_at > set_for:
            loop = asyncio.get_running_loop()
            self._alarm = loop.call_at(self._poll_at, self._ring, self._poll_at)
        else:
            self._alarm = None
            self._woken.set()


class Hub(Protocol):
    def subscribe(self, topic: str) -> AbstractContextManager[Subscription]:
        """The topic of a task's events is its id."""

    def publish(self, event: pb.Event, after: int) -> None: ...
    def wake(self, topic: str) -> None: ...

    def offering_recap(
        self, task_id: str, recap: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """Meanwhile, `ask_for_recaps` calls it."""

    def ask_for_recaps(self, task_id: str) -> None: ...


class LocalHub:
    def __init__(self) -> None:
        self.subscriptions: defaultdict[str, set[Subscription]] = defaultdict(set)
        self._recaps: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)

    @contextmanager
    def subscribe(self, topic: str) -> Iterator[Subscription]:
        subscription = Subscription()
        self.subscriptions[topic].add(subscription)
        try:
            yield subscription
        finally:
            subscription.close()
            self.subscriptions[topic].remove(subscription)
            if not self.subscriptions[topic]:
                del self.subscriptions[topic]

    def publish(self, event: pb.Event, after: int) -> None:
        for subscription in self.subscriptions.get(event.task_id, ()):
            subscription.push(event, after)

    def wake(self, topic: str) -> None:
        for subscription in self.subscriptions.get(topic, ()):
            subscription.wake()

    @contextmanager
    def offering_recap(self, task_id: str, recap: Callable[[], None]) -> Iterator[None]:
        self._recaps[task_id].append(recap)
        try:
            yield
        finally:
            self._recaps[task_id].remove(recap)
            if not self._recaps[task_id]:
                del self._recaps[task_id]

    def ask_for_recaps(self, task_id: str) -> None:
        for recap in self._recaps.get(task_id, ()):
            recap()


def inbox_topic(task_id: str) -> str:
    return f"{task_id}/inbox"
