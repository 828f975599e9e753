"""Projects, the order of commits, and the blobs that each project may use. All that is stored goes to `default`."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_FIRST_SEEN = """
UPDATE jobs SET commit_order = coalesce((
    SELECT min(first.number) FROM jobs AS first
    WHERE first."commit" = jobs."commit" AND coalesce(first.branch, '') = coalesce(jobs.branch, '')
), number)
"""
_POINTS = """
UPDATE points SET commit_order = (
    SELECT jobs.commit_order FROM runs JOIN jobs ON jobs.id = runs.job_id WHERE runs.number = points.run_number
)
"""


def upgrade() -> None:
    for table in ("jobs", "series"):
        op.add_column(table, sa.Column("project", sa.Text, nullable=False, server_default="default"))
    for table in ("jobs", "points"):
        op.add_column(table, sa.Column("commit_order", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("committed_at", sa.Double, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("repository", sa.Text))
    op.add_column("jobs", sa.Column("dirty", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("tokens", sa.Column("projects", sa.JSON))
    op.add_column("tokens", sa.Column("predates_projects", sa.Boolean, nullable=False, server_default=sa.false()))
    _create_tables()
    for columns in ("series_id_run_number", "series_id_branch_run_number"):
        op.drop_index(f"points_{columns}_idx", "points")
    for statement in (
        _FIRST_SEEN,
        _POINTS,
        "UPDATE tokens SET predates_projects = true",
        "INSERT INTO projects (name) SELECT project FROM jobs LIMIT 1",
        "INSERT INTO unfiled (name, token_id) SELECT DISTINCT name, coalesce(token_id, '') FROM jobs",
    ):
        op.execute(statement)
    _grant_stored_blobs()
    for table, indexed in (
        ("jobs", ["project", "number"]),
        ("jobs", ["project", "name", "branch", "commit_order"]),
        ("jobs", ["project", "branch", "committed_at"]),
        ("points", ["series_id", "commit_order", "run_number"]),
        ("points", ["series_id", "branch", "commit_order", "run_number"]),
    ):
        op.create_index(f"{table}_{'_'.join(indexed)}_idx", table, indexed)
    suspect = sa.text("suspect")
    op.create_index("runs_suspect_idx", "runs", ["job_id"], postgresql_where=suspect, sqlite_where=suspect)


def _create_tables() -> None:
    op.create_table(
        "projects",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("default_branch", sa.Text),
        sa.PrimaryKeyConstraint("name", name="projects_pkey"),
    )
    op.create_table(
        "unfiled",
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "token_id")),
        sa.Column("heir", sa.Text),
        sa.PrimaryKeyConstraint("name", "token_id", name="unfiled_pkey"),
    )
    op.create_table(
        "blob_grants",
        *(sa.Column(name, sa.Text, nullable=False) for name in ("sha256", "holder")),
        sa.PrimaryKeyConstraint("sha256", "holder", name="blob_grants_pkey"),
        sa.ForeignKeyConstraint(["sha256"], ["blobs.sha256"], name="blob_grants_sha256_fkey", ondelete="CASCADE"),
    )


def _grant_stored_blobs() -> None:
    connection, named = op.get_bind(), set()
    for spec in connection.scalars(sa.text("SELECT CAST(spec AS TEXT) FROM jobs").execution_options(yield_per=500)):
        named.update(re.findall('"sha256": ?"([0-9a-f]{64})"', spec))
    stored = named.intersection(connection.scalars(sa.text("SELECT sha256 FROM blobs")))
    grants = sa.table("blob_grants", sa.column("sha256"), sa.column("holder"))
    op.bulk_insert(grants, [{"sha256": sha256, "holder": "project default"} for sha256 in stored])
