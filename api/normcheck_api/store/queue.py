"""Every change of a run's state. Each is guarded by the state and attempt that it starts from.

1. A job and its runs are committed, and then each queue that can serve a run gets an empty task. Workers with the same
   kind of device and capabilities share a queue. If Redis does not answer within a second, the job is accepted all the
   same.
2. A woken worker claims the next run that it can do. That starts a lease and raises the attempt number, which heartbeat
   and finish must name. The next heartbeat reports a cancel.
3. One transaction stores the result, its point in the history and its state, and ends the job if that was
   its last run. A run that failed for the lab's reasons may be queued again instead: see `faults.py`.
4. Every second, the reconciler requeues runs whose lease has ended, and ends those that no worker offered in time.

Between 1 and 2, a worker may make the job's expectation: see `expectations.py`.
All times come from the database's clock.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    and_,
    bindparam,
    delete,
    exists,
    func,
    insert,
    select,
    update,
)

from normcheck.schema.fleet import Claim, Lease, WorkerOffer, can_serve, in_words
from normcheck.schema.results import RunResult, verdict_of
from normcheck_api.store import metrics, series, states, totals
from normcheck_api.store.database import Database, now, try_lock
from normcheck_api.store.schema import LATENCIES, NORMS, OPEN, SPEEDS, attempts, comparisons, expectations, jobs, runs
from normcheck_api.store.turns import PLACING, Order

logger = logging.getLogger(__name__)
MOST_ATTEMPTS = 3
_CLAIMING = 0x6E630002  # any number that no other user of the database locks
_CANDIDATES, _IDS_AT_ONCE = 16, 1000
_ABSENT, _PAUSED = "No online worker offers", "Every worker that offers"
_RUN = (runs.c.id, runs.c.job_id, runs.c.target, runs.c.attempt, runs.c.started_at)
# Every run needs these, and building one takes longer than running it.
_SET_RUN = update(runs).where(runs.c.id == bindparam("run"))
_SET_JOB = update(jobs).where(jobs.c.id == bindparam("job"))
_START_JOB = _SET_JOB.where(jobs.c.state == "queued").values(state="running")
_LOCK_JOB = select(jobs.c.id).where(jobs.c.id == bindparam("job")).with_for_update(key_share=True)
_ASKED = (
    select(jobs.c.spec, jobs.c.reference, expectations.c.sha256)
    .outerjoin_from(jobs, expectations, and_(expectations.c.job_id == jobs.c.id, expectations.c.state == "made"))
    .where(jobs.c.id == bindparam("job"))
)
_UNMADE = expectations.c.state.in_(OPEN)
_IS_READY = ~exists().where(expectations.c.job_id == runs.c.job_id, _UNMADE)
_ITS_EXPECTATION = expectations.c.job_id == bindparam("job")
_DROP_EXPECTATION = delete(expectations).where(_ITS_EXPECTATION, _UNMADE)
_SPEND_EXPECTATION = update(expectations).where(_ITS_EXPECTATION, expectations.c.state == "made").values(state="spent")
_OUTCOMES = select(runs.c.state, runs.c.outcome).where(runs.c.job_id == bindparam("job"))
_END_ATTEMPT = update(attempts).where(attempts.c.run_id == bindparam("run"), attempts.c.ended_at.is_(None))
_LANE = (runs.c.project, runs.c.priority, runs.c.needs)
_LANES = select(*_LANE, func.min(runs.c.number).label("number")).where(runs.c.state == "queued").group_by(*_LANE)
_BACKLOG = (
    select(runs.c.needs, func.count(), func.count(runs.c.queue_deadline))
    .where(runs.c.state == "queued")
    .group_by(runs.c.needs)
)


class Queued(NamedTuple):
    """The queued runs that have one set of needs."""

    needs: frozenset[str]
    runs: int
    with_deadline: int


def encode(needs: frozenset[str]) -> str:
    return "\n".join(sorted(needs))


def decode(needs: str) -> frozenset[str]:
    return frozenset(needs.split("\n"))


def waiting(needs: frozenset[str], moment: datetime, timeout: float, offers: Sequence[WorkerOffer]) -> dict[str, Any]:
    """A queued run's message and deadline. Behind a busy worker it waits as long as it takes."""
    if can_serve(offers, needs):
        return {"message": None, "queue_deadline": None}
    return {
        "message": f"{_ABSENT} {in_words(needs, offers)}; waiting up to {timeout:g} s for one.",
        "queue_deadline": moment + timedelta(seconds=timeout),
    }


def backlog(database: Database) -> list[Queued]:
    with database.read() as connection:
        return [Queued(decode(needs), *counts) for needs, *counts in connection.execute(_BACKLOG)]


