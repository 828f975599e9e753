import json
import os
import signal
import subprocess
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from normcheck import Options, verify
from normcheck.execute import execute
from normcheck.sandbox.forks import ForkServers
from normcheck.sandbox.local import LocalTransport
from normcheck.sandbox.supervision import Child, RunError, Supervision
from normcheck.sandbox.wire import pack, unpack
from normcheck.schema.targets import Target
from normcheck.signature import COMPARABLE
from support import models
from support.running import NORMCHECK, cli, eventually, is_gone, pids_in, plan_of, run_one

pytestmark = pytest.mark.own_processes


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


def test_a_segfault_is_a_crash_and_the_next_target_still_runs(model):
    job = verify(model, ["faulty:cpu,fault=segfault", "onnxruntime:cpu"], options=Options(time=0, diagnose=False))
    crashed, fine = job.runs
    assert (job.verdict, crashed.outcome, fine.outcome) == ("fail", "crash", "pass")
    assert "SIGSEGV" in crashed.message
    assert "about to read address 0" in crashed.log
    assert crashed.latency.prepare_ms > 0


@pytest.mark.parametrize(("fault", "words"), [("exits", "code 0"), ("raises_later", "wedged")])
def test_other_ways_to_break_down(fault, words, model):
    run = run_one(model, f"faulty:cpu,fault={fault}")
    assert run.outcome == "crash"
    assert words in run.message


def test_a_hang_is_a_timeout_and_leaves_no_process(model, pid_dir):
    run = run_one(model, "faulty:cpu,fault=hangs_with_helper", checks=[], timeout=4)
    assert (run.outcome, run.log) == ("timeout", "waiting for the device")
    assert len(pids_in(pid_dir)) == 2
    eventually(lambda: all(map(is_gone, pids_in(pid_dir))), 5)


def test_a_step_that_lasts_is_told_again_under_its_callers_name(model, pid_dir):
    told, target = [], Target.parse("faulty:cpu,fault=hangs_with_helper")
    execute(plan_of(model, target, checks=[], timeout=5), target, Supervision(progress=told.append).doing("waiting"))
    assert sum(step.startswith("waiting") and "inferring" in step for step in told) > 1


def test_an_error_is_printed_once_with_the_shapes_that_were_fed(tmp_path):
    text = "(float[n,4] x) => (float[?,?] y) { y = Reshape(x, to) }"
    model, inputs = models.save(tmp_path / "m.onnx", text, {"to": [7, 5]}), models.npz(tmp_path / "x.npz", x=models.X)
    stored = ["--expected", models.npz(tmp_path / "y.npz", y=np.ones((7, 5), np.float32))]
    for more in (["--target", "onnx:cpu"], stored):
        printed = cli("run", model, "--inputs", inputs, "--target", "onnxruntime:cpu", *more).stdout
        assert (printed.count("cannot be reshaped"), printed.count("float32[2,4]")) == (1, 1), printed


def test_timing_does_not_count_against_the_time_limit(model):
    assert run_one(model, "faulty:cpu,fault=slow", checks=[], timeout=3, time=4).outcome == "measured"


def test_the_memory_limit(model):
    run = run_one(model, "faulty:cpu,fault=greedy", checks=[], memory_mb=300)
    assert run.outcome == "crash"
    assert "300 MiB" in run.message
    assert run_one(model, "faulty:cpu,fault=greedy", checks=[]).latency.peak_memory_mb > 600


def test_peak_memory_is_not_the_parents(model):
    ballast = np.ones(500 * 2**20, np.uint8)
    assert run_one(model, "onnxruntime:cpu", checks=[]).latency.peak_memory_mb < ballast.nbytes / 2**20 / 2


def test_what_a_runtime_prints_is_only_its_log(model):
    run = run_one(model, "faulty:cpu,fault=noisy")
    assert run.outcome == "pass"
    assert "chatter" in run.log


@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_the_child_ends_with_its_parent(end, model, pid_dir):
    parent = subprocess.Popen([*NORMCHECK, "run", model, "--target", "faulty:cpu,fault=hangs"])
    try:
        [child] = eventually(lambda: pids_in(pid_dir))
    finally:
        getattr(parent, end)()
    assert parent.wait(20) != 0
    eventually(lambda: is_gone(child), 5)


@pytest.mark.parametrize("copies", [1, 5000])
@pytest.mark.parametrize("dtype", sorted(COMPARABLE))
def test_tensors_cross_unchanged_in_a_message_or_as_files(dtype, copies, tmp_path):
    block = np.tile([[1, 0, 1], [0, 0, 1]], (copies, 1)).astype(dtype)
    sent = {"a/b": block, "transposed": block.T, "scalar": block[0, 0], "empty": block[:0]}
    message = json.dumps(pack(tmp_path, sent))
    assert (len(message) < 2**15, any(tmp_path.iterdir())) == (True, copies > 1)
    got = unpack(tmp_path, json.loads(message))
    assert (list(got), list(tmp_path.iterdir())) == (list(sent), [])
    for name, array in got.items():
        np.testing.assert_array_equal(array, sent[name], strict=True)
        assert array.flags.writeable


EVALUATOR = Target.parse("onnx:cpu")


def start(child):
    return child.ask("start", "starting", address=EVALUATOR.address)["version"]


def test_each_fork_of_one_server_is_told_its_own_ending():
    before = set(psutil.Process().children())
    with ForkServers() as forks, ExitStack() as stack:
        supervision, children, processes = Supervision(LocalTransport(forks)), [], []
        for _ in range(3):
            children.append(stack.enter_context(Child(EVALUATOR, supervision)))
            [server] = set(psutil.Process().children()) - before
            processes += set(server.children()) - set(processes)
        processes[0].send_signal(signal.SIGSEGV)
        processes[2].send_signal(signal.SIGABRT)
        for child, name in ((children[2], "SIGABRT"), (children[0], "SIGSEGV")):
            with pytest.raises(RunError, match=name):
                start(child)
        assert start(children[1])


def test_a_fork_server_that_was_killed_costs_no_run():
    before = set(psutil.Process().children())
    with ForkServers() as forks:
        for _ in range(2):
            with Child(EVALUATOR, Supervision(LocalTransport(forks))) as child:
                assert start(child)
            [server] = set(psutil.Process().children()) - before
            server.kill()
            eventually(lambda server=server: is_gone(server.pid))


def test_a_child_that_will_be_timed_is_no_fork():
    before = set(psutil.Process().children(recursive=True))
    with ForkServers() as forks, Child(EVALUATOR, Supervision(LocalTransport(forks)), timed=True) as child:
        assert start(child)
        [process] = set(psutil.Process().children(recursive=True)) - before
        assert process.ppid() == os.getpid()
