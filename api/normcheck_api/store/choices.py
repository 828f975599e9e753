"""What exists in a project, for a filter to offer and to match against."""

from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, func, select

from normcheck_api.store import commits
from normcheck_api.store.commits import Place
from normcheck_api.store.database import Database
from normcheck_api.store.schema import Text, job_labels, jobs

_RECENT_JOBS, _MOST_MATCHES = 200, 500


class Recent(NamedTuple):
    """What the latest jobs have, the newest first."""

    branches: list[str]
    commits: list[str]
    labels: list[str]


class Commit(NamedTuple):
    name: str
    branch: str
    place: Place


def recent(database: Database, project: str) -> Recent:
    own = select(jobs.c.number, jobs.c.id, commits.BRANCH, jobs.c.commit).where(jobs.c.project == project)
    latest = own.order_by(jobs.c.number.desc()).limit(_RECENT_JOBS).subquery()
    query = select(latest.c.branch, latest.c.commit, job_labels.c.key + "=" + job_labels.c.value)
    query = query.outerjoin_from(latest, job_labels, job_labels.c.job_id == latest.c.id)
    with database.read() as connection:
        rows = connection.execute(query.order_by(latest.c.number.desc())).all()
    return Recent._make(list(dict.fromkeys(row[at] for row in rows if row[at])) for at in range(3))


def models(database: Database, project: str, most: int | None = None) -> list[str]:
    return _distinct(database, project, jobs.c.name, most)


def branches(database: Database, project: str, most: int | None = None) -> list[str]:
    return _distinct(database, project, jobs.c.branch, most)


def _distinct(database: Database, project: str, column: Column[Any], most: int | None) -> list[str]:
    """Step from each value to the next in the index. DISTINCT would read every job."""
    least = select(func.min(column).label("value")).where(jobs.c.project == project)
    steps = least.cte(recursive=True)
    steps = steps.union_all(select(least.where(column > steps.c.value).scalar_subquery()).where(steps.c.value != ""))
    with database.read() as connection:
        return [value for value in connection.scalars(select(steps.c.value).limit(most)) if value]


def commits_like(database: Database, project: str, part: str) -> list[Commit]:
    """List the commit of this name on each of its branches or, with none, those that contain it; newest first."""
    seen = select(jobs.c.commit, commits.BRANCH, *commits.PLACE).where(jobs.c.project == project).distinct()
    seen = seen.order_by(jobs.c.commit_order.desc()).limit(_MOST_MATCHES)
    with database.read() as connection:
        rows = connection.execute(seen.where(commits.is_commit(part))).all()
        rows = rows or connection.execute(seen.where(_contains(jobs.c.commit, part))).all()
    return [Commit(name, branch, Place(*place)) for name, branch, *place in rows]


def labels_like(database: Database, project: str, part: str) -> list[str]:
    """List the label that is written so or, if there is none, those that contain the text."""
    whole, (key, _, value) = job_labels.c.key + "=" + job_labels.c.value, part.partition("=")
    seen = select(whole).join(jobs).where(jobs.c.project == project)
    with database.read() as connection:
        found = connection.scalars(seen.where(job_labels.c.key == key, job_labels.c.value == value).limit(1)).all()
        return list(found or connection.scalars(seen.where(_contains(whole, part)).distinct().limit(_MOST_MATCHES)))


def _contains(text: ColumnElement[str], part: str) -> ColumnElement[bool]:
    return func.lower(text, type_=Text).icontains(part, autoescape=True)
