"""The fleet's rules, with the test in the workers' place. On SQLite and on Postgres."""

import uuid
from contextlib import closing

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import normcheck
from normcheck.errors import InputError
from normcheck.sandbox.host import this_host
from normcheck.schema.broker import celery_settings
from normcheck.schema.fleet import Device, WorkerOffer
from normcheck_api.app import create_app
from normcheck_api.reconciler import reconcile
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from normcheck_api.store import queue, workers
from support import models


class Fleet:
    def __init__(self, service, model):
        self.service, self.model = service, model
        self.http = TestClient(create_app(service), base_url="http://127.0.0.1")

    def offer(self, name="lab/cpu", version=normcheck.__version__):
        devices = [Device(target="onnx:cpu", kind="cpu", available=True)]
        host = this_host().model_copy(update={"normcheck": version})
        return WorkerOffer(name=name, host=host, devices=devices, references=devices)

    def start(self, name="lab/cpu"):
        worker = uuid.uuid4().hex
        self.http.put(f"/workers/{worker}", json=self.offer(name).model_dump()).raise_for_status()
        return worker

    def post(self, worker, verb, **body):
        response = self.http.post(f"/workers/{worker}/{verb}", json=body).raise_for_status()
        return response.json() if response.content else None

    def submit(self, **fields):
        data = {"target": "onnx:cpu", "checks": "none", **fields}
        return (
            self.http.post("/jobs", data=data, files={"model": ("m.onnx", self.model)}).raise_for_status().json()["id"]
        )

    def finish(self, worker, claim, outcome="pass"):
        assert self.post(worker, "finish", lease=claim, result={"outcome": outcome})["held"]

    def do_one(self, worker):
        job = self.submit()
        self.finish(worker, self.post(worker, "claim"))
        return job

    def canary(self, worker, passed):
        return self.post(worker, "canary", passed=passed, message="said the canary")

    def run_of(self, job):
        return self.http.get(f"/jobs/{job}").json()["runs"][0]

    def listed(self):
        return {worker["id"]: worker for worker in self.http.get("/workers").json()["workers"]}

    def state(self, worker):
        return self.listed()[worker]["state"]

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return {(one.name, *(value for _, value in sorted(one.labels.items()))): one.value for one in samples}


@pytest.fixture(params=["sqlite", "postgres"])
def fleet(request, tmp_path):
    url = request.getfixturevalue("postgres")() if request.param == "postgres" else None
    with closing(Service.open(Settings(data_dir=tmp_path, database_url=url))) as service:
        yield Fleet(service, models.two_outputs(tmp_path / "m.onnx").read_bytes())


def test_runs_start_by_priority_and_then_by_age(fleet):
    worker = fleet.start()
    low, first, second, high = (fleet.submit(priority=priority) for priority in (-1, 0, 0, 5))
    order = []
    while claim := fleet.post(worker, "claim"):
        assert fleet.post(worker, "claim") == claim, "the first answer may have been lost"
        order.append(claim["job_id"])
        fleet.finish(worker, claim)
    assert order == [high, first, second, low]


def test_a_drain_lets_the_run_end_and_outlasts_a_restart(fleet):
    worker, running, waiting, impatient = fleet.start(), fleet.submit(), fleet.submit(), fleet.submit(queue_timeout=0)
    claim = fleet.post(worker, "claim")
    assert fleet.post(worker, "heartbeat", lease=claim)["held"]
    assert not fleet.post(worker, "heartbeat", lease=claim | {"attempt": 2})["held"]
    seen = fleet.post(worker, "drain")
    assert (seen["state"], seen["run_id"], seen["job_id"]) == ("draining", claim["run_id"], running)
    fleet.finish(worker, claim)
    assert (fleet.state(worker), fleet.post(worker, "claim")) == ("drained", None)
    reconcile(fleet.service)
    assert (fleet.run_of(waiting)["state"], "drained" in fleet.run_of(waiting)["message"]) == ("queued", True)
    assert fleet.run_of(impatient)["outcome"] == "unavailable"

    fleet.http.delete(f"/workers/{worker}")
    again, other = fleet.start(), fleet.start("lab/cuda.0")
    assert {key: one["state"] for key, one in fleet.listed().items()} == {again: "drained", other: "idle"}
    assert fleet.post(again, "resume")["state"] == "idle"
    assert fleet.post(again, "claim")["job_id"] == waiting
    assert fleet.state(fleet.start()) == "idle"
    assert fleet.http.post(f"/workers/{worker}/drain").status_code == 404


