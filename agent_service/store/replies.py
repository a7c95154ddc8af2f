"""The model's replies, for requests that opt into the cache."""

import time
from contextlib import suppress

from sqlalchemy import Connection, delete, select, tuple_

from agent_service.interruptions import DiskFullError
from agent_service.store.database import Database, Filter, Priority
from agent_service.store.schema import cached_replies as replies

ROWS_A_DELETION = 64


class Replies:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, tenant: str, key: str) -> bytes | None:
        this = select(replies.c.reply).where(replies.c.tenant == tenant, replies.c.key == key)
        row = await self._database.first(this.where(replies.c.expires_at > time.time()))
        return row.reply if row else None

    async def put(
        self, tenant: str, key: str, value: bytes, ttl_seconds: float, max_entries: int
    ) -> None:
        def transaction(connection: Connection) -> None:
            self._database.require_room(connection, Priority.NEW_WORK, len(value))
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

        with suppress(DiskFullError):  # the task needs no cache
            await self._database.run(transaction)

    async def clear(self, tenant: str) -> int:
        return await self._delete(replies.c.tenant == tenant)

    async def delete_expired(self) -> None:
        await self._delete(replies.c.expires_at < time.time())

    async def _delete(self, among: Filter) -> int:
        key = (replies.c.tenant, replies.c.key)
        some = tuple_(*key).in_(select(*key).where(among).limit(ROWS_A_DELETION))
        total = 0
        while count := await self._database.change(delete(replies).where(some), essential=True):
            total += count
        return total
