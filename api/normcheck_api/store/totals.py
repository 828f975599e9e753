"""Figures for monitoring. None of them reads the finished runs, so their cost does not grow with history."""

from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from normcheck.schema.fleet import Backlog
from normcheck_api.store.database import Database, now, upsert
from normcheck_api.store.schema import jobs, run_totals, runs

RUN_SECONDS = ("0.25", "0.5", "1", "2.5", "5", "10", "30", "60", "120", "300", "600", "1800", "3600", "+Inf")
# In the place of an outcome: an attempt whose run was queued again.
RETRIED = "retried"


@dataclass(frozen=True)
class RunTotal:
    target: str
    outcome: str
    # Empty for runs that no worker finished.
    bucket: str
    runs: int
    seconds: float


def count_run(connection: Connection, target: str, outcome: str, seconds: float | None = None) -> None:
    """Add a run to the totals, in the transaction that ends it.

    A target's options are left out, since users can make any number.
    """
    bucket = "" if seconds is None else next(bound for bound in RUN_SECONDS if seconds <= float(bound))
    row = upsert(connection, run_totals).values(
        target=target.partition(",")[0], outcome=outcome, bucket=bucket, runs=1, seconds=seconds or 0
    )
    sums = {name: run_totals.c[name] + row.excluded[name] for name in ("runs", "seconds")}
    connection.execute(row.on_conflict_do_update(index_elements=run_totals.primary_key, set_=sums))


def counted(database: Database) -> list[RunTotal]:
    with database.read() as connection:
        return [RunTotal(**row) for row in connection.execute(select(run_totals)).mappings()]


def backlog(database: Database) -> list[Backlog]:
    """Give the backlog of each target that has queued runs."""
    queued = select(runs.c.target, func.count().label("depth"), func.min(runs.c.number).label("oldest"))
    groups = queued.where(runs.c.state == "queued").group_by(runs.c.target).subquery()
    query = select(groups.c.target, groups.c.depth, jobs.c.created_at).select_from(groups)
    query = query.join(runs, runs.c.number == groups.c.oldest).join(jobs, jobs.c.id == runs.c.job_id)
    with database.read() as connection:
        rows, moment = connection.execute(query.order_by(groups.c.target)).all(), now(connection)
    return [
        Backlog(target=target, depth=depth, oldest_at=since, age_seconds=max(0, (moment - since).total_seconds()))
        for target, depth, since in rows
    ]
