"""Workers of one host, as threads that share only a folder of locks."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest

from normcheck import Options
from normcheck.execute import devices, execute
from normcheck.plan import make_plan
from normcheck.plan.request import make_request
from normcheck.sandbox import turns
from normcheck.sandbox.device import OwnDevice, taking_turns
from normcheck.sandbox.supervision import ReusedChildren, RunError
from normcheck.schema.targets import Target
from support import models
from support.running import eventually, pids_in


@contextmanager
def hold(device, cancel=None):
    own, target = OwnDevice(device, lambda target: True), Target.parse("onnxruntime:cpu")
    with taking_turns(cancel or threading.Event(), own) as supervision, supervision.turns.holding(target):
        yield supervision


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMCHECK_LOCK_DIR", str(tmp_path / "locks"))
    return tmp_path / "locks"


def test_nobody_works_while_another_times(folder):
    active, seen = set(), []

    def work(device):
        with hold(device) as supervision:
            for _ in range(8):
                supervision.turns.give_way()
                active.add(device)
                time.sleep(0.005)
                active.remove(device)
                with supervision.turns.alone():
                    active.add(device)
                    time.sleep(0.005)
                    seen.append(set(active))
                    active.remove(device)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, ["cpu", "cuda.0", "cuda.1", "npu.0"]))
    assert [len(devices) for devices in seen] == [1] * 32
    assert not list(folder.iterdir())


def test_a_long_step_is_stopped_for_another_workers_timing_and_then_goes_on(tmp_path, pid_dir):
    job = make_request(models.two_outputs(tmp_path / "m.onnx"), ["faulty:cpu,fault=gated"], Options(time=0))

    def work():
        with hold("cpu") as supervision:
            return execute(make_plan(job.spec, job.locate), Target.parse(job.spec.targets[0]), supervision)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        try:
            child = psutil.Process(eventually(lambda: pids_in(pid_dir))[0])
            with hold("cuda.0") as supervision, supervision.turns.alone():
                eventually(lambda: child.status() == psutil.STATUS_STOPPED)
        finally:
            (pid_dir / "go").touch()
        assert (result.result().failure, result.result().finished[0]) == (None, "first_run")


def test_a_kept_child_that_was_killed_does_not_break_giving_way():
    target = Target.parse("onnxruntime:cpu")
    with hold("cpu") as supervision, ReusedChildren() as reuse:
        child = reuse.child(target, replace(supervision, memory_mb=1))
        with pytest.raises(RunError, match="--memory"):
            child.ask("start", "starting", address=target.address)

        def time_elsewhere():
            with hold("cuda.0") as other, other.turns.alone():
                pass

        with ThreadPoolExecutor(1) as pool:
            pool.submit(time_elsewhere)
            try:
                assert eventually(supervision.turns.give_way) > 0
            finally:
                supervision.turns.close()


def test_a_run_that_waits_for_its_device_lets_the_holder_time_and_its_own_clock_stands():
    began = threading.Event()

    def wait():
        with taking_turns(threading.Event(), OwnDevice("cuda.0", lambda target: True)) as supervision:
            before = supervision.turns.clock(), time.monotonic()
            began.set()
            with supervision.turns.holding(Target.parse("onnxruntime:cuda")):
                return time.monotonic() - before[1] - (supervision.turns.clock() - before[0])

    with ThreadPoolExecutor(1) as pool:
        with hold("cuda.0") as holder:
            uncounted = pool.submit(wait)
            began.wait()
            with holder.turns.alone():
                time.sleep(0.2)
                assert not uncounted.done()
        assert uncounted.result() > 0.1


def test_no_device_is_probed_while_a_worker_times(monkeypatch):
    probed = threading.Event()
    monkeypatch.setattr(devices, "_probe", lambda targets, supervision: probed.set() or [])
    with ThreadPoolExecutor(1) as pool:
        with hold("cuda.0") as supervision, supervision.turns.alone():
            listing = pool.submit(devices.probe_devices, ["cuda"])
            assert not probed.wait(0.3)
        assert (listing.result(), probed.is_set()) == ([], True)


def test_a_frozen_worker_blocks_neither_its_device_nor_the_host(monkeypatch):
    script = (
        "import threading, time; from normcheck.sandbox.device import OwnDevice, taking_turns\n"
        "with taking_turns(threading.Event(), OwnDevice('cpu', bool)) as held, held.turns.holding(1), "
        "held.turns.alone(): print(flush=True); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            threading.Timer(0.3, (cancel := threading.Event()).set).start()
            with pytest.raises(RunError, match="cancelled"), hold("cpu", cancel):
                pass
            os.kill(other.pid, signal.SIGSTOP)
            monkeypatch.setattr(turns, "_STALE_SECONDS", 1)
            with hold("cpu") as supervision, supervision.turns.alone():
                assert supervision.turns.inherited()
        finally:
            other.kill()
