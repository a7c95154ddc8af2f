"""A cluster's sandbox services: when each last answered, and which got each request."""

import hashlib
import time

from sqlalchemy import Connection, delete, select

from agent_service.store.database import Database
from agent_service.store.schema import sandbox_requests, sidecars

FORGET_SECONDS = 3600
FORGET_REQUEST_SECONDS = 24 * 3600


class Sidecars:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def silences(self) -> dict[str, float]:
        """By address, the seconds since it last answered."""
        rows = await self._database.all(select(sidecars).order_by(sidecars.c.address))
        return {row.address: time.time() - row.seen_at for row in rows}

    async def note_answer(self, address: str) -> None:
        seen = {"seen_at": time.time()}
        noting = self._database.upsert(sidecars).values(address=address, **seen)

        def transaction(connection: Connection) -> None:
            connection.execute(noting.on_conflict_do_update(index_elements=["address"], set_=seen))
            gone = sidecars.c.seen_at < seen["seen_at"] - FORGET_SECONDS
            connection.execute(delete(sidecars).where(gone))
            old = sandbox_requests.c.chosen_at < seen["seen_at"] - FORGET_REQUEST_SECONDS
            connection.execute(delete(sandbox_requests).where(old))

        await self._database.run_essential(transaction)

    async def choose_once(self, tenant: str, request_id: str, address: str) -> str:
        """Gives the first address that any replica chose for the request."""
        digest = hashlib.sha256(f"{tenant} {request_id}".encode()).hexdigest()
        choosing = (
            self._database.upsert(sandbox_requests)
            .values(digest=digest, address=address, chosen_at=time.time())
            # It changes nothing, but only an update returns the row that is there.
            .on_conflict_do_update(index_elements=["digest"], set_={"digest": digest})
            .returning(sandbox_requests.c.address)
        )
        return str(await self._database.run(lambda connection: connection.scalar(choosing)))
