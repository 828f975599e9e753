"""The real stack: Postgres, Redis, the API and worker processes."""

import signal

import psycopg
import pytest

from support import models
from support.running import eventually, is_gone, pids_in


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


def test_a_trained_model_goes_through_and_lands_in_postgres(lab, minilm):
    lab.start_worker()
    lab.start_worker()
    workers = lab.http.get("/workers").json()["workers"]
    assert [worker["state"] for worker in workers] == ["idle", "idle"]
    assert len({worker["queue"] for worker in workers}) == 1
    job = lab.finished(lab.submit(minilm, "onnxruntime:cpu", "openvino:cpu", time=1))

    assert (job["verdict"], job["reference"]) == ("pass", "onnxruntime:cpu,optimize=false")
    with psycopg.connect(lab.settings["NORMCHECK_DATABASE_URL"]) as database:
        runs = database.execute(
            "SELECT target, outcome, l1, linf, l2_rel, cosine, load_ms, prepare_ms, first_ms, p50_ms, peak_memory_mb"
            " FROM runs WHERE job_id = %s ORDER BY target",
            [job["id"]],
        ).fetchall()
        compared = database.execute("SELECT DISTINCT output, passed FROM comparisons").fetchall()
    assert [run[:2] for run in runs] == [("onnxruntime:cpu", "pass"), ("openvino:cpu", "pass")]
    for _, _, l1, linf, l2_rel, cosine, *latency in runs:
        assert 0 < l1 < linf < 1e-4
        assert 0 < l2_rel < 2e-5
        assert cosine > 0.999999
        assert min(latency) > 0
    assert compared == [("last_hidden_state", True)]

    # No worker here offers them, since each was started for its CPU alone.
    absent = lab.submit(minilm, "onnxruntime:cuda", "openvino:npu", queue_timeout=1)
    assert "onnxruntime:cuda" in absent["runs"][0]["message"]
    absent = lab.finished(absent)
    assert (absent["verdict"], {run["outcome"] for run in absent["runs"]}) == ("inconclusive", {"unavailable"})


def test_a_run_outlives_a_killed_worker_and_then_a_frozen_one(lab, model, pid_dir):
    killed = lab.start_worker()
    job = lab.submit(model, "faulty:cpu,fault=gated")
    [child] = eventually(lambda: pids_in(pid_dir))
    killed.signal(signal.SIGKILL)
    eventually(lambda: is_gone(child), 10)
    frozen = lab.start_worker()
    eventually(lambda: len(pids_in(pid_dir)) == 2)
    frozen.signal(signal.SIGSTOP)
    lab.start_worker()
    (pid_dir / "go").touch()
    done = lab.finished(job)
    frozen.signal(signal.SIGCONT)
    eventually(lambda: "dropped" in frozen.log.read_text())

    assert done["verdict"] == "pass"
    assert [attempt["ending"] for attempt in done["runs"][0]["attempts"]] == ["expired", "expired", "finished"]
    assert lab.get(job) == done


def test_a_job_is_accepted_without_redis_and_runs_when_it_is_back_empty(lab, model):
    lab.start_worker()
    lab.redis.signal(signal.SIGSTOP)
    job = lab.submit(model, "onnxruntime:cpu")
    assert (lab.http.get("/healthz").status_code, lab.http.get("/readyz").status_code) == (200, 503)
    assert lab.get(job)["state"] == "queued"
    lab.redis.signal(signal.SIGKILL)
    lab.redis.popen.wait()
    lab.start_redis()
    assert lab.finished(job)["verdict"] == "pass"


def test_a_result_waits_for_the_api_and_a_stopping_worker_finishes_its_run(lab, model, pid_dir):
    job = lab.submit(model, "faulty:cpu,fault=gated,pool=bench")
    worker = lab.start_worker("--device", "cpu", "--pool", "bench")
    eventually(lambda: pids_in(pid_dir))
    lab.api.signal(signal.SIGKILL)
    worker.signal(signal.SIGTERM)
    (pid_dir / "go").touch()
    eventually(lambda: "cannot reach" in worker.log.read_text())
    lab.start_api()
    [run] = lab.finished(job)["runs"]
    assert (run["outcome"], len(run["attempts"])) == ("pass", 1)
    assert worker.popen.wait(30) == 0
    assert lab.http.get("/workers").json()["workers"] == []


def test_blobs_are_cached_on_the_worker_and_a_damaged_copy_is_fetched_again(lab, model):
    worker = lab.start_worker()

    def run_and_stat():
        assert lab.finished(lab.submit(model, "onnxruntime:cpu"))["verdict"] == "pass"
        [cached] = worker.cache.glob("blobs/*/*")
        assert cached.read_bytes() == model.read_bytes()
        return cached, cached.stat().st_mtime_ns

    first = run_and_stat()
    assert run_and_stat() == first
    first[0].write_bytes(b"rot")
    run_and_stat()
