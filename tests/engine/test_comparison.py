"""Comparisons with real processes. The sides claim their latencies, so no test depends on the clock."""

import numpy as np
import pytest

from normcheck import InputError, Options, verify
from normcheck.engine import comparison
from normcheck.plan import make_plan
from normcheck.plan.request import make_request
from normcheck.reports.markdown import as_markdown
from support import models
from support.running import is_gone, pids_in

RELU = "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }"


@pytest.fixture
def model(tmp_path):
    return models.save(tmp_path / "relu.onnx", RELU)


def compare(model, target, base_target=None, base_model=None, **options):
    options = Options(**{"time": 0.02, "compare_time": 0.1, "diagnose": False} | options)
    return verify(model, target, base_target=base_target, base_model=base_model, options=options)


def test_a_candidate_beyond_the_margin_is_slower(model):
    job = compare(model, "faulty:cpu,fault=says_11", "faulty:cpu,fault=says_10")
    run, found = job.runs[0], job.runs[0].comparison
    assert (job.verdict, run.outcome) == ("fail", "slower")
    assert [found.low, found.ratio, found.high] == pytest.approx([1.1] * 3)
    assert (found.base_p50_ms, found.candidate_p50_ms, found.base_target) == (10, 11, "faulty:cpu,fault=says_10")
    assert "1.100" in run.message


def against(model, text, margin=0.2, **options):
    """A run that is a tenth slower than its base."""
    base = models.save(model.with_name("old.onnx"), text, {"a": np.float32(1.01)})
    return compare(model, "faulty:cpu,fault=says_11", "faulty:cpu,fault=says_10", base, margin=margin, **options)


@pytest.mark.parametrize(
    ("options", "outcome"), [({}, "mismatch"), ({"allow_change": True}, "pass"), ({"margin": 0.05}, "slower")], ids=str
)
def test_a_changed_answer_fails_unless_it_is_meant_and_is_measured_either_way(model, options, outcome):
    job = against(model, "(float[n,4] old) => (float[n,4] other) { other = Neg(old) }", **options)
    [run], answers = job.runs, job.runs[0].comparison.answers
    assert (run.outcome, run.comparison.base_model, answers.changed) == (outcome, "old.onnx", True)
    assert answers.outputs[0].l2_rel > 1
    assert all(word in run.message for word in ("differ", "1.100"))
    assert f"l2_rel {answers.outputs[0].l2_rel:.3g}" in as_markdown([job])


def test_the_bases_answers_are_judged_under_the_jobs_rule(model):
    rewritten, near = (
        RELU.replace("y = Relu(x)", "r = Relu(x) \n y = Abs(r)"),
        RELU.replace("y = Relu(x)", "r = Relu(x) \n y = Mul(r, a)"),
    )
    jobs = [against(model, rewritten), against(model, near), against(model, near, rule={"rel_max": 0.02})]
    assert [job.runs[0].outcome for job in jobs] == ["pass", "mismatch", "pass"]


@pytest.mark.parametrize(
    "base",
    [RELU.replace("4", "9"), "(float[n,4] x) => (float[n,4] y, float[n,4] z) { y = Relu(x) \n z = Neg(x) }"],
    ids=["other inputs", "lost output"],
)
def test_a_base_that_no_longer_pairs_is_a_change(model, base):
    assert [against(model, base, allow_change=meant).runs[0].outcome for meant in (False, True)] == ["mismatch", "pass"]


def test_stored_outputs_do_not_stand_in_for_the_bases_answers(model, tmp_path):
    base = models.save(tmp_path / "old.onnx", RELU.replace("Relu", "Abs"))
    stored = {"inputs": {"x": models.X}, "expected": {"y": models.ANSWER["y"]}}
    options = Options(time=0.02, compare_time=0.1)
    assert (
        verify(model, "faulty:cpu,fault=says_10", base_model=base, **stored, options=options).runs[0].outcome
        == "mismatch"
    )


