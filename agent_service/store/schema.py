"""The tables. A change here needs a migration, and a test holds the two together.

PostgreSQL also has `ballast`, which holds no data: see `postgres.database`.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

from agent_service.store.column_types import Embedding, Id, Serial

metadata = MetaData()


def _deleted() -> Column[bool]:
    """Callers see such a row no more, and what hangs on it is being removed in pieces."""
    return Column("deleted", Boolean, nullable=False, server_default=false())


def _index_of_deleted(table: str) -> Index:
    where = {"sqlite_where": text("deleted = 1"), "postgresql_where": text("deleted")}
    return Index(f"{table}_deleted", "tenant", **where)  # type: ignore[arg-type]


def _task_key() -> Column[str]:
    return Column("task_id", Id, ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True)


# Times are seconds since the Unix epoch.
tasks = Table(
    "tasks",
    metadata,
    Column("id", Id, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("request_id", Text),
    Column("request_hash", Text, nullable=False),
    Column("goal", Text, nullable=False),
    Column("status", Integer, nullable=False),
    Column("epoch", Integer, nullable=False),
    Column("last_sequence", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    # The next three serve a cluster. By Temporal's clock, when the present worker got the task:
    Column("dispatched_at", Double),
    # When the task or its last message was stored, until a worker or Temporal surely knows of it:
    Column("news_at", Double),
    # Where its new sandboxes are made:
    Column("sidecar", Text),
    # New with each restore from a backup, after which it must not find its earlier sandboxes:
    Column("generation", Text, nullable=False, server_default=""),
    # When its status last changed:
    Column("status_at", Double),
    _deleted(),
    _index_of_deleted("tasks"),
    UniqueConstraint("tenant", "request_id", name="tasks_by_request"),
    Index("tasks_by_tenant", "tenant", "id"),
    Index("tasks_by_status_time", "tenant", "status_at", "id"),
    Index("tasks_by_finish", "finished_at"),
)

# Apart from `tasks`, whose row is rewritten with every event.
requests = Table(
    "requests",
    metadata,
    _task_key(),
    Column("request", LargeBinary, nullable=False),
    Column("sealed", Boolean, nullable=False),
)

labels = Table(
    "labels",
    metadata,
    _task_key(),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

events = Table(
    "events",
    metadata,
    _task_key(),
    Column("sequence", Integer, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("event", LargeBinary, nullable=False),
    Column("detail", LargeBinary, nullable=False),
)

# What callers send to a task. Only the task's worker writes its journal.
inbox = Table(
    "inbox",
    metadata,
    _task_key(),
    Column("position", Integer, primary_key=True),
    Column("key", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
    UniqueConstraint("task_id", "key", name="inbox_by_key"),
)

artifacts = Table(
    "artifacts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("complete", Boolean, nullable=False),
    Column("sealed", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    # Whether its bytes are in `shared_chunks`, and not in `artifact_chunks`:
    Column("shared", Boolean, nullable=False, server_default=false()),
    _deleted(),
    _index_of_deleted("artifacts"),
    Index("artifacts_by_tenant", "tenant"),
)

artifact_chunks = Table(
    "artifact_chunks",
    metadata,
    Column("artifact_id", Text, ForeignKey("artifacts.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# The list of shared chunks that gives an artifact's bytes from `start` on.
artifact_parts = Table(
    "artifact_parts",
    metadata,
    Column("artifact_id", Text, ForeignKey("artifacts.id"), primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("chunk_ids", LargeBinary, nullable=False),
)

# `uses` counts the parts that list the chunk.
shared_chunks = Table(
    "shared_chunks",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("digest", LargeBinary, nullable=False),
    Column("size", Integer, nullable=False),
    Column("uses", Integer, nullable=False),
    UniqueConstraint("tenant", "digest", name="shared_chunks_by_digest"),
)

# Apart from `shared_chunks`, whose row is rewritten with every use.
shared_chunk_data = Table(
    "shared_chunk_data",
    metadata,
    Column("id", Serial, ForeignKey("shared_chunks.id", ondelete="CASCADE"), primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# What a continued task starts from. `inherited_id` is an artifact that lists the artifacts which it
# needs from its parent. It has no `artifact_uses` for those as long as it has a `parent_id`.
continuations = Table(
    "continuations",
    metadata,
    _task_key(),
    Column("parent_id", Id),
    Column("origin_id", Text, nullable=False),
    Column("inherited_id", Text, nullable=False),
    Index("continuations_by_parent", "parent_id"),
)

# An artifact lives as long as any task uses it.
artifact_uses = Table(
    "artifact_uses",
    metadata,
    _task_key(),
    Column("artifact_id", Text, ForeignKey("artifacts.id"), primary_key=True),
    Index("artifact_uses_by_artifact", "artifact_id"),
)

# Every sandbox that is yet to be deleted. It has no `keep_until` while its task uses it.
sandboxes = Table(
    "sandboxes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("address", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("task_id", Text, nullable=False),
    Column("keep_until", Double),
    Index("sandboxes_by_task", "task_id"),
)

# Tenants' tokens. A revoked one stays, and keeps its name.
tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("hash", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)

# What each tenant uses. The last two columns count from the start of `day`, in days of UTC.
accounts = Table(
    "accounts",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("running_tasks", Integer, nullable=False),
    Column("stored_bytes", BigInteger, nullable=False),
    Column("day", Integer, nullable=False),
    Column("usd", Double, nullable=False),
    Column("unpriced_tokens", BigInteger, nullable=False),
)

# Events that the webhook's receiver is yet to take.
outbox = Table(
    "outbox",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("event", LargeBinary, nullable=False),
    # The task's own, since it may be deleted before this is delivered:
    Column("labels", JSON),
    Index("outbox_by_due", "due_at"),
)

cached_replies = Table(
    "cached_replies",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("reply", LargeBinary, nullable=False),
    Column("expires_at", Double, nullable=False),
)

notes = Table(
    "notes",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("proposal_id", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("text", Text, nullable=False),
    UniqueConstraint("key", name="notes_by_key"),
    Index("notes_by_proposal", "tenant", "proposal_id", "id"),
)

# Memory's entries outlive their tasks. This table and the next have a full-text index each, which
# only the migration describes: whatever has `_fts` in its name.
memories = Table(
    "memories",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("space", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("text", Text, nullable=False),
    Column("task_id", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("used_at", Double, nullable=False),
    Column("vector_model", Text, nullable=False),
    Column("signs", LargeBinary),
    Column("vector", Embedding),
    UniqueConstraint("tenant", "space", "key", name="memories_by_key"),
    # It holds all that a search scans, so that only the best rows are read.
    Index("memories_by_space", "tenant", "space", "id", "used_at", "vector_model", "signs"),
)

# The journals of finished tasks that named a memory space, in pieces of a size to recall.
passages = Table(
    "passages",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("space", Text, nullable=False),
    Column("task_id", Id, ForeignKey("tasks.id", ondelete="CASCADE"), nullable=False),
    Column("text", Text, nullable=False),
    Index("passages_by_space", "tenant", "space"),
    Index("passages_by_task", "task_id"),
)

schedules = Table(
    "schedules",
    metadata,
    Column("id", Id, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("request_id", Text),
    Column("request_hash", Text, nullable=False),
    # What callers are shown, and the sealed request that each firing makes.
    Column("schedule", LargeBinary, nullable=False),
    Column("request", LargeBinary, nullable=False),
    Column("artifact_id", Text, ForeignKey("artifacts.id")),
    Column("last_task_id", Text, nullable=False),
    Column("last_error", LargeBinary, nullable=False),
    UniqueConstraint("tenant", "request_id", name="schedules_by_request"),
    Index("schedules_by_artifact", "artifact_id"),
)

# One row, on one machine: a keyed hash, by which a start knows the key of the stored data.
secret_key = Table("secret_key", metadata, Column("fingerprint", LargeBinary, primary_key=True))

# One row, by the first replica: the cluster's name, sealed with the key that all must have.
cluster = Table("cluster", metadata, Column("sealed_name", LargeBinary, primary_key=True))
