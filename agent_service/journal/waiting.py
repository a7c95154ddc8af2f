"""Keeps what a task had read when it began to wait, so that its next run reads only the rest."""

import asyncio
from contextlib import aclosing
from contextvars import Context
from typing import NamedTuple

from agent_service.journal.journal import load_state
from agent_service.journal.state import State, replay
from agent_service.store import Store
from agent_service.store.claims import TaskClaim

MAX_KEPT_BYTES = 16 * 1024 * 1024
"""Of journals and inboxes as they are stored. In memory they take up to six times as much."""
MAX_KEPT_SECONDS = 300


class Loaded(NamedTuple):
    state: State
    inbox: dict[str, bytes]


class _Kept(NamedTuple):
    loaded: Loaded
    generation: str
    size: int
    expiry: asyncio.TimerHandle


class WaitingTasks:
    """The store has the last word: another replica may have gone on with a task, and a database
    that fails over may have lost its last commits."""

    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}  # oldest first
        self._size = 0

    def keep(self, claim: TaskClaim, loaded: Loaded) -> None:
        """Nothing may change it afterwards."""
        self._take(claim.task_id)
        size = loaded.state.stored_bytes + sum(map(len, loaded.inbox.values()))
        if size > MAX_KEPT_BYTES:
            return
        while self._size + size > MAX_KEPT_BYTES:
            self._take(next(iter(self._kept)))
        # The run's own context may hold the task's secrets.
        expiry = asyncio.get_running_loop().call_later(
            MAX_KEPT_SECONDS, self._take, claim.task_id, context=Context()
        )
        self._kept[claim.task_id] = _Kept(loaded, claim.generation, size, expiry)
        self._size += size

    async def load(self, store: Store, claim: TaskClaim) -> Loaded:
        """What it gives is no longer kept, so a run that fails leaves nothing half done behind."""
        task_id = claim.task_id
        kept = self._take(task_id)
        if kept and kept.generation == claim.generation:
            state, inbox = kept.loaded
            if await _fold_rest(store, task_id, state) and await _read_rest(store, task_id, inbox):
                return kept.loaded
        state, inbox = await load_state(store, task_id), {}
        await _read_rest(store, task_id, inbox)
        return Loaded(state, inbox)

    def _take(self, task_id: str) -> _Kept | None:
        if kept := self._kept.pop(task_id, None):
            kept.expiry.cancel()
            self._size -= kept.size
        return kept


async def _fold_rest(store: Store, task_id: str, state: State) -> bool:
    """False if the journal no longer has the state's last event."""
    async with aclosing(replay(store.events, task_id, after=state.sequence - 1)) as events:
        last = await anext(events, None)
        if not last or last[0].time != state.time:
            return False
        async for event, metadata in events:
            state.apply(event, metadata)
    return True


async def _read_rest(store: Store, task_id: str, inbox: dict[str, bytes]) -> bool:
    """False if the stored inbox no longer has the last of these messages."""
    stored = await store.inboxes.read(task_id, max(0, len(inbox) - 1))
    messages = [(message.key, message.body) for message in stored]
    if inbox and messages[:1] != [next(reversed(inbox.items()))]:
        return False
    inbox.update(messages)
    return True
