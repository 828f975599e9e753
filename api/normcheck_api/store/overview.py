"""The small questions that only the dashboard asks."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import func, select

from normcheck.schema.results import State
from normcheck_api.store import commits, projects, queue
from normcheck_api.store.database import Database, now, plan_anew
from normcheck_api.store.schema import OPEN, has_label, jobs, runs

_RECENT_JOBS, _MOST_OPEN = 200, 2000


class RunName(NamedTuple):
    job_id: str
    name: str
    target: str
    started_at: datetime | None


class Origin(NamedTuple):
    id: str
    branch: str | None
    commit: str | None
    dirty: bool


class OpenRun(NamedTuple):
    branch: str
    name: str
    target: str
    id: str
    state: State


def activity(database: Database) -> str:
    """Give a text that changes when a run is made, starts, ends or turns suspect, and once a minute for all else."""
    still_open = select(runs.c.state, func.count(), func.sum(runs.c.number)).group_by(runs.c.state)
    with database.read() as connection:
        totals = connection.execute(still_open.where(runs.c.state.in_(OPEN))).all()
        newest = connection.scalar(select(func.max(runs.c.number)))
        suspects = connection.scalar(select(func.count()).where(runs.c.suspect))
        return f"{newest} {suspects} {sorted(map(tuple, totals))} {now(connection):%F %R}"


def run_names(database: Database, run_ids: Collection[str]) -> dict[str, RunName]:
    query = select(runs.c.id, runs.c.job_id, jobs.c.name, runs.c.target, runs.c.started_at).join(jobs)
    with database.read() as connection:
        return {row.id: RunName(*row[1:]) for row in connection.execute(query.where(runs.c.id.in_(run_ids)))}


def paired_runs(database: Database, project: str, limit: int) -> Sequence[str]:
    """List the runs that were paired comparisons, newest first."""
    paired = select(runs.c.id).join_from(runs, jobs).where(runs.c.ratio.is_not(None))
    newest = paired.where(jobs.c.project == project).order_by(runs.c.number.desc()).limit(limit)
    with database.read() as connection:
        return connection.scalars(newest).all()


def origins(database: Database, job_ids: Collection[str], within: Collection[str] | None) -> dict[str, Origin]:
    """Say where these jobs came from, if they are `within` these projects."""
    query = select(*(jobs.c[name] for name in Origin._fields)).where(projects.among(jobs.c.project, within))
    with database.read() as connection:
        return {row.id: Origin(*row) for row in connection.execute(query.where(jobs.c.id.in_(job_ids)))}


def default_branch(database: Database, project: str) -> str:
    with database.read() as connection:
        return commits.default_branch(connection, project)


def branches_of(database: Database, project: str, name: str) -> list[str]:
    """List the branches of a model's recent jobs, the newest first."""
    own = select(commits.BRANCH).where(jobs.c.project == project, jobs.c.name == name)
    with database.read() as connection:
        return list(dict.fromkeys(connection.scalars(own.order_by(jobs.c.number.desc()).limit(_RECENT_JOBS))))


def place_of(database: Database, job_id: str) -> commits.Place:
    with database.read() as connection:
        return commits.place_of_job(connection, job_id)


def open_runs(database: Database, project: str, labels: Sequence[tuple[str, str]]) -> list[OpenRun]:
    """List the runs that have not ended, the running ones first."""
    wanted = [runs.c.state.in_(OPEN), runs.c.project == project, *(has_label(*label) for label in labels)]
    query = select(commits.BRANCH, jobs.c.name, runs.c.target, runs.c.id, runs.c.state).join_from(runs, jobs)
    with database.read() as connection:
        plan_anew(connection)
        rows = connection.execute(query.where(*wanted).order_by(runs.c.state.desc()).limit(_MOST_OPEN))
        return list(map(OpenRun._make, rows))


def queued_needs(database: Database) -> list[tuple[str, frozenset[str]]]:
    """List what the queued runs ask of a worker, each set once for each target."""
    query = select(runs.c.target, runs.c.needs).where(runs.c.state == "queued").distinct()
    with database.read() as connection:
        return [(target, queue.decode(needs)) for target, needs in connection.execute(query)]
