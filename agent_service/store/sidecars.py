"""The addresses of a cluster's sandbox services, and when each last answered."""

import time

from sqlalchemy import Connection, delete, select

from agent_service.store.database import Database
from agent_service.store.schema import sidecars

FORGET_SECONDS = 3600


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

        await self._database.run_essential(transaction)
