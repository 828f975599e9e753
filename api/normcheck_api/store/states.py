"""The state of a model on a target: the one meaning that the matrix, history and "since" share.

It is that of the newest commit of one branch that has a run which judged something. `commits.py` has the order of
commits, which baselines follow too. Within a commit, a failure stands until a job that tries the same passes, so one
with other inputs or fewer checks cannot hide it.

A search through all runs would be too slow for the matrix. So `states` notes the runs that decide each state, on its
branch and for each label there. It holds nothing of its own, and `fill` can always make it again.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import ColumnElement, Connection, Executable, Select, and_, bindparam, exists, func, select

from normcheck.schema.results import FAILURES, Outcome
from normcheck_api.store import commits
from normcheck_api.store.commits import Place
from normcheck_api.store.database import Database, plan_anew, upsert
from normcheck_api.store.schema import has_label, job_labels, jobs, metrics, runs, states

Label: TypeAlias = tuple[str, str]
# A suspect pass proves nothing. A suspect failure stands, since nothing has shown the model to be right.
_JUDGES = (runs.c.outcome.in_(sorted(FAILURES)) | and_(runs.c.outcome == "pass", ~runs.c.suspect)).label("judges")
_STALE = timedelta(days=7)
_LONGEST_FAILURE, _IDS_AT_ONCE = 5000, 1000


class Subject(NamedTuple):
    """What has a state."""

    project: str
    name: str
    branch: str
    target: str


class Ended(NamedTuple):
    """A run that finished and was not cancelled. A later one sorts higher."""

    commit_order: int
    committed_at: float
    number: int
    id: str
    name: str
    target: str
    commit: str | None
    model_sha256: str
    tried: str
    outcome: Outcome
    judges: bool
    suspect: bool
    nonfinite: bool
    p50_ms: float | None
    l2_rel: float | None
    finished_at: datetime
    has_metrics: bool

    @property
    def place(self) -> Place:
        return Place(self.commit_order, self.committed_at)

    @property
    def fails(self) -> bool:
        return self.outcome in FAILURES

    def answers(self, failure: "Ended") -> bool:
        """Tell whether it did all that a failed run was asked for. If that checked nothing, measuring is all."""
        return self.outcome == "measured" and not self.suspect and self.tried == failure.tried

    def is_behind(self, other: "Ended") -> bool:
        """Tell whether the model has moved on since. With no commits, each job has its own place, so time tells."""
        if self.commit and other.commit:
            return self.place < other.place
        return self.finished_at + _STALE < other.finished_at


class ModelState(NamedTuple):
    # None if no run has judged anything.
    judged: Ended | None
    # A run of the newest commit. It is one that did not judge, if that is the last word on something that was tried.
    newest: Ended

    @classmethod
    def of(cls, judged: Ended | None, newest: Ended) -> "ModelState":
        return cls(None if judged and judged < newest and newest.answers(judged) else judged, newest)

    @property
    def shown(self) -> Ended:
        return self.judged or self.newest

    @property
    def later(self) -> Ended | None:
        """The run that has left something open since."""
        return self.newest if self.judged and not self.newest.judges else None


class Streak(NamedTuple):
    """The commits that all failed, or all passed."""

    first: Ended
    # The state of the commit before them.
    before: Ended | None
    # Whether it may have begun earlier than was searched.
    is_cut: bool = False


_COLUMNS = {**jobs.c, **runs.c, "judges": _JUDGES}
_COLUMNS["has_metrics"] = exists().where(metrics.c.run_id == runs.c.id).label("has_metrics")
_FIELDS = [_COLUMNS[name] for name in Ended._fields]
_ENDED: Select[Any] = select(*_FIELDS).join_from(runs, jobs).where(runs.c.state == "finished")
_SUBJECTS: Select[Any] = select(jobs.c.project, jobs.c.name, commits.BRANCH, runs.c.target).join_from(runs, jobs)
_WITH_LABELS = _ENDED.add_columns(commits.BRANCH, job_labels.c.key, job_labels.c.value).outerjoin(job_labels)
_ONE_RUN = _SUBJECTS.add_columns(jobs.c.commit_order).where(runs.c.id == bindparam("run"))


def _deciding(ended: Iterable[Ended]) -> tuple[Ended | None, Ended]:
    """Give the two runs that make a state, out of some runs of one subject."""
    ordered = sorted(ended)
    judged = max(_last_words([run for run in ordered if run.judges]), key=attrgetter("fails", "number"), default=None)
    newest = max(_last_words(ordered), key=lambda run: (not run.judges, run.outcome != "measured", run.number))
    return judged, newest


def _last_words(ordered: Sequence[Ended]) -> Iterable[Ended]:
    """Give the last run of each thing that the newest commit tried.

    Models can change within a commit. They too count in the order of first sight, so a rerun undoes no later one.
    """
    own = [run for run in ordered if run.place == ordered[-1].place]
    first_seen = {(run.tried, run.model_sha256): run.number for run in reversed(own)}
    own.sort(key=lambda run: first_seen[run.tried, run.model_sha256])
    return {run.tried: run for run in own}.values()


def read(
    database: Database,
    project: str,
    branch: str,
    labels: Sequence[Label] = (),
    *,
    name: str | None = None,
    commit: str | None = None,
    until: Place | None = None,
) -> dict[tuple[str, str], ModelState]:
    """Give the states on a branch by model and target: of now, of one `commit`, or as they were `until` one."""
    with database.read() as connection:
        if len(labels) > 1 or commit or until:  # every set of labels would be too many to note
            wanted = [jobs.c.project == project, commits.stands_for(branch), *(has_label(*label) for label in labels)]
            wanted += [jobs.c.name == name] if name else []
            wanted += [commits.is_commit(commit)] if commit else []
            found = _search(connection, wanted + ([commits.is_up_to(*until)] if until else []))
        else:
            noted = [states.c.scope == _key(project, branch, next(iter(labels), None))]
            found = _look_up(connection, noted + ([states.c.model == _key(name)] if name else []))
    return {(state.newest.name, state.newest.target): state for state in found}


def _search(connection: Connection, wanted: Sequence[ColumnElement[bool]]) -> list[ModelState]:
    order = [column.desc() for column in commits.PLACE]
    age = func.dense_rank().over(partition_by=(jobs.c.name, runs.c.target, _JUDGES), order_by=order).label("age")
    ranked = _ENDED.add_columns(age).where(*wanted).subquery()
    cells = defaultdict(list)
    for run in map(Ended._make, connection.execute(select(*ranked.c[Ended._fields]).where(ranked.c.age == 1))):
        cells[run.name, run.target].append(run)
    return [ModelState.of(*_deciding(its_runs)) for its_runs in cells.values()]


def _look_up(connection: Connection, noted: Sequence[ColumnElement[bool]]) -> list[ModelState]:
    is_noted = runs.c.number.in_([states.c.judged_run, states.c.newest_run])
    query = _ENDED.add_columns(states.c.judged_run, states.c.newest_run).join(states, is_noted).where(*noted)
    rows = connection.execute(query).all()
    ended = {run.number: run for run in (Ended._make(row[:-2]) for row in rows)}
    return [ModelState.of(ended.get(judged), ended[newest]) for judged, newest in {row[-2:] for row in rows}]


def recent(database: Database, subject: Subject, until: Place, most: int) -> list[Ended]:
    """List a subject's runs from one commit back, the newest first."""
    values = subject._asdict() | {"order": until.commit_order, "made": until.committed_at, "most": most}
    with database.read() as connection:
        plan_anew(connection)
        return list(map(Ended._make, connection.execute(_newest_first(subject.branch == commits.NO_BRANCH), values)))


