"""The queue's guarantees, on SQLite and on Postgres."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import Device, WorkerOffer
from normcheck.schema.results import RunResult
from normcheck.schema.spec import JobSpec
from normcheck.schema.targets import Target
from normcheck_api.store import jobs, queue, schema
from normcheck_api.store.database import Database, now
from support.stored import result, store_job

PASS = RunResult(outcome="pass", message="with a \0 in it")
EXPIRED = -1


@pytest.fixture(params=["sqlite", "postgres"])
def empty(request, tmp_path):
    database = Database(tmp_path / "test.db" if request.param == "sqlite" else request.getfixturevalue("postgres")())
    yield database
    database.close()


@pytest.fixture
def database(empty):
    empty.migrate()
    return empty


def offer(*targets, pool=None, index=0):
    devices = [Device(target=target, kind="cpu", available=True, index=index) for target in targets]
    return WorkerOffer(name="w", host=this_host(), pool=pool, devices=devices, references=devices)


CPU = offer("openvino:cpu", "onnx:cpu")


def add(database, *targets, reference=None, offers=(CPU,), timeout=600, key=None, **fields):
    spec = JobSpec(model={"filename": "m.onnx", "sha256": "0" * 64}, targets=targets or ["onnx:cpu"], **fields)
    return jobs.create(database, spec, reference and Target.parse(reference), offers, timeout, key).id


def renew(database, lease, seconds):
    with database.write() as connection:
        return queue.renew(connection, "w", lease, now(connection) + timedelta(seconds=seconds))


def test_migrations_make_the_declared_schema_and_can_run_again(database):
    job_id = add(database)
    database.migrate()
    with database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
    assert jobs.get(database, job_id).state == "queued"


def test_racing_workers_get_each_run_once_and_every_job_ends(database):
    ids = [add(database, "onnx:cpu", "openvino:cpu") for _ in range(20)]

    def work(worker):
        done = []
        while claim := queue.claim(database, worker, CPU, 60):
            assert queue.finish(database, worker, claim, PASS)
            done.append(claim.run_id)
        return done

    with ThreadPoolExecutor(6) as pool:
        done = [run for runs in pool.map(work, "abcdef") for run in runs]
    assert len(done) == len(set(done)) == 40
    assert {(job.state, job.verdict) for job in (jobs.get(database, one) for one in ids)} == {("finished", "pass")}


def test_a_worker_claims_the_oldest_run_that_it_can_do(database):
    add(database, "openvino:npu")
    add(database, "onnx:cpu,pool=lab")
    add(database, "onnx:cpu,index=1")
    add(database, reference="onnxruntime:cpu")
    first, second = add(database, "onnx:cpu,precision=f16"), add(database)
    claims = [queue.claim(database, "w", CPU, 60) for _ in range(3)]
    assert [claim and claim.job_id for claim in claims] == [first, second, None]
    assert queue.claim(database, "w", offer("onnx:cpu", pool="lab"), 60).target == "onnx:cpu,pool=lab"
    assert queue.claim(database, "w", offer("onnx:cpu", index=1), 60).target == "onnx:cpu,index=1"


def test_a_worker_back_from_a_freeze_changes_nothing(database):
    job_id = add(database)
    old = queue.claim(database, "w", CPU, EXPIRED)
    queue.expire_leases(database)
    new = queue.claim(database, "w", CPU, 60)
    assert not renew(database, old, 60)
    assert not queue.finish(database, "w", old, RunResult(outcome="mismatch"))
    assert not queue.finish(database, "other", new, RunResult(outcome="mismatch"))
    assert queue.finish(database, "w", new, PASS)
    assert not queue.finish(database, "w", new, RunResult(outcome="mismatch"))
    [run] = jobs.get(database, job_id).runs
    assert (run.outcome, [attempt.ending for attempt in run.attempts]) == ("pass", ["expired", "finished"])


def test_a_renewed_lease_holds_and_the_third_lost_one_is_an_error(database):
    job_id = add(database)
    claim = queue.claim(database, "w", CPU, EXPIRED)
    assert renew(database, claim, 60)
    queue.expire_leases(database)
    assert renew(database, claim, EXPIRED)
    for _ in range(3):
        queue.expire_leases(database)
        queue.claim(database, "w", CPU, EXPIRED)
    job = jobs.get(database, job_id)
    assert (job.verdict, job.runs[0].outcome, len(job.runs[0].attempts)) == ("inconclusive", "error", 3)


def test_the_queue_deadline_is_only_for_runs_that_nobody_can_take(database):
    behind_others, unserved = add(database, timeout=0), add(database, "openvino:npu", timeout=0)
    rescued = add(database, "openvino:cpu", offers=[], timeout=0)
    assert "openvino:npu" in jobs.get(database, unserved).runs[0].message
    queue.watch_unserved(database, queue.backlog(database), [CPU])
    runs = [jobs.get(database, job_id).runs[0] for job_id in (behind_others, rescued, unserved)]
    assert [(run.outcome, bool(run.message)) for run in runs] == [(None, False), (None, False), ("unavailable", True)]
    queue.watch_unserved(database, queue.backlog(database), [])
    assert jobs.get(database, behind_others).verdict == "inconclusive"


def test_a_waiting_run_names_what_is_missing_as_workers_come_and_keeps_its_deadline(database):
    job_id = add(database, "openvino:npu,pool=night", reference="onnx:cpu")

    def told(*offers):
        queue.watch_unserved(database, queue.backlog(database), offers)
        with database.read() as connection:
            deadline = connection.scalar(select(schema.runs.c.queue_deadline))
        return re.findall(
            "openvino:npu|night|onnx:cpu|version|software", jobs.get(database, job_id).runs[0].message
        ), deadline

    def npu(**changes):
        device = Device(target="openvino:npu", kind="npu", available=True)
        return CPU.model_copy(update={"devices": [device], "features": ["placement"], "pool": "night"} | changes)

    named, deadline = told(CPU)
    assert named == ["openvino:npu", "night"]
    assert told(CPU, npu(pool=None), npu(pool=None, references=[])) == (["night", "openvino:npu"], deadline)
    assert told(npu(features=[])) == (["version", "openvino:npu"], deadline)
    assert told(npu(references=[])) == (["onnx:cpu", "openvino:npu"], deadline)


def test_cancel_keeps_what_has_ended(database):
    job_id = add(database, "onnx:cpu", "openvino:cpu", "openvino:npu")
    queue.finish(database, "w", queue.claim(database, "w", CPU, 60), RunResult(outcome="mismatch"))
    running = queue.claim(database, "w", CPU, 60)
    queue.cancel(database, job_id)
    assert not queue.finish(database, "w", running, PASS)
    job = jobs.get(database, job_id)
    assert (job.state, job.verdict) == ("cancelled", "fail")
    assert [run.outcome for run in job.runs] == ["mismatch", "cancelled", "cancelled"]


def test_one_key_sent_at_once_makes_one_job(database):
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda _: add(database, key="k"), range(6)))) == 1
    with pytest.raises(jobs.KeyReusedError):
        add(database, key="k", seed=1)


def test_filters_take_text_as_text(database):
    odd = "x' OR '1'='1 %"
    wanted = add(database, "openvino:cpu", name=odd, branch="main", labels={"team": odd, "ci": "yes"})
    add(database, name="other", branch="main", labels={"ci": "yes"})

    def found(**filters):
        return [job.id for job in jobs.page(database, jobs.JobFilter(**filters), None, 10).jobs]

    assert found(name=odd) == found(labels=[("team", odd), ("ci", "yes")]) == found(target="openvino:cpu") == [wanted]
    assert (len(found(branch="main")), found(name="%"), found(name="\0"), found(outcome="pass")) == (2, [], [], [])


@pytest.mark.parametrize("target", [None, "openvino:cpu"])
def test_pages_by_outcome_hold_each_job_once_and_newest_first(database, target):
    pairs = [("crash", "crash"), ("pass", "crash"), ("pass", "pass"), ("crash", "pass")] * 2
    stored = [store_job(database, "m", {"onnx:cpu": result(a), "openvino:cpu": result(b)}) for a, b in pairs]
    wanted, found, cursor = jobs.JobFilter(outcome="crash", target=target), [], None
    while (page := jobs.page(database, wanted, cursor, 1)).next_cursor:
        found, cursor = found + page.jobs, int(page.next_cursor)
    crashed = [job.id for job, pair in zip(stored, pairs, strict=True) if "crash" in (pair[1:] if target else pair)]
    assert [job.id for job in found + page.jobs] == crashed[::-1]
    assert {len(job.runs) for job in found} == {2}
    # The third job has no crash, so this cursor came from another filter.
    assert [job.id for job in jobs.page(database, wanted, 3, 1).jobs] == [stored[1].id]


def test_reads_in_a_snapshot_see_one_moment(database):
    first = add(database)
    with database.snapshot() as pinned:
        assert jobs.get(pinned, first)
        second = add(database)
        assert (jobs.get(pinned, second), jobs.get(database, second).id) == (None, second)
