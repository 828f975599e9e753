"""An operator's day with a real worker, on two API processes that share Postgres and Redis."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest

from normcheck.client import Client
from normcheck.errors import InputError
from normcheck.plan.request import make_request
from normcheck.schema.fleet import Device, Standing
from normcheck.schema.options import Options
from normcheck_workers.canary import Canary, built_in_job, job_from_file
from normcheck_workers.device_engine import DeviceEngine
from normcheck_workers.offers import NativeCode, make_offers
from normcheck_workers.worker import DeviceWorker
from support import models
from support.running import cli, eventually, pids_in
from support.servers import CPU_ONLY, Lab


@pytest.fixture(scope="module")
def labs(tmp_path_factory, postgres):
    """Both migrate the empty database at once. They differ only in how often they ask for canaries."""
    folder, url = tmp_path_factory.mktemp("fleet"), postgres()
    with Lab(folder, database_url=url) as first, Lab(folder, database_url=url, canary_seconds=1) as second:
        first.start_redis()
        second.settings["NORMCHECK_BROKER_URL"] = first.settings["NORMCHECK_BROKER_URL"]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Lab.start_api, (first, second)))
        yield first, second


@pytest.fixture(scope="module")
def worker(labs):
    lab = labs[0]
    flags = ("--device", "cpu", "--host-name", "bench", "--health-file", lab.folder / "alive")
    return lab.start_worker(*flags, FAULTY_DEVICE=str(lab.folder / "device"))


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


def listed(lab, name="bench/cpu"):
    return next((one for one in lab.http.get("/workers").json()["workers"] if one["name"] == name), None)


def events(process):
    found = []
    for line in process.log.read_text().splitlines():
        with suppress(ValueError):
            found.append(json.loads(line))
    return found


def canary_on(folder, *targets, jobs=()):
    devices = [Device(target=target, kind="cpu", available=True, id="cpu") for target in targets]
    engine = DeviceEngine(make_offers(devices, NativeCode(), pool="apart", host_name="apart")[0], NativeCode())
    folder.mkdir()
    return engine, Canary(engine, [*jobs, built_in_job(folder, targets[0])])


def test_a_bad_model_leaves_a_device_in_service_and_a_bad_device_leaves_it(labs, worker, model):
    lab, other = labs
    assert eventually(lambda: listed(lab)["canary"], 120)["passed"]

    def run(target):
        return other.finished(other.submit(model, target, no_diagnose=""))

    bad_model = run("faulty:cpu,fault=segfault")
    assert (bad_model["runs"][0]["outcome"], listed(lab)["state"]) == ("crash", "idle")
    assert "faulty:cpu" in listed(lab)["canary"]["message"]
    good = run("onnxruntime:cpu")
    (lab.folder / "device").write_text("segfault")
    [crashed] = run("faulty:cpu")["runs"]
    assert (crashed["outcome"], crashed["suspect"], listed(lab)["state"]) == ("crash", True, "quarantined")
    assert not lab.get(bad_model)["runs"][0]["suspect"]
    # A canary in a quiet spell may have vouched for it.
    began, last_good = good["runs"][0]["started_at"], listed(lab)["last_good_canary"]
    assert lab.get(good)["runs"][0]["suspect"] == (began > last_good)

    waiting = lab.submit(model, "onnxruntime:cpu")
    eventually(lambda: "quarantined" in (lab.get(waiting)["runs"][0]["message"] or ""))
    shown = cli("workers", NORMCHECK_URL=lab.url).stdout
    for words in (
        "bench/cpu",
        "quarantined",
        "crash",
        "s ago",
        "openvino:cpu",
        "queued",
    ):
        assert words in shown
    (lab.folder / "device").unlink()
    assert cli("workers", "resume", "bench", NORMCHECK_URL=lab.url).returncode == 0
    assert lab.finished(waiting)["verdict"] == "pass"

    for process, first in ((worker, "running m.onnx"), (lab.api, "claimed")):
        about_it = [event for event in events(process) if event.get("run_id") == crashed["id"]]
        assert (about_it[0]["message"], about_it[-1]["outcome"]) == (first, "crash")
    counters = [[line for line in one.http.get("/metrics").text.splitlines() if "_total{" in line] for one in labs]
    assert counters[0] == counters[1]
    assert 'normcheck_runs_total{outcome="crash",target="faulty:cpu"} 2.0' in counters[0]


def test_one_worker_fetches_and_runs_both_sides_of_a_comparison(labs, worker, model, tmp_path):
    base = models.save(tmp_path / "old.onnx", "(float[2,4] x) => (float[2,4] y) { y = Abs(x) }")
    fields = {"base_model": base, "base_target": "faulty:cpu,fault=says_10", "time": 0.02}
    [run] = labs[0].finished(labs[0].submit(model, "faulty:cpu,fault=says_20", **fields))["runs"]
    assert (run["outcome"], len(run["attempts"])) == ("slower", 1), run["message"]
    assert (run["comparison"]["base_model"], run["comparison"]["ratio"]) == ("old.onnx", pytest.approx(2))


def test_a_base_with_no_index_is_on_the_workers_own_device(model):
    second = [Device(target="onnxruntime:cpu", kind="cpu", available=True, id="cpu", index=1)]
    engine = DeviceEngine(make_offers(second, NativeCode())[0], NativeCode())
    job = make_request(model, ["onnx:cpu"], Options(checks=[], time=0.02), base_target="onnxruntime:cpu,threads=1")
    result = engine.run(job.spec, lambda spec: nullcontext(job.locate), "onnx:cpu", threading.Event())
    assert (result.outcome, "onnxruntime:cpu,index=1,threads=1" in result.message) == ("unavailable", True)


def test_drain_resume_and_two_signals(labs, worker, model, pid_dir):
    lab = labs[0]
    mistyped = cli("workers", "drain", "bench/gpu", NORMCHECK_URL=lab.url)
    assert (mistyped.returncode, "'bench/cpu'" in mistyped.stderr) == (2, True)
    assert "drained" in cli("workers", "drain", "bench/cpu", "--wait", NORMCHECK_URL=lab.url).stdout
    job = lab.submit(model, "faulty:cpu,fault=hangs")
    eventually(lambda: "drained" in (lab.get(job)["runs"][0]["message"] or ""))
    lab.http.post(f"/workers/{listed(lab)['id']}/resume")
    eventually(lambda: pids_in(pid_dir), 120)

    worker.signal(signal.SIGTERM)
    eventually(lambda: listed(lab)["state"] == "draining")
    (lab.folder / "alive").unlink()
    eventually((lab.folder / "alive").exists)
    worker.signal(signal.SIGTERM)
    eventually(lambda: lab.get(job)["runs"][0]["state"] == "queued")
    assert listed(lab) is None


def test_a_worker_of_another_version_says_so_and_exits(labs):
    script = "import normcheck; normcheck.__version__ = '99.0.0'; from normcheck_cli.main import main; main()"
    command = [sys.executable, "-c", script, "worker", "--device", "cpu"]
    environment = os.environ | CPU_ONLY | labs[0].settings | {"NORMCHECK_URL": labs[0].url}
    refused = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (refused.returncode, "99.0.0" in refused.stderr) == (2, True)


def test_the_schedule_finds_a_device_that_went_wrong_and_then_its_recovery(labs, tmp_path, monkeypatch):
    lab, device = labs[1], tmp_path / "device"
    monkeypatch.setenv("FAULTY_DEVICE", str(device))
    with Client(lab.url) as client:
        own = DeviceWorker(*canary_on(tmp_path / "canary", "faulty:cpu"), client, lend=None)
        own.start()
        try:
            eventually(lambda: listed(lab, "apart/cpu")["last_good_canary"], 120)
            device.write_text("wrong_last")
            eventually(lambda: listed(lab, "apart/cpu")["state"] == "quarantined", 120)
            assert "(mismatch)" in listed(lab, "apart/cpu")["canary"]["message"]
            device.unlink()
            eventually(lambda: listed(lab, "apart/cpu")["state"] == "idle", 120)
        finally:
            own.leave()


def test_a_runtime_may_refuse_the_canary_only_if_it_never_ran_it(tmp_path, monkeypatch):
    device, go_on = tmp_path / "device", threading.Event()
    monkeypatch.setenv("FAULTY_DEVICE", str(device))
    _, canary = canary_on(tmp_path / "canary", "faulty:cpu", "onnxruntime:cpu")
    assert canary.due(Standing(drained=True), 0, work_waits=True) is None
    first = canary.due(Standing(), 900, work_waits=False)
    assert first == ["faulty:cpu"]
    device.write_text("elsewhere")
    result = canary.check(first, go_on)
    assert (result.passed, "onnxruntime:cpu" in result.message, "faulty" in result.message) == (True, True, False)
    device.unlink()
    assert canary.check(first, go_on).passed
    device.write_text("elsewhere")
    assert canary.check(first, go_on).passed is False


def test_a_canary_outlives_its_folder_and_a_quarantine_lasts_until_it_is_due(tmp_path, monkeypatch):
    (_, canary), go_on, later = canary_on(tmp_path / "canary", "onnxruntime:cpu"), threading.Event(), [0]
    monkeypatch.setattr("normcheck_workers.canary.time", SimpleNamespace(monotonic=lambda: time.monotonic() + later[0]))
    shutil.rmtree(tmp_path / "canary")

    def is_due(seconds, **standing):
        later[0] += seconds
        return bool(canary.due(Standing(**standing), 900, work_waits=True))

    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
        assert canary.check(["onnxruntime:cpu"], go_on).unfit
    assert [is_due(seconds, quarantined=True) for seconds in (0, 6)] == [False, True]
    assert canary.check(["onnxruntime:cpu"], go_on).passed
    assert not is_due(100)
    assert [is_due(seconds, quarantined=True) for seconds in (0, 6, 60)] == [False, False, True]


def test_an_operator_can_give_a_canary_for_another_format(tmp_path):
    tflite = pytest.importorskip("support.tflite_models")
    folder, go_on = tmp_path / "own", threading.Event()
    model = tflite.two_outputs(folder / "model.tflite")
    with pytest.raises(InputError, match="test_data_set_0"):
        job_from_file(model, "litert:cpu")
    assert canary_on(tmp_path / "a", "litert:cpu")[1].check([], go_on).passed is None
    models.data_set(folder, 0, [models.X], models.ANSWER.values())
    _, canary = canary_on(tmp_path / "b", "litert:cpu", jobs=[job_from_file(model, "litert:cpu")])
    assert canary.check(["litert:cpu"], go_on).passed
