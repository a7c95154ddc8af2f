"""The console's sessions and sign-in links."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "console_sessions",
        Column("hash", Text, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("tenant", Text, nullable=False),
        Column("token_name", Text, nullable=False),
        Column("fingerprint", Text, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
