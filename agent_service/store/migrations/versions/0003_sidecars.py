"""The addresses of a cluster's sandbox services."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "sidecars",
        Column("address", Text, primary_key=True),
        Column("seen_at", Double, nullable=False),
    )
