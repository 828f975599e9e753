"""The closer looks that failed runs ask of the CPU's worker which made their job's expectation.

The run stays with its own worker, which has the trace, and that one asks again and again until the look is `done`.

1. It is `queued` for the expectation's maker, who has the model and the reference's outputs at hand. That one claims
   it before any run, since another worker waits.
2. It is `running` under a lease, with its own id in the run's place.
3. It is `done`, with a blob. Or with none, if it was not claimed in time, its lease or its run has ended, or it failed.
   The run's own worker then takes the look.
"""

from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Connection, and_, delete, exists, insert, select, update

from normcheck.schema.fleet import Claim, CloserLook, Lease, LookReply, LookRequest
from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import OPEN, closer_looks, expectations, jobs, runs

# For so long a run's worker stays idle for a maker that is busy. Most looks would take it less than that.
WAIT_SECONDS = 10
_IS_OPEN, _IS_DONE = closer_looks.c.state.in_(OPEN), closer_looks.c.state == "done"
_RUN_GOES_ON = exists().where(runs.c.id == closer_looks.c.run_id, runs.c.state == "running")


def reply_to(database: Database, request: LookRequest) -> LookReply | None:
    """Say how far a look has come. None if it has not been asked for."""
    its_own = closer_looks.c.id == request.id, closer_looks.c.run_id == request.lease.run_id
    with database.read() as connection:
        row = connection.execute(select(closer_looks.c.state, closer_looks.c.sha256).where(*its_own)).first()
    return LookReply(done=row.state == "done", sha256=row.sha256) if row else None


def maker_of(database: Database, job_id: str) -> str | None:
    """Give the id of the worker that made a job's expectation, unless that has failed a canary since."""
    made = expectations.c.job_id == job_id, expectations.c.state == "made"
    with database.read() as connection:
        maker_id: str | None = connection.scalar(select(expectations.c.worker_id).where(*made))
    return maker_id


def add(database: Database, request: LookRequest, job_id: str, maker_id: str) -> None:
    values = {"id": request.id, "run_id": request.lease.run_id, "job_id": job_id, "worker_id": maker_id}
    values |= {"question": request.question.model_dump_json(), "state": "queued"}
    with database.write() as connection:
        # The lock on the run keeps a repeated request from adding it twice.
        connection.execute(select(runs.c.id).where(runs.c.id == request.lease.run_id).with_for_update())
        if not connection.scalar(select(exists().where(closer_looks.c.id == request.id))):
            ends_at = now(connection) + timedelta(seconds=WAIT_SECONDS)
            connection.execute(insert(closer_looks).values(**values, lease_ends_at=ends_at))


def claim(database: Database, worker_id: str, lease_seconds: float) -> Claim | None:
    """Give a worker the look that it holds, or else the one that has waited longest for it."""
    query = (
        select(closer_looks, jobs.c.spec, jobs.c.reference)
        .join_from(closer_looks, jobs, jobs.c.id == closer_looks.c.job_id)
        .where(_IS_OPEN, closer_looks.c.worker_id == worker_id)
        .order_by(closer_looks.c.state == "queued", closer_looks.c.lease_ends_at)
    )
    with database.read() as connection:
        row = connection.execute(query.limit(1)).first()
    if row is None:
        return None
    if row.state == "queued":
        with database.write() as connection:
            moment = now(connection)
            lease = {"state": "running", "lease_ends_at": moment + timedelta(seconds=lease_seconds)}
            started = update(closer_looks).where(closer_looks.c.id == row.id, _IS_OPEN).values(lease)
            if not connection.execute(started).rowcount:
                return None
            # The job's verdicts now rest on this worker as it is today, so its next bad canary must flag them.
            connection.execute(
                update(expectations).where(expectations.c.job_id == row.job_id).values(started_at=moment)
            )
    question = CloserLook.model_validate_json(row.question)
    return Claim(
        run_id=row.id,
        attempt=1,
        job_id=row.job_id,
        target=question.target,
        reference=row.reference,
        spec=row.spec,
        makes_expectation=True,
        closer_look=question,
    )


def renew(connection: Connection, worker_id: str, lease: Lease, ends_at: datetime) -> bool:
    renewed = update(closer_looks).where(_held(worker_id, lease)).values(lease_ends_at=ends_at)
    return bool(connection.execute(renewed).rowcount)


def finish(database: Database, worker_id: str, lease: Lease, sha256: str | None) -> bool:
    done = update(closer_looks).where(_held(worker_id, lease)).values(state="done", sha256=sha256)
    with database.write() as connection:
        return bool(connection.execute(done).rowcount)


def expire_leases(database: Database) -> None:
    """Give up each look that was not claimed in time, whose worker has gone quiet, or that no run waits for."""
    with database.write() as connection:
        is_over = (closer_looks.c.lease_ends_at < now(connection)) | ~_RUN_GOES_ON
        overdue = select(closer_looks.c.id).where(_IS_OPEN, is_over).with_for_update(skip_locked=True, of=closer_looks)
        if ids := list(connection.scalars(overdue)):
            connection.execute(update(closer_looks).where(closer_looks.c.id.in_(ids)).values(state="done"))


def give_up(connection: Connection, worker_ids: Collection[str]) -> None:
    connection.execute(
        update(closer_looks).where(_IS_OPEN, closer_looks.c.worker_id.in_(worker_ids)).values(state="done")
    )


def spent_blobs(database: Database) -> set[str]:
    """Give the blobs of the looks whose runs have ended."""
    with database.read() as connection:
        return set(filter(None, connection.scalars(select(closer_looks.c.sha256).where(_IS_DONE, ~_RUN_GOES_ON))))


def forget(database: Database, hashes: Collection[str]) -> None:
    """Remove the looks whose runs have ended, and that have one of these blobs or none."""
    for its_blob in (closer_looks.c.sha256.is_(None), *(closer_looks.c.sha256 == sha256 for sha256 in hashes)):
        with database.write() as connection:
            connection.execute(delete(closer_looks).where(_IS_DONE, ~_RUN_GOES_ON, its_blob))


def _held(worker_id: str, lease: Lease) -> ColumnElement[bool]:
    return and_(
        closer_looks.c.id == lease.run_id, closer_looks.c.state == "running", closer_looks.c.worker_id == worker_id
    )
