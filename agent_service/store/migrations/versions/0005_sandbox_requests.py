"""The sidecar that each recent CreateSandbox went to."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "sandbox_requests",
        Column("digest", Text, primary_key=True),
        Column("address", Text, nullable=False),
        Column("chosen_at", Double, nullable=False),
    )
    op.create_index("sandbox_requests_by_time", "sandbox_requests", ["chosen_at"])
