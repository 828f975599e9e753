import json
from types import SimpleNamespace

import numpy as np
import openvino
import pytest

from normcheck import InputError, Options
from normcheck.plan import make_plan
from normcheck.plan.request import make_request
from normcheck.schema.targets import Target
from support import models
from support.running import run_one

RELU = "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }"


@pytest.mark.parametrize("target", ["onnxruntime:cpu", "openvino:cpu", "opencv:cpu"])
def test_the_profile_names_the_nodes_slowest_first(tmp_path, target):
    weights = {"w": np.random.default_rng(0).standard_normal((512, 512), np.float32)}
    text = "(float[64,512] x) => (float[64,512] y) { inner = MatMul(x, w) \n y = Softmax(inner) }"
    run = run_one(models.save(tmp_path / "m.onnx", text, weights), target, profile=True)
    assert run.outcome == "pass"
    assert {"softmax"} < {node.operator.lower() for node in run.profile}
    assert [node.ms for node in run.profile] == sorted((node.ms for node in run.profile), reverse=True)
    assert run.profile[0].ms > 0
    assert sum(node.share for node in run.profile) == pytest.approx(1)


def test_one_disturbed_call_does_not_change_the_profile(tmp_path):
    events = []
    for call, stall in enumerate([9000, 0, 7000, 0]):
        events.append({"cat": "Session", "name": "model_run", "ts": call * 100})
        for offset, node, micros in [(0, "light", 10 + stall), (1, "looped", 200), (2, "looped", 200)]:
            timing = {"ts": call * 100 + offset, "dur": micros}
            events.append({"cat": "Node", "name": f"{node}_kernel_time", "args": {"op_name": "Op"}, **timing})
    (trace := tmp_path / "trace.json").write_text(json.dumps(events))
    recorded = SimpleNamespace(run=lambda inputs: None, session=SimpleNamespace(end_profiling=lambda: trace))
    times = Target.parse("onnxruntime:cpu").adapter.profile(recorded, {}, 3)
    assert times == [("light", "Op", 0.01), ("looped", "Op", 0.4)]


def test_a_runtime_without_a_profiler_says_so(tmp_path):
    run = run_one(models.save(tmp_path / "m.onnx", RELU), "onnx:cpu", profile=True)
    assert (run.outcome, run.profile) == ("pass", [])
    assert "profiler" in run.warnings[-1]


def test_a_sweep_checks_and_times_each_point_also_beside_stored_outputs(tmp_path):
    model, sweep = models.save(tmp_path / "m.onnx", RELU), [{"n": [1]}, {"x": [8, 4]}]
    stored = {"inputs": {"x": models.X}, "expected": {"y": models.ANSWER["y"]}}
    run = run_one(model, "faulty:cpu,fault=says_4", **stored, sweep=sweep, time=0.01)
    assert run.outcome == "pass"
    assert [(p.shapes, p.outcome, p.p50_ms, p.items_per_second) for p in run.sweep] == [
        ({"x": [1, 4]}, "pass", 4, 250),
        ({"x": [8, 4]}, "pass", 4, 2000),
    ]
    assert {point.reference for point in run.sweep} == {"onnxruntime:cpu,optimize=false"}
    assert any("--expected" in warning for warning in run.warnings)


def test_a_point_is_never_compared_with_its_own_target(tmp_path):
    model = models.save(tmp_path / "m.onnx", RELU)
    openvino.save_model(openvino.Core().read_model(model), tmp_path / "m.xml")
    job = {"inputs": {"x": models.X}, "expected": {"y": models.ANSWER["y"]}, "sweep": [{"x": [8, 4]}]}
    plain = run_one(model, "onnxruntime:cpu,optimize=false", **job)
    assert (plain.outcome, plain.sweep[0].reference) == ("pass", "onnx:cpu")
    assert run_one(tmp_path / "m.xml", "openvino:cpu", **job).outcome == "inconclusive"


def test_a_wrong_point_fails_the_run(tmp_path):
    model = models.save(tmp_path / "m.onnx", RELU)
    run = run_one(model, "faulty:cpu,fault=wrong_for_three", sweep=[{"n": [3]}, {"n": [4]}])
    assert [point.outcome for point in run.sweep] == ["mismatch", "pass"]
    assert run.outcome == "mismatch"
    assert "x=3x4" in run.message


def swept(tmp_path, inputs, point, shapes):
    model = models.save(tmp_path / "m.onnx", f"({inputs}) => (float[?,?] y) {{ y = Add(a, b) }}")
    job = make_request(model, ["onnxruntime:cpu"], Options(sweep=[point], shapes=shapes))
    return list(make_plan(job.spec, job.locate).sweep[0].shapes.values())


@pytest.mark.parametrize(
    ("inputs", "point", "shapes"),
    [
        ("float[n,s] a, float[n,s] b", {"n": [8]}, [(8, 5), (8, 5)]),
        ("float[n,s] a, float[n,s] b", {"a": [3, 9]}, [(3, 9), (3, 9)]),
        ("float[n,s] a, float[1,s] b", {"batch": [8]}, [(8, 5), (1, 5)]),
        ("float[?,?] a, float[?,1] b", {"batch": [8]}, [(8, 5), (8, 1)]),
    ],
)
def test_a_point_changes_what_it_names_and_keeps_the_rest(tmp_path, inputs, point, shapes):
    assert swept(tmp_path, inputs, point, {"a": [2, 5]}) == shapes


@pytest.mark.parametrize(("point", "cause"), [({"batch": [8]}, "batch"), ({"q": [8]}, "'q'")])
def test_a_point_that_the_model_cannot_take_is_bad_input(tmp_path, point, cause):
    with pytest.raises(InputError, match=cause):
        swept(tmp_path, "float[2,5] a, float[2,5] b", point, {})


def test_a_point_without_a_verdict_does_not_ask_for_inputs_that_it_would_not_take(tmp_path):
    text = "(float[n,4] x) => (float[n,4] y) { a = Sub(x, bar) \n y = Relu(a) }"
    model = models.save(tmp_path / "m.onnx", text, {"bar": np.float32(1000)})
    given = {"x": np.arange(1000, 1008, dtype=np.float32).reshape(2, 4)}
    run = run_one(model, "openvino:cpu", given, sweep=[{"n": [3]}])
    assert (run.outcome, run.sweep[0].outcome, "--inputs" in run.message) == ("inconclusive", "inconclusive", False)
