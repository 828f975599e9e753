"""Runs on data sets: their metrics as rows, and the variants of a model that were measured on the same samples."""

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from sqlalchemy import Connection, Executable, bindparam, func, insert, or_, select

from normcheck.schema.results import Job, Outcome, RunResult
from normcheck.schema.service import MetricSummary
from normcheck.schema.spec import Base, JobSpec, ModelFiles
from normcheck_api.history import by_name, content
from normcheck_api.store.database import Database
from normcheck_api.store.schema import dataset_runs, jobs, metrics, points, runs, series

ByRun: TypeAlias = defaultdict[str, list[MetricSummary]]
_OF_RUNS = select(metrics).where(metrics.c.run_id.in_(bindparam("ids"))).order_by(metrics.c.position)
_OF_JOBS = select(metrics).join(runs).where(runs.c.job_id.in_(bindparam("ids"))).order_by(metrics.c.position)
_DATASET_RUN = select(dataset_runs.c.run_id).where(dataset_runs.c.run_id == bindparam("run"))


class Variant(NamedTuple):
    """One model on one target."""

    run_id: str
    name: str
    model: str
    commit: str | None
    target: str
    hardware: str | None
    outcome: Outcome
    p50_ms: float | None
    timed_batch_size: int
    filename: str
    metric: MetricSummary


def record(connection: Connection, run_id: str, result: RunResult) -> None:
    """Store the figures of a run on a data set. Retention leaves them."""
    if result.dataset:
        spec = JobSpec.model_validate(connection.scalar(select(jobs.c.spec).join(runs).where(runs.c.id == run_id)))
        models = {"model": model_of(spec), "original": _original(spec), "base": model_of(spec.base)}
        use = result.dataset.model_dump(include=set(dataset_runs.c.keys()))
        connection.execute(insert(dataset_runs), {"run_id": run_id} | models | use)
    rows = [
        {"run_id": run_id, "position": position}
        | metric.model_dump(include=set(metrics.c.keys()))
        | dict(zip(("drop_low", "drop_high"), metric.interval or (None, None), strict=True))
        for position, metric in enumerate(result.metrics)
    ]
    if rows:
        connection.execute(insert(metrics), rows)


def of_runs(connection: Connection, run_ids: list[str]) -> ByRun:
    return _by_run(connection, _OF_RUNS, run_ids)


def of_jobs(connection: Connection, job_ids: list[str]) -> ByRun:
    return _by_run(connection, _OF_JOBS, job_ids)


def first_of(database: Database, run_ids: list[str]) -> dict[str, MetricSummary]:
    """Give the first metric of each of these runs that has any."""
    with database.read() as connection:
        return {run_id: own[0] for run_id, own in of_runs(connection, run_ids).items()}


def _by_run(connection: Connection, query: Executable, ids: list[str]) -> ByRun:
    found: ByRun = defaultdict(list)
    for row in connection.execute(query, {"ids": ids}).mappings() if ids else ():
        interval = None if row["drop_low"] is None else (row["drop_low"], row["drop_high"])
        found[row["run_id"]].append(MetricSummary.model_validate({**row, "interval": interval}))
    return found


def has_dataset(connection: Connection, run_id: str) -> bool:
    return connection.scalar(_DATASET_RUN, {"run": run_id}) is not None


def variants(database: Database, job: Job, key: str, name: str, *, labelled: bool, most: int) -> list[Variant]:
    """List the runs that a user of this job's model could choose among, newest first.

    They are in its project, have the metric `name` on the samples of `key`, and share with the job a name or a model,
    in any role. Each model and target has its newest run that was timed, or else its newest.
    """
    own, spec = dataset_runs.c, job.spec
    family = {model_of(side) for side in (spec, spec.base, *spec.originals)} - {None}
    related = or_(
        jobs.c.name == spec.model_name, *(column.in_(family) for column in (own.model, own.original, own.base))
    )
    if not labelled:
        # The answers of another model stood in for the labels, and only those of the same model are the same test.
        related = func.coalesce(own.original, own.base, own.model) == (
            _original(spec) or model_of(spec.base) or model_of(spec)
        )
    place = func.row_number().over(
        partition_by=(own.model, runs.c.target), order_by=(runs.c.p50_ms.is_(None), runs.c.number.desc())
    )
    ranked = (
        select(runs.c.number, place.label("place"))
        .select_from(dataset_runs.join(runs).join(jobs).join(metrics))
        .where(own.key == key, related, metrics.c.name == name, metrics.c.labelled == labelled, ~runs.c.suspect)
        .where(jobs.c.project == job.project)
        .subquery()
    )
    newest = select(ranked.c.number).where(ranked.c.place == 1).order_by(ranked.c.number.desc()).limit(most)
    of_job = (jobs.c.name, own.model, jobs.c.commit)
    query = (
        select(
            runs.c.id, *of_job, runs.c.target, series.c.hardware, runs.c.outcome, runs.c.p50_ms, own.timed_batch_size
        )
        .select_from(dataset_runs.join(runs).join(jobs).outerjoin(points).outerjoin(series))
        .order_by(runs.c.number.desc())
    )
    with database.read() as connection:
        chosen = runs.c.number.in_(connection.scalars(newest).all())
        # The whole spec, since Postgres cannot look into one that has a NUL anywhere.
        rows = connection.execute(query.add_columns(jobs.c.spec).where(chosen)).all()
        measured = of_runs(connection, [row.id for row in rows])
    return [Variant._make((*row[:-1], row.spec["model"]["filename"], by_name(measured[row.id])[name])) for row in rows]


def model_of(side: JobSpec | Base | ModelFiles | None) -> str | None:
    """Identify a model by all of its files, alike in every role that a job can give it."""
    return content([*filter(None, (side.model, side.config)), *side.external_data]) if side and side.model else None


def _original(spec: JobSpec) -> str | None:
    return model_of(spec.originals[-1]) if spec.originals else None
