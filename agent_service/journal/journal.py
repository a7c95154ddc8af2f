"""Appends to a task's journal, which is the only way in which its state changes."""

import asyncio
import copy
import time
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from google.protobuf.json_format import MessageToJson

from agent_service.interruptions import StoreUnavailableError
from agent_service.journal.branches import has_ended
from agent_service.journal.conversation import call_id
from agent_service.journal.hub import Hub
from agent_service.journal.live import LiveStream
from agent_service.journal.metadata import FROM_CALLER, EventMetadata
from agent_service.journal.sanitizing import MAX_REPLY_BYTES, clip_event, mask
from agent_service.journal.state import State, replay
from agent_service.store import Store
from agent_service.store.claims import TaskClaim
from agent_service.store.events import Ending, StoredEvent
from agent_service.telemetry.metrics import observe
from workcell._server.masking import Masker
from workcell.agent import v1 as pb

# Less than the shortest standstill after which another replica can have taken the task over.
TRUSTED_SECONDS = 4.0
MAX_CONFIRMATIONS = 5


class _Moment(NamedTuple):
    """By two clocks: one can be set back, and the other stops while the machine is suspended."""

    wall: float
    monotonic: float

    @classmethod
    def now(cls) -> Self:
        return cls(time.time(), time.monotonic())

    def age(self) -> float:
        return max(time.time() - self.wall, time.monotonic() - self.monotonic)


def stored(event: pb.Event, metadata: EventMetadata) -> StoredEvent:
    row = StoredEvent(event, metadata.model_dump_json(exclude_defaults=True).encode())
    metadata.stored_bytes = row.size
    return row


async def load_state(store: Store, task_id: str) -> State:
    events = replay(store.events, task_id)
    first, metadata = await anext(events)
    assert metadata.origin
    state = State(metadata.origin)
    state.apply(first, metadata)
    async for event, metadata in events:
        state.apply(event, metadata)
    return state


class Journal:
    def __init__(
        self,
        store: Store,
        hub: Hub,
        claim: TaskClaim,
        state: State,
        masker: Masker,
        *,
        sealed: bool,
    ) -> None:
        self.claim = claim
        self.state = state
        self.masker = masker
        self.resumed_at = state.sequence
        """Events up to this one were written by earlier workers."""
        self.branch = 0
        self._whole = state
        self._store = store
        self._hub = hub
        self._sealed = sealed
        self._clock_zero = time.monotonic() - state.elapsed
        self._writing = asyncio.Lock()
        self._confirmed_at = _Moment(0, 0)

    def of_branch(self, number: int) -> Self:
        """The same journal, with that branch's state, and with its number on each event."""
        view = copy.copy(self)
        view.branch, view.state = number, self.state.forks[number]
        return view

    async def append(
        self,
        event: pb.Event,
        metadata: EventMetadata | None = None,
        ending: Ending | None = None,
        *,
        first_call: pb.Event | None = None,
    ) -> None:
        """Stores the event, then folds it, then shows it.

        A model turn may bring the announcement of its `first_call`, which shares its commit.
        """
        # A commit can't be called back, so a cancelled caller must not leave the fold behind it.
        await asyncio.shield(self._append(event, metadata or EventMetadata(), ending, first_call))
        if not self.state.finished:
            await self.confirm()

    async def confirm(self) -> None:
        """Keeps a process that was frozen from acting for a task that is no longer its own.

        The store's answer may itself have waited out a freeze, so the clock has the last word.
        """
        tries = 0
        while self._confirmed_at.age() > TRUSTED_SECONDS:
            if (tries := tries + 1) > MAX_CONFIRMATIONS:
                raise StoreUnavailableError(
                    "STORE_UNAVAILABLE", "The database is too slow to confirm who runs the task."
                )
            now = _Moment.now()
            await self._store.tasks.confirm(self.claim)
            self._confirmed_at = now
            if not self._store.database.is_shared:  # no other replica can take it
                return

    async def flush(self) -> None:
        """Waits for appends that cancelled callers left running."""
        await asyncio.sleep(0)
        async with self._writing:
            pass

    async def _append(
        self,
        event: pb.Event,
        metadata: EventMetadata,
        ending: Ending | None,
        first_call: pb.Event | None,
    ) -> None:
        async with self._writing:
            if metadata.key and metadata.key in self.state.keys:
                return
            assert not (self.branch and has_ended(self.state.branches[self.branch]))
            event.sequence, entries = self._whole.sequence + 1, [(event, metadata)]
            if event.HasField("model_turn"):  # numbered here, as sub-agents' turns end in any order
                event.model_turn.step = self.state.spending.steps + 1
            if first_call:
                first_call.sequence = event.sequence + 1
                first_call.tool_call.call_id = call_id(event.sequence, 1)
                first_call.tool_call.step = event.model_turn.step
                entries.append((first_call, EventMetadata()))
            row, *later = [await self._prepare(*entry) for entry in entries]
            now = _Moment.now()
            await self._store.events.append(self.claim, row, ending, later)
            self._confirmed_at = now
            for each, its_metadata in entries:
                self._whole.apply(each, its_metadata)
                self._hub.publish(each, after=each.sequence - 1)
                observe(each, its_metadata.elapsed)

    async def _prepare(self, event: pb.Event, metadata: EventMetadata) -> StoredEvent:
        self._stamp(event)
        metadata.elapsed = time.monotonic() - self._clock_zero
        await mask(event, self.masker)
        if event.ByteSize() > MAX_REPLY_BYTES:
            whole = await asyncio.to_thread(MessageToJson, event, indent=None)
            artifact_id = await self.store_artifact(whole.encode())
            await asyncio.to_thread(clip_event, event)
            event.clipped_artifact_id = artifact_id
        return stored(event, metadata)

    async def add_message(self, agent: str, text: str, metadata: EventMetadata) -> None:
        """Adds a user's message to an agent's conversation."""
        message = pb.UserMessage(text=text, from_service=metadata.topic != FROM_CALLER)
        await self.append(pb.Event(user_message=message, parent_call_id=agent), metadata)

    @contextmanager
    def live(self, agent: str) -> Iterator[LiveStream]:
        """Surrounds one command or one model call."""
        stream = LiveStream(self._publish_live, agent)
        with self._hub.offering_recap(self.claim.task_id, stream.recap):
            yield stream

    def _publish_live(self, event: pb.Event) -> None:
        self._stamp(event)
        self._hub.publish(event, after=self._whole.sequence)

    async def store_artifact(self, content: bytes | AsyncIterable[bytes]) -> str:
        """Stores an artifact of this task."""
        return await self._store.artifacts.put(
            self.claim.tenant, content, claim=self.claim, sealed=self._sealed
        )

    def read_artifact(
        self, artifact_id: str, start: int = 0, end: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        return self._store.artifacts.read(self.claim.tenant, artifact_id, start, end)

    def _stamp(self, event: pb.Event) -> None:
        event.task_id, event.branch = self.claim.task_id, self.branch or event.branch
        event.time.FromNanoseconds(time.time_ns())
