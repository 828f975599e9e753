"""Storing jobs, within each token's quota, and reading them back."""

import hashlib
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Connection, Executable, RowMapping, bindparam, exists, false, func, insert, select
from sqlalchemy.exc import IntegrityError

from normcheck.reports.csv import METRIC_COLUMNS, RUN_COLUMNS, metric_cells
from normcheck.schema.fleet import WorkerOffer, needs
from normcheck.schema.options import DEFAULT_PROJECT
from normcheck.schema.results import Attempt, Job, Outcome, Run, State, Verdict
from normcheck.schema.service import Checkout, JobPage, JobSummary, RunSummary
from normcheck.schema.spec import JobSpec
from normcheck.schema.targets import Target
from normcheck_api.store import commits, grants, metrics, places, projects, queue
from normcheck_api.store.database import Database, clock, plan_anew, wait_for_lock
from normcheck_api.store.schema import (
    attempts,
    dataset_runs,
    expectations,
    has_label,
    job_labels,
    jobs,
    runs,
    tokens,
    workers,
)

_INSERT_RUNS = insert(runs)
_TOKEN_NAME = select(tokens.c.name).where(tokens.c.id == jobs.c.token_id).scalar_subquery().label("token_name")
_HEADER = [*(jobs.c[name] for name in JobSummary.model_fields if name in jobs.c), _TOKEN_NAME]
_RUN_FIELDS = [name for name in RunSummary.model_fields if name != "metrics"]
_LABELS_OF = select(job_labels).where(job_labels.c.job_id.in_(bindparam("jobs")))
_RUNS_OF = (
    select(runs.c.job_id, *(runs.c[name] for name in _RUN_FIELDS))
    .where(runs.c.job_id.in_(bindparam("jobs")))
    .order_by(runs.c.number)
)
_MAKER = (
    select(workers.c.name)
    .join_from(expectations, workers, workers.c.id == expectations.c.worker_id)
    .where(expectations.c.job_id == bindparam("job"), expectations.c.state == "running")
)
_BATCH = 2000
_TRIED = (
    *("checks", "outputs", "inputs", "shapes", "sweep", "ranges", "seed", "reference"),
    *("dataset", "limit", "metrics", "generate", "prompt", "prompts"),
)
_HELD_TO = ("expected", "reference_model", "base", "baseline")
_sibling = runs.alias("sibling")
_IS_FIRST_WITH_ITS_OUTCOME = ~exists().where(
    _sibling.c.job_id == runs.c.job_id, _sibling.c.outcome == runs.c.outcome, _sibling.c.number < runs.c.number
)
# Counting is slow for a long queue. So a count that left this much room is trusted for this long.
_ROOM, _TRUSTED_SECONDS = 2000, 0.5


class KeyReusedError(Exception):
    """The idempotency key belongs to a different request."""


@dataclass(frozen=True)
class Filing:
    """Where the service has put a job."""

    project: str
    checkout: Checkout = field(default_factory=Checkout)
    # This token's jobs of the model in the default project are its baselines, until the project has its own.
    former_sender: str | None = None
    # The job that this one repeats.
    rerun_of: str | None = None

    @classmethod
    def of(cls, spec: JobSpec) -> "Filing":
        return cls(spec.project or DEFAULT_PROJECT)


class JobFilter(BaseModel):
    projects: list[str] | None = None
    state: State | None = None
    verdict: Verdict | None = None
    name: str | None = None
    branch: str | None = None
    commit: str | None = None
    target: str | None = None
    outcome: Outcome | None = None
    labels: list[tuple[str, str]] = []
    # A job must have one of each list that is given.
    names: list[str] | None = None
    branches: list[str] | None = None
    commits: list[str] | None = None


class QueueFullError(Exception):
    """The token has as many jobs queued as it may."""


