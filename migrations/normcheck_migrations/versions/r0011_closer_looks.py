"""The closer looks that failed runs ask of the worker which made their expectation."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "closer_looks",
        *(sa.Column(name, sa.Text, nullable=False) for name in ("id", "run_id", "job_id", "worker_id", "question")),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("lease_ends_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("sha256", sa.Text),
        sa.PrimaryKeyConstraint("id", name="closer_looks_pkey"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="closer_looks_run_id_fkey", ondelete="CASCADE"),
    )
    op.create_index("closer_looks_run_id_idx", "closer_looks", ["run_id"])
    op.create_index("closer_looks_state_worker_id_idx", "closer_looks", ["state", "worker_id"])
