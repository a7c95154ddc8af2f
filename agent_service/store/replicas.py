"""What each replica of a cluster last reported of itself, for the others to show."""

import secrets
import time

from sqlalchemy import Connection, delete, select

from agent_service.store.database import Database
from agent_service.store.schema import replicas
from workcell.agent import v1 as pb

REPORT_SECONDS = 5.0
GONE_SECONDS = 3 * REPORT_SECONDS


class Replicas:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._own_id = secrets.token_hex(8)

    async def report(self, status: pb.GetStatusResponse) -> None:
        now = time.time()
        values = {"seen_at": now, "status": status.SerializeToString()}
        adding = self._database.upsert(replicas).values(id=self._own_id, **values)
        # Skips locked rows, or two replicas back from an outage would each wait for the other's.
        gone = select(replicas.c.id).where(replicas.c.seen_at < now - GONE_SECONDS)

        def transaction(connection: Connection) -> None:
            connection.execute(adding.on_conflict_do_update(index_elements=["id"], set_=values))
            unlocked = gone.with_for_update(skip_locked=True)
            connection.execute(delete(replicas).where(replicas.c.id.in_(unlocked)))

        await self._database.run(transaction)

    async def others(self) -> list[pb.GetStatusResponse]:
        is_recent = replicas.c.seen_at >= time.time() - GONE_SECONDS
        query = select(replicas.c.status).where(is_recent, replicas.c.id != self._own_id)
        rows = await self._database.all(query)
        return [pb.GetStatusResponse.FromString(row.status) for row in rows]