def open_jobs(database: Database, ids: Sequence[str]) -> set[str]:
    with database.read() as connection:
        return set(connection.scalars(select(jobs.c.id).where(jobs.c.id.in_(ids), jobs.c.state.in_(OPEN))))


def possible_lanes(connection: Connection, offer: WorkerOffer) -> list[Row[Any]]:
    """Give the lanes that a worker can take runs from: the queued runs of one project, priority and set of needs."""
    capabilities = offer.capabilities()
    return [lane for lane in connection.execute(_LANES) if decode(lane.needs) <= capabilities]


def first_runs(
    connection: Connection, offer: WorkerOffer, order: Order, lanes: Sequence[Row[Any]], avoided: Collection[str]
) -> Sequence[Row[Any]]:
    """List the first few runs of these lanes that can start and are not `avoided`. All are of one project."""
    query: Select[Any] = select(runs.c.id, *PLACING).where(runs.c.state == "queued")
    query = query.where(runs.c.needs.in_({lane.needs for lane in lanes})).order_by(runs.c.number).limit(_CANDIDATES)
    # An older worker would wait for an expectation that it cannot use.
    query = query.where(_IS_READY) if offer.expects_for else query
    query = query.where(runs.c.id.not_in(avoided)) if avoided else query
    # The lanes are sorted and not their runs, which an index has in order.
    for project, priority in dict.fromkeys((lane.project, lane.priority) for lane in sorted(lanes, key=order.key)):
        if found := connection.execute(query.where(runs.c.project == project, runs.c.priority == priority)).all():
            return found
    return []


def claim(
    database: Database, worker_id: str, offer: WorkerOffer, lease_seconds: float, avoided: Collection[str] = ()
) -> Claim | None:
    """Give the worker the first queued run that it can do, in the order of `turns.py`, unless its id is `avoided`."""
    passed_over = set(avoided)
    while True:
        with database.write() as connection:
            order = Order.of(connection, offer)
            first = first_runs(connection, offer, order, possible_lanes(connection, offer), passed_over)
            if not first:
                return None
            # Only a run that another claim is taking is passed over. SKIP LOCKED would also pass over one whose
            # deadline is being changed, and start a later run before it.
            free = next((one for one in first if try_lock(connection, _CLAIMING, one.number)), None)
            if free is None:
                passed_over.update(one.id for one in first)
            elif run := connection.execute(_locked(runs.c.id == free.id, runs.c.state == "queued")).first():
                order.take_turn(connection, free.project)
                claimed = _start(connection, run, worker_id, offer.name, lease_seconds)
                break
    _log(logging.INFO, "claimed", run, attempt=claimed.attempt, worker=offer.name)
    return claimed


def _start(connection: Connection, run: Row[Any], worker_id: str, name: str, lease_seconds: float) -> Claim:
    moment, attempt = now(connection), run.attempt + 1
    _set(
        connection,
        run,
        state="running",
        attempt=attempt,
        worker_id=worker_id,
        lease_ends_at=moment + timedelta(seconds=lease_seconds),
        started_at=moment,
        queue_deadline=None,
        message=None,
    )
    connection.execute(insert(attempts), {"run_id": run.id, "number": attempt, "worker": name, "started_at": moment})
    connection.execute(_START_JOB, {"job": run.job_id})
    return _as_claim(connection, run, attempt)


def held_by(database: Database, worker_id: str) -> Claim | None:
    with database.read() as connection:
        query: Select[Any] = select(*_RUN).where(runs.c.state == "running", runs.c.worker_id == worker_id)
        run = connection.execute(query).first()
        return _as_claim(connection, run, run.attempt) if run else None


def renew(connection: Connection, worker_id: str, lease: Lease, ends_at: datetime) -> bool:
    return bool(connection.execute(update(runs).where(_held(worker_id, lease)).values(lease_ends_at=ends_at)).rowcount)


def finish(
    database: Database, worker_id: str, lease: Lease, result: RunResult, reproducer_sha256: str | None = None
) -> bool:
    """Store the result, unless the run was cancelled or given to another attempt meanwhile."""
    with database.write() as connection:
        run = connection.execute(_locked(_held(worker_id, lease))).first()
        if run is None:
            return False
        _end(connection, run, result, "finished")
        if result.diagnosis:
            _set(connection, run, cause=result.diagnosis.cause, reproducer_sha256=reproducer_sha256)
        _settle_job(connection, run.job_id)
    _log(logging.INFO, "finished", run, outcome=result.outcome)
    return True


