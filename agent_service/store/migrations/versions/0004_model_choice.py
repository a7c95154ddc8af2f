"""The operator's choice of default models."""

from alembic import op
from sqlalchemy import Column, Double, Integer, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "model_choice",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("primary_model", Text),
        Column("fallback_model", Text),
        Column("replaces", Text, nullable=False),
        Column("set_at", Double, nullable=False),
    )
