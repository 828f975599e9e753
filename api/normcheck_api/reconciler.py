"""Bring the queues back in line with the database. Every API process runs one; they do not conflict."""

import logging
import threading
import time

from normcheck_api.service import Service
from normcheck_api.store import closer_looks, expectations, queue, totals, turns, workers
from normcheck_api.store.database import DatabaseDownError

logger = logging.getLogger(__name__)
_PERIOD_SECONDS = 1
_HEARTBEATS_OF_GRACE = 3
_PAUSED_TIMEOUT = 600


def reconcile(service: Service, *, judge_workers: bool = True) -> None:
    database, settings = service.database, service.settings
    database.end_stalled_sessions()
    totals.add_up(database)
    turns.forget_old(database)
    if judge_workers:
        workers.remove_replaced(database, _HEARTBEATS_OF_GRACE * settings.heartbeat_seconds)
        queue.expire_leases(database)
        expectations.expire_leases(database)
        closer_looks.expire_leases(database)
    waiting = queue.backlog(database)
    if not waiting:
        return
    queues = workers.queues(database)
    if judge_workers:
        active, paused = ([one.offer for one in queues if one.takes_runs is taking] for taking in (True, False))
        paused_timeout = _PAUSED_TIMEOUT if settings.queue_timeout is None else 0
        queue.watch_unserved(database, waiting, active, paused, paused_timeout)
    # The broker may have lost the task, or never have got it.
    tasks, unmade = [], expectations.backlog(database)
    for one in queues:
        capabilities = one.offer.capabilities()
        suitable = sum(group.runs for group in waiting if group.needs <= capabilities)
        suitable += one.offer.is_hosts_cpu and any(needs <= capabilities for needs in unmade)
        tasks += [one.name] * min(one.states["idle"], suitable)
    service.dispatcher.wake(tasks)


def reconcile_until(service: Service, stop: threading.Event) -> None:
    """Reconcile about once a second until `stop` is set."""
    # While the service was away no heartbeat could land, so silence proves nothing at first.
    grace = _HEARTBEATS_OF_GRACE * service.settings.heartbeat_seconds
    period = min(_PERIOD_SECONDS, service.settings.heartbeat_seconds)
    up_since = slept_at = time.monotonic()
    while not stop.wait(period):
        try:
            service.database.ping()
            # A frozen database or process raises nothing. It only shows as lost time.
            if time.monotonic() - slept_at > period + grace:
                up_since = time.monotonic()
            reconcile(service, judge_workers=time.monotonic() - up_since > grace)
        except DatabaseDownError as error:
            up_since = time.monotonic()
            logger.warning("%s", error)
        except Exception:
            logger.exception("reconciling failed")
        slept_at = time.monotonic()
