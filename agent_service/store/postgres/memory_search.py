"""`MemorySearch` for PostgreSQL: its text search, and pgvector."""

import json
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, Double, Table, Text, cast, column, func, select
from sqlalchemy.dialects.postgresql import ARRAY

from agent_service.store.column_types import PgVector
from agent_service.store.database import Filter, Scores, Vector
from agent_service.store.schema import memories

BY_LOG_OF_LENGTH = 1
"""Of `ts_rank`'s ways to weigh a row's length."""


def matching(
    connection: Connection, rows: Table, among: Filter, words: Sequence[str], limit: int
) -> Scores:
    """Any of the words. `ts_rank` doesn't know how rare one is, so BM25's weight is added."""
    if not words:
        return {}
    word = func.plain_words(func.unnest(cast(list(words), ARRAY(Text))))
    terms = select(func.plainto_tsquery("english", word).label("term")).distinct().cte()
    indexed: ColumnElement[str] = column("text_fts")
    hits = (
        select(
            rows.c.id,
            func.ts_rank(indexed, terms.c.term, BY_LOG_OF_LENGTH, type_=Double).label("rank"),
            cast(func.count().over(partition_by=terms.c.term), Double).label("rows_with_term"),
        )
        .join_from(terms, rows, indexed.bool_op("@@")(terms.c.term))
        .where(among)
        .subquery()
    )
    total = connection.scalar(select(func.count()).select_from(rows).where(among)) or 0
    rarity = func.ln(1 + total / hits.c.rows_with_term, type_=Double)
    score = func.sum(hits.c.rank * rarity)
    best = select(hits.c.id, score).group_by(hits.c.id).order_by(score.desc(), hits.c.id.desc())
    return {row[0]: row[1] for row in connection.execute(best.limit(limit))}


def nearest(connection: Connection, among: Filter, vector: Vector, limit: int) -> Scores:
    """Cosine similarity, exact: an index would rank all spaces' rows before it picks this one's."""
    point = cast(json.dumps(list(vector)), PgVector())
    distance = memories.c.vector.op("<#>", return_type=Double)(point)  # minus the inner product
    comparable = among & (func.vector_dims(memories.c.vector) == len(vector))
    closest = select(memories.c.id, distance).where(comparable).order_by(distance).limit(limit)
    return {row[0]: -row[1] for row in connection.execute(closest)}


def vector_columns(vector: Vector) -> dict[str, str]:
    return {"vector": json.dumps(list(vector))}
