"""The project that each job belongs to."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("project", sa.Text, nullable=False, server_default="default"))
    op.create_index("jobs_project_number_idx", "jobs", ["project", "number"])
