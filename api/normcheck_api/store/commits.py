"""The order of a branch's commits: that in which the service first saw them, but for those that came late.

Each job has a `commit_order`: the number of the first job of its project that brought its commit on its branch. So a
rerun of an older commit keeps that commit's place, whenever it is sent and whenever it ends. A job with no commit, or
with uncommitted changes, has a place of its own. To find the newest state of a branch, sort by `NEWEST_FIRST`.

A client may say when its commit was made. A new commit that is older than one already seen goes just before that one.
It may then share its `commit_order` with a neighbour, and `committed_at`, which is 0 if unknown, tells the two apart.
"""

import re
import time
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, case, exists, func, or_, select, update

from normcheck.schema.service import Checkout
from normcheck_api.store.database import wait_for_lock
from normcheck_api.store.schema import jobs, projects, runs

PLACE = (jobs.c.commit_order, jobs.c.committed_at)
NEWEST_FIRST = tuple(column.desc() for column in (*PLACE, jobs.c.number))
# Stands for the jobs that have no branch, and those with uncommitted changes, which only started from one.
NO_BRANCH = "(none)"
BRANCH = case((jobs.c.dirty, NO_BRANCH), else_=func.coalesce(jobs.c.branch, NO_BRANCH)).label("branch")
USUAL_DEFAULT_BRANCHES = ("main", "master", "trunk", "develop")
_SHORTEST_COMMIT = 7
_CLOCK_SKEW_SECONDS = 60
_its_run = runs.alias("its_run")
# A canary can fail long after a run has ended, so this is asked each time and not stored with the job.
IS_TRUSTED = ~exists().where(_its_run.c.job_id == jobs.c.id, _its_run.c.suspect)


class Place(NamedTuple):
    """Where a job stands among its branch's commits. A new job with a `commit_order` below 0 goes last."""

    commit_order: int = -1
    committed_at: float = 0


def is_commit(text: str) -> ColumnElement[bool]:
    """Give the condition that a job is of this commit. Either side may be abbreviated."""
    if not re.fullmatch(f"[0-9a-f]{{{_SHORTEST_COMMIT},64}}", commit := text.lower()):
        return jobs.c.commit == text
    shorter = [commit[:length] for length in range(_SHORTEST_COMMIT, len(commit))]
    # An index can find the range, which it cannot do for LIKE in most collations.
    longer = and_(jobs.c.commit.between(commit, f"{commit}g"), jobs.c.commit.startswith(commit))
    return jobs.c.commit.in_([text, *shorter]) | longer


def is_on_branch(branch: ColumnElement[str] | str | None) -> ColumnElement[bool]:
    """Give the condition that a job stands for a branch. One with uncommitted changes only started from it."""
    return and_(jobs.c.branch == branch, ~jobs.c.dirty)


def stands_for(branch: str) -> ColumnElement[bool]:
    """Give the condition that a job's `BRANCH` is this one."""
    if branch == NO_BRANCH:
        return or_(jobs.c.branch.is_(None), jobs.c.branch == NO_BRANCH, jobs.c.dirty)
    return is_on_branch(branch)


def is_up_to(commit_order: ColumnElement[int] | int, committed_at: ColumnElement[float] | float) -> ColumnElement[bool]:
    """Give the condition that a job is at this place or before it."""
    is_before = jobs.c.commit_order < commit_order
    return and_(jobs.c.commit_order <= commit_order, is_before | (jobs.c.committed_at <= committed_at))


def default_branch(connection: Connection, project: str) -> str:
    """Give the branch that a client has named as the default, or else a usual one that has jobs, or else the first."""
    if named := connection.scalar(select(projects.c.default_branch).where(projects.c.name == project)):
        return str(named)
    own = jobs.c.project == project
    for usual in USUAL_DEFAULT_BRANCHES:
        if connection.scalar(select(exists().where(own, is_on_branch(usual)))):
            return usual
    return connection.scalar(select(BRANCH).where(own).order_by(jobs.c.number).limit(1)) or NO_BRANCH


def place_of_job(connection: Connection, job_id: str) -> Place:
    return Place(*connection.execute(select(*PLACE).where(jobs.c.id == job_id)).one())


def place_of_commit(connection: Connection, project: str, branch: str | None, commit: str, checkout: Checkout) -> Place:
    on_branch = and_(jobs.c.project == project, is_on_branch(branch))
    seen = select(*PLACE).where(on_branch, is_commit(commit)).distinct()
    if not (known := connection.execute(seen).all()):
        # CI sends a commit's jobs all at once, and each would give it a place of its own.
        wait_for_lock(connection, f"commit {project} {branch} {commit.lower()[:_SHORTEST_COMMIT]}")
        known = connection.execute(seen).all()
    if known:
        return min(Place(*row) for row in known)
    made = checkout.committed_at or 0
    # A date in the future would keep its commit the newest until then.
    if not 0 < made < time.time() + _CLOCK_SKEW_SECONDS:
        return Place()
    # Several repositories can share a project, and one's commits say nothing of another's.
    on_branch &= func.lower(func.coalesce(jobs.c.repository, "")) == func.lower(checkout.repository or "")
    later = connection.scalar(select(func.min(jobs.c.commit_order)).where(on_branch, jobs.c.committed_at > made))
    if later is None:
        return Place(committed_at=made)
    is_shared = exists().where(on_branch, jobs.c.commit_order == later, jobs.c.committed_at <= made)
    return Place(later if connection.scalar(select(is_shared)) else later - 1, made)


def put_last(connection: Connection, job_id: str) -> None:
    """Make a job that was just stored the newest of its branch."""
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(commit_order=jobs.c.number))


def superseded_by(connection: Connection, job_id: str, *, same_token: bool) -> list[str]:
    """List the queued jobs of a job's model and branch that are of earlier commits, if it brought a new commit."""
    own = (jobs.c.number, jobs.c.project, jobs.c.name, jobs.c.branch, jobs.c.commit_order, jobs.c.token_id)
    job = connection.execute(select(*own).where(jobs.c.id == job_id)).one()
    alike = [jobs.c.project == job.project, jobs.c.name == job.name, is_on_branch(job.branch)]
    alike += [jobs.c.commit.is_not(None), jobs.c.number < job.number]
    if connection.scalar(select(exists().where(*alike, jobs.c.commit_order >= job.commit_order))):
        return []
    waiting = select(jobs.c.id).where(*alike, jobs.c.state == "queued")
    return list(connection.scalars(waiting.where(jobs.c.token_id == job.token_id) if same_token else waiting))
