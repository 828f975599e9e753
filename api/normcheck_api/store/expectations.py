"""The expectation that one worker makes for all runs of a job, and every change of its state.

1. A job whose runs can share one gets a `queued` row. Workers that know of expectations leave its runs alone meanwhile.
2. A CPU's worker claims it, in its turn among the runs that it could do. If none is online, or none comes in time, a
   worker of one of the runs does. It is `running` under a lease, as a run is, with the job's id in the run's place.
3. It is `made`, and each claim of a run names its blob. When the job ends, or its worker fails a canary, it is
   `spent`, and once its blob is removed, `gone`.

It only saves work. Whenever it is not worth making, cannot be made or is lost twice, the row goes, and each run asks
the reference itself.
"""

import logging
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, and_, delete, false, select, true, update

from normcheck.schema.fleet import Claim, Lease, WorkerOffer, can_serve
from normcheck_api.store import queue
from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import expectations, jobs, runs
from normcheck_api.store.turns import PLACING, Order

logger = logging.getLogger(__name__)
# For so long a device stays idle for a CPU's worker that is busy.
WAIT_SECONDS = 30
_MOST_ATTEMPTS = 2
_IS_QUEUED, _IS_RUNNING = (expectations.c.state == state for state in ("queued", "running"))
_QUEUED_NEEDS = select(expectations.c.needs).where(_IS_QUEUED).group_by(expectations.c.needs)


def backlog(database: Database) -> list[frozenset[str]]:
    """Give the needs of the queued expectations, each once."""
    with database.read() as connection:
        return list(map(queue.decode, connection.scalars(_QUEUED_NEEDS)))


def claim(
    database: Database,
    worker_id: str,
    offer: WorkerOffer,
    active: Sequence[WorkerOffer],
    lease_seconds: float,
    avoided: Collection[str] = (),
) -> Claim | None:
    """Give the worker an expectation to make, unless a run comes first.

    `active` has each worker that takes runs, and `avoided` the ids of the runs that this one leaves to others.
    """
    with database.write() as connection:
        moment, lanes = now(connection), queue.possible_lanes(connection, offer)
        order, possible = Order.of(connection, offer), list({lane.needs for lane in lanes})
        first = _first_for(connection, offer, order, possible, active, moment)
        if first is None:
            return None
        ready = queue.first_runs(connection, offer, order, lanes, avoided)
        if ready and order.key(ready[0]) < order.key(first):
            return None
        its_own = expectations.c.job_id == first.job_id
        waiting = select(runs.c.target, runs.c.needs).where(runs.c.job_id == first.job_id, runs.c.state == "queued")
        its_runs = connection.execute(waiting.order_by(runs.c.number)).all()
        if not _is_shared(offer, [queue.decode(run.needs) for run in its_runs], active):
            connection.execute(delete(expectations).where(its_own))
            return None
        lease = {
            "worker_id": worker_id,
            "started_at": moment,
            "lease_ends_at": moment + timedelta(seconds=lease_seconds),
        }
        connection.execute(
            update(expectations).where(its_own).values(state="running", attempt=first.attempt + 1, **lease)
        )
        order.take_turn(connection, first.project)
        claimed = _as_claim(connection, first.job_id, first.attempt + 1)
    logger.info("expectation claimed", extra={"job_id": first.job_id, "worker": offer.name})
    return claimed


def held_by(database: Database, worker_id: str) -> Claim | None:
    with database.read() as connection:
        row = connection.execute(select(expectations).where(_IS_RUNNING, expectations.c.worker_id == worker_id)).first()
        return _as_claim(connection, row.job_id, row.attempt) if row else None


def renew(connection: Connection, worker_id: str, lease: Lease, ends_at: datetime) -> bool:
    renewed = update(expectations).where(_held(worker_id, lease)).values(lease_ends_at=ends_at)
    return bool(connection.execute(renewed).rowcount)


def finish(database: Database, worker_id: str, lease: Lease, sha256: str | None) -> list[frozenset[str]] | None:
    """Let the job's runs go ahead, with this blob or with none. Gives their needs, or None if the lease has ended."""
    made = update(expectations).values(state="made", sha256=sha256, lease_ends_at=None)
    with database.write() as connection:
        if not connection.execute((made if sha256 else delete(expectations)).where(_held(worker_id, lease))).rowcount:
            return None
        waiting = select(runs.c.needs).where(runs.c.job_id == lease.run_id, runs.c.state == "queued")
        return list(map(queue.decode, connection.scalars(waiting)))


