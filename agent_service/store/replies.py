"""The model's replies, for requests that opt into the cache."""

import time

from sqlalchemy import Connection, delete, select

from agent_service.store.database import Database
from agent_service.store.schema import cached_replies as replies


class Replies:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, tenant: str, key: str) -> bytes | None:
        row = await self._database.first(
            select(replies.c.reply).where(
                replies.c.tenant == tenant, replies.c.key == key, replies.c.expires_at > time.time()
            )
        )
        return row.reply if row else None

    async def put(
        self, tenant: str, key: str, value: bytes, ttl_seconds: float, max_entries: int
    ) -> None:
        def transaction(connection: Connection) -> None:
            fresh = {"reply": value, "expires_at": time.time() + ttl_seconds}
            connection.execute(
                self._database.upsert(replies)
                .values(tenant=tenant, key=key, **fresh)
                .on_conflict_do_update(index_elements=["tenant", "key"], set_=fresh)
            )
            own = replies.c.tenant == tenant
            newest = select(replies.c.key).where(own).order_by(replies.c.expires_at.desc())
            connection.execute(
                delete(replies).where(own, replies.c.key.not_in(newest.limit(max_entries)))
            )

        await self._database.run(transaction)

    async def clear(self, tenant: str) -> int:
        return await self._database.change(delete(replies).where(replies.c.tenant == tenant))

    async def delete_expired(self) -> None:
        await self._database.change(delete(replies).where(replies.c.expires_at < time.time()))