def since(
    database: Database, subject: Subject, until: Place, most: int = 50, ended: Sequence[Ended] = ()
) -> Streak | None:
    """Find since when a commit's state had lasted. A pass is followed for `most` runs, and a failure to its start.

    `ended` are the `recent` runs, if the caller has read them already.
    """
    ended = ended or recent(database, subject, until, most)
    is_cut, first = len(ended) == most, None
    by_commit = [list(its_runs) for _, its_runs in groupby(ended, attrgetter("place"))]
    # Only a part of the oldest may have been read.
    for its_runs in by_commit[: -1 if is_cut else None]:
        earlier = _deciding(its_runs)[0]
        if first and earlier and earlier.fails != first.fails:
            return Streak(first, earlier)
        if first and not earlier and (answers := [run for run in its_runs if run.answers(first)]):
            return Streak(first, answers[0])
        first = earlier or first
    if is_cut and most < _LONGEST_FAILURE and (first is None or first.fails):
        return since(database, subject, until, _LONGEST_FAILURE)
    return first and Streak(first, None, is_cut)


def record(connection: Connection, run_id: str) -> None:
    """Take account of a run that has finished. Runs of commits before its own cannot matter anew."""
    *subject, commit_order = connection.execute(_ONE_RUN, {"run": run_id}).one()
    _renew(connection, Subject(*subject), commit_order)


