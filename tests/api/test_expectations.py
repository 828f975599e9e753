"""Who makes a job's expectation, and what becomes of its blob. The test stands in for the workers."""

import hashlib
import io
import uuid
import zipfile
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import update

from normcheck.schema.fleet import EXPECTATION_MANIFEST, Device
from normcheck_api.app import create_app
from normcheck_api.pruning import prune, remove_spent_expectations
from normcheck_api.reconciler import reconcile
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from normcheck_api.store import schema
from normcheck_workers.offers import NativeCode, make_offers
from support import models
from support.servers import bearer

ADMIN = "an-admin-token-for-tests"
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
CPU = Device(target="onnxruntime:cpu", kind="cpu", available=True, id="cpu")


def on(board):
    return f"onnxruntime:cpu,board={board}"


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "{}")
    return content.getvalue()


class Worker:
    """With a token of its own."""

    def __init__(self, lab, device, **changes):
        board = CPU.model_copy(update={"target": on(device), "id": f"{device}.cpu", "board": device})
        [offer] = make_offers([CPU] if device == "cpu" else [CPU, board], NativeCode(), [device], host_name="lab")
        self.http, self.id = lab.http, uuid.uuid4().hex
        self.headers = bearer(lab.service.authenticator.issue(device, "worker").secret)
        offer = offer.model_dump(mode="json") | changes
        self.http.put(f"/workers/{self.id}", json=offer, headers=self.headers).raise_for_status()

    def post(self, verb, **body):
        response = self.http.post(f"/workers/{self.id}/{verb}", json=body, headers=self.headers).raise_for_status()
        return response.json() if response.content else None

    def make(self, claim, content=None):
        sha256 = hashlib.sha256(content := content or zipped(EXPECTATION_MANIFEST)).hexdigest()
        self.http.put(f"/blobs/{sha256}", content=content, headers=self.headers).raise_for_status()
        assert claim["makes_expectation"]
        assert self.post("expectation", lease=claim, sha256=sha256)["held"]
        return sha256

    def may_read(self, sha256):
        return self.http.get(f"/blobs/{sha256}", headers=self.headers).is_success

    def finish(self, claim):
        assert self.post("finish", lease=claim, result={"outcome": "pass"})["held"]


class Lab:
    def __init__(self, service, model):
        self.service, self.model = service, model
        self.http = TestClient(create_app(service), base_url="http://127.0.0.1", headers=bearer(ADMIN))

    def submit(self, *targets, **fields):
        response = self.http.post("/jobs", data={"target": targets, **fields}, files={"model": ("m.onnx", self.model)})
        return response.raise_for_status().json()["id"]

    def runs(self, job):
        return self.http.get(f"/jobs/{job}").json()["runs"]

    def age(self, table, column):
        with self.service.database.write() as connection:
            connection.execute(update(table).where(table.c[column].is_not(None)).values({column: LONG_AGO}))
        reconcile(self.service)


@pytest.fixture(params=["sqlite", "postgres"])
def lab(request, tmp_path):
    url = request.getfixturevalue("postgres")() if request.param == "postgres" else None
    with closing(Service.open(Settings(data_dir=tmp_path, database_url=url, admin_token=ADMIN))) as service:
        yield Lab(service, models.two_outputs(tmp_path / "m.onnx").read_bytes())


def test_a_cpu_makes_it_once_for_eight_boards_and_its_blob_lasts_as_long_as_the_job(lab):
    cpu, other, boards = Worker(lab, "cpu"), Worker(lab, "cpu"), [Worker(lab, f"b{n}") for n in range(8)]
    job = lab.submit(*(on(f"b{n}") for n in range(8)))
    assert boards[0].post("claim") is None
    claim = cpu.post("claim")
    assert (cpu.post("claim"), other.post("claim"), boards[0].post("claim")) == (claim, None, None)
    assert (cpu.post("heartbeat", lease=claim)["held"], "lab/cpu" in lab.runs(job)[0]["message"]) == (True, True)
    assert f"/ui/jobs/{job}" in lab.http.get("/ui/fleet").text
    model = claim["spec"]["model"]["sha256"]
    assert (cpu.may_read(model), other.may_read(model)) == (True, False)
    sha256 = cpu.make(claim)
    assert (cpu.post("claim"), cpu.may_read(model), boards[0].may_read(sha256)) == (None, False, False)

    lab.age(schema.blobs, "held_until")
    assert prune(lab.service, 0, dry_run=False).removed.blobs == 0
    for board in boards:
        claim = board.post("claim")
        assert (claim["makes_expectation"], claim["expectation_sha256"], board.may_read(sha256)) == (
            False,
            sha256,
            True,
        )
        board.finish(claim)
    lab.age(schema.blobs, "held_until")
    remove_spent_expectations(lab.service)
    assert (lab.service.blobs.has(sha256), lab.service.blobs.has(model)) == (False, True)
    # The verdicts rest on that processor.
    cpu.post("canary", passed=False, message="wrong")
    assert all(run["suspect"] for run in lab.runs(job))


