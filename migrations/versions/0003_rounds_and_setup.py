"""A run's earlier rounds and final progress, and the time that each pod spent on `setup` or lost."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("run", sa.Column("rounds", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("run", sa.Column("progress", sa.Float))
    op.add_column("pod", sa.Column("setup_seconds", sa.Float, nullable=False, server_default="0"))
    op.add_column("pod", sa.Column("lost_seconds", sa.Float, nullable=False, server_default="0"))
