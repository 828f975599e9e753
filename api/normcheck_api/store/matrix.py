"""The latest run of each model on each target.

A search through the runs would read all of them whenever a cell is empty. So each run that ends is noted once for every
filter that can find it in its project: no filter, its branch, each of its labels, and its branch with each label.
Under a branch, the latest run is that of the newest commit, so a rerun of an older one changes no cell.
"""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Boolean,
    ColumnElement,
    Connection,
    Executable,
    Select,
    bindparam,
    case,
    func,
    literal_column,
    select,
    true,
    tuple_,
)

from normcheck.schema.options import DEFAULT_PROJECT
from normcheck.schema.results import Outcome, State
from normcheck_api.store import commits
from normcheck_api.store.database import Database, upsert
from normcheck_api.store.schema import OPEN, has_label, job_labels, jobs, latest_runs, metrics, runs

Label = tuple[str, str]
_MOST_OPEN = 2000


class FirstMetric(NamedTuple):
    name: str
    value: float
    bounded: bool


class Cell(NamedTuple):
    name: str
    target: str
    run_id: str
    state: State
    outcome: Outcome | None
    p50_ms: float | None
    l2_rel: float | None
    suspect: bool
    metric: FirstMetric | None


class Cells(NamedTuple):
    finished: list[Cell]
    # Running ones first.
    open: list[Cell]


_RUNS = select(runs.c.job_id, runs.c.target, runs.c.id, *(runs.c[field] for field in Cell._fields[3:-1]))


def record(connection: Connection, which: ColumnElement[bool]) -> None:
    """Note runs that have ended. A cancelled one says nothing about its model, and hides no earlier outcome."""
    of_job = (jobs.c.project, jobs.c.name, jobs.c.branch, jobs.c.dirty, *commits.PLACE)
    query = (
        select(runs.c.number, runs.c.target, *of_job, job_labels.c.key, job_labels.c.value)
        .select_from(runs.join(jobs).outerjoin(job_labels))
        .where(which, runs.c.state == "finished")
    )
    newest: dict[tuple[str, str, bool], tuple[float, ...]] = {}
    for run in connection.execute(query):
        branches, labels = {None, None if run.dirty else run.branch}, {None, run.key and (run.key, run.value)}
        for branch, label in product(branches, labels):
            key = (_scope(run.project, branch, label), _key(run.name, run.target), branch is not None)
            rank = (run.number,) if branch is None else (run.commit_order, run.committed_at, run.number)
            newest[key] = max(rank, newest.get(key, rank))
    # In one order, so that two runs that end at once cannot deadlock.
    rows = [
        {"scope": scope, "cell": cell, "run_number": rank[-1], "of_branch": of_branch}
        for (scope, cell, of_branch), rank in sorted(newest.items())
    ]
    if rows:
        connection.execute(_note_if_newer(connection), rows)


def _note_if_newer(connection: Connection) -> Executable:
    add = upsert(connection, latest_runs)
    return add.on_conflict_do_update(
        index_elements=["scope", "cell"], set_={"run_number": add.excluded.run_number}, where=_is_newer()
    )


@cache
def _is_newer() -> ColumnElement[bool]:
    """Give the condition that a run replaces the one that is noted."""
    # As text, since SQLAlchemy does not correlate a subquery with the rows of an upsert.
    old, new = (literal_column(f"{table}.run_number", BigInteger) for table in (latest_runs.name, "excluded"))
    old_rank, new_rank = (
        select(*commits.PLACE, runs.c.number).join_from(runs, jobs).where(runs.c.number == number).subquery()
        for number in (old, new)
    )
    by_commit = select(tuple_(*old_rank.c) < tuple_(*new_rank.c)).select_from(old_rank.join(new_rank, true()))
    return case((bindparam("of_branch", type_=Boolean), by_commit.scalar_subquery()), else_=old < new)


def cells(database: Database, branch: str | None, labels: Sequence[Label], project: str = DEFAULT_PROJECT) -> Cells:
    wanted = [jobs.c.project == project, *([commits.is_on_branch(branch)] if branch else [])]
    wanted += [has_label(*label) for label in labels]
    if len(labels) > 1:  # every set of labels would be too many to note
        order = commits.NEWEST_FIRST if branch else runs.c.number.desc()
        rank = func.row_number().over(partition_by=(jobs.c.name, runs.c.target), order_by=order).label("rank")
        search = select(runs.c.number, rank).join(jobs).where(runs.c.state == "finished", *wanted).subquery()
        newest = select(search.c.number).where(search.c.rank == 1)
    else:
        scope = _scope(project, branch, next(iter(labels), None))
        newest = select(latest_runs.c.run_number).where(latest_runs.c.scope == scope)
    its_job = select(jobs.c.id).where(jobs.c.id == runs.c.job_id, *wanted).scalar_subquery()
    still_open = _RUNS.where(runs.c.state.in_(OPEN), its_job.is_not(None)).order_by(runs.c.state.desc())
    with database.read() as connection:
        finished = _named(connection, _RUNS.where(runs.c.number.in_(newest)))
        coming = _named(connection, still_open.limit(_MOST_OPEN))
    return Cells(finished, sorted(coming, key=lambda cell: cell.state != "running"))


def _named(connection: Connection, chosen: Select[Any]) -> list[Cell]:
    """Make the cells, with what their jobs say.

    Each job is looked up once, and not in a join, for which Postgres may choose to read them all.
    """
    found = chosen.subquery()
    name = select(jobs.c.name).where(jobs.c.id == found.c.job_id).scalar_subquery()
    is_first = func.row_number().over(partition_by=found.c.job_id) == 1
    query = select(case((is_first, name)), found, metrics.c.name, metrics.c.value, metrics.c.bounded)
    its_first = (metrics.c.run_id == found.c.id) & (metrics.c.position == 0)
    rows = connection.execute(query.outerjoin_from(found, metrics, its_first)).all()
    names = {row[1]: row[0] for row in rows if row[0] is not None}
    return [
        Cell._make((names[row[1]], *row[2:-3], None if row[-1] is None else FirstMetric(*row[-3:]))) for row in rows
    ]


def _scope(project: str, branch: str | None, label: Label | None) -> str:
    """The default project is left out of the key, as it is in the rows that were stored before there were projects."""
    return _key(branch, label) if project == DEFAULT_PROJECT else _key(branch, label, project)


def _key(*parts: object) -> str:
    """Hash a row's identity, since names and labels together can be longer than an entry of a Postgres index."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