def test_with_no_checks_only_latency_is_compared(model):
    [run] = against(model, RELU.replace("Relu", "Neg"), checks=[]).runs
    assert (run.outcome, run.comparison.answers) == ("measured", None)


def test_every_pair_is_fresh_and_the_idle_side_is_stopped(model, pid_dir):
    base = models.save(model.with_name("old.onnx"), RELU.replace("y", "z"))
    run = compare(model, "faulty:cpu,fault=jealous", base_model=base, margin=100, timeout=60, checks=[]).runs[0]
    assert len(pids_in(pid_dir)) == 1 + 2 * len(run.comparison.ratios)
    assert all(map(is_gone, pids_in(pid_dir)))


def test_the_same_model_on_the_same_target_passes_with_no_pair_timed(model):
    (copy := model.with_name("renamed.onnx")).write_bytes(model.read_bytes())
    job = compare(model, "faulty:cpu,fault=says_10", base_model=copy, margin=0)
    [run], found = job.runs, job.runs[0].comparison
    assert (run.outcome, found.ratio, found.ratios, found.base_p50_ms) == ("pass", 1, [], 10)
    assert "same model" in as_markdown([job])


def test_a_wrong_candidate_is_not_compared(model):
    run = compare(model, "faulty:cpu,fault=wrong_last", "onnxruntime:cpu").runs[0]
    assert (run.outcome, run.comparison) == ("mismatch", None)


@pytest.mark.parametrize(
    ("base", "outcome"),
    [("faulty:cpu,fault=segfault", "error"), ("faulty:cpu,fault=elsewhere", "error"), ("openvino:npu", "unavailable")],
)
def test_a_failing_base_blames_no_candidate_and_passes_none(model, base, outcome):
    job = compare(model, "onnxruntime:cpu", base)
    assert (job.verdict, job.runs[0].outcome) == ("inconclusive", outcome)
    assert "base" in job.runs[0].message


def test_a_comparison_needs_time_and_a_baseline_needs_the_service(model):
    with pytest.raises(InputError, match="--time"):
        compare(model, "onnxruntime:cpu", "openvino:cpu", time=0)
    with pytest.raises(InputError, match="submit"):
        compare(model, "onnxruntime:cpu", baseline="main")


def base_plan(model, base, inputs=(), **options):
    job = make_request(model, ["onnxruntime:cpu"], Options(**options), inputs=inputs, base_model=base)
    return make_plan(job.spec, job.locate).base


def test_the_base_gets_the_same_inputs_where_it_can(model, tmp_path):
    renamed = models.save(tmp_path / "renamed.onnx", RELU.replace("x", "image"))
    first = base_plan(model, renamed, [models.npz(tmp_path / "x.npz", x=models.X)]).first_sample()
    np.testing.assert_array_equal(first.inputs["image"], models.X)
    assert base_plan(model, renamed, shapes={"n": [7]}).shapes == {"image": (7, 4)}
    wider = base_plan(model, models.save(tmp_path / "wider.onnx", RELU.replace("4", "9")))
    assert wider.shapes == {"x": (2, 9)}
    assert all(shape in wider.warnings[0] for shape in ("x=2x9", "x=2x4"))


def test_a_size_that_only_the_base_fixes_holds_for_both_sides(tmp_path, monkeypatch):
    model = models.save(tmp_path / "new.onnx", RELU.replace("n,4", "n,length"))
    base = models.save(tmp_path / "old.onnx", RELU.replace("n,4", "512,length").replace("x", "image"))
    timed, real = [], comparison.time_pair
    monkeypatch.setattr(
        comparison, "time_pair", lambda old, new, *rest: timed.extend([old, new]) or real(old, new, *rest)
    )
    run = compare(model, "faulty:cpu,fault=says_10", base_model=base, shapes={"length": [7]}).runs[0]
    assert run.outcome == "pass"
    assert [{name: x.shape for name, x in side.plan.first_sample().inputs.items()} for side in timed[:2]] == [
        {"image": (512, 7)},
        {"x": (512, 7)},
    ]
