"""Runs that failed for the lab's reasons: which go to another worker, and which workers that takes out of service.

A worker says of a failure how sure it is. It is *proven* if the worker's machine then fails a check that has nothing to
do with the job. It is *suspected* if a disk, a board or the device gave out, which a job can also bring about. So a run
gets one more worker after a suspected failure, and no third. Such a failure counts against its worker only once
another has done the same run.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import bindparam, func, select

from normcheck.schema.fleet import CanaryResult, Finish, Lease, Worker, can_serve
from normcheck_api.store import queue, workers
from normcheck_api.store.database import Database
from normcheck_api.store.schema import attempts, runs

_MOST_ATTEMPTS = 20
_FAULTS_IN_A_ROW = 3
_its_own = attempts.alias()
_FAULTS_OF_QUEUED = (
    select(runs.c.id, runs.c.needs, attempts.c.faulty_worker_id)
    .select_from(_its_own.join(runs, runs.c.id == _its_own.c.run_id).join(attempts, attempts.c.run_id == runs.c.id))
    .where(_its_own.c.faulty_worker_id == bindparam("worker"), runs.c.state == "queued")
    .where(attempts.c.faulty_worker_id.is_not(None))
)
_IS_DONE = (runs.c.state == "finished", runs.c.outcome != "error")


def hand_on(database: Database, worker_id: str, finish: Finish) -> frozenset[str] | None:
    """Queue a failed run again if another worker should have it, and give its needs. With None, its result stands."""
    run_id, is_proven = finish.lease.run_id, finish.lab_fault == "proven"
    if finish.lab_fault is None or finish.lease.attempt >= _MOST_ATTEMPTS:
        return None
    with database.read() as connection:
        needs = connection.scalar(select(runs.c.needs).where(runs.c.id == run_id))
        earlier = connection.execute(select(attempts).where(attempts.c.run_id == run_id)).all()
    if needs is None or (not is_proven and any(one.fault_proven is False for one in earlier)):
        return None
    failed = {worker_id, *(one.faulty_worker_id for one in earlier)}
    if not _has_other(workers.list_all(database), queue.decode(needs), failed):
        return None
    why = finish.result.message or f"It ended as {finish.result.outcome}."
    return queue.decode(needs) if queue.hand_back(database, worker_id, finish.lease, why, proven=is_proven) else None


def left_to_others(database: Database, worker_id: str) -> list[str]:
    """List the queued runs that have failed on this worker, for as long as there is another to take them."""
    with database.read() as connection:
        rows = connection.execute(_FAULTS_OF_QUEUED, {"worker": worker_id}).all()
    failed: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        failed[row.id, row.needs].add(row.faulty_worker_id)
    fleet = workers.list_all(database) if failed else []
    return [run_id for (run_id, needs), ids in failed.items() if _has_other(fleet, queue.decode(needs), ids)]


def blame_earlier(database: Database, lease: Lease) -> None:
    """After a run's end, take each worker out of service that has failed it, and keeps failing what others can do."""
    if lease.attempt == 1:
        return
    with database.read() as connection:
        its_faults = select(attempts).join(runs).where(runs.c.id == lease.run_id, *_IS_DONE)
        faults = connection.execute(its_faults.where(attempts.c.faulty_worker_id.is_not(None))).all()
    for fault in faults:
        for worker in workers.list_all(database, fault.faulty_worker_id):
            if worker.state != "quarantined" and (count := _faults_in_a_row(database, worker)) >= _FAULTS_IN_A_ROW:
                # The fault's own text may name a job's files, and the fleet is shown to every project.
                why = (
                    f"Its disk, board or device failed {count} runs in a row that other workers then did. "
                    f"Its log says how, as do the attempts of run {lease.run_id}."
                )
                workers.record_canary(database, worker.id, CanaryResult(passed=None, unfit=True, message=why))


def _faults_in_a_row(database: Database, worker: Worker) -> int:
    """Count the runs that a worker has failed and others have done, since it last did a run or passed a canary."""
    with database.read() as connection:
        last_done = connection.scalar(
            select(func.max(runs.c.started_at)).where(runs.c.worker_id == worker.id, *_IS_DONE)
        )
        since = (attempts.c.started_at > moment for moment in (last_done, worker.last_good_canary) if moment)
        query = select(func.count()).join_from(attempts, runs).where(attempts.c.faulty_worker_id == worker.id)
        return connection.execute(query.where(*_IS_DONE, *since)).scalar_one()


def _has_other(fleet: Sequence[Worker], needs: frozenset[str], failed: Collection[str]) -> bool:
    return can_serve((one for one in fleet if one.state in ("idle", "busy") and one.id not in failed), needs)
