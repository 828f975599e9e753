"""At equal priority projects take turns, and a queued run knows its place."""

import pytest

from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import Device, WorkerOffer
from normcheck.schema.results import RunResult
from normcheck.schema.spec import JobSpec
from normcheck_api.store import expectations, jobs, queue, schema, turns, workers
from normcheck_api.store.database import Database


def offer(*targets, kind="cpu"):
    devices = [Device(target=target, kind=kind, available=True) for target in targets]
    return WorkerOffer(name=kind, host=this_host(), devices=devices, references=devices, expects_for=["onnx"])


CPU, OTHER = offer("onnx:cpu", "openvino:cpu"), offer("onnxruntime:cpu", kind="gpu")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    database = Database(tmp_path / "test.db" if request.param == "sqlite" else request.getfixturevalue("postgres")())
    database.migrate()
    for one in (CPU, OTHER):
        workers.register(database, one.name, one, 600)
    yield database
    database.close()


def add(database, project, *targets, priority=0, shared=None):
    model = {"filename": "m.onnx", "sha256": "0" * 64}
    spec = JobSpec(model=model, targets=targets or ["onnx:cpu"], project=project, priority=priority)
    return jobs.create(database, spec, None, [CPU, OTHER], 600, None, of_expectation=shared).id


def take(database, worker=CPU):
    claim = queue.claim(database, worker.name, worker, 60)
    assert queue.finish(database, worker.name, claim, RunResult(outcome="pass"))
    turns.forget_old(database)
    return claim


def test_projects_take_turns_and_each_run_starts_at_its_place(database):
    ids = [add(database, "big") for _ in range(4)]
    take(database)
    ids += [
        add(database, "small", "openvino:cpu", "onnx:cpu"),
        add(database, "third"),
        add(database, "low", priority=-1),
    ]
    ids += [add(database, "big", priority=1), add(database, "small", "onnxruntime:cpu")]
    # Turns on another kind of worker cost none here.
    assert jobs.get(database, ids[-1]).runs[0].queue_place == 1
    take(database, OTHER)
    places = {run.id: run.queue_place for job in ids for run in jobs.get(database, job).runs if run.queue_place}
    claims = [take(database) for _ in places]
    assert [claim.spec.project for claim in claims] == ["big", "small", "third", "big", "small", "big", "big", "low"]
    assert [places[claim.run_id] for claim in claims] == list(range(1, 9))
    with database.read() as connection:
        assert len(connection.execute(schema.turns.select()).all()) == 5


def test_expectations_take_turns_with_each_other_and_with_runs(database):
    for project in ("big", "big", "big", "small"):
        add(database, project, "onnxruntime:cpu", shared=frozenset({"reference onnx:cpu"}))
    for _ in range(2):
        add(database, "plain")
    claims = [expectations.claim(database, "cpu", CPU, [CPU, OTHER], 60) or take(database) for _ in range(6)]
    assert [claim.spec.project for claim in claims] == ["big", "small", "plain", "big", "plain", "big"]