def hand_back(database: Database, worker_id: str, lease: Lease, fault: str, *, proven: bool) -> bool:
    """Queue a run again that has failed for the lab's reasons, unless the worker no longer holds it."""
    with database.write() as connection:
        run = connection.execute(_locked(_held(worker_id, lease))).first()
        if run is None:
            return False
        noted = {"fault": fault, "faulty_worker_id": worker_id, "fault_proven": proven}
        connection.execute(_END_ATTEMPT, {"run": run.id, **noted})
        message = f"Attempt {run.attempt} failed for the lab's reasons; queued again for another worker. {fault}"
        _queue_again(connection, run, message)
    _log(logging.WARNING, message, run)
    return True


def cancel(database: Database, job_id: str, message: str = "The job was cancelled.") -> None:
    with database.write() as connection:
        still_open = connection.execute(_locked(runs.c.job_id == job_id, runs.c.state.in_(OPEN))).all()
        for run in still_open:
            _end(connection, run, RunResult(outcome="cancelled", message=message), "cancelled")
        if still_open:
            _settle_job(connection, job_id)
    for run in still_open:
        _log(logging.INFO, "cancelled", run, outcome="cancelled")


def expire_leases(database: Database) -> None:
    """Queue again each run whose worker has gone quiet, or give it up after its last attempt."""
    while True:
        with database.write() as connection:
            moment = now(connection)
            overdue = _locked(runs.c.state == "running", runs.c.lease_ends_at < moment, skip=True)
            run = connection.execute(overdue.limit(1)).first()
            if run is None:
                return
            quiet = select(func.count()).where(attempts.c.run_id == run.id, attempts.c.fault.is_(None))
            if (lost := connection.execute(quiet).scalar_one()) < MOST_ATTEMPTS:
                message = f"Its worker went quiet during attempt {run.attempt}; queued again."
                _queue_again(connection, run, message)
            else:
                message = f"Its worker went quiet in each of {lost} attempts."
                _end(connection, run, RunResult(outcome="error", message=message), "expired")
                _settle_job(connection, run.job_id)
        _log(logging.WARNING, message, run)


def watch_unserved(
    database: Database,
    queued: Sequence[Queued],
    offers: Sequence[WorkerOffer],
    paused: Sequence[WorkerOffer] = (),
    paused_timeout: float = 0,
) -> None:
    """Start or stop each queued run's deadline as workers go and come, and end the runs that reach it.

    `paused` workers may come back, so a job that set no timeout waits at least `paused_timeout` for them.
    """
    for needs, _, with_deadline in queued:
        served, pause = can_serve(offers, needs), can_serve(paused, needs)
        if served and not with_deadline:
            continue
        alike = and_(runs.c.state == "queued", runs.c.needs == encode(needs))
        told_of_pause = runs.c.message.startswith(_PAUSED)
        untold = runs.c.queue_deadline.is_(None) | (~told_of_pause if pause else told_of_pause)
        missing = "" if served else in_words(needs, offers)
        why = f"{_PAUSED} {missing} is drained or quarantined" if pause else f"{_ABSENT} {missing}"
        # What is missing changes as other workers come and go. That changes a run's message, and not its deadline.
        reworded = ~runs.c.message.startswith(f"{why};", autoescape=True)
        with database.write() as connection:
            moment = now(connection)
            out_of_date = runs.c.queue_deadline.is_not(None) if served else untold | reworded
            its_job = (jobs.c.queue_timeout, jobs.c.spec["queue_timeout"].as_float())
            stale = select(runs.c.id, untold, *its_job).join_from(runs, jobs).where(alike, out_of_date)
            # Claims wait for these rows, so they are changed in few statements.
            groups: dict[tuple[float, bool], list[str]] = defaultdict(list)
            for run_id, is_new, timeout, asked in connection.execute(stale.with_for_update(skip_locked=True, of=runs)):
                groups[max(timeout, paused_timeout) if pause and asked is None else timeout, is_new].append(run_id)
            for (timeout, is_new), ids in groups.items():
                values = waiting(needs, moment, timeout, offers)
                if pause and not served:
                    values["message"] = f"{why}; waiting up to {timeout:g} s."
                if not (served or is_new):
                    del values["queue_deadline"]
                for start in range(0, len(ids), _IDS_AT_ONCE):
                    these = runs.c.id.in_(ids[start : start + _IDS_AT_ONCE])
                    connection.execute(update(runs).where(these).values(values))
        if not served:
            absent = f"No worker offered {missing} before the queue deadline."
            _give_up(database, and_(alike, runs.c.queue_deadline <= moment), f"{why}." if pause else absent)


