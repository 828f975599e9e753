"""States in the place of the matrix's latest runs. The service fills them in from the runs."""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_TRIED = (
    *("checks", "outputs", "inputs", "shapes", "sweep", "ranges", "seed", "reference"),
    *("dataset", "limit", "metrics", "generate", "prompt", "prompts"),
)
_HELD_TO = ("expected", "reference_model", "base", "baseline")
_POINTS = """
UPDATE points SET committed_at = (
    SELECT jobs.committed_at FROM runs JOIN jobs ON jobs.id = runs.job_id WHERE runs.number = points.run_number
) WHERE run_number IN (SELECT runs.number FROM runs JOIN jobs ON jobs.id = runs.job_id WHERE jobs.committed_at > 0)
"""
_NONFINITE = """
UPDATE runs SET nonfinite = true WHERE outcome = 'mismatch' AND message LIKE '%NaN or infinity does not match%'
"""


def upgrade() -> None:
    op.drop_table("latest_runs")
    op.create_table(
        "states",
        *(sa.Column(name, sa.Text, nullable=False) for name in ("scope", "model", "target")),
        *(sa.Column(name, sa.BigInteger) for name in ("judged_run", "newest_run")),
        sa.PrimaryKeyConstraint("scope", "model", "target", name="states_pkey"),
    )
    op.add_column("jobs", sa.Column("tried", sa.Text, nullable=False, server_default=""))
    op.add_column("runs", sa.Column("nonfinite", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("points", sa.Column("committed_at", sa.Double, nullable=False, server_default="0"))
    for statement in (_POINTS, _NONFINITE):
        op.execute(statement)
    _note_tried()
    for first in (["series_id"], ["series_id", "branch"]):
        op.drop_index(f"points_{'_'.join(first)}_commit_order_run_number_idx", "points")
        op.create_index(
            f"points_{'_'.join(first)}_place_idx", "points", [*first, "commit_order", "committed_at", "run_number"]
        )


def _note_tried() -> None:
    connection = op.get_bind()
    jobs = sa.table("jobs", sa.column("number"), sa.column("spec", sa.JSON), sa.column("tried"))
    specs = connection.execute(sa.select(jobs.c.number, jobs.c.spec).execution_options(yield_per=500))
    noted = [{"job": number, "tried": _tried(spec)} for number, spec in specs]
    if noted:
        connection.execute(jobs.update().where(jobs.c.number == sa.bindparam("job")), noted)


def _tried(spec: dict[str, Any]) -> str:
    tried = {key: spec[key] for key in _TRIED if spec.get(key)} | {key: True for key in _HELD_TO if spec.get(key)}
    tried |= {"declared": True} if any(spec.get("declared", {}).values()) else {}
    return hashlib.sha256(json.dumps(tried, sort_keys=True).encode()).hexdigest()[:16]
