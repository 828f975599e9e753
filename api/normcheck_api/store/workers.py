"""The workers that have registered, what an operator has asked of them, and what their canaries have shown."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    and_,
    bindparam,
    case,
    delete,
    exists,
    func,
    insert,
    null,
    or_,
    select,
    update,
)

from normcheck.schema.fleet import (
    Canary,
    CanaryResult,
    Heartbeat,
    Standing,
    Worker,
    WorkerOffer,
    WorkerState,
    can_serve,
)
from normcheck_api.store import closer_looks, expectations, queue, states
from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import OPEN, runs, workers
from normcheck_api.store.schema import closer_looks as looks
from normcheck_api.store.schema import expectations as shared

logger = logging.getLogger(__name__)
_LISTED_FOR = timedelta(days=1)
# A device's drain and its last good canary outlast a stay in the workshop.
_REMEMBERED_FOR = timedelta(days=30)
_MOST_DEPARTED = 50
_FRESH_SECONDS = 0.5
_HERE = ~workers.c.signed_off
# Built once: no statement runs more often.
_HEARD = (
    update(workers)
    .where(workers.c.id == bindparam("worker"), _HERE)
    .returning(workers.c.offer, workers.c.drained, workers.c.canaries_owed, workers.c.unfit, workers.c.canary_wanted)
)
# One good canary says little about a device that fails now and then.
_GOOD_IN_A_ROW = 3


@dataclass(frozen=True)
class Presence:
    """What a heartbeat finds: the worker's offer, its standing, and whether it still holds its lease."""

    _offer: dict[str, Any]
    standing: Standing
    held: bool

    @property
    def version(self) -> str:
        """Give a worker's version of normcheck.

        It is read as plain data, since an offer from before an upgrade may no longer be valid.
        """
        return str(self._offer["host"]["normcheck"])

    def offer(self) -> WorkerOffer:
        return WorkerOffer.model_validate(self._offer)


@dataclass(frozen=True)
class Queue:
    """The online workers that have the same capabilities."""

    name: str
    offer: WorkerOffer
    states: Counter[WorkerState]

    @property
    def active(self) -> int:
        return self.states["idle"] + self.states["busy"]

    @property
    def takes_runs(self) -> bool:
        return bool(self.active)


