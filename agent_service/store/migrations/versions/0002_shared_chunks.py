"""Shared chunks, continuations, deletion in pieces, and the key's fingerprint.

Only the short rows of `tasks` are rewritten, so this needs little room in a large database too.
"""

from alembic import op
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    Text,
    UniqueConstraint,
    false,
    text,
)

from agent_service.store.column_types import Id, Serial
from workcell.errors import ConfigurationError

revision = "0002"
down_revision = "0001"

# Each replica keeps such a connection, which it opens only after it has migrated.
_REPLICAS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND query LIKE '%LISTEN workcell'
"""


def upgrade() -> None:
    # They would take a continued task for one with no past, and delete what it needs.
    if op.get_bind().dialect.name == "postgresql" and op.get_bind().scalar(text(_REPLICAS)):
        raise ConfigurationError(
            "Replicas of release 0.1.0 are using this database, and can't read what this release "
            "stores. Stop them all first. Their unfinished tasks then go on here."
        )
    op.add_column("outbox", Column("labels", JSON))
    op.add_column("tasks", Column("generation", Text, nullable=False, server_default=""))
    op.add_column("tasks", Column("status_at", Double))
    op.execute("UPDATE tasks SET status_at = coalesce(finished_at, created_at)")
    op.create_index("tasks_by_status_time", "tasks", ["tenant", "status_at", "id"])
    op.add_column("artifacts", Column("shared", Boolean, nullable=False, server_default=false()))
    for table in ("tasks", "artifacts"):
        op.add_column(table, Column("deleted", Boolean, nullable=False, server_default=false()))
        op.create_index(
            f"{table}_deleted",
            table,
            ["tenant"],
            sqlite_where=text("deleted = 1"),
            postgresql_where=text("deleted"),
        )
    op.create_table(
        "artifact_parts",
        Column("artifact_id", Text, ForeignKey("artifacts.id"), primary_key=True),
        Column("start", BigInteger, primary_key=True),
        Column("chunk_ids", LargeBinary, nullable=False),
    )
    op.create_table(
        "shared_chunks",
        Column("id", Serial, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("digest", LargeBinary, nullable=False),
        Column("size", Integer, nullable=False),
        Column("uses", Integer, nullable=False),
        UniqueConstraint("tenant", "digest", name="shared_chunks_by_digest"),
    )
    op.create_table(
        "shared_chunk_data",
        Column("id", Serial, ForeignKey("shared_chunks.id", ondelete="CASCADE"), primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "continuations",
        Column("task_id", Id, ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True),
        Column("parent_id", Id),
        Column("origin_id", Text, nullable=False),
        Column("inherited_id", Text, nullable=False),
    )
    op.create_index("continuations_by_parent", "continuations", ["parent_id"])
    op.create_table("secret_key", Column("fingerprint", LargeBinary, primary_key=True))
    if op.get_bind().dialect.name == "postgresql":
        # With no index and no TOAST table, emptying it needs no page.
        op.execute("CREATE TABLE ballast (filler bigint) WITH (fillfactor = 10)")
