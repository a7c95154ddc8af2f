"""Notes on governance proposals. They outlive the tasks that wrote them."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, select

from agent_service.store.accounts import Accounts
from agent_service.store.claims import TaskClaim
from agent_service.store.database import Database, advisory_lock
from agent_service.store.schema import notes


class Notes:
    def __init__(self, database: Database, accounts: Accounts) -> None:
        self._database = database
        self._accounts = accounts

    async def append(self, claim: TaskClaim, key: str, proposal_id: str, text: str) -> None:
        """Does nothing if a note has this key already."""

        def transaction(connection: Connection) -> None:
            claim.guard(connection)
            # Or a reader could page past an id whose note is yet to be committed.
            advisory_lock(connection, f"notes/{claim.tenant}/{proposal_id}")
            if connection.scalar(
                self._database.upsert(notes).on_conflict_do_nothing().returning(notes.c.id),
                {"tenant": claim.tenant, "proposal_id": proposal_id, "key": key, "text": text},
            ):
                self._accounts.store(connection, claim.tenant, len(text), refusable=False)

        await self._database.run(transaction)

    async def page(
        self, tenant: str, proposal_id: str, after: int, limit: int
    ) -> Sequence[Row[Any]]:
        return await self._database.all(
            select(notes.c.id, notes.c.text)
            .where(notes.c.tenant == tenant, notes.c.proposal_id == proposal_id, notes.c.id > after)
            .order_by(notes.c.id)
            .limit(limit)
        )
