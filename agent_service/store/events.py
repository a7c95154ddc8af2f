"""The journal's rows."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Double, bindparam, case, func, insert, select, update
from sqlalchemy.exc import IntegrityError

from agent_service.interruptions import StoreUnavailableError
from agent_service.store.accounts import Accounts
from agent_service.store.artifacts import Artifacts
from agent_service.store.claims import TaskClaim
from agent_service.store.database import LARGE_WRITE_BYTES, Database, Priority
from agent_service.store.outbox import Outbox
from agent_service.store.schema import continuations, events, inbox, sandboxes, tasks
from agent_service.store.usage import UsageLedger
from workcell.agent import v1 as pb
from workcell.errors import NotFoundError

PAGE_EVENTS = 64

_INSERT = insert(events)
_PAGE = (
    select(events.c.event, events.c.detail)
    .where(events.c.task_id == bindparam("task"), events.c.sequence > bindparam("after"))
    .order_by(events.c.sequence)
    .limit(bindparam("limit"))
)
_COUNT_MESSAGES = select(func.count()).where(inbox.c.task_id == bindparam("task"))
_END_LEASES = (
    update(sandboxes)
    .where(sandboxes.c.task_id == bindparam("task"), sandboxes.c.keep_until.is_(None))
    .values(
        keep_until=case(
            (sandboxes.c.id == bindparam("kept"), bindparam("until", type_=Double)), else_=0.0
        )
    )
)
_STATUS_AFTER = {"input_needed": pb.TASK_STATUS_WAITING, "input_answered": pb.TASK_STATUS_RUNNING}


@dataclass(frozen=True)
class StoredEvent:
    event: pb.Event
    metadata: bytes
    """What recovery needs beyond the event. No API shows it."""

    @property
    def size(self) -> int:
        return self.event.ByteSize() + len(self.metadata)


class UnreadInboxError(Exception):
    """A caller wrote to the task just before it was to succeed."""


@dataclass(frozen=True)
class Ending:
    """What is committed together with a task's last event."""

    inbox_read: int | None
    """If set, the task ends only if its inbox holds no more messages than this."""
    kept_sandbox_id: str
    keep_until: float
    also: Callable[[Connection], None] | None = None

    def commit(self, connection: Connection, task_id: str) -> None:
        own = {"task": task_id}
        if self.inbox_read not in (None, connection.scalar(_COUNT_MESSAGES, own)):
            raise UnreadInboxError
        kept = {"kept": self.kept_sandbox_id, "until": self.keep_until}
        connection.execute(_END_LEASES, own | kept)
        if self.also:
            self.also(connection)


def insert_event(connection: Connection, stored: StoredEvent) -> None:
    event = stored.event
    row = {
        "task_id": event.task_id,
        "sequence": event.sequence,
        "kind": event.WhichOneof("kind"),
        "event": event.SerializeToString(),
        "detail": stored.metadata,
    }
    connection.execute(_INSERT, row)


class Events:
    def __init__(
        self,
        database: Database,
        accounts: Accounts,
        usage: UsageLedger,
        outbox: Outbox,
        artifacts: Artifacts,
    ) -> None:
        self._artifacts = artifacts
        self._database = database
        self._accounts = accounts
        self._usage = usage
        self._outbox = outbox

    async def append(
        self,
        claim: TaskClaim,
        stored: StoredEvent,
        ending: Ending | None,
        later: Sequence[StoredEvent] = (),
    ) -> None:
        """The `later` events share the commit. They have no usage, and change no status."""
        event, rows = stored.event, [stored, *later]
        size = sum(row.size for row in rows)
        changes: dict[str, Any] = {"last_sequence": rows[-1].event.sequence}
        status = _STATUS_AFTER.get(event.WhichOneof("kind") or "")
        if status and not event.input_needed.branch:  # the other branches keep the task's slot
            changes["status"] = status
        if ending:
            changes |= {"status": event.finished.result.status, "finished_at": time.time()}

        def transaction(connection: Connection) -> None:
            if size > LARGE_WRITE_BYTES:
                self._database.require_room(connection, Priority.JOURNAL, size)
            claim.guard(connection, **changes)
            for row in rows:
                insert_event(connection, row)
                self._outbox.add(connection, claim.tenant, row.event)
            self._usage.record(connection, claim.tenant, event)
            if ending:  # after the usage, since it may charge the account
                ending.commit(connection, claim.task_id)
            self._accounts.record(connection, claim.tenant, event, size)

        written = LARGE_WRITE_BYTES if ending and ending.also else size  # which may be any amount
        try:
            await self._database.run_grouped(transaction, written, ending=bool(ending))
        except IntegrityError as error:
            raise StoreUnavailableError(
                "STORE_UNAVAILABLE", "An event that seemed lost was stored after all."
            ) from error

    async def page(
        self, task_id: str, after: int, limit: int = PAGE_EVENTS, kinds: Collection[str] = ()
    ) -> list[StoredEvent]:
        query = _PAGE.where(events.c.kind.in_(kinds)) if kinds else _PAGE
        rows = await self._database.all(query, {"task": task_id, "after": after, "limit": limit})
        return [StoredEvent(pb.Event.FromString(row.event), row.detail) for row in rows]

    async def initial_state(self, task_id: str) -> bytes:
        """What a continued task starts from, which its first event's metadata leaves out."""
        row = await self._database.first(
            select(tasks.c.tenant, continuations.c.origin_id)
            .join_from(continuations, tasks)
            .where(tasks.c.id == task_id)
        )
        if not row:
            raise NotFoundError("TASK_NOT_FOUND", f"The start of the task {task_id} is gone.")
        return b"".join([piece async for piece in self._artifacts.read(row.tenant, row.origin_id)])

    async def of_kinds(
        self, task_id: str, kinds: Collection[str], after: int = 0
    ) -> list[pb.Event]:
        rows = await self._database.all(
            select(events.c.event)
            .where(events.c.task_id == task_id, events.c.sequence > after, events.c.kind.in_(kinds))
            .order_by(events.c.sequence)
        )
        return [pb.Event.FromString(row.event) for row in rows]
