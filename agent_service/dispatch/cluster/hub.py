"""A hub that also reaches the other replicas. A task's events go only to those that watch it.

Any of it may be lost. Readers then find stored events in the store, and miss only live ones.
"""

import asyncio
import base64
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from typing import Any

from agent_service.dispatch.cluster.notifier import EVERYONE, Notifier
from agent_service.journal.hub import EVENT_OVERHEAD_BYTES, LocalHub, Subscription
from workcell.agent import v1 as pb

RENEW_SECONDS = 10.0
WATCH_SECONDS = 3 * RENEW_SECONDS
RECENT_SECONDS = 2.0
MAX_RECENT_BYTES = 8 * 1024 * 1024

# Other topics are inboxes, which are only woken, or a caller's own text, which must not make lines.
_TASK_ID = re.compile(r"\w{1,64}", re.ASCII)
_Published = defaultdict[str, list[tuple[pb.Event, int]]]


class _RecentEvents:
    """What was published while word of a new watcher was still on its way."""

    def __init__(self) -> None:
        self._older: _Published = defaultdict(list)
        self._newer: _Published = defaultdict(list)
        self._newer_bytes = 0

    def __contains__(self, topic: str) -> bool:
        return topic in self._newer or topic in self._older

    def add(self, event: pb.Event, after: int) -> None:
        kept = self._newer[event.task_id]
        self._newer_bytes += event.ByteSize() + EVENT_OVERHEAD_BYTES
        if self._newer_bytes <= MAX_RECENT_BYTES:
            kept.append((event, after))

    def since(self, topic: str, nanoseconds: int) -> list[tuple[pb.Event, int]]:
        both = self._older.get(topic, []) + self._newer.get(topic, [])
        return [each for each in both if each[0].time.ToNanoseconds() >= nanoseconds]

    async def keep_forgetting(self) -> None:
        while True:
            await asyncio.sleep(RECENT_SECONDS)
            self._older, self._newer, self._newer_bytes = self._newer, defaultdict(list), 0


class ClusterHub:
    """Replicas send one another these lines.

    `watch TOPIC SINCE`         The sender wants the topic's events, for `WATCH_SECONDS`.
    `event TOPIC AFTER BASE64`  One of them.
    `wake TOPIC`                The store has news.
    `recap TOPIC`               A new watcher wants the end of the text that is being written.
    `hello`                     The sender is new, or may have lost lines in either direction.
    """

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._local = LocalHub()
        self._notifier = Notifier(parameters, self._receive, self._greet)
        self._recent = _RecentEvents()
        self._watchers: dict[str, dict[str, float]] = {}  # by topic, each replica's last request

    @contextmanager
    def subscribe(self, topic: str) -> Iterator[Subscription]:
        if _TASK_ID.fullmatch(topic) and topic not in self._local.subscriptions:
            self._ask_for([topic], urgent=True)
        with self._local.subscribe(topic) as subscription:
            yield subscription

    def publish(self, event: pb.Event, after: int) -> None:
        self._local.publish(event, after)
        self._recent.add(event, after)
        for replica in self._watchers.get(event.task_id, ()):
            self._forward(event, after, replica)

    def wake(self, topic: str) -> None:
        self._local.wake(topic)
        self._notifier.send(f"wake {topic}", urgent=True)

    def offering_recap(
        self, task_id: str, recap: Callable[[], None]
    ) -> AbstractContextManager[None]:
        return self._local.offering_recap(task_id, recap)

    def ask_for_recaps(self, task_id: str) -> None:
        self._local.ask_for_recaps(task_id)
        if not self._notifier.is_full:
            self._notifier.send(f"recap {task_id}", urgent=True)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator["ClusterHub"]:
        jobs = list(map(asyncio.create_task, (self._renew(), self._recent.keep_forgetting())))
        try:
            async with self._notifier.connected():
                yield self
        finally:
            for job in jobs:
                job.cancel()

    def _forward(self, event: pb.Event, after: int, replica: str) -> None:
        if not self._notifier.is_full:
            text = base64.b64encode(event.SerializeToString()).decode()
            self._notifier.send(f"event {event.task_id} {after} {text}", replica)
        elif event.sequence:
            self._notifier.send(f"wake {event.task_id}", replica)

    def _receive(self, sender: str, line: str) -> None:
        match line.split(" "):
            case ["event", topic, after, text] if topic in self._local.subscriptions:
                self._local.publish(pb.Event.FromString(base64.b64decode(text)), int(after))
            case ["watch", topic, since]:
                self._add_watcher(topic, sender, int(since))
            case ["wake", topic]:
                self._local.wake(topic)
            case ["recap", topic]:
                self._local.ask_for_recaps(topic)
            case ["hello"]:
                self._catch_up(sender)

    def _add_watcher(self, topic: str, replica: str, since: int) -> None:
        watchers = self._watchers.setdefault(topic, {})
        if replica not in watchers and topic in self._recent:
            for event, after in self._recent.since(topic, since):
                self._forward(event, after, replica)
            self._notifier.send(f"wake {topic}", replica)  # for any that were no longer kept
        watchers[replica] = time.monotonic()

    def _ask_for(self, topics: list[str], to: str = EVERYONE, *, urgent: bool = False) -> None:
        """Any replica may come to run a task, so all are asked."""
        if not self._notifier.is_full:  # or else the next renewal asks
            now = time.time_ns()
            for topic in topics:
                self._notifier.send(f"watch {topic} {now}", to, urgent=urgent)

    def _watched(self) -> list[str]:
        return list(filter(_TASK_ID.fullmatch, self._local.subscriptions))

    def _greet(self) -> None:
        self._notifier.send("hello", urgent=True)
        self._catch_up(EVERYONE)

    def _catch_up(self, replica: str) -> None:
        self._ask_for(self._watched(), replica, urgent=True)
        for topic in self._local.subscriptions:
            self._local.wake(topic)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            self._ask_for(self._watched())
            oldest = time.monotonic() - WATCH_SECONDS
            self._watchers = {
                topic: lasting
                for topic, watchers in self._watchers.items()
                if (lasting := {name: at for name, at in watchers.items() if at > oldest})
            }