def test_runs_go_ahead_whatever_becomes_of_the_cpu(lab):
    cpu, board = Worker(lab, "cpu"), Worker(lab, "pi")

    def goes_ahead_alone():
        claim = board.post("claim")
        assert (claim["makes_expectation"], claim["expectation_sha256"]) == (False, None)
        board.finish(claim)

    lab.submit(on("pi"))
    for attempt in (1, 2):  # it falls silent
        claim = cpu.post("claim")
        assert (claim["attempt"], board.post("claim")) == (attempt, None)
        lab.age(schema.expectations, "lease_ends_at")
        assert not cpu.post("expectation", lease=claim, sha256=None)["held"]
    goes_ahead_alone()

    lab.submit(on("pi"))  # it stays busy
    lab.age(schema.expectations, "queued_at")
    goes_ahead_alone()

    lab.submit(on("pi"))  # it fails
    cpu.post("expectation", lease=cpu.post("claim"), sha256=None)
    goes_ahead_alone()

    lab.submit(on("pi"))  # it names a blob that is something else
    cpu.make(cpu.post("claim"), zipped("weights"))
    goes_ahead_alone()

    job = lab.submit(on("pi"))
    claim = cpu.post("claim")
    lab.http.post(f"/jobs/{job}/cancel")
    assert not cpu.post("heartbeat", lease=claim)["held"]

    lab.submit(on("pi"))  # it signs off
    assert cpu.post("claim")["makes_expectation"]
    lab.http.delete(f"/workers/{cpu.id}")
    reconcile(lab.service)
    goes_ahead_alone()


def test_a_failed_run_gets_its_closer_look_from_the_maker_or_else_is_told_to_take_it(lab):
    cpu, other, board = Worker(lab, "cpu"), Worker(lab, "cpu"), Worker(lab, "pi")
    job = lab.submit(on("pi"))
    cpu.make(cpu.post("claim"))
    run, alone = board.post("claim"), {"done": True, "sha256": None}
    question = {"target": on("pi"), "subject": "0" * 64, "outputs": {"set 1": ["y\0"]}}

    def asking(worker=board):
        ask = partial(worker.post, "closer-look", id=uuid.uuid4().hex, lease=run, question=question)
        return ask, ask()

    assert asking(other)[1] == alone  # it does not hold that run
    cpu.post("canary", passed=True, message="right")
    lab.submit("onnxruntime:cpu", priority=9)
    ask, _ = asking()
    claim = cpu.post("claim")
    assert (claim["closer_look"]["outputs"], cpu.post("claim"), ask()["done"]) == (question["outputs"], claim, False)
    assert (cpu.post("heartbeat", lease=claim)["held"], other.post("heartbeat", lease=claim)["held"]) == (True, False)
    assert cpu.may_read(claim["spec"]["model"]["sha256"])
    sha256 = cpu.make(claim, zipped(f"{EXPECTATION_MANIFEST}.closer"))
    assert (ask()["sha256"], board.may_read(sha256), other.may_read(sha256)) == (sha256, True, False)

    ask, _ = asking()  # the maker stays busy
    lab.age(schema.closer_looks, "lease_ends_at")
    assert ask() == alone
    ask, _ = asking()  # it falls silent
    claim = cpu.post("claim")
    lab.age(schema.closer_looks, "lease_ends_at")
    assert (ask(), cpu.post("heartbeat", lease=claim)["held"]) == (alone, False)
    ask, _ = asking()  # the run ends
    claim = cpu.post("claim")
    board.finish(run)
    reconcile(lab.service)
    assert not cpu.post("heartbeat", lease=claim)["held"]

    lab.age(schema.blobs, "held_until")
    remove_spent_expectations(lab.service)
    with lab.service.database.read() as connection:
        assert (lab.service.blobs.has(sha256), connection.execute(schema.closer_looks.select()).all()) == (False, [])
    # The expectation is older than the last good canary, and the look is not.
    cpu.post("canary", passed=False, message="wrong")
    assert lab.runs(job)[0]["suspect"]


def test_it_is_made_only_where_another_worker_uses_it_and_in_its_turn(lab):
    first, second = Worker(lab, "b1"), Worker(lab, "b2")
    lab.submit(on("b1"), on("b2"))  # with no CPU online, one of them makes it for both
    sha256 = first.make(first.post("claim"))
    for board in (first, second):
        claim = board.post("claim")
        assert claim["expectation_sha256"] == sha256
        board.finish(claim)

    cpu, older = Worker(lab, "cpu"), Worker(lab, "old", expects_for=[])
    lab.submit(on("old"))
    assert older.post("claim")["target"] == on("old")
    lab.submit(on("nowhere"))
    lab.submit(on("b1"), checks="none")
    assert cpu.post("claim") is None
    low, own = lab.submit(on("b2")), lab.submit("onnxruntime:cpu", "onnxruntime:cpu,threads=1", priority=1)
    for _ in range(2):
        claim = cpu.post("claim")
        assert (claim["job_id"], claim["makes_expectation"]) == (own, False)
        cpu.finish(claim)
    assert cpu.post("claim")["job_id"] == low
