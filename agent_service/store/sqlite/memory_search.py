"""`MemorySearch` for SQLite: FTS5, and vectors that are compared in Python."""

import heapq
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import cast

from sqlalchemy import Connection, Table, column, select, table

from agent_service.store.database import Filter, Scores, Vector
from agent_service.store.schema import memories

SHORTLIST = 150


def matching(
    connection: Connection, rows: Table, among: Filter, words: Sequence[str], limit: int
) -> Scores:
    """BM25 for any of the words. The migration's triggers keep each table's index up to date."""
    if not words:
        return {}
    index = table(f"{rows.name}_fts", column("rowid"), column("text"), column("rank"))
    # Quoted, so that no word is read as an operator.
    query = " OR ".join('"{}"'.format(word.replace('"', '""')) for word in words)
    # Without the two `+ 0`, SQLite would search once for each id, and rank all tenants' rows.
    found = connection.execute(
        select(index.c.rowid, index.c.rank)
        .where(index.c.text.match(query), (index.c.rowid + 0).in_(select(rows.c.id).where(among)))
        .order_by(index.c.rank + 0, index.c.rowid.desc())
        .limit(limit)
    )
    return {row_id: -rank for row_id, rank in found}


def nearest(connection: Connection, among: Filter, vector: Vector, limit: int) -> Scores:
    """Cosine similarity. Reading every vector is too slow, so their signs choose a shortlist."""
    own, point = int.from_bytes(_signs(vector)), tuple(vector)
    with connection.execute(select(memories.c.id, memories.c.signs).where(among)) as result:
        # From the driver's own cursor: making a Row of each would double the time.
        signs = cast(Iterable[tuple[int, bytes]], result.cursor)
        distances = (((own ^ int.from_bytes(other)).bit_count(), id_) for id_, other in signs)
        shortlist = [row_id for _, row_id in heapq.nsmallest(SHORTLIST, distances)]
    stored = select(memories.c.id, memories.c.vector).where(memories.c.id.in_(shortlist))
    scores = {
        row_id: 1 - math.dist(point, other) ** 2 / 2
        for row_id, packed in connection.execute(stored)
        if len(other := array("f", packed)) == len(point)
    }
    return dict(heapq.nlargest(limit, scores.items(), key=lambda item: item[1]))


def vector_columns(vector: Vector) -> dict[str, bytes]:
    return {"signs": _signs(vector), "vector": array("f", vector).tobytes()}


def _signs(vector: Vector) -> bytes:
    bits = "".join("1" if value > 0 else "0" for value in vector)
    return int(bits, 2).to_bytes(len(bits) // 8 + 1)