def test_a_failed_canary_flags_only_its_devices_runs_since_the_last_good_one(fleet):
    worker, other = fleet.start(), fleet.start("lab/cuda.0")
    vouched = fleet.do_one(worker)
    fleet.canary(worker, True)
    before_restart, elsewhere = fleet.do_one(worker), fleet.do_one(other)
    fleet.http.delete(f"/workers/{worker}")
    worker = fleet.start()
    assert not fleet.canary(worker, None)["quarantined"]
    crashed, claim = fleet.submit(), fleet.post(worker, "claim")
    assert fleet.canary(worker, False)["quarantined"]
    fleet.finish(worker, claim, "crash")

    flags = [fleet.run_of(job)["suspect"] for job in (vouched, before_restart, crashed, elsewhere)]
    assert flags == [False, True, True, False]
    fleet.submit()
    assert (fleet.state(worker), fleet.post(worker, "claim"), fleet.state(other)) == ("quarantined", None, "idle")


def test_the_ways_out_of_quarantine(fleet):
    worker = fleet.start()
    results = (False, True, True, False, True, None, True, True)
    assert [fleet.canary(worker, passed)["quarantined"] for passed in results] == [True] * 7 + [False]

    fleet.canary(worker, False)
    assert fleet.post(worker, "resume")["state"] == "quarantined"
    assert fleet.post(worker, "heartbeat")["canary_wanted"]
    assert fleet.canary(worker, True) == {"drained": False, "quarantined": False, "canary_wanted": False}

    fleet.canary(worker, False)
    restarted = fleet.start()
    assert fleet.state(restarted) == "quarantined"
    assert not fleet.canary(restarted, True)["quarantined"]


def test_a_worker_of_another_version_is_told_so(fleet):
    major, minor, _ = normcheck.__version__.split(".")
    path = f"/workers/{uuid.uuid4().hex}"
    refused = fleet.http.put(path, json={"host": {"normcheck": "99.0.0"}, "shape": "of the future"})
    assert refused.status_code == 409
    assert all(version in refused.json()["detail"] for version in ("99.0.0", normcheck.__version__))
    assert fleet.http.put(path, json=fleet.offer(version=f"{major}.{minor}.99").model_dump()).status_code == 200

    # It registered before the service was upgraded.
    workers.register(fleet.service.database, old := uuid.uuid4().hex, fleet.offer(version="0.0.1"), 60)
    assert [fleet.http.post(f"/workers/{old}/{verb}", json={}).status_code for verb in ("claim", "heartbeat")] == [
        409
    ] * 2


def test_the_run_of_a_replaced_worker_does_not_wait_for_its_lease(fleet):
    dead, alive, job = fleet.start(), fleet.start("lab/cuda.0"), fleet.submit()
    fleet.post(dead, "claim")
    successor = fleet.start()
    workers.remove_replaced(fleet.service.database, silent_seconds=-1)
    queue.expire_leases(fleet.service.database)
    assert (fleet.run_of(job)["state"], fleet.listed().keys()) == ("queued", {alive, successor})


def test_a_password_that_breaks_the_brokers_url_is_named():
    assert celery_settings("redis://:ab%2Fcd@127.0.0.1:6379/0")
    with pytest.raises(InputError, match="%2F"):
        celery_settings("redis://:ab/cd@127.0.0.1:6379/0")


