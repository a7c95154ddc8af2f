"""Tasks, their journals and their artifacts."""

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    Text,
    UniqueConstraint,
)

from agent_service.store.column_types import Embedding, Id, Serial

revision = "0001"
down_revision = None


def _task_key() -> Column[str]:
    return Column("task_id", Id, ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True)


def _prepare_postgres() -> None:
    op.execute("CREATE EXTENSION IF NOT EXISTS vector")
    # As FTS5 reads text: without accents, and with `src/app.py` as three words.
    op.execute(
        "CREATE FUNCTION plain_words(text) RETURNS text IMMUTABLE PARALLEL SAFE RETURN "
        r"regexp_replace(regexp_replace(normalize($1, NFD), '[\u0300-\u036f]', '', 'g'), "
        "'[[:punct:]]', ' ', 'g')"
    )


def _index_text_in_postgres(table: str) -> None:
    op.execute(
        f"ALTER TABLE {table} ADD text_fts tsvector "
        "GENERATED ALWAYS AS (to_tsvector('english', plain_words(text))) STORED"
    )
    op.execute(f"CREATE INDEX {table}_fts ON {table} USING gin (text_fts)")


def _index_text_in_sqlite(table: str) -> None:
    """A row's text never changes, so two triggers keep the index true."""
    index = f"{table}_fts"
    op.execute(
        f"CREATE VIRTUAL TABLE {index} USING fts5(text, content={table}, content_rowid=id, "
        "tokenize='porter unicode61 remove_diacritics 2')"
    )
    op.execute(
        f"CREATE TRIGGER {table}_added AFTER INSERT ON {table} BEGIN "
        f"INSERT INTO {index}(rowid, text) VALUES (new.id, new.text); END"
    )
    op.execute(
        f"CREATE TRIGGER {table}_deleted AFTER DELETE ON {table} BEGIN "
        f"INSERT INTO {index}({index}, rowid, text) VALUES ('delete', old.id, old.text); END"
    )


def upgrade() -> None:
    index_text = _index_text_in_sqlite
    if is_postgres := op.get_bind().dialect.name == "postgresql":
        _prepare_postgres()
        index_text = _index_text_in_postgres
    op.create_table(
        "tasks",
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
        Column("dispatched_at", Double),
        Column("news_at", Double),
        Column("sidecar", Text),
        UniqueConstraint("tenant", "request_id", name="tasks_by_request"),
    )
    op.create_index("tasks_by_tenant", "tasks", ["tenant", "id"])
    op.create_index("tasks_by_finish", "tasks", ["finished_at"])
    op.create_table(
        "requests",
        _task_key(),
        Column("request", LargeBinary, nullable=False),
        Column("sealed", Boolean, nullable=False),
    )
    op.create_table(
        "labels",
        _task_key(),
        Column("name", Text, primary_key=True),
        Column("value", Text, nullable=False),
    )
    op.create_table(
        "events",
        _task_key(),
        Column("sequence", Integer, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("event", LargeBinary, nullable=False),
        Column("detail", LargeBinary, nullable=False),
    )
    op.create_table(
        "inbox",
        _task_key(),
        Column("position", Integer, primary_key=True),
        Column("key", Text, nullable=False),
        Column("body", LargeBinary, nullable=False),
        UniqueConstraint("task_id", "key", name="inbox_by_key"),
    )
    op.create_table(
        "artifacts",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("complete", Boolean, nullable=False),
        Column("sealed", Boolean, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_index("artifacts_by_tenant", "artifacts", ["tenant"])
    op.create_table(
        "artifact_chunks",
        Column(
            "artifact_id", Text, ForeignKey("artifacts.id", ondelete="CASCADE"), primary_key=True
        ),
        Column("position", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "artifact_uses",
        _task_key(),
        Column("artifact_id", Text, ForeignKey("artifacts.id"), primary_key=True),
    )
    op.create_index("artifact_uses_by_artifact", "artifact_uses", ["artifact_id"])
    op.create_table(
        "sandboxes",
        Column("id", Text, primary_key=True),
        Column("address", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("task_id", Text, nullable=False),
        Column("keep_until", Double),
    )
    op.create_index("sandboxes_by_task", "sandboxes", ["task_id"])
    op.create_table(
        "tokens",
        Column("name", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("hash", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("revoked_at", Double),
    )
    op.create_table(
        "accounts",
        Column("tenant", Text, primary_key=True),
        Column("running_tasks", Integer, nullable=False),
        Column("stored_bytes", BigInteger, nullable=False),
        Column("day", Integer, nullable=False),
        Column("usd", Double, nullable=False),
        Column("unpriced_tokens", BigInteger, nullable=False),
    )
    op.create_table(
        "outbox",
        Column("id", Serial, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("failures", Integer, nullable=False),
        Column("due_at", Double, nullable=False),
        Column("event", LargeBinary, nullable=False),
    )
    op.create_index("outbox_by_due", "outbox", ["due_at"])
    op.create_table(
        "cached_replies",
        Column("tenant", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("reply", LargeBinary, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "notes",
        Column("id", Serial, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("proposal_id", Text, nullable=False),
        Column("key", Text, nullable=False),
        Column("text", Text, nullable=False),
        UniqueConstraint("key", name="notes_by_key"),
    )
    op.create_index("notes_by_proposal", "notes", ["tenant", "proposal_id", "id"])
    op.create_table(
        "memories",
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
    )
    op.create_index(
        "memories_by_space",
        "memories",
        ["tenant", "space", "id", "used_at", "vector_model", "signs"],
    )
    index_text("memories")
    if is_postgres:  # kept in the row, a vector is scanned without a look-up of its own
        op.execute("ALTER TABLE memories ALTER vector SET STORAGE MAIN")
    op.create_table(
        "passages",
        Column("id", Serial, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("space", Text, nullable=False),
        Column("task_id", Id, ForeignKey("tasks.id", ondelete="CASCADE"), nullable=False),
        Column("text", Text, nullable=False),
    )
    op.create_index("passages_by_space", "passages", ["tenant", "space"])
    op.create_index("passages_by_task", "passages", ["task_id"])
    index_text("passages")
    op.create_table(
        "schedules",
        Column("id", Id, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("request_id", Text),
        Column("request_hash", Text, nullable=False),
        Column("schedule", LargeBinary, nullable=False),
        Column("request", LargeBinary, nullable=False),
        Column("artifact_id", Text, ForeignKey("artifacts.id")),
        Column("last_task_id", Text, nullable=False),
        Column("last_error", LargeBinary, nullable=False),
        UniqueConstraint("tenant", "request_id", name="schedules_by_request"),
    )
    op.create_index("schedules_by_artifact", "schedules", ["artifact_id"])
    op.create_table("cluster", Column("sealed_name", LargeBinary, primary_key=True))
