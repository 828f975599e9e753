"""What pruning keeps and removes, on SQLite with a folder and on Postgres with S3."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import select, update

from normcheck.cache.blobs import sha256_of
from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import Device, WorkerOffer
from normcheck.schema.results import RunResult
from normcheck.schema.spec import JobSpec
from normcheck_api.app import create_app
from normcheck_api.pruning import prune
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from normcheck_api.store import baselines, jobs, queue, retention, schema
from support.running import eventually

DEVICES = [Device(target="onnx:cpu", kind="cpu", available=True)]
WORKER = WorkerOffer(name="w", host=this_host(), devices=DEVICES, references=DEVICES)
LONG_AGO = datetime.now(UTC) - timedelta(days=100)


@pytest.fixture(params=["folder", "s3"])
def open_service(request, tmp_path, monkeypatch):
    """Each call is one more API process on the same database and blobs."""
    settings = {"data_dir": tmp_path}
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        settings |= {"database_url": request.getfixturevalue("postgres")(), "blob_url": s3.new_place()[0]}
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
    with ExitStack() as stack:
        yield lambda **more: stack.enter_context(closing(Service.open(Settings(**settings, **more))))


def file(service, text):
    return {"filename": text, "sha256": service.blobs.add([text.encode()])}


def stored(service, *texts):
    """Without taking a hold, as `has` would."""
    return [text for text in texts if service.blobs._stored_size(hashlib.sha256(text.encode()).hexdigest())]


def add(service, model, result=None, reproducer=None, **fields):
    spec = JobSpec(model=file(service, model), targets=["onnx:cpu"], name="net", **fields)
    job_id = jobs.create(service.database, spec, None, [WORKER], 600, None).id
    if result:
        claim = queue.claim(service.database, "w", WORKER, 60)
        result = RunResult(outcome=result) if isinstance(result, str) else result
        assert queue.finish(service.database, "w", claim, result, reproducer and file(service, reproducer)["sha256"])
    return job_id


def let_time_pass(service):
    with service.database.write() as connection:
        connection.execute(update(schema.jobs).where(schema.jobs.c.state == "finished").values(finished_at=LONG_AGO))
        connection.execute(update(schema.blobs).values(held_until=LONG_AGO))


def test_old_files_go_but_not_those_of_baselines_or_of_other_jobs(open_service):
    service = open_service(keep_branches="main, release/*")
    add(service, "superseded", "pass", branch="main")
    add(service, "shared", "pass", branch="main")
    head = add(
        service, "head", "pass", branch="main", external_data=[file(service, "weights")], inputs=[file(service, "x")]
    )
    add(service, "failed", "mismatch", branch="main")
    add(service, "feature", "pass", branch="feature")
    add(service, "labelled", "mismatch", labels={"keep": "true"})
    file(service, "never used")
    let_time_pass(service)
    add(service, "shared", "mismatch")
    add(service, "queued", base={"model": file(service, "base")})
    with service.database.write() as connection:
        connection.execute(update(schema.blobs).values(held_until=LONG_AGO))
    file(service, "on its way")
    gone = ["superseded", "x", "failed", "feature", "never used"]
    kept = ["shared", "head", "weights", "labelled", "queued", "base", "on its way"]

    foreseen = prune(service, 30, dry_run=True)
    assert stored(service, *gone, *kept) == gone + kept
    assert jobs.get(service.database, head).pruned_at is None
    report = prune(service, 30, dry_run=False)
    assert stored(service, *gone, *kept) == kept
    assert report.model_dump(exclude={"dry_run", "before"}) == foreseen.model_dump(exclude={"dry_run", "before"})
    assert (report.jobs, report.removed.blobs, report.removed.bytes) == (5, 5, len("".join(gone)))
    assert (report.kept_for_baselines.blobs, report.kept_for_grace.blobs) == (2, 1)
    again = prune(service, 30, dry_run=False)
    assert (again.jobs, again.removed.blobs) == (0, 0)
    spec = JobSpec(model=file(service, "next"), targets=["onnx:cpu"], name="net", baseline="main")
    assert baselines.resolve(service.database, spec, service.blobs.has).base.job == head


def test_a_pruned_job_keeps_its_summary_and_history_and_says_what_became_of_the_rest(open_service):
    service = open_service()
    norms = [{"linf": 0.1, "cosine": 0.5}, {"linf": 0.2, "cosine": 0.9}, {"linf": 0.7, "cosine": 0.8}]
    outputs = [{"name": f"y{n}", "input_set": "0", "passed": n == 1, **one} for n, one in enumerate(norms)]
    result = RunResult(
        outcome="mismatch",
        message="y0 is wrong.",
        log="chatter",
        checks=[{"name": "first_run", "passed": False, "outputs": outputs}],
        latency={"p50_ms": 2, "samples_ms": [1, 2, 3]},
        environment={"host": this_host(), "runtime": "onnx", "device": "cpu"},
        diagnosis={"cause": "node", "message": "n1", "nodes": ["n1"], "command": "normcheck run ."},
    )
    job_id = add(service, "model", result, reproducer="zip")
    let_time_pass(service)
    http = TestClient(create_app(service), base_url="http://127.0.0.1")
    [before] = http.get(f"/jobs/{job_id}").json()["runs"]
    [summary], series = http.get("/jobs").json()["jobs"], http.get("/series").raise_for_status().json()
    assert http.get(before["diagnosis"]["reproducer"]).content == b"zip"

    assert "NORMCHECK_RETENTION_DAYS" in http.post("/prune", json={}).json()["detail"]
    assert http.post("/prune", json={"days": 101}).json()["jobs"] == 0
    assert stored(service, "model", "zip") == ["model", "zip"]
    assert http.post("/prune", json={"days": 99}).json()["jobs"] == 1

    job = http.get(f"/jobs/{job_id}").json()
    [run] = job["runs"]
    assert job["pruned_at"]
    assert http.get("/jobs").json()["jobs"] == [summary | {"pruned_at": job["pruned_at"]}]
    assert http.get("/series").json() == series
    assert RunResult(**run).worst_norms() == result.worst_norms()
    assert [output["name"] for output in run["checks"][0]["outputs"]] == ["y0", "y2"]
    assert (run["message"], run["log"], run["environment"]) == ("y0 is wrong.", "", before["environment"])
    assert run["latency"] == before["latency"] | {"samples_ms": []}
    assert (run["diagnosis"]["nodes"], run["diagnosis"]["reproducer"]) == (["n1"], None)
    answer = http.get(before["diagnosis"]["reproducer"])
    assert (answer.status_code, "retention" in answer.text) == (410, True)
    assert stored(service, "model", "zip") == []
    with service.database.read() as connection:
        assert not connection.execute(select(schema.comparisons)).all()


def test_a_blob_that_is_asked_for_after_the_survey_stays(open_service, monkeypatch):
    pruner, other = open_service(), open_service()
    asked, _ = file(pruner, "asked"), file(pruner, "other")
    let_time_pass(pruner)
    survey = retention.survey

    def survey_and_then_ask(*arguments):
        found = survey(*arguments)
        assert other.blobs.has(asked["sha256"])
        return found

    monkeypatch.setattr(retention, "survey", survey_and_then_ask)
    assert prune(pruner, 0, dry_run=False).removed.blobs == 1
    assert stored(pruner, "asked", "other") == ["asked"]


@pytest.mark.parametrize("uploads", [False, True])
def test_whoever_comes_during_a_removal_waits_for_it(open_service, monkeypatch, uploads):
    pruner, other = open_service(), open_service()
    sha256, remove, late = file(pruner, "blob")["sha256"], pruner.blobs.remove, []
    let_time_pass(pruner)
    with ThreadPoolExecutor() as pool:

        def remove_slowly(sha256):
            late.append(pool.submit(other.blobs.add, [b"blob"]) if uploads else pool.submit(other.blobs.has, sha256))
            threading.Event().wait(0.3)
            remove(sha256)

        monkeypatch.setattr(pruner.blobs, "remove", remove_slowly)
        prune(pruner, 0, dry_run=False)
    assert (late[0].result(), stored(pruner, "blob")) == ((sha256, ["blob"]) if uploads else (False, []))


def test_two_processes_share_the_work_and_prune_by_themselves(open_service, monkeypatch):
    monkeypatch.setattr(retention, "_JOBS_AT_ONCE", 2)
    first, second = open_service(), open_service(retention_days=1e-5)
    for number in range(9):
        add(first, f"model {number}", "mismatch")
    let_time_pass(first)
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda service: prune(service, 30, dry_run=False), (first, second)))
    assert (sum(report.jobs for report in reports), sum(report.removed.blobs for report in reports)) == (9, 9)
    job_id = add(first, "later", "mismatch")
    with TestClient(create_app(second)):
        assert eventually(lambda: jobs.get(first.database, job_id).pruned_at)


@pytest.mark.parametrize("open_service", ["s3"], indirect=True)
def test_a_large_data_set_is_hashed_for_a_verdict_or_after_a_change_and_not_for_each_plan(open_service, monkeypatch):
    service, content, hashed = open_service(), b"x" * 2**20, []
    dataset = {"filename": "val.npz", "sha256": service.blobs.add([content])}
    spec = JobSpec(model=file(service, "model"), targets=["onnx:cpu"], dataset=dataset)
    monkeypatch.setattr("normcheck.cache.blobs.sha256_of", lambda path: hashed.append(path) or sha256_of(path))

    def is_hashed(**how):
        hashed.clear()
        with service.blobs.lend(spec, **how) as locate:
            assert locate(spec.dataset).read_bytes() == content
            return locate(spec.dataset) in hashed

    is_hashed(weights=False)  # this fetches it, and checks it as it streams in
    assert [is_hashed(weights=False), is_hashed(weights=True)] == [False, True]
    service.blobs.path(dataset["sha256"]).write_bytes(b"rot")
    assert is_hashed(weights=False)