def test_metrics(fleet):
    worker = fleet.start()
    assert fleet.metrics()["normcheck_queue_depth", "onnx:cpu"] == 0
    fleet.do_one(worker)
    fleet.submit(target="onnx:cpu,precision=f16")
    queue.claim(fleet.service.database, "gone", fleet.offer(), lease_seconds=-1)
    reconcile(fleet.service)
    fleet.finish(worker, fleet.post(worker, "claim"), "mismatch")
    fleet.http.post(f"/jobs/{fleet.submit()}/cancel")
    oldest, _ = fleet.submit(), fleet.submit()

    found = fleet.metrics()
    assert [found["normcheck_runs_total", outcome, "onnx:cpu"] for outcome in ("pass", "mismatch", "cancelled")] == [
        1
    ] * 3
    assert found["normcheck_run_retries_total", "onnx:cpu"] == 1
    assert (
        found["normcheck_run_seconds_count", "onnx:cpu"]
        == found["normcheck_run_seconds_bucket", "600", "onnx:cpu"]
        == 2
    )
    assert (found["normcheck_queue_depth", "onnx:cpu"], found["normcheck_workers", "idle"]) == (2, 1)
    assert found["normcheck_run_seconds_sum", "onnx:cpu"] > 0
    assert (
        0
        < found["normcheck_queue_age_seconds", "onnx:cpu"]
        < found["normcheck_worker_heartbeat_age_seconds", "lab/cpu"]
    )
    [backlog] = fleet.http.get("/workers").json()["backlog"]
    assert (backlog["depth"], backlog["oldest_at"]) == (2, fleet.http.get(f"/jobs/{oldest}").json()["created_at"])


def fail(fleet, worker, how):
    """Let a worker claim a run, and fail it for the lab's reasons."""
    claim = fleet.post(worker, "claim")
    result = {"outcome": "error", "message": "no disk"}
    assert fleet.post(worker, "finish", lease=claim, result=result, lab_fault=how)["held"]
    return claim["job_id"]


def test_a_run_passes_every_sick_worker_but_a_doubtful_failure_gets_only_one_more(fleet):
    *sick, healthy = (fleet.start(f"lab{number}/cpu") for number in range(5))
    job = fleet.submit()
    for worker in sick:
        assert (fail(fleet, worker, "proven"), fleet.post(worker, "claim")) == (job, None)
    assert "Place 1 in the queue" in fleet.http.get(f"/ui/jobs/{job}").text
    # Those four do not use up the attempts that a lost lease may take.
    queue.claim(fleet.service.database, healthy, fleet.offer(), -1)
    queue.expire_leases(fleet.service.database)
    fleet.finish(healthy, fleet.post(healthy, "claim"))
    run = fleet.run_of(job)
    assert (run["outcome"], [one["fault"] for one in run["attempts"]]) == ("pass", ["no disk"] * 4 + [None] * 2)

    for _ in range(4):
        job = fleet.submit()
        assert [fail(fleet, worker, "suspected") for worker in sick[:2]] == [job, job]
        assert fleet.run_of(job)["outcome"] == "error"
    assert {one["state"] for one in fleet.listed().values()} == {"idle"}


def test_a_failed_run_never_waits_for_a_worker_that_is_not_there(fleet):
    worker, other, job = fleet.start(), fleet.start("other/cpu"), fleet.submit()
    fail(fleet, worker, "proven")
    fleet.post(other, "drain")
    assert fail(fleet, worker, "proven") == job
    assert (fleet.run_of(job)["outcome"], fleet.run_of(job)["message"]) == ("error", "no disk")


def test_a_worker_that_keeps_failing_what_another_does_is_out_until_its_next_canary(fleet):
    worker, other = fleet.start(), fleet.start("other/cpu")
    earlier, states = fleet.do_one(worker), []
    for _ in range(3):
        fleet.submit()
        fail(fleet, worker, "suspected")
        fleet.finish(other, fleet.post(other, "claim"))
        states.append(fleet.state(worker))
    fleet.submit()
    assert (states, fleet.post(worker, "claim")) == (["idle", "idle", "quarantined"], None)
    assert ("3 runs" in fleet.http.get("/ui/fleet").text, fleet.run_of(earlier)["suspect"]) == (True, False)
    assert not fleet.canary(worker, True)["quarantined"]
    assert fleet.post(worker, "claim")