class OfferCache:
    """What the online workers offer, without a query for every job."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._offers: dict[str, WorkerOffer] = {}
        self._fresh_until = 0.0

    def by_queue(self, wanted: Iterable[frozenset[str]]) -> dict[str, WorkerOffer]:
        """Give the online workers' offers by queue.

        It may list a worker that has just left, but never lacks one that `wanted` would miss.
        """
        offers, moment = self._offers, time.monotonic()
        if moment >= self._fresh_until or not all(can_serve(offers.values(), needs) for needs in wanted):
            self._fresh_until = moment + _FRESH_SECONDS
            with self._database.read() as connection:
                offers = self._offers = online_offers(connection, now(connection))
        return offers


def register(database: Database, worker_id: str, offer: WorkerOffer, online_seconds: float) -> Standing:
    """Store a worker and its offer.

    A restart ends neither a drain nor a quarantine, but one good canary then ends the quarantine.
    """
    with database.write() as connection:
        moment = now(connection)
        connection.execute(delete(workers).where(workers.c.online_until < moment - _REMEMBERED_FOR))
        values = {
            "name": offer.name,
            "queue": offer.queue_name(),
            "offer": offer.model_dump(mode="json"),
            "signed_off": False,
            **_seen(moment, online_seconds),
        }
        row = connection.execute(update(workers).where(workers.c.id == worker_id).values(values).returning(workers))
        if again := row.first():
            return _standing(again)
        same_name = select(workers.c.drained, workers.c.canaries_owed, workers.c.canary, workers.c.last_good_canary)
        earlier = connection.execute(same_name.where(workers.c.name == offer.name).order_by(workers.c.started_at)).all()
        values |= {"id": worker_id, "started_at": moment, "drained": any(one.drained for one in earlier)}
        if earlier and (last := earlier[-1]).canaries_owed:
            values |= {"canaries_owed": 1, "canary": last.canary, "last_good_canary": last.last_good_canary}
        return _standing(connection.execute(insert(workers).values(values).returning(workers)).one())


def remove(database: Database, worker_id: str) -> None:
    with database.write() as connection:
        _sign_off(connection, [worker_id])


def remove_replaced(database: Database, silent_seconds: float) -> None:
    """Remove the workers that others have replaced.

    A silent worker whose device has got a new one is dead, so its run need not wait for the end of its lease.
    """
    successor = workers.alias()
    replaced = exists().where(
        successor.c.name == workers.c.name,
        successor.c.id != workers.c.id,
        successor.c.started_at >= workers.c.last_heartbeat,
    )
    with database.write() as connection:
        silent = workers.c.last_heartbeat < now(connection) - timedelta(seconds=silent_seconds)
        query = select(workers.c.id).where(_HERE, silent, replaced).with_for_update(skip_locked=True, of=workers)
        if dead := list(connection.scalars(query)):
            _sign_off(connection, dead)


def heard_from(database: Database, worker_id: str, seconds: float, beat: Heartbeat) -> Presence | None:
    """Keep the worker online and its lease alive, for so many seconds. None if it is not registered."""
    with database.write() as connection:
        seen = _seen(now(connection), seconds)
        row = connection.execute(_HEARD, {"worker": worker_id, "stopping": beat.stopping, **seen}).first()
        if row is None:
            return None
        held = beat.lease is not None and any(
            kind.renew(connection, worker_id, beat.lease, seen["online_until"])
            for kind in (queue, expectations, closer_looks)
        )
    return Presence(row.offer, _standing(row), held)


def drain(database: Database, worker_id: str) -> None:
    with database.write() as connection:
        connection.execute(update(workers).where(workers.c.id == worker_id, _HERE).values(drained=True))


def resume(database: Database, worker_id: str) -> None:
    """End a drain. A quarantined worker is asked for a canary, and returns if that one is good."""
    quarantined = workers.c.canaries_owed > 0
    with database.write() as connection:
        row = connection.execute(
            update(workers)
            .where(workers.c.id == worker_id, _HERE)
            .values(canary_wanted=quarantined | workers.c.unfit, canaries_owed=case((quarantined, 1), else_=0))
            .returning(workers)
        ).first()
        if row:
            connection.execute(update(workers).where(_same_device(row), workers.c.drained).values(drained=False))


def record_canary(database: Database, worker_id: str, result: CanaryResult) -> Standing | None:
    """Store a canary's result, and give the worker's standing, or None if it is not registered."""
    this_one = (workers.c.id == worker_id, _HERE)
    with database.write() as connection:
        before = connection.execute(select(workers).where(*this_one).with_for_update()).first()
        if before is None:
            return None
        moment, flagged = now(connection), 0
        canary = Canary(**dict(result), finished_at=moment)
        values: dict[str, Any] = {"canary": canary.model_dump(mode="json"), "canary_wanted": False}
        values["unfit"] = result.unfit
        if result.passed:
            values |= {"last_good_canary": moment, "canaries_owed": max(0, before.canaries_owed - 1)}
        elif result.passed is False:
            values["canaries_owed"] = _GOOD_IN_A_ROW
            flagged = _flag_runs(connection, before)
        after = connection.execute(update(workers).where(*this_one).values(values).returning(workers)).one()
    about = {"worker": before.name}
    if after.canaries_owed and not before.canaries_owed:
        logger.error("quarantined, and %d runs flagged as suspect: %s", flagged, result.message, extra=about)
    elif after.unfit and not before.unfit:
        logger.error("quarantined: %s", result.message, extra=about)
    elif _is_quarantined(before) and not _is_quarantined(after):
        logger.info("out of quarantine", extra=about)
    return _standing(after)


def list_all(database: Database, worker_id: str | None = None) -> list[Worker]:
    with database.read() as connection:
        moment, busy = now(connection), _running(connection)
        listed = workers.c.id == worker_id if worker_id else workers.c.online_until > moment - _LISTED_FOR
        return _described(connection.execute(select(workers).where(_HERE, listed)).all(), moment, busy)


def departed(database: Database) -> list[tuple[Worker, bool]]:
    """List the last worker of each device that `list_all` no longer has, with whether it was shut down."""
    successor = workers.alias()
    is_last = ~exists().where(successor.c.name == workers.c.name, successor.c.started_at > workers.c.started_at)
    with database.read() as connection:
        moment = now(connection)
        is_gone = workers.c.signed_off | (workers.c.online_until <= moment - _LISTED_FOR)
        latest = select(workers).where(is_gone, is_last).order_by(workers.c.last_heartbeat.desc())
        rows = connection.execute(latest.limit(_MOST_DEPARTED)).all()
    return [(worker, row.signed_off) for row in rows for worker in _described([row], moment, {})]


def _described(rows: Sequence[Row[Any]], moment: datetime, busy: dict[str, Row[Any]]) -> list[Worker]:
    found = [
        Worker(
            **row.offer,
            id=row.id,
            queue=row.queue,
            state=_state(row, moment, busy=row.id in busy),
            drained=row.drained,
            run_id=busy[row.id].id if row.id in busy else None,
            job_id=busy[row.id].job_id if row.id in busy else None,
            canary=row.canary,
            last_good_canary=row.last_good_canary,
            last_heartbeat=row.last_heartbeat,
            heartbeat_age_seconds=max(0, (moment - row.last_heartbeat).total_seconds()),
        )
        for row in rows
    ]
    return sorted(found, key=lambda worker: (worker.name, worker.id))


def queues(database: Database) -> list[Queue]:
    columns = (
        workers.c[name] for name in ("id", "queue", "online_until", "drained", "stopping", "canaries_owed", "unfit")
    )
    with database.read() as connection:
        moment, busy = now(connection), _running(connection)
        found = {name: Queue(name, offer, Counter()) for name, offer in online_offers(connection, moment).items()}
        for row in connection.execute(select(*columns).where(_HERE, workers.c.online_until >= moment)):
            found[row.queue].states[_state(row, moment, busy=row.id in busy)] += 1
    return list(found.values())


def _is_quarantined(row: Row[Any]) -> bool:
    return bool(row.canaries_owed or row.unfit)


def _standing(row: Row[Any]) -> Standing:
    return Standing(drained=row.drained, quarantined=_is_quarantined(row), canary_wanted=row.canary_wanted)


def _same_device(row: Row[Any]) -> ColumnElement[bool]:
    """Give the condition that matches a worker, and those that had its device before it started."""
    return or_(workers.c.id == row.id, and_(workers.c.name == row.name, workers.c.last_heartbeat <= row.started_at))


def online_offers(connection: Connection, moment: datetime) -> dict[str, WorkerOffer]:
    """Read what the online workers can do, by queue. The cost does not grow with workers that are alike."""
    one_each = select(func.min(workers.c.id)).where(_HERE, workers.c.online_until >= moment).group_by(workers.c.queue)
    rows = connection.execute(select(workers.c.queue, workers.c.offer).where(workers.c.id.in_(one_each)))
    return {row.queue: WorkerOffer.model_validate(row.offer) for row in rows}


def _seen(moment: datetime, online_seconds: float) -> dict[str, Any]:
    return {"last_heartbeat": moment, "online_until": moment + timedelta(seconds=online_seconds)}


def _running(connection: Connection) -> dict[str, Row[Any]]:
    """Give each busy worker's run. One that makes an expectation has only a job."""
    on_runs = select(runs.c.worker_id, runs.c.id, runs.c.job_id).where(runs.c.state == "running")
    others = (select(one.c.worker_id, null(), one.c.job_id).where(one.c.state == "running") for one in (shared, looks))
    return {run.worker_id: run for run in connection.execute(on_runs.union_all(*others))}


