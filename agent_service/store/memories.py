"""Memory's rows: entries, and the passages of past tasks' journals."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from agent_service.store.accounts import Accounts, refund
from agent_service.store.claims import TaskClaim
from agent_service.store.database import Database, Scores, Vector, advisory_lock
from agent_service.store.schema import memories, passages

Candidates = tuple[Sequence[Row[Any]], Scores, Scores]

CANDIDATES = 50

_SHOWN = [memories.c[name] for name in ("id", "key", "text", "task_id", "created_at", "used_at")]


@dataclass(frozen=True)
class Space:
    tenant: str
    name: str

    def filter(self, table: Any = memories) -> Any:
        return (table.c.tenant == self.tenant) & (table.c.space == self.name)


@dataclass(frozen=True)
class Entry:
    key: str
    """The same for entries that say the same."""
    text: str


class Memories:
    def __init__(self, database: Database, accounts: Accounts) -> None:
        self._database = database
        self._accounts = accounts
        self._search = database.memory_search

    def write(
        self,
        connection: Connection,
        space: Space,
        task_id: str,
        entries: Sequence[Entry],
        journal: Sequence[str] = (),
    ) -> None:
        """An entry that the space has already only counts as used, so a repeat is harmless."""
        now, owner = time.time(), {"tenant": space.tenant, "space": space.name, "task_id": task_id}
        stored = list(journal)
        if entries:
            # Or two writers could deadlock over keys.
            advisory_lock(connection, f"memory/{space.tenant}/{space.name}")
            known = space.filter() & memories.c.key.in_([entry.key for entry in entries])
            connection.execute(update(memories).where(known).values(used_at=now))
            adding = self._database.upsert(memories).on_conflict_do_nothing()
            fresh = owner | {"created_at": now, "used_at": now, "vector_model": ""}
            rows = [fresh | vars(entry) for entry in entries]
            stored += connection.scalars(adding.returning(memories.c.text), rows)
        if journal:
            connection.execute(insert(passages), [owner | {"text": text} for text in journal])
        self._accounts.store(connection, space.tenant, sum(map(len, stored)), refusable=False)

    async def add(self, claim: TaskClaim, space: Space, entry: Entry) -> None:
        def transaction(connection: Connection) -> None:
            claim.guard(connection)
            self.write(connection, space, claim.task_id, [entry])

        await self._database.run(transaction)

    async def search(
        self, space: Space, words: Sequence[str], model: str, vector: Vector | None, since: float
    ) -> Candidates:
        """Candidates among those used since then, with their scores by words and by vector."""
        live = space.filter() & (memories.c.used_at > since)

        def transaction(connection: Connection) -> Candidates:
            by_words = self._search.matching(connection, memories, live, words, CANDIDATES)
            by_vector = {}
            if vector:
                embedded = live & (memories.c.vector_model == model)
                by_vector = self._search.nearest(connection, embedded, vector, CANDIDATES)
            # By space again: SQLite may have given a deleted row's id to another's since.
            found = select(*_SHOWN).where(live, memories.c.id.in_([*by_words, *by_vector]))
            return connection.execute(found).all(), by_words, by_vector

        return await self._database.search(transaction)

    async def search_journals(
        self, space: Space, words: Sequence[str], limit: int
    ) -> list[Row[Any]]:
        def transaction(connection: Connection) -> list[Row[Any]]:
            ours = space.filter(passages)
            best = self._search.matching(connection, passages, ours, words, limit)
            rows = connection.execute(select(passages).where(ours, passages.c.id.in_(best)))
            return sorted(rows, key=lambda row: -best[row.id])

        return await self._database.search(transaction)

    async def mark_used(self, ids: Sequence[int]) -> None:
        await self._database.change(
            update(memories).where(memories.c.id.in_(ids)).values(used_at=time.time())
        )

    async def unembedded(self, space: Space, model: str, limit: int) -> Sequence[Row[Any]]:
        """Entries with no vector by this model, newest first."""
        ids = select(memories.c.id).where(space.filter(), memories.c.vector_model != model)
        return await self._database.all(
            select(memories.c.key, memories.c.text).where(
                memories.c.id.in_(ids.order_by(memories.c.id.desc()).limit(limit))
            )
        )

    async def set_vectors(self, space: Space, model: str, by_key: Mapping[str, Vector]) -> None:
        def transaction(connection: Connection) -> None:
            for key, vector in by_key.items():
                connection.execute(
                    update(memories).where(space.filter(), memories.c.key == key),
                    {"vector_model": model, **self._search.vector_columns(vector)},
                )

        await self._database.run(transaction)

    async def page(self, space: Space, after: int, limit: int) -> Sequence[Row[Any]]:
        rows = select(*_SHOWN).where(space.filter(), memories.c.id > after)
        return await self._database.all(rows.order_by(memories.c.id).limit(limit))

    async def delete(self, space: Space, key: str) -> bool:
        entry = delete(memories).where(space.filter(), memories.c.key == key)

        def transaction(connection: Connection) -> bool:
            texts = connection.scalars(entry.returning(memories.c.text)).all()
            refund(connection, [(space.tenant, len(text)) for text in texts])
            return bool(texts)

        return await self._database.run_essential(transaction)
