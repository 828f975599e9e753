"""A local job's limits hold for normcheck's own work too. That work's seconds are made up here, and cost nothing."""

import json
import math
import threading
import time
from contextlib import suppress

import pytest

from normcheck import InputError, Options, diagnosis, verify
from normcheck.engine import planning
from normcheck.sandbox import meter, session
from normcheck.sandbox.meter import Meter, OverLimitError
from support import digits, models
from support.running import cli, eventually, run_one

TARGET = "onnxruntime:cpu"
# Within the default limit, but not twice.
LONG = 400


class Clock:
    def __init__(self):
        self.now, self.of_others, self.looks, self.worker = 0, 0, 0, threading.get_ident()

    def monotonic(self):
        self.looks += threading.get_ident() != self.worker
        return self.now

    process_time = monotonic

    def pthread_getcpuclockid(self, thread):
        return thread

    def clock_gettime(self, thread):
        return self.now - self.of_others if thread == self.worker else self.of_others

    def spend(self, seconds):
        """Returns once the watcher has seen that, and has looked again."""
        self.now += seconds
        seen = self.looks + 5
        while self.looks < seen:
            time.sleep(0.001)

    def slowed(self, call, seconds):
        return lambda *arguments, **more: self.spend(seconds) or call(*arguments, **more)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(meter, "time", clock := Clock())
    monkeypatch.setattr(meter, "_POLL_SECONDS", 0.002)
    return clock


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


def test_the_stretches_between_a_runtimes_calls_add_up_and_each_target_has_its_own(clock, model, monkeypatch):
    pack, costs = session.pack, [LONG, LONG, LONG]
    monkeypatch.setattr(session, "pack", lambda *given: clock.slowed(pack, costs.pop() if costs else 0)(*given))
    first, second = verify(model, [TARGET, "openvino:cpu"], options=Options(time=0)).runs
    assert (first.outcome, "--timeout" in first.message, second.outcome) == ("error", True, "pass")


def test_waiting_does_not_count_and_no_parser_takes_the_end_for_a_bad_file(clock):
    steps = []

    def work():
        with meter.waiting():
            clock.now += 10 * LONG
        for step in range(3):
            with suppress(Exception):
                clock.spend(LONG)
            steps.append(step)

    with pytest.raises(OverLimitError, match="--timeout"):
        Meter(Options()).call(work)
    assert steps == [0]


def test_work_that_swallows_its_interruption_calls_no_runtime_again(clock, model, monkeypatch):
    def swallowing(*given, pack=session.pack):
        with suppress(BaseException):
            clock.spend(2 * LONG)
        return pack(*given)

    monkeypatch.setattr(session, "pack", swallowing)
    assert run_one(model, TARGET, checks=[]).outcome == "error"


def test_the_length_of_a_data_set_does_not_count(clock, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "pack_many", clock.slowed(session.pack_many, LONG))
    model, dataset = digits.model(tmp_path / "m.onnx", "n"), digits.npz(tmp_path / "d.npz", 20)
    [run] = verify(model, TARGET, dataset=dataset, options=Options(time=0, batch=1, checks=["signature"])).runs
    assert (run.outcome != "error", len(run.metrics) > 0, clock.now > 3 * LONG) == (True, True, True), run.message


@pytest.mark.parametrize(("seconds", "is_finished"), [(640, True), (700, False)])
def test_a_diagnosis_has_its_own_time_and_never_costs_the_verdict(clock, model, monkeypatch, seconds, is_finished):
    monkeypatch.setattr(diagnosis, "_find", clock.slowed(lambda found, *more: found.nodes.append("n"), seconds))
    run = run_one(model, "faulty:cpu,fault=wrong_last", diagnose=True, diagnose_time=60)
    assert (run.outcome, bool(run.diagnosis.nodes)) == ("mismatch", is_finished)
    assert ("--timeout" in run.diagnosis.message) is not is_finished


def test_a_job_that_cannot_even_be_planned_is_bad_input(clock, model, monkeypatch):
    monkeypatch.setattr(planning, "make_plan", clock.slowed(planning.make_plan, 2 * LONG))
    with pytest.raises(InputError, match="--timeout"):
        verify(model, TARGET)


def test_memory(tmp_path):
    # Two sets of its inputs fit, but not all that drawing them takes.
    model = models.save(tmp_path / "m.onnx", "(float[32000000] x) => (float[1] y) { y = ReduceSum(x) }")
    done = cli("run", model, "--target", TARGET, "--memory", 250, "--json", file := tmp_path / "job.json")
    [run] = json.loads(file.read_text())["runs"]
    assert (run["outcome"], "own work" in run["message"], "--memory" in run["message"]) == ("error", True, True), done


@pytest.mark.parametrize(("threads", "outcome"), [(1, "error"), (2, "pass")])
@pytest.mark.parametrize(("seconds", "megabytes"), [(2 * LONG, 0), (0, 600)])
def test_what_a_programs_other_threads_take_does_not_count(
    clock, model, monkeypatch, threads, outcome, seconds, megabytes
):
    def taking(*given, pack=session.pack):
        monkeypatch.setattr(meter, "own_megabytes", lambda process: megabytes)
        clock.of_others += seconds
        clock.spend(seconds)
        return pack(*given)

    monkeypatch.setattr(threading, "active_count", lambda: threads)
    monkeypatch.setattr(meter, "own_megabytes", lambda process: 0)
    monkeypatch.setattr(session, "pack", taking)
    assert run_one(model, TARGET, memory_mb=500).outcome == outcome


def test_work_that_begins_to_wait_while_it_is_measured_is_not_interrupted_there(monkeypatch):
    is_measured, is_waiting, steps = threading.Event(), threading.Event(), []

    def over_the_limit(process):
        is_measured.set()
        is_waiting.wait()
        return math.inf

    def work():
        monkeypatch.setattr(meter, "own_megabytes", over_the_limit)
        is_measured.wait()
        with meter.waiting():
            is_waiting.set()
            time.sleep(0.1)
            steps.append("the child has ended")
        eventually(lambda: False)

    with pytest.raises(OverLimitError, match="--memory"):
        Meter(Options()).call(work)
    assert steps
