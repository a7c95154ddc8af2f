"""Blobs of any size. They are written, read and deleted in pieces, and never in memory whole."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row, delete, exists, insert, select, update

from agent_service.interruptions import DiskFullError, StoreUnavailableError
from agent_service.store import shared_chunks
from agent_service.store.accounts import Accounts, refund
from agent_service.store.claims import TaskClaim
from agent_service.store.database import Database, Filter, Priority
from agent_service.store.schema import artifact_chunks, artifact_uses, artifacts, schedules
from agent_service.store.shared_chunks import lock_storage
from agent_service.store.vault import Vault
from workcell.errors import FailedPreconditionError, NotFoundError, ResourceExhaustedError

# Part of the stored format: offsets in `artifact_chunks` are computed from it.
CHUNK_BYTES = 512 * 1024
# Below this, sharing would cost more in rows and statements than it could save.
MIN_SHARED_BYTES = 2 * shared_chunks.TYPICAL_BYTES
# These bound how long one transaction of a deletion keeps others waiting, and the room it needs.
CHUNKS_A_DELETION = 4
ROWS_A_DELETION = 32

_UNUSED = ~(
    exists().where(artifact_uses.c.artifact_id == artifacts.c.id)
    | exists().where(schedules.c.artifact_id == artifacts.c.id)
)


def _not_found(artifact_id: str) -> NotFoundError:
    return NotFoundError(
        "ARTIFACT_NOT_FOUND",
        f"There is no artifact {artifact_id[:80]!r}. Check the id, or upload it again.",
    )


def _find(connection: Connection, tenant: str, artifact_id: str) -> Row[Any]:
    query = select(artifacts).where(
        artifacts.c.id == artifact_id, artifacts.c.tenant == tenant, artifacts.c.complete
    )
    if artifact_id.isprintable() and (row := connection.execute(query).first()):
        return row
    raise _not_found(artifact_id)


def pin_artifact(connection: Connection, tenant: str, artifact_id: str) -> None:
    """Nobody can delete it before this transaction ends."""
    if artifact_id.isprintable():
        this = select(artifacts.c.id).where(artifacts.c.id == artifact_id)
        connection.execute(this.with_for_update(read=True, key_share=True))
    _find(connection, tenant, artifact_id)


def use_artifacts(connection: Connection, tenant: str, task_id: str, ids: Collection[str]) -> None:
    for artifact_id in sorted(ids):
        pin_artifact(connection, tenant, artifact_id)
        connection.execute(insert(artifact_uses), {"task_id": task_id, "artifact_id": artifact_id})


def complete_drafts(connection: Connection, ids: Collection[str]) -> None:
    for artifact_id in ids:
        this = update(artifacts).where(artifacts.c.id == artifact_id, ~artifacts.c.deleted)
        connection.execute(this.values(complete=True))


def mark_deleted_if_unused(connection: Connection, ids: Collection[str]) -> int:
    """Gives how many of them nobody can read or use from now on. `Artifacts.purge` removes them."""
    among = artifacts.c.id.in_(ids)
    # Locked first, so that the next statement sees every use that was being added or removed.
    locking = select(artifacts.c.id).where(among).order_by(artifacts.c.id).with_for_update()
    connection.execute(locking).all()
    marking = update(artifacts).where(among, _UNUSED).values(complete=False, deleted=True)
    return connection.execute(marking).rowcount


def _purge_some(tenant: str, connection: Connection) -> bool:
    """True if there may be more."""
    lock_storage(connection, tenant)
    marked = select(artifacts).where(artifacts.c.tenant == tenant, artifacts.c.deleted)
    rows = connection.execute(marked.limit(ROWS_A_DELETION)).all()
    freed, allowance = 0, CHUNKS_A_DELETION * CHUNK_BYTES
    for row in rows:
        drop = shared_chunks.drop_last_part if row.shared else _drop_last_chunk
        while allowance > 0 and (size := drop(connection, row.id)) is not None:
            freed += size if row.shared else 0
            allowance -= min(row.size, CHUNK_BYTES)
        if allowance <= 0:
            break
        connection.execute(delete(artifacts).where(artifacts.c.id == row.id))
        freed += 0 if row.shared else row.size
    refund(connection, [(tenant, freed)] if freed else [])
    return bool(rows)


def _drop_last_chunk(connection: Connection, artifact_id: str) -> int | None:
    own, position = artifact_chunks.c.artifact_id == artifact_id, artifact_chunks.c.position
    last = select(position).where(own).order_by(position.desc()).limit(1).scalar_subquery()
    return connection.execute(delete(artifact_chunks).where(own, position == last)).rowcount or None


async def _batches(
    content: bytes | AsyncIterable[bytes],
) -> AsyncGenerator[tuple[bytes, bool], None]:
    """Pieces of `CHUNK_BYTES`, each with whether it is the last, which may be shorter."""
    if isinstance(content, bytes):
        for start in range(0, len(content) or 1, CHUNK_BYTES):
            yield content[start : start + CHUNK_BYTES], start + CHUNK_BYTES >= len(content)
        return
    buffer = bytearray()
    async for piece in content:
        buffer += piece
        while len(buffer) > CHUNK_BYTES:
            yield bytes(buffer[:CHUNK_BYTES]), False
            del buffer[:CHUNK_BYTES]
    yield bytes(buffer), True


@dataclass
class _NewArtifact:
    """An artifact that is being written."""

    id: str
    tenant: str
    claim: TaskClaim | None
    vault: Vault | None
    shared: bool
    size: int = 0


class Artifacts:
    def __init__(self, database: Database, vault: Vault, accounts: Accounts) -> None:
        self._database = database
        self._vault = vault
        self._accounts = accounts

    async def put(
        self,
        tenant: str,
        content: bytes | AsyncIterable[bytes],
        *,
        claim: TaskClaim | None = None,
        sealed: bool = False,
        draft: bool = False,
        shared: bool = False,
    ) -> str:
        """Stores the content, for the claim's task if there is one. A small one is one commit.

        A `draft` is for a task that is about to be stored, and goes by itself if that never is.
        What is `shared`, as all of a task's are, takes room only where it differs from the others.
        """
        vault = self._vault if sealed else None
        new = _NewArtifact(
            f"art_{secrets.token_hex(12)}", tenant, claim, vault, bool(claim or shared)
        )
        tail = b""
        try:
            async for data, last in _batches(content):
                new.shared &= bool(new.size) or len(data) >= MIN_SHARED_BYTES
                chunks: list[shared_chunks.Chunk] = []
                if new.shared:
                    data = tail + data
                    chunks = await asyncio.to_thread(shared_chunks.cut, data, vault, last=last)
                    taken = sum(len(chunk.data) for chunk in chunks)
                    data, tail = data[:taken], data[taken:]
                await self._database.run(
                    partial(self._write, new, data, chunks, last and not draft)
                )
                new.size += len(data)
        except BaseException as error:
            with suppress(StoreUnavailableError):  # the janitor finds what is left
                await self.discard(new.id)
            if (
                isinstance(error, DiskFullError)
                and new.size
                and await self._database.has_room(Priority.WORK_UNDER_WAY)
            ):
                # It is this artifact that doesn't fit, so a task would gain nothing by a pause.
                raise ResourceExhaustedError(error.reason, error.message) from error
            raise
        return new.id

    def _write(
        self,
        new: _NewArtifact,
        data: bytes,
        chunks: Sequence[shared_chunks.Chunk],
        complete: bool,
        connection: Connection,
    ) -> None:
        priority = Priority.TASK_OUTPUT if new.claim else Priority.NEW_WORK
        self._database.require_room(connection, priority, len(data))
        if new.claim:
            new.claim.guard(connection)
        if new.shared:
            lock_storage(connection, new.tenant)
        progress = {"size": new.size + len(data), "complete": complete}
        if new.size:
            this = update(artifacts).where(artifacts.c.id == new.id, ~artifacts.c.deleted)
            if not connection.execute(this, progress).rowcount:
                raise _not_found(new.id)  # it took so long that it counted as abandoned
        else:
            row = {"id": new.id, "tenant": new.tenant, "created_at": time.time()}
            form = {"sealed": bool(new.vault), "shared": new.shared}
            connection.execute(insert(artifacts), row | form | progress)
        if new.shared:
            added = shared_chunks.add_part(
                connection, new.tenant, new.id, new.size, chunks, new.vault
            )
        else:
            added, kept = len(data), new.vault.seal(data) if new.vault else data
            connection.execute(
                insert(artifact_chunks),
                {"artifact_id": new.id, "position": new.size // CHUNK_BYTES, "data": kept},
            )
        if new.claim and complete:
            use = {"task_id": new.claim.task_id, "artifact_id": new.id}
            connection.execute(insert(artifact_uses), use)
        self._accounts.store(connection, new.tenant, added, refusable=not new.claim)

    async def read(
        self, tenant: str, artifact_id: str, start: int = 0, end: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        row = await self._database.run(lambda c: _find(c, tenant, artifact_id))
        end = row.size if end is None else min(end, row.size)
        while start < end:
            piece = await self._database.run(partial(self._read_piece, row, start, end))
            start += len(piece)
            yield piece

    async def is_used_by(self, task_id: str, artifact_id: str) -> bool:
        use = artifact_uses.c.task_id == task_id, artifact_uses.c.artifact_id == artifact_id
        return artifact_id.isprintable() and await self._database.count(artifact_uses, *use) > 0

    def read_whole(self, connection: Connection, tenant: str, artifact_id: str) -> bytes:
        """For a small one, within a transaction."""
        row, data = _find(connection, tenant, artifact_id), b""
        while len(data) < row.size:
            data += self._read_piece(row, len(data), row.size, connection)
        return data

    def _read_piece(self, row: Row[Any], start: int, end: int, connection: Connection) -> bytes:
        vault, end = self._vault if row.sealed else None, min(end, start + CHUNK_BYTES)
        if row.shared:
            piece = shared_chunks.read_part(connection, row.id, start, end, vault)
        else:
            position, skipped = divmod(start, CHUNK_BYTES)
            data: bytes | None = connection.scalar(
                select(artifact_chunks.c.data).where(
                    artifact_chunks.c.artifact_id == row.id, artifact_chunks.c.position == position
                )
            )
            data = vault.unseal(data) if data and vault else data
            piece = (data or b"")[skipped : skipped + end - start]
        if not piece:
            raise _not_found(row.id)
        return piece

    async def delete(self, tenant: str, artifact_id: str) -> None:
        def transaction(connection: Connection) -> None:
            _find(connection, tenant, artifact_id)
            if not mark_deleted_if_unused(connection, [artifact_id]):
                raise FailedPreconditionError(
                    "ARTIFACT_IN_USE",
                    "A task or schedule uses this artifact. Delete that instead.",
                )

        await self._database.run_essential(transaction)
        await self.purge(tenant)

    async def discard(self, *ids: str) -> None:
        """Deletes those of them that nothing uses."""
        if ids:
            await self._delete_among(artifacts.c.id.in_(ids))

    async def delete_unused(self, before: float, *, complete: bool) -> None:
        await self._delete_among(
            (artifacts.c.created_at < before) & (artifacts.c.complete == complete)
        )

    async def _delete_among(self, among: Filter) -> None:
        some = select(artifacts.c.id, artifacts.c.tenant).where(among, _UNUSED)

        def transaction(connection: Connection) -> set[str]:
            rows = connection.execute(some.limit(ROWS_A_DELETION)).all()
            mark_deleted_if_unused(connection, [row.id for row in rows])
            return {row.tenant for row in rows}

        while tenants := await self._database.run_essential(transaction):
            for tenant in tenants:
                await self.purge(tenant)

    async def purge(self, tenant: str) -> None:
        """Removes the rows of the tenant's deleted artifacts, and gives their room back."""
        await self._database.delete_in_steps(partial(_purge_some, tenant))
        await self._database.shrink()

    async def finish_deletions(self) -> None:
        """For those that a crash or an outage cut short."""
        tenants = select(artifacts.c.tenant).where(artifacts.c.deleted).distinct()
        for row in await self._database.all(tenants):
            await self.purge(row.tenant)
