"""Faults planted in a real runtime, through the whole engine. The rules themselves are tested in `judge`."""

import numpy as np
import pytest

from normcheck import Options, verify
from normcheck.sandbox.supervision import Child
from normcheck.tensors import drawing
from support import models
from support.running import check_named, failed_checks, run_one


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


def test_the_faulty_runtime_passes_with_no_fault(model):
    run = run_one(model, "faulty:cpu,fault=swaps", time=0.02)
    assert run.outcome == "pass"
    assert [check.passed for check in run.checks] == [True] * 6


@pytest.mark.parametrize(
    ("fault", "word"),
    [
        ("relu_is_identity", "'y'"),
        ("missing", "'z'"),
        ("double", "float64"),
        ("other_batch", "float32[7,4]"),
    ],
)
def test_a_wrong_answer_on_generated_inputs(fault, word, model):
    run = run_one(model, f"faulty:cpu,fault={fault}")
    assert run.outcome == "mismatch"
    assert word in run.message


@pytest.mark.parametrize(
    ("fault", "checks"),
    [
        ("previous", ["changed_input", "repeat"]),
        ("frozen", ["changed_input"]),
        ("cold", ["first_run"]),
        ("worn", ["after_timing"]),
    ],
)
def test_a_fault_of_state_is_caught_by_its_own_check(fault, checks, model):
    run = run_one(model, f"faulty:cpu,fault={fault}", time=0.02)
    assert (run.outcome, failed_checks(run)) == ("mismatch", checks)


def test_a_runtime_that_raises_on_valid_inputs_is_asked_nothing_more(model, monkeypatch):
    asked, ask = [], Child.ask
    monkeypatch.setattr(Child, "ask", lambda child, do, *rest, **how: asked.append(do) or ask(child, do, *rest, **how))
    run = run_one(model, "faulty:cpu,fault=raises_later", time=0.02)
    assert (run.outcome, run.latency.p50_ms) == ("crash", None)
    assert asked[len(asked) - asked[::-1].index("start") :].count("infer") == 2


def test_inputs_are_generated_once_for_all_steps_and_targets(model, monkeypatch):
    assert run_one(model, "onnxruntime:cpu").outcome == "pass"
    draws, generate = [], drawing.generate
    monkeypatch.setattr(drawing, "generate", lambda *given, first: draws.append(first) or generate(*given, first=first))
    assert verify(model, ["onnxruntime:cpu", "openvino:cpu"], options=Options(time=0)).verdict == "pass"
    assert draws == [True, False]


def test_a_net_that_is_wrong_after_a_swap(model):
    assert failed_checks(run_one(model, "faulty:cpu,fault=swaps_badly")) == ["swap_backends"]


def test_the_previous_answer_is_caught_with_one_stored_set_and_no_reference(model):
    job = verify(model, "faulty:cpu,fault=previous", inputs={"x": models.X}, expected=models.ANSWER)
    assert job.reference is None
    assert failed_checks(job.runs[0]) == ["repeat"]
    assert check_named(job.runs[0], "changed_input").skipped


def test_a_reference_judges_the_changed_input_beside_stored_outputs(model):
    run = run_one(model, "faulty:cpu,fault=frozen", {"x": models.X}, models.ANSWER, reference="onnxruntime:cpu")
    assert failed_checks(run) == ["changed_input"]


def test_one_stored_set_hides_no_stale_answer(model):
    run = run_one(model, "faulty:cpu,fault=frozen", {"x": models.X}, models.ANSWER)
    assert failed_checks(run) == ["changed_input"]


def test_one_stored_set_passes_a_model_that_really_gives_one_answer(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2,4] x) => (int64[2] y) { y = Shape(x) }")
    assert run_one(model, "onnxruntime:cpu", {"x": models.X}, {"y": np.int64([2, 4])}).outcome == "pass"


def test_a_stale_answer_is_caught_on_whichever_set_can_show_it(model):
    run = run_one(
        model, "faulty:cpu,fault=frozen", [{"x": models.X * k} for k in (1, 1, 2, 3)], checks=["changed_input"]
    )
    outputs = check_named(run, "changed_input").outputs
    assert [(one.input_set, one.passed) for one in outputs if one.name == "y"] == [("0", True), ("2", False)]