def _state(row: Row[Any], moment: datetime, *, busy: bool) -> WorkerState:
    if row.online_until < moment:
        return "offline"
    if _is_quarantined(row):
        return "quarantined"
    if row.drained or row.stopping:
        return "draining" if busy else "drained"
    return "busy" if busy else "idle"


def _sign_off(connection: Connection, ids: list[str]) -> None:
    connection.execute(update(workers).where(workers.c.id.in_(ids)).values(signed_off=True))
    dropped = (runs.c.worker_id.in_(ids), runs.c.state == "running")
    connection.execute(update(runs).where(*dropped).values(lease_ends_at=runs.c.started_at))
    expectations.end_leases(connection, ids)
    closer_looks.give_up(connection, ids)


def _flag_runs(connection: Connection, worker: Row[Any]) -> int:
    """Mark as suspect the runs that the device began after its last good canary, in this process or an earlier one.

    So are those that were judged by an expectation which it began since, and no further run gets such a one.
    """
    family = connection.execute(select(workers.c.id, workers.c.last_good_canary).where(_same_device(worker))).all()
    ids, good = [one.id for one in family], [one.last_good_canary for one in family if one.last_good_canary]
    its_runs, its_expectations = (
        and_(table.c.worker_id.in_(ids), *([table.c.started_at >= max(good)] if good else []))
        for table in (runs, shared)
    )
    judged_by_it = runs.c.job_id.in_(select(shared.c.job_id).where(its_expectations, shared.c.state.not_in(OPEN)))
    flag = update(runs).where(~runs.c.suspect, runs.c.state.in_(("running", "finished"))).values(suspect=True)
    flag = flag.returning(runs.c.id)
    flagged = [run_id for these in (its_runs, judged_by_it) for run_id in connection.scalars(flag.where(these))]
    states.reconsider(connection, flagged)
    # Without the worker's id, a later failure does not flag the runs that did without it.
    state = case((shared.c.state == "made", "spent"), else_=shared.c.state)
    connection.execute(
        update(shared).where(its_expectations, shared.c.state.not_in(OPEN)).values(state=state, worker_id=None)
    )
    return len(flagged)
