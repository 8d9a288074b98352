"""What the report and the metrics need to know of the past, and notices that wait to be sent."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("pod", sa.Column("linked_at", sa.Float))
    op.execute("UPDATE pod SET linked_at = ready_at")
    op.add_column("attempt", sa.Column("prepared_in", sa.Float, nullable=False, server_default="0"))
    op.add_column("attempt", sa.Column("fetched", sa.Integer, nullable=False, server_default="0"))
    op.create_table(
        "sample",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.String, sa.ForeignKey("run.id"), nullable=False, index=True),
        *(sa.Column(name, sa.Float, nullable=False) for name in ("at", "spend")),
        *(sa.Column(name, sa.Float) for name in ("eta", "eta_low", "eta_high", "projected")),
    )
    op.create_table(
        "notice",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.String, sa.ForeignKey("run.id"), nullable=False),
        sa.Column("at", sa.Float, nullable=False),
        *(sa.Column(name, sa.String, nullable=False) for name in ("kind", "text")),
        sa.Column("pod", sa.String),
        sa.Column("sent", sa.Boolean, nullable=False, index=True),
    )
