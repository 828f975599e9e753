"""From a branch, a commit or a job to the model that a new job is compared with."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, func, select

from normcheck.errors import InputError
from normcheck.schema.spec import Base, Feeding, File, JobSpec
from normcheck_api.store.database import Database
from normcheck_api.store.schema import jobs

_SHORTEST_COMMIT = 7


def resolve(database: Database, spec: JobSpec, is_stored: Callable[[str], bool]) -> JobSpec:
    """Fill in `base`. With no such job it is left empty, and each run then ends inconclusive and says why."""
    if spec.baseline is None:
        return spec
    asked = spec.base or Base()
    # A base that names its job is an earlier answer from here, in a job that is run again.
    if asked.model and not asked.job:
        raise InputError("--baseline and --base-model both name the base. Keep one.")
    # A job that only measures may follow another such job. One that checks needs a base that was checked.
    good = jobs.c.verdict.in_(["pass"] if spec.checks else ["pass", "measured"])
    newest = select(jobs.c.id, jobs.c.spec).where(good).order_by(jobs.c.number.desc()).limit(1)
    with database.read() as connection:
        answers = (connection.execute(newest.where(one)).first() for one in _readings(spec.baseline, spec.model_name))
        job = next(filter(None, answers), None)
    base = _as_base(job, asked.target, with_feeding=bool(spec.dataset)) if job else None
    return spec.model_copy(update={"base": base if base and all(is_stored(f.sha256) for f in _files(base)) else None})


def _as_base(job: Row[Any, Any], target: str | None, *, with_feeding: bool) -> Base:
    """Make a stored job's model the base of a comparison. On a data set, it is fed as it was in its own job."""
    fed = with_feeding and job.spec.get("dataset")
    feeding = Feeding(**{key: job.spec[key] for key in Feeding.model_fields}) if fed else None
    model = {key: job.spec[key] for key in ("model", "config", "external_data")}
    return Base(**model, target=target, job=job.id, feeding=feeding)


def _files(base: Base) -> list[File]:
    return base.files() + (base.feeding.files() if base.feeding else [])


def files_to_keep(job: Row[Any, Any]) -> list[File]:
    """List a baseline's files, and the data set on which it passed, since the next job is likely to be held to that."""
    dataset = [File.model_validate(job.spec["dataset"])] if job.spec.get("dataset") else []
    return _files(_as_base(job, None, with_feeding=True)) + dataset


def current() -> Select[Any]:
    """Select the id and branch of the jobs that a branch can lead to. Retention keeps their files."""
    good = select(func.max(jobs.c.number)).where(jobs.c.verdict.in_(["pass", "measured"]))
    newest = good.group_by(jobs.c.name, jobs.c.branch, jobs.c.verdict).correlate(None)
    return select(jobs.c.id, jobs.c.branch).where(jobs.c.number.in_(newest))


def _readings(baseline: str, name: str) -> Iterator[ColumnElement[bool]]:
    """Give a condition for each thing that a baseline's text may mean, the most exact first."""
    yield jobs.c.id == baseline
    same_model = jobs.c.name == name
    for branch in dict.fromkeys([baseline, re.sub("^(refs/heads/|(refs/remotes/)?origin/)", "", baseline)]):
        yield same_model & (jobs.c.branch == branch)
    yield same_model & (jobs.c.commit == baseline)
    if re.fullmatch(f"[0-9a-f]{{{_SHORTEST_COMMIT},64}}", commit := baseline.lower()):
        # Either side may be abbreviated.
        shorter = [commit[:length] for length in range(_SHORTEST_COMMIT, len(commit))]
        yield same_model & (jobs.c.commit.startswith(commit) | jobs.c.commit.in_(shorter))
