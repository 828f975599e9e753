"""What a target is asked, and what is written down."""

import weakref
from dataclasses import replace

import pytest

from normcheck.execute import execute
from normcheck.expect import expect
from normcheck.judge import judge
from normcheck.plan.samples import Sample
from normcheck.schema.targets import Target
from support import models
from support.running import check_named, plan_of


@pytest.fixture
def trace_of(supervision, tmp_path):
    def trace_of(fault, **options):
        target = Target.parse(f"faulty:cpu,fault={fault}")
        return execute(plan_of(models.two_outputs(tmp_path / "m.onnx"), target, **options), target, supervision)

    return trace_of


def test_the_calls_of_all_checks_in_their_order(trace_of):
    trace = trace_of("swaps", time=0.01)
    assert [(call.check, call.sample) for call in trace.calls] == [
        ("first_run", "generated"),
        ("changed_input", "scaled"),
        ("changed_input", "redrawn"),
        *((check, "generated") for check in ("repeat", "swap_backends", "swap_backends", "after_timing")),
    ]
    assert (trace.failure, trace.environment.device, bool(trace.latency.samples_ms)) == (None, "cpu", True)
    assert len({id(call.outputs["y"]) for call in trace.calls}) == 3


def test_an_answer_that_changes_is_kept_each_time(trace_of):
    cold, again = trace_of("cold", checks=["first_run", "repeat"]).calls
    assert (cold.outputs["z"].any(), again.outputs["z"].any()) == (False, True)


def test_a_trace_says_how_and_on_which_sample_the_runtime_broke_down(trace_of):
    trace = trace_of("raises_later")
    assert [call.failure and call.failure.sample for call in trace.calls] == [None, "scaled", "redrawn"]
    assert (trace.failure.outcome, trace.failure.sample) == ("crash", "generated")
    assert trace.finished == ["first_run", "changed_input"]


def test_another_device_is_not_timed(trace_of):
    trace = trace_of("elsewhere", time=1)
    assert (trace.failure, trace.environment.device, trace.finished, trace.latency.samples_ms) == (None, "dsp", [], [])


class Stream:
    """Makes each sample when it is asked for, and counts how many of them are alive at once."""

    def __init__(self):
        self.alive, self.most = weakref.WeakValueDictionary(), 0

    def __iter__(self):
        for number in range(30):
            x = models.X * (number + 1)
            self.alive[id(x)] = x
            self.most = max(self.most, len(self.alive))
            yield Sample(f"picture {number}", {"x": x})


def test_the_steps_take_any_stream_of_samples_and_do_not_hold_its_inputs(supervision, tmp_path):
    target, stream = Target.parse("onnxruntime:cpu"), Stream()
    plan = replace(plan_of(models.two_outputs(tmp_path / "m.onnx"), target), samples=stream)
    run = judge(expect(plan, "f32", supervision), execute(plan, target, supervision))
    outputs = check_named(run, "first_run").outputs
    assert (run.outcome, len(outputs), outputs[-1].input_set, outputs[-1].rule) == ("pass", 60, "picture 29", "floor")
    assert stream.most <= 4
