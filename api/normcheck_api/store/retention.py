"""What is kept: holds on blobs, cutting old jobs down to their summaries, and finding the blobs that nothing needs.

A blob's row is also the lock that orders its use and its removal.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, Text, and_, cast, delete, false, func, or_, select, update

from normcheck.schema.results import OutputResult, RunResult
from normcheck.schema.worst import by_badness
from normcheck_api.store import baselines, projects
from normcheck_api.store.database import Database, allow_long_pauses, now, upsert
from normcheck_api.store.schema import NORMS, blobs, comparisons, expectations, has_label, jobs, runs

_JOBS_AT_ONCE = 50
_LAYERS_KEPT = 10


@dataclass(frozen=True)
class Cutoffs:
    """The moments before which jobs must have ended to be due."""

    by_project: dict[str, datetime]
    # For every other project. With none, their jobs stay.
    others: datetime | None


@dataclass(frozen=True)
class Survey:
    """Sizes by hash of the blobs that no job names, at one moment."""

    moment: datetime
    unneeded: dict[str, int]
    only_held: dict[str, int]
    only_baselines: dict[str, int]


def hold_blob(database: Database, sha256: str, size: int, seconds: float, *, size_is_sure: bool) -> int:
    """Keep a blob from removal for `seconds`, and give the size with which it was stored.

    It waits for a removal that is under way, so a blob that is found after this call stays.
    """
    with database.write() as connection:
        until = now(connection) + timedelta(seconds=seconds)
        changes = {"held_until": until, "size": size if size_is_sure else blobs.c.size}
        row = upsert(connection, blobs).values(sha256=sha256, size=size, held_until=until)
        query = row.on_conflict_do_update(index_elements=["sha256"], set_=changes).returning(blobs.c.size)
        stored: int = connection.execute(query).scalar_one()
    return stored


def remove_blob(database: Database, sha256: str, unheld_at: datetime, remove_content: Callable[[str], None]) -> bool:
    """Remove a blob. Gives False if someone has held it since, or another process has removed it."""
    with database.write() as connection:
        unheld = delete(blobs).where(blobs.c.sha256 == sha256, blobs.c.held_until < unheld_at)
        if not connection.execute(unheld).rowcount:
            return False
        allow_long_pauses(connection)
        # Before the commit, while the row is locked. If this fails, the row stays for the next try.
        remove_content(sha256)
        return True


def cutoffs(database: Database, days_by_project: Mapping[str, float], days: float | None) -> Cutoffs:
    with database.read() as connection:
        moment = now(connection)
    by_project = {project: moment - timedelta(days=own) for project, own in days_by_project.items()}
    return Cutoffs(by_project, None if days is None else moment - timedelta(days=days))


def count_due(database: Database, before: Cutoffs) -> int:
    with database.read() as connection:
        return connection.execute(select(func.count()).select_from(jobs).where(_due(before))).scalar_one()


def prune_jobs(database: Database, before: Cutoffs, after: int) -> Sequence[int]:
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


def survey(database: Database, keeps_branch: Callable[[str], bool], as_if_before: Cutoffs | None = None) -> Survey:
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
        in_use = select(expectations.c.sha256).where(expectations.c.state == "made")
        for sha256 in connection.scalars(reproducers.union_all(in_use)):
            spare.pop(sha256, None)
        only_baselines = {}
        for job in _stream(connection, baselines.current().add_columns(jobs.c.spec)):
            for file in baselines.files_to_keep(job) if keeps_branch(job.branch or "") else ():
                if row := spare.pop(file.sha256, None):
                    only_baselines[row.sha256] = row.size
    return Survey(
        moment,
        unneeded={sha256: row.size for sha256, row in spare.items() if row.held_until < moment},
        only_held={sha256: row.size for sha256, row in spare.items() if row.held_until >= moment},
        only_baselines=only_baselines,
    )


def reproducer(database: Database, run_id: str, within: Collection[str] | None) -> tuple[str | None, datetime | None]:
    """The hash of a run's reproducer, and when its job was pruned. Only runs `within` these projects are found."""
    query = select(runs.c.reproducer_sha256, jobs.c.pruned_at).join(jobs).where(runs.c.id == run_id)
    with database.read() as connection:
        row = connection.execute(query.where(projects.among(jobs.c.project, within))).first()
    return (row.reproducer_sha256, row.pruned_at) if row else (None, None)


def _due(before: Cutoffs) -> ColumnElement[bool]:
    old = [and_(jobs.c.project == name, jobs.c.finished_at <= moment) for name, moment in before.by_project.items()]
    if before.others:
        old.append(and_(jobs.c.project.not_in(before.by_project), jobs.c.finished_at <= before.others))
    kept = has_label("keep", "true")
    return and_(jobs.c.pruned_at.is_(None), jobs.c.finished_at.is_not(None), or_(false(), *old), ~kept)


def _stream(connection: Connection, query: Executable) -> Iterable[Any]:
    return connection.execute(query.execution_options(yield_per=500))


def _summary(result: RunResult) -> RunResult:
    """Give a result without what grows with the model or the timing.

    The outcome, its reason, the metrics and the worst norms stay. Samples go, as the data set itself does.
    """
    worst, outputs = result.worst_norms(), [output for check in result.checks for output in check.outputs]
    telling: list[OutputResult | None] = [
        *(next((one for one in outputs if getattr(one, norm) == getattr(worst, norm)), None) for norm in NORMS),
        *(one for check in result.checks for one in by_badness(check.outputs)[:1] if one.passed is False),
    ]
    for check in result.checks:
        check.outputs = [output for output in check.outputs if any(output is one for one in telling)]
        for output in check.outputs:
            output.histogram = []
    result.log, result.profile, result.signature = "", [], None
    if result.latency:
        result.latency.samples_ms = []
    for metric in result.metrics:
        metric.flipped = []
    if result.diagnosis:
        result.diagnosis.errors_by_node, result.diagnosis.command = [], None
        del result.diagnosis.layers[_LAYERS_KEPT:]
    return result
