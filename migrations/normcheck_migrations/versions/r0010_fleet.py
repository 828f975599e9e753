"""The turns of projects, failures that were the lab's, and counts of runs that share no row."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.add_column("runs", sa.Column("project", sa.Text, nullable=False, server_default="default"))
    op.execute(
        "UPDATE runs SET project = (SELECT project FROM jobs WHERE jobs.id = runs.job_id) "
        "WHERE job_id IN (SELECT id FROM jobs WHERE project <> 'default')"
    )
    op.create_index("runs_state_project_priority_number_idx", "runs", ["state", "project", "priority", "number"])
    op.create_table(
        "turns",
        sa.Column("number", serial, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("queue", "project")),
        sa.PrimaryKeyConstraint("number", name="turns_pkey"),
    )
    op.create_index("turns_queue_project_number_idx", "turns", ["queue", "project", "number"])
    op.create_table(
        "run_counts",
        sa.Column("number", serial, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("target", "outcome", "bucket")),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("number", name="run_counts_pkey"),
    )
    for name in ("fault", "faulty_worker_id"):
        op.add_column("attempts", sa.Column(name, sa.Text))
    op.add_column("attempts", sa.Column("fault_proven", sa.Boolean))
    op.create_index("attempts_faulty_worker_id_idx", "attempts", ["faulty_worker_id"])
    op.add_column("workers", sa.Column("unfit", sa.Boolean, nullable=False, server_default=sa.false()))
