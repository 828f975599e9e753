"""The metrics of runs on data sets, and what they were measured on."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "metrics",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("value", sa.Double, nullable=False),
        *(sa.Column(name, sa.Double) for name in ("reference", "drop", "drop_low", "drop_high", "max_drop")),
        sa.Column("passed", sa.Boolean),
        sa.Column("against", sa.Text),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("bounded", "higher_is_better", "labelled")),
        sa.Column("samples", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("run_id", "position", name="metrics_pkey"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="metrics_run_id_fkey", ondelete="CASCADE"),
    )
    op.create_table(
        "dataset_runs",
        *(sa.Column(name, sa.Text, nullable=False) for name in ("run_id", "name", "key", "model")),
        *(sa.Column(name, sa.Text) for name in ("original", "base")),
        *(
            sa.Column(name, sa.BigInteger, nullable=False)
            for name in ("samples", "unreadable_count", "timed_batch_size")
        ),
        sa.Column("samples_per_second", sa.Double),
        sa.PrimaryKeyConstraint("run_id", name="dataset_runs_pkey"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="dataset_runs_run_id_fkey", ondelete="CASCADE"),
    )
    op.create_index("dataset_runs_key_idx", "dataset_runs", ["key"])
