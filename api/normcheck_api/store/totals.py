"""Figures for monitoring. None of them reads the finished runs, so their cost does not grow with history."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, Integer, delete, func, insert, literal_column, select

from normcheck.schema.fleet import Backlog
from normcheck_api.store.database import Database, now, try_lock, upsert
from normcheck_api.store.schema import jobs, run_counts, run_totals, runs

RUN_SECONDS = ("0.25", "0.5", "1", "2.5", "5", "10", "30", "60", "120", "300", "600", "1800", "3600", "+Inf")
# In the place of an outcome: an attempt whose run was queued again.
RETRIED = "retried"
_ADDING_UP = 0x6E630001  # any number that no other user of the database locks
_COUNT = insert(run_counts)
# A counted run in the columns of a total.
_COUNTED = (*run_counts.c["target", "outcome", "bucket"], literal_column("1", Integer), run_counts.c.seconds)


@dataclass(frozen=True)
class RunTotal:
    target: str
    outcome: str
    # Empty for runs that no worker finished.
    bucket: str
    runs: int
    seconds: float


def count_run(connection: Connection, target: str, outcome: str, seconds: float | None = None) -> None:
    """Count a run, in the transaction that ends it. It gets a row of its own, so that it waits for no other run.

    A target's options are left out, since users can make any number.
    """
    bucket = "" if seconds is None else next(bound for bound in RUN_SECONDS if seconds <= float(bound))
    row = {"target": target.partition(",")[0], "outcome": outcome, "bucket": bucket, "seconds": seconds or 0}
    connection.execute(_COUNT, row)


def add_up(database: Database) -> None:
    """Move the counted runs into the totals, unless another process is doing so."""
    with database.write() as connection:
        if not try_lock(connection, _ADDING_UP):
            return
        for total in _summed(connection.execute(delete(run_counts).returning(*_COUNTED)).all()):
            row = upsert(connection, run_totals).values(asdict(total))
            sums = {name: run_totals.c[name] + row.excluded[name] for name in ("runs", "seconds")}
            connection.execute(row.on_conflict_do_update(index_elements=run_totals.primary_key, set_=sums))


def counted(database: Database) -> list[RunTotal]:
    with database.read() as connection:
        return _summed(connection.execute(select(run_totals).union_all(select(*_COUNTED))))


def _summed(rows: Iterable[Sequence[Any]]) -> list[RunTotal]:
    sums: dict[tuple[str, str, str], tuple[int, float]] = {}
    for target, outcome, bucket, count, seconds in rows:
        before = sums.get((target, outcome, bucket), (0, 0.0))
        sums[target, outcome, bucket] = before[0] + count, before[1] + seconds
    return [RunTotal(*kind, *figures) for kind, figures in sums.items()]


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
