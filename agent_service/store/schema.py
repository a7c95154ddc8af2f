"""The tables. A change here needs a migration, and a test holds the two together.

PostgreSQL also has `ballast`, which holds no data: see `postgres.database`.
"""

import sqlalchemy as sa

from agent_service.store.column_types import Embedding, Id, Serial

metadata = sa.MetaData()


def _deleted() -> sa.Column[bool]:
    """Callers see such a row no more, and what hangs on it is being removed in pieces."""
    return sa.Column("deleted", sa.Boolean, nullable=False, server_default=sa.false())


def _index_of_deleted(table: str) -> sa.Index:
    where = {"sqlite_where": sa.text("deleted = 1"), "postgresql_where": sa.text("deleted")}
    return sa.Index(f"{table}_deleted", "tenant", **where)  # type: ignore[arg-type]


def _task_key() -> sa.Column[str]:
    return sa.Column("task_id", Id, sa.ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True)


# Times are seconds since the Unix epoch.
tasks = sa.Table(
    "tasks",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("request_id", sa.Text),
    sa.Column("request_hash", sa.Text, nullable=False),
    sa.Column("goal", sa.Text, nullable=False),
    sa.Column("status", sa.Integer, nullable=False),
    sa.Column("epoch", sa.Integer, nullable=False),
    sa.Column("last_sequence", sa.Integer, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("finished_at", sa.Double),
    # The next three serve a cluster. By Temporal's clock, when the present worker got the task:
    sa.Column("dispatched_at", sa.Double),
    # When the task or its last message was stored, until a worker or Temporal surely knows of it:
    sa.Column("news_at", sa.Double),
    # Where its new sandboxes are made:
    sa.Column("sidecar", sa.Text),
    # New with each restore from a backup, after which it must not find its earlier sandboxes:
    sa.Column("generation", sa.Text, nullable=False, server_default=""),
    # When its status last changed:
    sa.Column("status_at", sa.Double),
    _deleted(),
    _index_of_deleted("tasks"),
    sa.UniqueConstraint("tenant", "request_id", name="tasks_by_request"),
    sa.Index("tasks_by_tenant", "tenant", "id"),
    sa.Index("tasks_by_status_time", "tenant", "status_at", "id"),
    sa.Index("tasks_by_finish", "finished_at"),
)

# Apart from `tasks`, whose row is rewritten with every event.
requests = sa.Table(
    "requests",
    metadata,
    _task_key(),
    sa.Column("request", sa.LargeBinary, nullable=False),
    sa.Column("sealed", sa.Boolean, nullable=False),
)

# For searches, where `tasks.goal` is only the goal's start.
long_goals = sa.Table(
    "long_goals",
    metadata,
    _task_key(),
    sa.Column("goal", sa.Text, nullable=False),
)

labels = sa.Table(
    "labels",
    metadata,
    _task_key(),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)

events = sa.Table(
    "events",
    metadata,
    _task_key(),
    sa.Column("sequence", sa.Integer, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("event", sa.LargeBinary, nullable=False),
    sa.Column("detail", sa.LargeBinary, nullable=False),
)

# What callers send to a task. Only the task's worker writes its journal.
inbox = sa.Table(
    "inbox",
    metadata,
    _task_key(),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("body", sa.LargeBinary, nullable=False),
    sa.UniqueConstraint("task_id", "key", name="inbox_by_key"),
)

artifacts = sa.Table(
    "artifacts",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("complete", sa.Boolean, nullable=False),
    sa.Column("sealed", sa.Boolean, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    # Whether its bytes are in `shared_chunks`, and not in `artifact_chunks`:
    sa.Column("shared", sa.Boolean, nullable=False, server_default=sa.false()),
    _deleted(),
    _index_of_deleted("artifacts"),
    sa.Index("artifacts_by_tenant", "tenant"),
)

artifact_chunks = sa.Table(
    "artifact_chunks",
    metadata,
    sa.Column(
        "artifact_id", sa.Text, sa.ForeignKey("artifacts.id", ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# The list of shared chunks that gives an artifact's bytes from `start` on.
artifact_parts = sa.Table(
    "artifact_parts",
    metadata,
    sa.Column("artifact_id", sa.Text, sa.ForeignKey("artifacts.id"), primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),
    sa.Column("chunk_ids", sa.LargeBinary, nullable=False),
)

# `uses` counts the parts that list the chunk.
shared_chunks = sa.Table(
    "shared_chunks",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("digest", sa.LargeBinary, nullable=False),
    sa.Column("size", sa.Integer, nullable=False),
    sa.Column("uses", sa.Integer, nullable=False),
    sa.UniqueConstraint("tenant", "digest", name="shared_chunks_by_digest"),
)

# Apart from `shared_chunks`, whose row is rewritten with every use.
shared_chunk_data = sa.Table(
    "shared_chunk_data",
    metadata,
    sa.Column(
        "id", Serial, sa.ForeignKey("shared_chunks.id", ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# What a continued task starts from. `inherited_id` is an artifact that lists the artifacts which it
# needs from its parent. It has no `artifact_uses` for those as long as it has a `parent_id`.
continuations = sa.Table(
    "continuations",
    metadata,
    _task_key(),
    sa.Column("parent_id", Id),
    sa.Column("origin_id", sa.Text, nullable=False),
    sa.Column("inherited_id", sa.Text, nullable=False),
    sa.Index("continuations_by_parent", "parent_id"),
)

# An artifact lives as long as any task uses it.
artifact_uses = sa.Table(
    "artifact_uses",
    metadata,
    _task_key(),
    sa.Column("artifact_id", sa.Text, sa.ForeignKey("artifacts.id"), primary_key=True),
    sa.Index("artifact_uses_by_artifact", "artifact_id"),
)

# Every sandbox that is yet to be deleted. It has no `keep_until` while its task uses it.
sandboxes = sa.Table(
    "sandboxes",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("address", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("task_id", sa.Text, nullable=False),
    sa.Column("keep_until", sa.Double),
    sa.Index("sandboxes_by_task", "task_id"),
)

# Tenants' tokens. A revoked one stays, and keeps its name.
tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("hash", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
)

# What each tenant uses. The last two columns count from the start of `day`, in days of UTC.
accounts = sa.Table(
    "accounts",
    metadata,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("running_tasks", sa.Integer, nullable=False),
    sa.Column("stored_bytes", sa.BigInteger, nullable=False),
    sa.Column("day", sa.Integer, nullable=False),
    sa.Column("usd", sa.Double, nullable=False),
    sa.Column("unpriced_tokens", sa.BigInteger, nullable=False),
)

# What was used in each hour since the Unix epoch. No deletion touches it. A row has either what
# some journals recorded for a model, or a meter's sandbox time. `source` is the shard or the meter.
usage = sa.Table(
    "usage",
    metadata,
    sa.Column("tenant", Id, primary_key=True),
    sa.Column("hour", sa.Integer, primary_key=True),
    sa.Column("model", Id, primary_key=True),
    sa.Column("source", sa.Text, primary_key=True),
    *(
        sa.Column(name, sa.BigInteger, nullable=False)
        for name in (
            *("succeeded_tasks", "failed_tasks", "cancelled_tasks", "verified_tasks"),
            *("prompt_tokens", "completion_tokens", "cached_tokens", "unpriced_tokens"),
        )
    ),
    sa.Column("cost_usd", sa.Double, nullable=False),
    sa.Column("sandbox_seconds", sa.Double, nullable=False),
    sa.Index("usage_by_hour", "hour"),
)

# What each replica of a cluster last reported of itself, as a GetStatusResponse.
replicas = sa.Table(
    "replicas",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("seen_at", sa.Double, nullable=False),
    sa.Column("status", sa.LargeBinary, nullable=False),
)

# Events that the webhook's receiver is yet to take.
outbox = sa.Table(
    "outbox",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("due_at", sa.Double, nullable=False),
    sa.Column("event", sa.LargeBinary, nullable=False),
    # The task's own, since it may be deleted before this is delivered:
    sa.Column("labels", sa.JSON),
    sa.Index("outbox_by_due", "due_at"),
)

cached_replies = sa.Table(
    "cached_replies",
    metadata,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("reply", sa.LargeBinary, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

notes = sa.Table(
    "notes",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("proposal_id", sa.Text, nullable=False),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.UniqueConstraint("key", name="notes_by_key"),
    sa.Index("notes_by_proposal", "tenant", "proposal_id", "id"),
)

# Memory's entries outlive their tasks. This table and the next have a full-text index each, which
# only the migration describes: whatever has `_fts` in its name.
memories = sa.Table(
    "memories",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("task_id", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("used_at", sa.Double, nullable=False),
    sa.Column("vector_model", sa.Text, nullable=False),
    sa.Column("signs", sa.LargeBinary),
    sa.Column("vector", Embedding),
    sa.UniqueConstraint("tenant", "space", "key", name="memories_by_key"),
    # It holds all that a search scans, so that only the best rows are read.
    sa.Index("memories_by_space", "tenant", "space", "id", "used_at", "vector_model", "signs"),
)

# The journals of finished tasks that named a memory space, in pieces of a size to recall.
passages = sa.Table(
    "passages",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("task_id", Id, sa.ForeignKey("tasks.id", ondelete="CASCADE"), nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Index("passages_by_space", "tenant", "space"),
    sa.Index("passages_by_task", "task_id"),
)

schedules = sa.Table(
    "schedules",
    metadata,
    sa.Column("id", Id, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("request_id", sa.Text),
    sa.Column("request_hash", sa.Text, nullable=False),
    # What callers are shown, and the sealed request that each firing makes.
    sa.Column("schedule", sa.LargeBinary, nullable=False),
    sa.Column("request", sa.LargeBinary, nullable=False),
    sa.Column("artifact_id", sa.Text, sa.ForeignKey("artifacts.id")),
    sa.Column("last_task_id", sa.Text, nullable=False),
    sa.Column("last_error", sa.LargeBinary, nullable=False),
    sa.UniqueConstraint("tenant", "request_id", name="schedules_by_request"),
    sa.Index("schedules_by_artifact", "artifact_id"),
)

# One row, on one machine: a keyed hash, by which a start knows the key of the stored data.
secret_key = sa.Table(
    "secret_key", metadata, sa.Column("fingerprint", sa.LargeBinary, primary_key=True)
)

# A cluster's sandbox services, so that any replica can find a caller's sandbox.
sidecars = sa.Table(
    "sidecars",
    metadata,
    sa.Column("address", sa.Text, primary_key=True),
    sa.Column("seen_at", sa.Double, nullable=False),
)

# The sidecar that each recent CreateSandbox went to, by a hash of its tenant and request id.
sandbox_requests = sa.Table(
    "sandbox_requests",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("address", sa.Text, nullable=False),
    sa.Column("chosen_at", sa.Double, nullable=False),
    sa.Index("sandbox_requests_by_time", "chosen_at"),
)

# At most one row: what SetModels chose, and the settings' models at that time.
model_choice = sa.Table(
    "model_choice",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("primary_model", sa.Text),
    sa.Column("fallback_model", sa.Text),
    sa.Column("replaces", sa.Text, nullable=False),
    sa.Column("set_at", sa.Double, nullable=False),
)

# The console's sessions, and its sign-in links that are yet to be used, by their secrets' hashes.
console_sessions = sa.Table(
    "console_sessions",
    metadata,
    sa.Column("hash", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("token_name", sa.Text, nullable=False),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

# One row, by the first replica: the cluster's name, sealed with the key that all must have.
cluster = sa.Table("cluster", metadata, sa.Column("sealed_name", sa.LargeBinary, primary_key=True))
