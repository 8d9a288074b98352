"""Runs, cells, pods, attempts and events."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(kind: type[sa.types.TypeEngine[object]], names: str) -> list[sa.Column[object]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: type[sa.types.TypeEngine[object]], names: str) -> list[sa.Column[object]]:
    return [sa.Column(name, kind) for name in names.split()]


def upgrade() -> None:
    op.create_table(
        "run",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("number", sa.Integer, nullable=False, unique=True),
        *_required(sa.String, "name results digest state"),
        *_required(sa.JSON, "spec pools history"),
        *_optional(sa.String, "ending reason"),
        *_required(sa.Float, "created_at"),
        *_optional(sa.Float, "ended_at"),
        *_required(sa.Integer, "round"),
    )
    op.create_table(
        "cell",
        sa.Column("key", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.String, sa.ForeignKey("run.id"), nullable=False),
        *_required(sa.String, "id state gpu pod"),
        *_required(sa.JSON, "params metrics"),
        *_required(sa.Integer, "variant attempts failures losses"),
        *_optional(sa.String, "failed_on error folder"),
        *_optional(sa.Float, "estimate seconds"),
        *_required(sa.Float, "cost"),
        sa.Index("ix_cell_run_state", "run_id", "state"),
    )
    op.create_table(
        "pod",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("run_id", sa.String, sa.ForeignKey("run.id"), nullable=False, index=True),
        *_required(sa.String, "state location driver"),
        *_optional(sa.String, "provider_id fault reason nonce"),
        *_required(sa.JSON, "offer streak prepared"),
        *_required(sa.Integer, "round pool passed"),
        *_required(sa.Boolean, "rescued reprieved"),
        *_required(sa.Float, "rate spent unproven metered_at share margin created_at"),
        *_optional(sa.Float, "stops_at seen_at ready_at gone_at"),
    )
    op.create_table(
        "attempt",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("cell_key", sa.Integer, sa.ForeignKey("cell.key"), nullable=False),
        sa.Column("pod", sa.String, sa.ForeignKey("pod.name"), nullable=False),
        *_required(sa.Integer, "number"),
        *_required(sa.String, "state"),
        *_optional(sa.Float, "started_at seconds"),
        sa.Index("ix_attempt_pod_state", "pod", "state"),
    )
    op.create_table(
        "event",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.String, sa.ForeignKey("run.id"), nullable=False, index=True),
        *_required(sa.Float, "at"),
        *_required(sa.String, "kind text"),
        *_optional(sa.String, "pod"),
    )
