"""The expectation that one worker makes for all runs of a job."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "expectations",
        *(sa.Column(name, sa.Text, nullable=False) for name in ("job_id", "needs", "state")),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("queued_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.Text) for name in ("worker_id", "sha256")),
        *(sa.Column(name, sa.DateTime(timezone=True)) for name in ("started_at", "lease_ends_at")),
        sa.PrimaryKeyConstraint("job_id", name="expectations_pkey"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="expectations_job_id_fkey", ondelete="CASCADE"),
    )
    op.create_index("expectations_state_needs_idx", "expectations", ["state", "needs"])
    op.create_index("expectations_worker_id_started_at_idx", "expectations", ["worker_id", "started_at"])
