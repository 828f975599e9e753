"""A process that stops inside a transaction holds nobody up for long. On Postgres."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pytest
from sqlalchemy import text

from normcheck_api.store import database as connections
from normcheck_api.store import jobs, queue, totals
from normcheck_api.store.database import Database, DatabaseDownError
from support.running import eventually
from support.stored import offer, queue_job, result

TARGET = "onnx:cpu"


@pytest.fixture
def database(postgres):
    database = Database(postgres())
    database.migrate()
    yield database
    database.close()


def bound(database, monkeypatch, idle, lock):
    monkeypatch.setattr(connections, "IDLE_SECONDS", idle)
    monkeypatch.setattr(connections, "LOCK_SECONDS", lock)
    database.close()


@contextmanager
def paused(monkeypatch, database, call):
    """Make a call that stops before its commit until the block ends. Gives its future."""
    reached, go_on, write = threading.Event(), threading.Event(), database.write

    @contextmanager
    def stopping():
        with write() as connection:
            yield connection
            if not reached.is_set():
                reached.set()
                go_on.wait(60)

    monkeypatch.setattr(database, "write", stopping)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        assert reached.wait(60)
        try:
            yield future
        finally:
            go_on.set()


def claimed(database, name):
    queue_job(database, name, [TARGET])
    return queue.claim(database, name, offer(TARGET), 60)


def passes(database):
    return sum(total.runs for total in totals.counted(database) if total.outcome == "pass")


def test_runs_share_no_row_with_a_paused_finish_claim_or_count(database, monkeypatch):
    bound(database, monkeypatch, idle=60, lock=0.2)
    first = claimed(database, "first")

    def do_one(name):
        assert queue.finish(database, name, claimed(database, name), result())
        totals.add_up(database)

    with paused(monkeypatch, database, lambda: queue.finish(database, "first", first, result())):
        do_one("second")
    queue_job(database, "third", [TARGET])
    with paused(monkeypatch, database, lambda: queue.claim(database, "third", offer(TARGET), 60)):
        do_one("fourth")
    assert queue.finish(database, "third", queue.held_by(database, "third"), result())
    with paused(monkeypatch, database, lambda: totals.add_up(database)):
        do_one("fifth")
    assert passes(database) == 5
    totals.add_up(database)
    assert passes(database) == 5


def test_a_paused_transaction_loses_its_locks_and_nobody_waits_for_it_long(database, monkeypatch):
    bound(database, monkeypatch, idle=1.5, lock=0.05)
    claim = claimed(database, "w")

    def finish():
        return queue.finish(database, "w", claim, result())

    def finished():
        with suppress(DatabaseDownError):
            return finish()

    with paused(monkeypatch, database, finish) as first:
        with pytest.raises(DatabaseDownError, match="lock"):
            finish()
        eventually(finished)
    assert isinstance(first.exception(), DatabaseDownError)
    assert (passes(database), jobs.get(database, claim.job_id).verdict) == (1, "pass")


def test_so_does_one_that_is_paused_within_a_batch_of_statements(database, monkeypatch):
    bound(database, monkeypatch, idle=0.2, lock=0.05)
    claim = claimed(database, "w")
    url = database.engine.url.set(drivername="postgresql").render_as_string()

    def finished():
        database.end_stalled_sessions()
        with suppress(DatabaseDownError):
            return queue.finish(database, "w", claim, result())

    stalled = psycopg.connect(url, application_name="normcheck")
    stalled.execute("SET idle_in_transaction_session_timeout = 200")
    stalled.execute("SELECT 1 FROM runs FOR UPDATE")
    stalled.pgconn.enter_pipeline_mode()
    stalled.pgconn.send_query_params(b"SELECT 1", None)
    stalled.pgconn.send_flush_request()
    stalled.pgconn.flush()
    time.sleep(0.5)
    with pytest.raises(DatabaseDownError):
        queue.finish(database, "w", claim, result())
    eventually(finished)
    stalled.close()


def test_a_claim_waits_for_a_run_whose_deadline_is_being_changed(database, monkeypatch):
    bound(database, monkeypatch, idle=60, lock=60)
    high, worker = queue_job(database, "high", [TARGET], priority=50), offer(TARGET)

    def is_waiting():
        with database.read() as connection:
            return connection.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    with ThreadPoolExecutor(1) as pool:
        with paused(monkeypatch, database, lambda: queue.watch_unserved(database, queue.backlog(database), [worker])):
            queue_job(database, "low", [TARGET], priority=-50)
            claim = pool.submit(queue.claim, database, "w", worker, 60)
            eventually(lambda: claim.done() or is_waiting())
        assert claim.result().job_id == high
