"""The searchable text of long goals, filled in from the stored journals."""

from contextlib import suppress

import sqlalchemy as sa
from alembic import op
from google.protobuf.message import DecodeError
from sqlalchemy import Column, ForeignKey, Text

from agent_service.store.column_types import Id
from workcell.agent import v1 as pb

revision = "0008"
down_revision = "0007"

PREVIEW_CHARS = 200
SEARCHED_CHARS = 10_000
# An event can have 1 MiB.
EVENTS_A_READ = 200
_FIRST_EVENTS = sa.text("""
    SELECT id, event FROM tasks JOIN events ON task_id = id AND sequence = 1
    WHERE id > :after AND length(goal) >= :preview
    ORDER BY id LIMIT :limit
""")


def upgrade() -> None:
    long_goals = op.create_table(
        "long_goals",
        Column("task_id", Id, ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True),
        Column("goal", Text, nullable=False),
    )
    asked = {"after": "", "preview": PREVIEW_CHARS, "limit": EVENTS_A_READ}
    while rows := op.get_bind().execute(_FIRST_EVENTS, asked).all():
        goals = [{"task_id": row.id, "goal": _goal_in(row.event)} for row in rows]
        op.bulk_insert(long_goals, [each for each in goals if len(each["goal"]) > PREVIEW_CHARS])
        asked["after"] = rows[-1].id


def _goal_in(event: bytes) -> str:
    with suppress(DecodeError):  # one damaged task must not keep the service from starting
        return pb.Event.FromString(event).started.goal[:SEARCHED_CHARS].replace("\0", " ")
    return ""