class Quota:
    """The limit on how many jobs one token may have waiting."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._roomy_until: dict[str | None, float] = {}

    def admit(self, token_id: str | None, connection: Connection) -> None:
        """Refuse a job if its token has too many waiting. Call it in the transaction that stores the job."""
        moment = time.monotonic()
        if moment < self._roomy_until.get(token_id, 0):
            return
        # One at a time until the commit, or all would see the same last free place.
        wait_for_lock(connection, f"quota {token_id}")
        waiting = select(func.count()).where(jobs.c.state == "queued", jobs.c.token_id == token_id)
        room = self._most - connection.execute(waiting).scalar_one()
        if room <= 0:
            raise QueueFullError(
                f"this token has {self._most:,} jobs queued, the service's limit (NORMCHECK_MAX_QUEUED_JOBS). "
                "Wait for some to start, or cancel them."
            )
        if room > _ROOM:
            self._roomy_until[token_id] = moment + _TRUSTED_SECONDS


def create(
    database: Database,
    spec: JobSpec,
    reference: Target | None,
    offers: Sequence[WorkerOffer],
    queue_timeout: float,
    idempotency_key: str | None,
    token_id: str | None = None,
    admit: Callable[[Connection], None] = lambda connection: None,
    of_files: frozenset[str] = frozenset(),
    of_expectation: frozenset[str] | None = None,
    filing: Filing | None = None,
) -> Job:
    """Store a job and queue its runs, and its expectation if there are needs `of_expectation`.

    `admit` may refuse the job, inside the transaction that would store it.
    """
    filing = filing or Filing.of(spec)
    job = {
        "id": uuid.uuid4().hex,
        "state": "queued",
        "project": filing.project,
        "repository": filing.checkout.repository,
        "dirty": filing.checkout.dirty,
        "name": spec.model_name,
        "branch": spec.branch,
        "commit": spec.commit,
        "model_sha256": spec.model.sha256,
        "reference": str(reference) if reference else None,
        "spec": (document := spec.model_dump(mode="json")),
        "tried": _tried(document),
        "queue_timeout": queue_timeout,
        "idempotency_key": idempotency_key,
        "token_id": token_id,
    }
    labels = [{"job_id": job["id"], "key": key, "value": value} for key, value in spec.labels.items()]
    fixed = {"job_id": job["id"], "state": "queued", "attempt": 0, "priority": spec.priority, "project": job["project"]}
    try:
        with database.write() as connection:
            admit(connection)
            place = _place(connection, spec, filing)
            moment = connection.execute(_insert_job(connection.dialect.name), job | place._asdict()).scalar_one()
            if place.commit_order < 0:
                commits.put_last(connection, str(job["id"]))
            _file(connection, spec, filing, token_id)
            if labels:
                connection.execute(insert(job_labels), labels)
            rows = []
            for target in spec.targets:
                wanted = needs(spec, Target.parse(target), reference, offers, of_files)
                waiting = queue.waiting(wanted, moment, queue_timeout, offers)
                rows.append(
                    {"id": uuid.uuid4().hex, "target": target, "needs": queue.encode(wanted), **fixed, **waiting}
                )
            connection.execute(_INSERT_RUNS, rows)
            if of_expectation:
                queued = {"job_id": job["id"], "state": "queued", "attempt": 0, "queued_at": moment}
                connection.execute(insert(expectations), queued | {"needs": queue.encode(of_expectation)})
    except IntegrityError:
        if earlier := idempotency_key and find_by_key(database, idempotency_key, spec):
            return earlier
        raise
    # Reading it back would cost as much as storing it.
    return Job.model_validate({**job, "spec": spec, "labels": spec.labels, "created_at": moment, "runs": rows})


def _tried(spec: dict[str, Any]) -> str:
    """Give a digest of what a job tries, and of the kinds of answer that it is held to.

    Other limits, or a newer file of expected outputs, only correct a job. Empty options are left out, so that a new
    one does not change the stored digests.
    """
    tried = {key: spec[key] for key in _TRIED if spec.get(key)} | {key: True for key in _HELD_TO if spec.get(key)}
    tried |= {"declared": True} if any(spec.get("declared", {}).values()) else {}
    return hashlib.sha256(json.dumps(tried, sort_keys=True).encode()).hexdigest()[:16]


def _place(connection: Connection, spec: JobSpec, filing: Filing) -> commits.Place:
    if filing.rerun_of:
        return commits.place_of_job(connection, filing.rerun_of)
    if spec.commit and not filing.checkout.dirty:
        return commits.place_of_commit(connection, filing.project, spec.branch, spec.commit, filing.checkout)
    return commits.Place()


def _file(connection: Connection, spec: JobSpec, filing: Filing, token_id: str | None) -> None:
    # Any number of repositories share the default project, so it takes no one's default branch.
    is_shared = filing.project == DEFAULT_PROJECT
    projects.record(connection, filing.project, None if is_shared else filing.checkout.default_branch)
    grants.to_project(connection, filing.project, {file.sha256 for file in spec.files()})
    if is_shared and not (spec.project or filing.checkout.repository) and (spec.branch or spec.commit):
        projects.note_unfiled(connection, spec.model_name, token_id)


def superseded_by(database: Database, job: Job) -> list[str]:
    """List the queued jobs that a pull request's new job makes needless.

    Teams that share the default project may share names too, so there only a token's own jobs count.
    """
    with database.read() as connection:
        return commits.superseded_by(connection, job.id, same_token=job.project == DEFAULT_PROJECT)


@cache
def _insert_job(dialect: str) -> Executable:
    return insert(jobs).values(created_at=clock(dialect)).returning(jobs.c.created_at)


def find_by_key(database: Database, idempotency_key: str, spec: JobSpec) -> Job | None:
    with database.read() as connection:
        query = select(jobs.c.id, jobs.c.spec).where(jobs.c.idempotency_key == idempotency_key)
        row = connection.execute(query).first()
    # What a baseline leads to is the service's answer, and may have moved on since.
    found = {"base": None} if spec.baseline else {}
    if row and JobSpec.model_validate(row.spec).model_copy(update=found) != spec.model_copy(update=found):
        raise KeyReusedError(f"this Idempotency-Key belongs to job {row.id}, which asked for something else.")
    return get(database, row.id) if row else None


def get(database: Database, job_id: str, within: Collection[str] | None = None) -> Job | None:
    """Read a job. One that is not `within` these projects is not found."""
    wanted = select(*_HEADER, jobs.c.spec).where(jobs.c.id == job_id, projects.among(jobs.c.project, within))
    with database.read() as connection:
        row = connection.execute(wanted).mappings().first()
        if row is None:
            return None
        tried: dict[str, list[Attempt]] = defaultdict(list)
        query = select(attempts).join(runs).where(runs.c.job_id == job_id).order_by(attempts.c.number)
        for attempt in connection.execute(query).mappings():
            tried[attempt["run_id"]].append(Attempt.model_validate(dict(attempt)))
        found = connection.execute(select(runs).where(runs.c.job_id == job_id).order_by(runs.c.number))
        its_runs = [
            Run.model_validate({**(run["result"] or {}), **run, "attempts": tried[run["id"]]})
            for run in found.mappings()
        ]
        if any(run.state == "queued" for run in its_runs):
            found_places = places.of_job(connection, job_id)
            for run in its_runs:
                run.queue_place = found_places.get(run.id)
        waiting = [run for run in its_runs if run.state == "queued" and not run.message]
        if waiting and (maker := connection.scalar(_MAKER, {"job": job_id})):
            for run in waiting:
                run.message = f"Waiting for {maker}, which runs the job's reference."
    return Job.model_validate({**row, "labels": row["spec"]["labels"], "runs": its_runs})


def specs(database: Database, job_ids: Collection[str]) -> dict[str, JobSpec]:
    with database.read() as connection:
        rows = connection.execute(select(jobs.c.id, jobs.c.spec).where(jobs.c.id.in_(job_ids)))
        return {job_id: JobSpec.model_validate(spec) for job_id, spec in rows}


def page(database: Database, wanted: JobFilter, before: int | None, limit: int) -> JobPage:
    """List a page of jobs, newest first. Paging by row number, not by offset, keeps its place while jobs arrive."""
    of_job, of_run = _conditions(wanted)
    query = select(jobs.c.number, *_HEADER).where(*of_job).limit(limit + 1)
    with database.read() as connection:
        plan_anew(connection)
        earlier = [] if before is None else [jobs.c.number < before]
        if wanted.outcome:
            # Jobs in the order of their first such run, which an index has. Else a rare outcome costs a look at each.
            first = select(func.min(runs.c.number)).join(jobs).where(jobs.c.number == before, *of_run)
            if earlier and (last_shown := connection.scalar(first)):
                earlier = [runs.c.number < last_shown]
            query = query.join_from(runs, jobs).where(*of_run).order_by(runs.c.number.desc())
            if not wanted.target:
                query = query.where(_IS_FIRST_WITH_ITS_OUTCOME)
        else:
            query = query.order_by(jobs.c.number.desc())
            if of_run:
                query = query.where(exists().where(runs.c.job_id == jobs.c.id, *of_run))
        rows = connection.execute(query.where(*earlier)).mappings().all()
        summaries = _summarise(connection, rows[:limit])
    return JobPage(jobs=summaries, next_cursor=str(rows[limit - 1]["number"]) if len(rows) > limit else None)


def newer_page(database: Database, wanted: JobFilter, before: int, limit: int) -> int | None:
    """Give the cursor of the page before this one, or None if that is the first. `wanted` may ask nothing of runs."""
    newer = select(jobs.c.number).where(*_conditions(wanted)[0], jobs.c.number >= before).order_by(jobs.c.number)
    with database.read() as connection:
        number: int | None = connection.scalar(newer.offset(limit).limit(1))
    return number


def export(database: Database, wanted: JobFilter) -> Iterator[dict[str, Any]]:
    """The runs that match, oldest first. Read in batches, so that a slow reader holds no connection."""
    plain = (name for name in RUN_COLUMNS if name not in ("run_id", "dataset", *METRIC_COLUMNS))
    own = (runs.c[name] if name in runs.c else jobs.c[name] for name in plain)
    dataset = select(dataset_runs.c.name).where(dataset_runs.c.run_id == runs.c.id).scalar_subquery()
    query = select(runs.c.number, runs.c.id.label("run_id"), dataset.label("dataset"), *own).join_from(runs, jobs)
    query, last = query.where(*chain(*_conditions(wanted))).order_by(runs.c.number).limit(_BATCH), 0
    while True:
        with database.read() as connection:
            rows = connection.execute(query.where(runs.c.number > last)).mappings().all()
            measured = metrics.of_runs(connection, [row["run_id"] for row in rows])
        yield from ({**row, **metric_cells(measured[row["run_id"]])} for row in rows)
        if len(rows) < _BATCH:
            return
        last = rows[-1]["number"]


def _conditions(wanted: JobFilter) -> tuple[list[ColumnElement[bool]], list[ColumnElement[bool]]]:
    """Turn a filter into the conditions on a job, and those on one of its runs."""
    given = wanted.model_dump(exclude_none=True, exclude={"labels", "projects", "names", "branches", "commits"})
    of_job = [jobs.c[name] == value for name, value in given.items() if name in jobs.c]
    of_job += [projects.among(jobs.c.project, wanted.projects), *(has_label(*label) for label in wanted.labels)]
    of_job += [projects.among(jobs.c.name, wanted.names), projects.among(jobs.c.commit, wanted.commits)]
    if wanted.branches is not None:
        without = commits.stands_for(commits.NO_BRANCH) if commits.NO_BRANCH in wanted.branches else false()
        of_job.append(jobs.c.branch.in_(wanted.branches) | without)
    return of_job, [runs.c[name] == value for name, value in given.items() if name not in jobs.c]


def _summarise(connection: Connection, rows: Sequence[RowMapping]) -> list[JobSummary]:
    found: dict[str, dict[str, Any]] = {row["id"]: {**row, "labels": {}, "runs": []} for row in rows}
    if not found:
        return []
    for label in connection.execute(_LABELS_OF, {"jobs": list(found)}).all():
        found[label.job_id]["labels"][label.key] = label.value
    measured = metrics.of_jobs(connection, list(found))
    # A page has hundreds of runs, and SQLAlchemy's mappings cost several times what this does.
    for job_id, *values in connection.execute(_RUNS_OF, {"jobs": list(found)}).all():
        run = dict(zip(_RUN_FIELDS, values, strict=True))
        found[job_id]["runs"].append(run | {"metrics": measured[run["id"]]})
    return [JobSummary.model_validate(job) for job in found.values()]