def expire_leases(database: Database) -> None:
    """Queue again each expectation whose worker has gone quiet, or give it up after its last attempt."""
    with database.write() as connection:
        overdue = select(expectations).where(_IS_RUNNING, expectations.c.lease_ends_at < now(connection))
        lost = connection.execute(overdue.with_for_update(skip_locked=True)).all()
        for row in lost:
            again = update(expectations).values(state="queued", worker_id=None, lease_ends_at=None)
            change = again if row.attempt < _MOST_ATTEMPTS else delete(expectations)
            connection.execute(change.where(expectations.c.job_id == row.job_id))
    for row in lost:
        logger.warning("its expectation's worker went quiet in attempt %d", row.attempt, extra={"job_id": row.job_id})


def end_leases(connection: Connection, worker_ids: Collection[str]) -> None:
    theirs = update(expectations).where(_IS_RUNNING, expectations.c.worker_id.in_(worker_ids))
    connection.execute(theirs.values(lease_ends_at=expectations.c.started_at))


def spent_blobs(database: Database) -> set[str]:
    """Give the blobs of the expectations of jobs that have ended."""
    with database.read() as connection:
        return set(connection.scalars(select(expectations.c.sha256).where(expectations.c.state == "spent")))


def forget_blobs(database: Database, hashes: Collection[str]) -> None:
    """Note that these are dealt with. The rows stay, to say which worker a job's verdicts rest on."""
    for sha256 in hashes:
        with database.write() as connection:
            theirs = update(expectations).where(expectations.c.state == "spent", expectations.c.sha256 == sha256)
            connection.execute(theirs.values(state="gone", sha256=None))


def _first_for(
    connection: Connection,
    offer: WorkerOffer,
    order: Order,
    possible: list[str],
    active: Sequence[WorkerOffer],
    moment: datetime,
) -> Row[Any] | None:
    """Lock the expectation of the best queued run for which this worker is to make it."""
    queued = {needs: queue.decode(needs) for needs in connection.scalars(_QUEUED_NEEDS)}
    cpus = [one for one in active if one.is_hosts_cpu]
    # A run that has a deadline has no worker, and may never need it.
    for_others = and_(
        expectations.c.needs.in_([needs for needs, wanted in queued.items() if can_serve([offer], wanted)]),
        runs.c.queue_deadline.is_(None),
    )
    helped = [needs for needs, wanted in queued.items() if can_serve(cpus, wanted)]
    is_late = expectations.c.queued_at < moment - timedelta(seconds=WAIT_SECONDS)
    for_itself = and_(
        runs.c.needs.in_(possible), true() if offer.is_hosts_cpu else expectations.c.needs.not_in(helped) | is_late
    )
    query: Select[Any] = (
        select(expectations.c.job_id, expectations.c.attempt, *PLACING)
        .join_from(expectations, runs, runs.c.job_id == expectations.c.job_id)
        .where(_IS_QUEUED, runs.c.state == "queued", for_itself | (for_others if offer.is_hosts_cpu else false()))
        .order_by(*order.columns())
    )
    return connection.execute(query.limit(1).with_for_update(skip_locked=True, of=expectations)).first()


def _is_shared(offer: WorkerOffer, wanted: Sequence[frozenset[str]], active: Sequence[WorkerOffer]) -> bool:
    """Tell whether any worker but this one would use the expectation of runs with these needs."""
    if not any(can_serve([offer], needs) for needs in wanted):
        return True
    takers = [one for one in active if any(can_serve([one], needs) for needs in wanted)]
    return len(wanted) > 1 and len(takers) > 1


def _held(worker_id: str, lease: Lease) -> ColumnElement[bool]:
    own = (expectations.c.worker_id == worker_id, expectations.c.attempt == lease.attempt)
    return and_(expectations.c.job_id == lease.run_id, _IS_RUNNING, *own)


def _as_claim(connection: Connection, job_id: str, attempt: int) -> Claim:
    job = connection.execute(select(jobs.c.spec, jobs.c.reference).where(jobs.c.id == job_id)).one()
    return Claim(
        run_id=job_id,
        attempt=attempt,
        job_id=job_id,
        target=job.spec["targets"][0],
        reference=job.reference,
        spec=job.spec,
        makes_expectation=True,
    )
