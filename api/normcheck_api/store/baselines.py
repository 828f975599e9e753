"""From a branch, a commit or a job to the model that a new job is compared with."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, and_, func, select

from normcheck.errors import InputError
from normcheck.schema.options import DEFAULT_PROJECT
from normcheck.schema.spec import Base, Feeding, File, JobSpec
from normcheck_api.store import commits, states
from normcheck_api.store.database import Database
from normcheck_api.store.jobs import Filing
from normcheck_api.store.schema import jobs


def resolve(
    database: Database, spec: JobSpec, is_stored: Callable[[str], bool], filing: Filing | None = None
) -> JobSpec:
    """Fill in `base`. With no such job it is left empty, and each run then ends inconclusive and says why."""
    if spec.baseline is None:
        return spec
    asked, filing = spec.base or Base(), filing or Filing.of(spec)
    # A base that names its job is an earlier answer from here, in a job that is run again.
    if asked.model and not asked.job:
        raise InputError("--baseline and --base-model both name the base. Keep one.")
    # A job that only measures may follow another such job. One that checks needs a base that was checked.
    good = jobs.c.verdict.in_(["pass"] if spec.checks else ["pass", "measured"])
    newest = select(jobs).where(good, commits.IS_TRUSTED).order_by(*commits.NEWEST_FIRST).limit(1)
    homes = [jobs.c.project == filing.project]
    if filing.project == DEFAULT_PROJECT and filing.checkout.repository and not spec.project:
        homes[0] &= ~_is_of_a_team_that_left(spec.model_name, filing.checkout.repository)
    if filing.former_sender:
        homes.append(and_(jobs.c.project == DEFAULT_PROJECT, jobs.c.token_id == filing.former_sender))
    with database.snapshot() as snapshot, snapshot.read() as connection:
        readings = (one for home in homes for one in _readings(connection, home, spec.baseline, spec.model_name))
        found = ((one, job) for one in readings if (job := connection.execute(newest.where(one)).first()))
        reading, job = next(found, (None, None))
        choices = [job] if job else []
        if job and reading is not None and spec.checks and (place := _last_good(snapshot, job, spec.targets)):
            choices[:0] = connection.execute(newest.where(reading, commits.is_up_to(*place))).all()
    bases = (_for_job(choice, spec, asked.target) for choice in choices)
    base = next((base for base in bases if all(is_stored(file.sha256) for file in _files(base))), None)
    return spec.model_copy(update={"base": base})


def _last_good(database: Database, job: Row[Any], targets: Sequence[str]) -> commits.Place | None:
    """If a job passed but its commit's state is a failure on one of these targets, give the last good commit."""
    if job.dirty or not job.branch:
        return None
    own = commits.Place(job.commit_order, job.committed_at)
    subjects = (states.Subject(job.project, job.name, job.branch, target) for target in targets)
    streaks = filter(None, (states.since(database, subject, own) for subject in subjects))
    return min((streak.before.place for streak in streaks if streak.first.fails and streak.before), default=None)


def _for_job(job: Row[Any], spec: JobSpec, target: str | None) -> Base:
    """Make a stored job the base of a new one, with those of its attachments that have changed since."""
    own = {file.filename: file for file in spec.attachments}
    changed = [file for file in _attachments(job) if own.get(file.filename, file) != file]
    return _as_base(job, target, with_feeding=bool(spec.dataset)).model_copy(update={"attachments": changed})


def _is_of_a_team_that_left(name: str, repository: str) -> ColumnElement[bool]:
    """Give the condition that a job's token has since sent its model from other repositories, and never from this one.

    Two teams may have shared a name in the default project. The one that stays is not held to what the other left.
    """
    later = jobs.alias("later")
    sent = select(later.c.token_id).where(later.c.name == name, later.c.token_id.is_not(None))
    is_from_here = func.lower(later.c.repository) == func.lower(repository)
    left = sent.where(~is_from_here).except_(sent.where(is_from_here))
    return and_(jobs.c.token_id.is_not(None), jobs.c.token_id.in_(left))


def _as_base(job: Row[Any], target: str | None, *, with_feeding: bool) -> Base:
    """Make a stored job's model the base of a comparison. On a data set, it is fed as it was in its own job."""
    fed = with_feeding and job.spec.get("dataset")
    feeding = Feeding(**{key: job.spec[key] for key in Feeding.model_fields}) if fed else None
    model = {key: job.spec[key] for key in ("model", "config", "external_data")}
    return Base(**model, target=target, job=job.id, feeding=feeding)


def _attachments(job: Row[Any]) -> list[File]:
    return [File.model_validate(file) for file in job.spec.get("attachments", [])]


def _files(base: Base) -> list[File]:
    return base.files() + (base.feeding.files() if base.feeding else [])


def files_to_keep(job: Row[Any]) -> list[File]:
    """List a baseline's files, and the data set on which it passed, since the next job is likely to be held to that."""
    dataset = [File.model_validate(job.spec["dataset"])] if job.spec.get("dataset") else []
    return _files(_as_base(job, None, with_feeding=True)) + _attachments(job) + dataset


def current() -> Select[Any]:
    """Select the id and branch of the jobs that a branch can lead to. Retention keeps their files."""
    alike = (jobs.c.project, jobs.c.name, jobs.c.branch, jobs.c.verdict)
    rank = func.row_number().over(partition_by=alike, order_by=commits.NEWEST_FIRST).label("rank")
    good = select(jobs.c.number, rank).where(jobs.c.verdict.in_(["pass", "measured"]), ~jobs.c.dirty)
    ranked = good.where(commits.IS_TRUSTED).subquery()
    return select(jobs.c.id, jobs.c.branch).where(jobs.c.number.in_(select(ranked.c.number).where(ranked.c.rank == 1)))


def _readings(
    connection: Connection, home: ColumnElement[bool], baseline: str, name: str
) -> Iterator[ColumnElement[bool]]:
    """Give a condition for each thing that a baseline's text may mean, the most exact first."""
    yield home & (jobs.c.id == baseline)
    same_model = home & (jobs.c.name == name)
    for branch in dict.fromkeys([baseline, re.sub("^(refs/heads/|(refs/remotes/)?origin/)", "", baseline)]):
        yield same_model & commits.is_on_branch(branch)
    # An experiment can carry the commit that it branched off at. So a commit means its jobs on one branch: the default
    # branch if it ran there, or else the first on which it did.
    of_commit = same_model & commits.is_commit(baseline)
    seen = select(jobs.c.branch, jobs.c.project).where(of_commit, ~jobs.c.dirty).order_by(jobs.c.commit_order)
    if found := connection.execute(seen).all():
        default = commits.default_branch(connection, found[0].project)
        on_default = any(one.branch == default for one in found)
        yield of_commit & commits.is_on_branch(default if on_default else found[0].branch)
