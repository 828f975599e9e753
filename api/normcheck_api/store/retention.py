"""Cut old jobs down to their summaries, and find the blobs that nothing needs any longer."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, Text, and_, cast, delete, exists, func, select, update

from normcheck.schema.results import OutputResult, RunResult
from normcheck.schema.spec import Base
from normcheck_api.store import baselines
from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import NORMS, blobs, comparisons, job_labels, jobs, runs

_JOBS_AT_ONCE = 50


@dataclass(frozen=True)
class Survey:
    """Sizes by hash of the blobs that no job names, at one moment."""

    moment: datetime
    unneeded: dict[str, int]
    only_held: dict[str, int]
    only_baselines: dict[str, int]


def cutoff(database: Database, days: float) -> datetime:
    with database.read() as connection:
        return now(connection) - timedelta(days=days)


def count_due(database: Database, before: datetime) -> int:
    with database.read() as connection:
        return connection.execute(select(func.count()).select_from(jobs).where(_due(before))).scalar_one()


def prune_jobs(database: Database, before: datetime, after: int) -> Sequence[int]:
    """Cut a few old jobs down to summaries, so that no one waits long for a lock.

    Gives their numbers, of which the last is `after` next.
    """
    due = select(jobs.c.number, jobs.c.id).where(_due(before), jobs.c.number > after).order_by(jobs.c.number)
    with database.write() as connection:
        found = connection.execute(due.limit(_JOBS_AT_ONCE).with_for_update(skip_locked=True, key_share=True)).all()
        job_ids = [job.id for job in found]
        run_ids = connection.scalars(select(runs.c.id).where(runs.c.job_id.in_(job_ids))).all()
        for run_id in run_ids:
            if result := connection.scalar(select(runs.c.result).where(runs.c.id == run_id)):
                summary = _summary(RunResult.model_validate(result)).model_dump(mode="json", exclude_defaults=True)
                connection.execute(update(runs).where(runs.c.id == run_id).values(result=summary))
        connection.execute(delete(comparisons).where(comparisons.c.run_id.in_(run_ids)))
        connection.execute(update(jobs).where(jobs.c.id.in_(job_ids)).values(pruned_at=now(connection)))
    return [job.number for job in found]


def survey(database: Database, keeps_branch: Callable[[str], bool], as_if_before: datetime | None = None) -> Survey:
    """Find the blobs that no job names.

    A job that commits too late to be seen here still has a hold on its blobs at `moment`.
    """
    whole: ColumnElement[bool] = jobs.c.pruned_at.is_(None)
    if as_if_before:
        whole &= ~_due(as_if_before)
    with database.read() as connection:
        moment = now(connection)
        spare = {row.sha256: row for row in connection.execute(select(blobs))}
        # Any hash in the text counts, so that no kind of file that a spec may name can be overlooked.
        for spec in _stream(connection, select(cast(jobs.c.spec, Text)).where(whole)):
            for sha256 in re.findall('"([0-9a-f]{64})"', spec[0]):
                spare.pop(sha256, None)
        reproducers = select(runs.c.reproducer_sha256).join(jobs).where(whole, runs.c.reproducer_sha256.is_not(None))
        for sha256 in connection.scalars(reproducers):
            spare.pop(sha256, None)
        only_baselines = {}
        for job in _stream(connection, baselines.current().add_columns(jobs.c.spec)):
            model = Base(**{key: job.spec[key] for key in ("model", "config", "external_data")})
            for file in model.files() if keeps_branch(job.branch or "") else ():
                if row := spare.pop(file.sha256, None):
                    only_baselines[row.sha256] = row.size
    return Survey(
        moment,
        unneeded={sha256: row.size for sha256, row in spare.items() if row.held_until < moment},
        only_held={sha256: row.size for sha256, row in spare.items() if row.held_until >= moment},
        only_baselines=only_baselines,
    )


def reproducer(database: Database, run_id: str) -> tuple[str | None, datetime | None]:
    """The hash of a run's reproducer, and when its job was pruned."""
    query = select(runs.c.reproducer_sha256, jobs.c.pruned_at).join(jobs).where(runs.c.id == run_id)
    with database.read() as connection:
        row = connection.execute(query).first()
    return (row.reproducer_sha256, row.pruned_at) if row else (None, None)


def _due(before: datetime) -> ColumnElement[bool]:
    kept = exists().where(job_labels.c.job_id == jobs.c.id, job_labels.c.key == "keep", job_labels.c.value == "true")
    return and_(jobs.c.pruned_at.is_(None), jobs.c.finished_at.is_not(None), jobs.c.finished_at <= before, ~kept)


def _stream(connection: Connection, query: Executable) -> Iterable[Any]:
    return connection.execute(query.execution_options(yield_per=500))


def _summary(result: RunResult) -> RunResult:
    """Give a result without what grows with the model or the timing.

    The outcome, its reason and the worst norms stay.
    """
    worst, outputs = result.worst_norms(), [output for check in result.checks for output in check.outputs]
    telling: list[OutputResult | None] = [
        *(next((one for one in outputs if getattr(one, norm) == getattr(worst, norm)), None) for norm in NORMS),
        *(next((one for one in check.outputs if one.passed is False), None) for check in result.checks),
    ]
    for check in result.checks:
        check.outputs = [output for output in check.outputs if any(output is one for one in telling)]
        for output in check.outputs:
            output.histogram = []
    result.log, result.profile, result.signature = "", [], None
    if result.latency:
        result.latency.samples_ms = []
    if result.diagnosis:
        result.diagnosis.errors_by_node, result.diagnosis.command = [], None
    return result