def _give_up(database: Database, overdue: ColumnElement[bool], message: str) -> None:
    while True:
        with database.write() as connection:
            run = connection.execute(_locked(overdue, skip=True).limit(1)).first()
            if run is None:
                return
            _end(connection, run, RunResult(outcome="unavailable", message=message), "expired")
            _settle_job(connection, run.job_id)
        _log(logging.WARNING, message, run, outcome="unavailable")


def _log(level: int, message: str, run: Row[Any], **more: object) -> None:
    """Log changes of state. Call it after the commit, so that the log tells of nothing that was rolled back."""
    about = {"run_id": run.id, "job_id": run.job_id, "target": run.target, "attempt": run.attempt}
    logger.log(level, "%s", message, extra=about | more)


def _as_claim(connection: Connection, run: Row[Any], attempt: int) -> Claim:
    job = connection.execute(_ASKED, {"job": run.job_id}).one()
    return Claim(
        run_id=run.id,
        attempt=attempt,
        job_id=run.job_id,
        target=run.target,
        reference=job.reference,
        spec=job.spec,
        expectation_sha256=job.sha256,
    )


def _held(worker_id: str, lease: Lease) -> ColumnElement[bool]:
    """Give the condition that a worker still holds a run.

    One that is back from a freeze names an old attempt, and matches nothing.
    """
    return and_(
        runs.c.id == lease.run_id,
        runs.c.state == "running",
        runs.c.attempt == lease.attempt,
        runs.c.worker_id == worker_id,
    )


def _locked(*conditions: ColumnElement[bool], skip: bool = False) -> Select[Any]:
    query: Select[Any] = select(*_RUN).where(*conditions).order_by(runs.c.number)
    return query.with_for_update(skip_locked=skip)


def _set(connection: Connection, run: Row[Any], **values: object) -> None:
    connection.execute(_SET_RUN, {"run": run.id, **values})


def _end_attempt(connection: Connection, run: Row[Any], moment: datetime, ending: str) -> None:
    connection.execute(_END_ATTEMPT, {"run": run.id, "ended_at": moment, "ending": ending})


def _queue_again(connection: Connection, run: Row[Any], message: str) -> None:
    _end_attempt(connection, run, now(connection), "expired")
    _set(connection, run, state="queued", worker_id=None, lease_ends_at=None, message=message, suspect=False)
    totals.count_run(connection, run.target, totals.RETRIED)


def _end(connection: Connection, run: Row[Any], result: RunResult, ending: str) -> None:
    moment = now(connection)
    _end_attempt(connection, run, moment, ending)
    # History and the matrix read these columns. A software device's times stay only in the run's own document.
    is_software = result.environment and result.environment.software_device
    latency, generation = (None, None) if is_software else (result.latency, result.generation)
    _set(
        connection,
        run,
        state="cancelled" if ending == "cancelled" else "finished",
        outcome=result.outcome,
        message=result.message,
        finished_at=moment,
        lease_ends_at=None,
        queue_deadline=None,
        result=result.model_dump(mode="json"),
        ratio=result.comparison.ratio if result.comparison else None,
        nonfinite=result.fails_on_nan,
        **result.worst_norms().model_dump(),
        **(latency.model_dump(include=set(LATENCIES)) if latency else {}),
        **(generation.model_dump(include=set(SPEEDS)) if generation else {}),
    )
    rows = [
        {"run_id": run.id, "check_name": check.name, "output": output.name}
        | output.model_dump(include={"input_set", "passed", *NORMS})
        for check in result.checks
        for output in check.outputs
    ]
    if rows:
        connection.execute(insert(comparisons), [row | {"position": n} for n, row in enumerate(rows)])
    metrics.record(connection, run.id, result)
    series.record(connection, run.id, result)
    if ending != "cancelled":
        states.record(connection, run.id)
    seconds = max(0, (moment - run.started_at).total_seconds()) if ending == "finished" else None
    totals.count_run(connection, run.target, result.outcome or "error", seconds)


def _settle_job(connection: Connection, job_id: str) -> None:
    # Of two runs that end at once, the second to get this lock sees the first one's result.
    connection.execute(_LOCK_JOB, {"job": job_id})
    found = connection.execute(_OUTCOMES, {"job": job_id}).all()
    seen = {run.state for run in found}
    if seen.isdisjoint(OPEN):
        state = "cancelled" if "cancelled" in seen else "finished"
        ending = {"state": state, "verdict": verdict_of(run.outcome for run in found), "finished_at": now(connection)}
        connection.execute(_SET_JOB, {"job": job_id, **ending})
        connection.execute(_DROP_EXPECTATION, {"job": job_id})
        connection.execute(_SPEND_EXPECTATION, {"job": job_id})
