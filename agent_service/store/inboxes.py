"""What callers send to a task: steering messages, answers and its cancellation."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, func, insert, select, update

from agent_service.store.accounts import Accounts
from agent_service.store.database import Database, Priority
from agent_service.store.schema import inbox, tasks
from workcell.errors import FailedPreconditionError, ResourceExhaustedError

MAX_MESSAGES = 10_000
CANCEL_KEY = "cancel"
ANSWER_PREFIX = "answer/"

_FROM_POSITION = (
    select(inbox.c.key, inbox.c.body)
    .where(inbox.c.task_id == bindparam("task"), inbox.c.position >= bindparam("start"))
    .order_by(inbox.c.position)
)


@dataclass(frozen=True)
class InboxMessage:
    key: str
    body: bytes = b""


class Inboxes:
    def __init__(self, database: Database, accounts: Accounts) -> None:
        self._database = database
        self._accounts = accounts

    async def post(
        self, task_id: str, message: InboxMessage, *, refusable: bool = True
    ) -> InboxMessage:
        """Gives the message that holds the key: this one, or the first if it is a repeat.

        No limit refuses the worker's own, which it needs in order to end a wait.
        """

        def transaction(connection: Connection) -> InboxMessage:
            if message.body:
                self._database.require_room(connection, Priority.WORK_UNDER_WAY, len(message.body))
            # The write locks the task's row, so that it can't finish before this commits.
            tenant = connection.scalar(
                update(tasks)
                .where(tasks.c.id == task_id, tasks.c.finished_at.is_(None))
                .values(news_at=time.time())
                .returning(tasks.c.tenant)
            )
            own = inbox.c.task_id == task_id
            first = connection.scalar(select(inbox.c.body).where(own, inbox.c.key == message.key))
            if first is not None:
                return InboxMessage(message.key, first)
            if not tenant:
                raise FailedPreconditionError(
                    "TASK_FINISHED", "The task has finished. Go on from it with continue_task_id."
                )
            position = connection.scalar(select(func.max(inbox.c.position) + 1).where(own)) or 0
            if refusable and position >= MAX_MESSAGES and message.key != CANCEL_KEY:
                raise ResourceExhaustedError(
                    "INBOX_FULL", f"A task takes {MAX_MESSAGES:,} messages and answers at most."
                )
            row = {"task_id": task_id, "position": position} | vars(message)
            connection.execute(insert(inbox), row)
            if message.body:
                self._accounts.store(connection, tenant, len(message.body), refusable=refusable)
            return message

        size = len(message.body)
        return await self._database.run_grouped(transaction, size, ending=not size)

    async def is_cancelled(self, task_id: str) -> bool:
        own = inbox.c.task_id == task_id
        return bool(await self._database.count(inbox, own, inbox.c.key == CANCEL_KEY))

    async def mentioning(self, task_id: str, text: str) -> list[InboxMessage]:
        """Those whose key ends with the text, or whose body holds it."""
        place = self._database.place_in(inbox.c.body, text.encode())
        rows = await self._database.all(
            select(inbox.c.key, inbox.c.body).where(
                inbox.c.task_id == task_id,
                inbox.c.key.endswith(text, autoescape=True) | (place > 0),
            )
        )
        return [InboxMessage(row.key, row.body) for row in rows]

    async def read(self, task_id: str, start: int = 0) -> list[InboxMessage]:
        rows = await self._database.all(_FROM_POSITION, {"task": task_id, "start": start})
        return [InboxMessage(row.key, row.body) for row in rows]
