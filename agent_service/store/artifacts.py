"""Blobs of any size, in chunks, so that none is ever in memory whole."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, Collection
from functools import partial

from sqlalchemy import ColumnElement, Connection, delete, exists, insert, select, update

from agent_service.store.accounts import Accounts, refund
from agent_service.store.claims import Claim
from agent_service.store.database import Database, allow_long
from agent_service.store.schema import artifact_chunks, artifact_uses, artifacts, schedules
from agent_service.store.vault import Vault
from workcell.errors import FailedPreconditionError, NotFoundError

# Part of the stored format: offsets are computed from it.
CHUNK_BYTES = 512 * 1024

_UNUSED = ~(
    exists().where(artifact_uses.c.artifact_id == artifacts.c.id)
    | exists().where(schedules.c.artifact_id == artifacts.c.id)
)


def _not_found(artifact_id: str) -> NotFoundError:
    return NotFoundError(
        "ARTIFACT_NOT_FOUND",
        f"There is no artifact {artifact_id[:80]!r}. Check the id, or upload it again.",
    )


def _find(connection: Connection, tenant: str, artifact_id: str) -> tuple[int, bool]:
    """The artifact's size, and whether it is sealed."""
    query = select(artifacts.c.size, artifacts.c.sealed).where(
        artifacts.c.id == artifact_id, artifacts.c.tenant == tenant, artifacts.c.complete
    )
    if artifact_id.isprintable() and (row := connection.execute(query).first()):
        return row.size, row.sealed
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


def delete_if_unused(connection: Connection, *ids: str) -> bool:
    return _delete_unused(connection, *(artifacts.c.id == each for each in sorted(ids)))


def _delete_unused(connection: Connection, *groups: ColumnElement[bool]) -> bool:
    deleted: list[tuple[str, int]] = []
    allow_long(connection)
    for among in groups:
        # Locked first, so that the next statement sees every use that was being added or removed.
        locking = select(artifacts.c.id).where(among).order_by(artifacts.c.id).with_for_update()
        connection.execute(locking).all()
        deleting = delete(artifacts).where(among, _UNUSED)
        deleted += connection.execute(deleting.returning(artifacts.c.tenant, artifacts.c.size))
    refund(connection, deleted)
    return bool(deleted)


async def _one_piece(data: bytes) -> AsyncGenerator[bytes, None]:
    yield data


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
        claim: Claim | None = None,
        sealed: bool = False,
    ) -> str:
        """Stores the content, for the claim's task if there is one. A small one is one commit."""
        artifact_id = f"art_{secrets.token_hex(12)}"
        this = artifacts.c.id == artifact_id

        def write(position: int, data: bytes, last: bool, connection: Connection) -> None:
            if claim:
                claim.guard(connection)
            progress = {"size": position * CHUNK_BYTES + len(data), "complete": last}
            if position:
                connection.execute(update(artifacts).where(this), progress)
            else:
                row = {"id": artifact_id, "tenant": tenant, "sealed": sealed}
                connection.execute(insert(artifacts), row | progress | {"created_at": time.time()})
            kept = self._vault.seal(data) if sealed else data
            connection.execute(
                insert(artifact_chunks),
                {"artifact_id": artifact_id, "position": position, "data": kept},
            )
            if claim and last:
                use = {"task_id": claim.task_id, "artifact_id": artifact_id}
                connection.execute(insert(artifact_uses), use)
            self._accounts.store(connection, tenant, len(data), refusable=not claim)

        position, buffer = 0, bytearray()
        try:
            async for piece in _one_piece(content) if isinstance(content, bytes) else content:
                buffer += piece
                while len(buffer) > CHUNK_BYTES:
                    chunk = bytes(buffer[:CHUNK_BYTES])
                    await self._database.run(partial(write, position, chunk, False))
                    del buffer[:CHUNK_BYTES]
                    position += 1
            await self._database.run(partial(write, position, bytes(buffer), True))
        except BaseException:
            await self.discard(artifact_id)
            raise
        return artifact_id

    async def read(
        self, tenant: str, artifact_id: str, start: int = 0, end: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        size, sealed = await self._database.run(lambda c: _find(c, tenant, artifact_id))

        def read_chunk(position: int, connection: Connection) -> bytes:
            data: bytes | None = connection.scalar(
                select(artifact_chunks.c.data).where(
                    artifact_chunks.c.artifact_id == artifact_id,
                    artifact_chunks.c.position == position,
                )
            )
            if data is None:
                raise _not_found(artifact_id)
            return self._vault.unseal(data) if sealed else data

        end = size if end is None else end
        for offset in range(start - start % CHUNK_BYTES, end, CHUNK_BYTES):
            data = await self._database.run(partial(read_chunk, offset // CHUNK_BYTES))
            yield data[max(start - offset, 0) : end - offset]

    async def delete(self, tenant: str, artifact_id: str) -> None:
        def transaction(connection: Connection) -> None:
            _find(connection, tenant, artifact_id)
            if not delete_if_unused(connection, artifact_id):
                raise FailedPreconditionError(
                    "ARTIFACT_IN_USE",
                    "A task or schedule uses this artifact. Delete that instead.",
                )

        await self._database.run(transaction)

    async def discard(self, artifact_id: str) -> None:
        await self._database.run(lambda connection: delete_if_unused(connection, artifact_id))

    async def delete_unused(self, before: float, *, complete: bool) -> None:
        old = (artifacts.c.created_at < before) & (artifacts.c.complete == complete)
        await self._database.run(lambda connection: _delete_unused(connection, old & _UNUSED))