def test_a_stale_answer_is_caught_on_integer_inputs(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(int64[3] ids) => (int64[3] y) { y = Neg(ids) }")
    run = run_one(model, "faulty:cpu,fault=frozen", {"ids": np.array([1, 2, 3])})
    assert failed_checks(run) == ["changed_input"]


def test_a_stored_output_that_the_model_has_lost(model):
    run = run_one(model, "onnxruntime:cpu", {"x": models.X}, models.ANSWER | {"gone": models.X})
    assert (run.outcome, "'gone'" in run.message) == ("mismatch", True)


@pytest.mark.parametrize("target", ["onnxruntime:cpu,optimize=false", "onnxruntime:cpu,optimize=off,threads=1"])
def test_a_target_that_is_its_own_reference(target, model):
    assert run_one(model, target).outcome == "inconclusive"
    assert run_one(model, target, {"x": models.X}, models.ANSWER).outcome == "pass"


def test_no_checks_only_measures(model):
    job = verify(model, "faulty:cpu,fault=nan", options=Options(checks=[], time=0.02))
    assert (job.verdict, job.reference) == ("measured", None)
    assert job.runs[0].latency.p50_ms > 0


def test_an_output_with_no_finite_value(tmp_path):
    model = models.save(
        tmp_path / "m.onnx", "(float[64] x) => (float y) { l = Log(x) \n y = ReduceSum<keepdims=0>(l) }"
    )
    run = run_one(model, "onnxruntime:cpu", ranges={"*": (-1, 1)})
    assert run.outcome == "inconclusive"
    assert "--range" in run.message
    assert run_one(model, "onnxruntime:cpu").outcome == "pass"


@pytest.mark.parametrize("fault", ["elsewhere", "no_node", "leaves_later"])
def test_right_answers_from_another_device(fault, model):
    run = run_one(model, f"faulty:cpu,fault={fault}")
    assert run.outcome == "fallback"
    assert "dsp" in run.message


def test_a_node_that_left_and_is_known_only_by_a_strange_name_is_a_fallback(model):
    assert run_one(model, "faulty:cpu,fault=partly_elsewhere").outcome == "fallback"
    run = run_one(model, "faulty:cpu,fault=partly_elsewhere", allow_fallback=True)
    assert (run.outcome, run.environment.fallback_nodes) == ("pass", ["stray"])
    assert "dsp" in run.warnings[0]
    assert run_one(model, "faulty:cpu,fault=partly_elsewhere", allow_fallback=False).outcome == "fallback"


def test_a_half_precision_model_is_not_held_to_f32(tmp_path):
    text = """(float[8,64] x) => (float[8,64] y)
              { h = Cast<to=10>(x) \n m = MatMul(h, w) \n t = Tanh(m) \n y = Cast<to=1>(t) }"""
    weights = {"w": np.random.default_rng(0).normal(0, 0.1, (64, 64)).astype(np.float16)}
    run = run_one(models.save(tmp_path / "m.onnx", text, weights), "openvino:cpu", reference="onnx:cpu")
    assert run.outcome == "pass", run.message


def test_a_stale_answer_is_caught_where_the_inputs_scale_does_not_matter(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2,4] x) => (float[2,4] y) { y = LpNormalization(x) }")
    assert failed_checks(run_one(model, "faulty:cpu,fault=frozen", {"x": models.X})) == ["changed_input"]


def test_stored_outputs_are_never_passed_over(model, tmp_path):
    wrong = models.ANSWER | {"z": models.X}
    run = run_one(model, "onnxruntime:cpu", {"x": models.X}, wrong, reference="onnx:cpu", checks=["changed_input"])
    assert run.outcome == "inconclusive"
    models.save(tmp_path / "case/model.onnx", "() => (float[1] y) { y = Neg(k) }", {"k": np.float32([1])})
    models.data_set(tmp_path / "case", 0, [], [np.float32([5])])
    assert run_one(tmp_path / "case", "onnxruntime:cpu").outcome == "mismatch"


def test_a_name_that_only_contains_mask_gets_signed_floats(tmp_path):
    text = "(float[2,8] masked_features, float[2,8] b) => (float[2,8] y) { a = Relu(masked_features) \n y = Add(a, b) }"
    assert run_one(models.save(tmp_path / "m.onnx", text), "faulty:cpu,fault=relu_is_identity").outcome == "mismatch"


@pytest.mark.parametrize(
    ("text", "inputs", "outcome"),
    [
        ('(float[1,1,2,4] x, float[4] s) => (float[?,?,?,?] y) { y = Resize(x, "", s) }', {"s": [1, 1, 2, 2]}, "pass"),
        ("(float[1,1,2,4] x) => (float[1,1,9,4] y) { y = Neg(x) }", {}, "pass"),
        ("(float[1,1,2,4] x) => (float[1,1,2,4] y) { y = RandomNormalLike(x) }", {}, "pass"),
    ],
)
def test_what_is_not_the_targets_fault(text, inputs, outcome, tmp_path):
    inputs = {"x": models.X[None, None]} | {name: np.float32(value) for name, value in inputs.items()}
    run = run_one(models.save(tmp_path / "m.onnx", text), "openvino:cpu", inputs)
    assert run.outcome == outcome, run.message
