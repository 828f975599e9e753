"""The small questions that only the dashboard asks."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import func, select

from normcheck.schema.results import Comparison, Outcome
from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import OPEN, job_labels, jobs, runs

_RECENT_JOBS = 200


class RunName(NamedTuple):
    job_id: str
    name: str
    target: str
    started_at: datetime | None


class PairedRun(NamedTuple):
    run_id: str
    name: str
    target: str
    outcome: Outcome
    finished_at: datetime
    comparison: Comparison


class Choices(NamedTuple):
    branches: list[str]
    labels: list[str]


def activity(database: Database) -> str:
    """Give a text that changes whenever a run is made, starts or ends, and once a minute for all else."""
    still_open = select(runs.c.state, func.count(), func.sum(runs.c.number)).group_by(runs.c.state)
    with database.read() as connection:
        totals = connection.execute(still_open.where(runs.c.state.in_(OPEN))).all()
        newest = connection.scalar(select(func.max(runs.c.number)))
        return f"{newest} {sorted(map(tuple, totals))} {now(connection):%F %R}"


def run_names(database: Database, run_ids: Collection[str]) -> dict[str, RunName]:
    query = select(runs.c.id, runs.c.job_id, jobs.c.name, runs.c.target, runs.c.started_at).join(jobs)
    with database.read() as connection:
        return {row.id: RunName(*row[1:]) for row in connection.execute(query.where(runs.c.id.in_(run_ids)))}


def paired_runs(database: Database, project: str, limit: int) -> list[PairedRun]:
    """List the runs that were paired comparisons, newest first."""
    columns = (runs.c.id, jobs.c.name, runs.c.target, runs.c.outcome, runs.c.finished_at, runs.c.result["comparison"])
    paired = select(runs.c.number).join(jobs).where(runs.c.ratio.is_not(None), jobs.c.project == project)
    newest = paired.order_by(runs.c.number.desc()).limit(limit)
    with database.read() as connection:
        numbers = connection.scalars(newest).all()
        query = select(*columns).join(jobs).where(runs.c.number.in_(numbers)).order_by(runs.c.number.desc())
        return [
            PairedRun(run_id, name, target, outcome, finished_at, Comparison.model_validate(comparison))
            for run_id, name, target, outcome, finished_at, comparison in connection.execute(query)
            if comparison
        ]


def choices(database: Database, project: str) -> Choices:
    """The branches and labels of a project's recent jobs, for a filter to suggest."""
    own = select(jobs.c.id, jobs.c.branch).where(jobs.c.project == project)
    recent = own.order_by(jobs.c.number.desc()).limit(_RECENT_JOBS).subquery()
    query = select(recent.c.branch, job_labels.c.key, job_labels.c.value).distinct()
    with database.read() as connection:
        rows = connection.execute(query.outerjoin_from(recent, job_labels, job_labels.c.job_id == recent.c.id)).all()
    return Choices(
        sorted({branch for branch, _, _ in rows if branch}),
        sorted({f"{key}={value}" for _, key, value in rows if key}),
    )