def reconsider(connection: Connection, run_ids: Sequence[str]) -> None:
    """Take account of runs that have turned out to be suspect."""
    passes = _SUBJECTS.where(runs.c.outcome == "pass")
    parts = (run_ids[start : start + _IDS_AT_ONCE] for start in range(0, len(run_ids), _IDS_AT_ONCE))
    subjects = {Subject._make(row) for ids in parts for row in connection.execute(passes.where(runs.c.id.in_(ids)))}
    # In one order, so that two transactions cannot deadlock.
    for subject in sorted(subjects):
        _renew(connection, subject, None)


def fill(connection: Connection) -> None:
    """Note all states if none is noted, as after the migration that made the table."""
    if connection.scalar(select(states.c.scope).limit(1)):
        return
    for project, name in connection.execute(select(jobs.c.project, jobs.c.name).distinct()).all():
        rows = connection.execute(_WITH_LABELS.where(jobs.c.project == project, jobs.c.name == name))
        _note(connection, project, rows, is_whole=True)


def _renew(connection: Connection, subject: Subject, from_order: int | None) -> None:
    # Of two runs that end at once, the second to get this row's lock sees the first one's result.
    connection.execute(_lock(connection), _row(*subject, None))
    values = subject._asdict() | {"order": from_order or 0}
    rows = connection.execute(_from_commit_on(subject.branch == commits.NO_BRANCH), values)
    _note(connection, subject.project, rows, is_whole=from_order is None)


def _note(connection: Connection, project: str, rows: Iterable[Sequence[Any]], *, is_whole: bool) -> None:
    """Store the states of these runs. Unless they are all that there are, one that none of them judged stays."""
    scopes: dict[tuple[str, str, str, Label | None], set[Ended]] = defaultdict(set)
    for *fields, branch, key, value in rows:
        run = Ended._make(fields)
        for label in {None, key and (key, value)}:
            scopes[run.name, branch, run.target, label].add(run)
    noted = []
    for scope, its_runs in scopes.items():
        judged, newest = _deciding(its_runs)
        noted.append(_row(project, *scope) | {"judged_run": judged and judged.number, "newest_run": newest.number})
    if noted:
        add = upsert(connection, states)
        judged_run = add.excluded.judged_run
        changes = {"judged_run": judged_run if is_whole else func.coalesce(judged_run, states.c.judged_run)}
        changes["newest_run"] = add.excluded.newest_run
        connection.execute(add.on_conflict_do_update(index_elements=states.primary_key, set_=changes), noted)


def _lock(connection: Connection) -> Executable:
    add = upsert(connection, states)
    return add.on_conflict_do_update(index_elements=states.primary_key, set_={"newest_run": states.c.newest_run})


@cache
def _newest_first(has_no_branch: bool) -> Executable:
    """Build the query of `recent`. It and the next are cached, since building one takes as long as running it."""
    until = commits.is_up_to(bindparam("order"), bindparam("made"))
    query = _ENDED.where(*_is_subject(has_no_branch), until)
    return query.order_by(*commits.NEWEST_FIRST).limit(bindparam("most"))


@cache
def _from_commit_on(has_no_branch: bool) -> Executable:
    return _WITH_LABELS.where(*_is_subject(has_no_branch), jobs.c.commit_order >= bindparam("order"))


def _is_subject(has_no_branch: bool) -> list[ColumnElement[bool]]:
    branch = commits.stands_for(commits.NO_BRANCH) if has_no_branch else commits.is_on_branch(bindparam("branch"))
    return [branch, *(column == bindparam(column.name) for column in (jobs.c.project, jobs.c.name, runs.c.target))]


def _row(project: str, name: str, branch: str, target: str, label: Label | None) -> dict[str, Any]:
    return {"scope": _key(project, branch, label), "model": _key(name), "target": _key(target)}


def _key(*parts: object) -> str:
    """Hash a part of a row's identity, since names and labels can be longer than an entry of a Postgres index."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
