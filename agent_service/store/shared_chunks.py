"""Stores each run of bytes once for a tenant, so that a new version costs only what changed.

Content is cut where its own bytes say (FastCDC), so an insertion moves no later cut. A chunk is
known by its digest, and goes with the last part that lists it. Tenants share none, so one can't
learn from its quota or its timing what another has stored.
"""

import hashlib
import operator
import struct
import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from pyfastcdc import FastCDC
from sqlalchemy import Connection, delete, insert, select, update

from agent_service.store.database import advisory_lock
from agent_service.store.schema import artifact_parts, shared_chunk_data, shared_chunks
from agent_service.store.vault import Vault

# Not part of the stored format: other cuts would only share less with what is stored already.
TYPICAL_BYTES = 4096
# What a tenant is charged for a part's row, beside its list.
PART_ROW_BYTES = 100


class Chunk(NamedTuple):
    digest: bytes
    data: bytes


def cut(data: bytes, vault: Vault | None, *, last: bool) -> list[Chunk]:
    """Unless this is the `last` of the content, its tail is left for the next call."""
    pieces = [bytes(chunk.data) for chunk in FastCDC(TYPICAL_BYTES).cut_buf(data)]
    return [
        Chunk(vault.digest(piece) if vault else hashlib.sha256(piece).digest(), piece)
        for piece in (pieces if last else pieces[:-1])
    ]


def lock_storage(connection: Connection, tenant: str) -> None:
    """Serializes whatever changes who shares a tenant's chunks or artifacts, with no deadlock."""
    advisory_lock(connection, f"storage/{tenant}")


def add_part(
    connection: Connection,
    tenant: str,
    artifact_id: str,
    start: int,
    chunks: Sequence[Chunk],
    vault: Vault | None,
) -> int:
    """Gives the bytes that this added. The caller has locked the tenant's storage."""
    by_digest, named = dict(chunks), (shared_chunks.c.digest, shared_chunks.c.id)
    using = (
        update(shared_chunks)
        .where(shared_chunks.c.tenant == tenant, shared_chunks.c.digest.in_(by_digest))
        .values(uses=shared_chunks.c.uses + 1)
    )
    ids: dict[bytes, int] = dict(connection.execute(using.returning(*named)).all())
    if new := {digest: data for digest, data in by_digest.items() if digest not in ids}:
        rows = [{"tenant": tenant, "digest": d, "size": len(new[d]), "uses": 1} for d in new]
        ids.update(connection.execute(insert(shared_chunks).returning(*named), rows).all())
        connection.execute(
            insert(shared_chunk_data),
            [{"id": ids[d], "data": vault.seal(new[d]) if vault else new[d]} for d in new],
        )
    listed = _pack([ids[chunk.digest] for chunk in chunks])
    connection.execute(
        insert(artifact_parts), {"artifact_id": artifact_id, "start": start, "chunk_ids": listed}
    )
    return sum(map(len, new.values())) + len(listed) + PART_ROW_BYTES


def read_part(
    connection: Connection, artifact_id: str, start: int, end: int, vault: Vault | None
) -> bytes:
    """The bytes from `start` to `end`, or to the end of the part. Empty if it has been deleted."""
    part = connection.execute(
        select(artifact_parts)
        .where(artifact_parts.c.artifact_id == artifact_id, artifact_parts.c.start <= start)
        .order_by(artifact_parts.c.start.desc())
        .limit(1)
    ).first()
    if not part:
        return b""
    ids = _unpack(part.chunk_ids)
    rows = connection.execute(
        select(shared_chunks.c.id, shared_chunks.c.size, shared_chunk_data.c.data)
        .join_from(shared_chunks, shared_chunk_data)
        .where(shared_chunks.c.id.in_(ids))
    )
    by_id, offset, pieces = {row.id: row for row in rows}, part.start, []
    if by_id.keys() != set(ids):
        return b""
    for row in map(by_id.__getitem__, ids):
        if offset < end and offset + row.size > start:
            data = vault.unseal(row.data) if vault else row.data
            pieces.append(data[max(start - offset, 0) : end - offset])
        offset += row.size
    return b"".join(pieces)


def drop_last_part(connection: Connection, artifact_id: str) -> int | None:
    """Gives the bytes that this freed, or None if no part is left. The caller has the lock."""
    own = artifact_parts.c.artifact_id == artifact_id
    last = select(artifact_parts).where(own).order_by(artifact_parts.c.start.desc()).limit(1)
    if not (part := connection.execute(last).first()):
        return None
    connection.execute(delete(artifact_parts).where(own, artifact_parts.c.start == part.start))
    listed = shared_chunks.c.id.in_(_unpack(part.chunk_ids))
    unused = delete(shared_chunks).where(listed, shared_chunks.c.uses == 1)
    freed: int = sum(connection.scalars(unused.returning(shared_chunks.c.size)))
    connection.execute(update(shared_chunks).where(listed).values(uses=shared_chunks.c.uses - 1))
    return freed + len(part.chunk_ids) + PART_ROW_BYTES


def _pack(ids: Sequence[int]) -> bytes:
    """A stored format. Adjacent ids mostly differ by one, so their differences compress well."""
    return zlib.compress(struct.pack(f"<{len(ids)}q", *map(operator.sub, ids, [0, *ids])))


def _unpack(packed: bytes) -> list[int]:
    return list(accumulate(step for (step,) in struct.iter_unpack("<q", zlib.decompress(packed))))
