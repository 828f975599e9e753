"""The default rule for ONNX models: measured from the model, able to fail, and calm at jumps."""

import json

import numpy as np
import pytest

from normcheck import InputError, Options, execute, verify
from support import models
from support.running import check_named, run_one

RANDOM = np.random.default_rng(0)
ORT = "onnxruntime:cpu"


def first_output(run):
    return check_named(run, "first_run").outputs[0]


def plant(monkeypatch, **faults):
    monkeypatch.setenv("PLANTED", json.dumps(faults))


def test_the_limit_follows_how_much_the_model_magnifies_rounding(tmp_path, monkeypatch):
    """The same planted error fails a well-behaved model, and is within rounding for one that cancels."""
    plant(monkeypatch, n2=[1 + 2e-5, 0])
    text = "(float[64,64] x) => (float[64,64] y) { a = Add(x, big) \n b = Sub(a, big) \n y = Neg(b) }"
    runs = [
        run_one(models.save(tmp_path / f"{big}.onnx", text, {"big": np.float32(big)}), "planted:cpu")
        for big in (0, 1000)
    ]
    tame, cancelling = map(first_output, runs)
    assert [run.outcome for run in runs] == ["mismatch", "pass"]
    assert (tame.rule, tame.limits["floors"]) == ("floor", 100)
    assert tame.floors == pytest.approx(max(tame.linf / tame.floor_linf, 2e-5 / tame.floor_rms), rel=0.1)
    assert cancelling.floor_rms > 100 * tame.floor_rms


def test_a_long_sum_is_no_alarm(tmp_path):
    weights = {"w": RANDOM.standard_normal((65536, 8), np.float32)}
    model = models.save(tmp_path / "m.onnx", "(float[4,65536] x) => (float[4,8] y) { y = MatMul(x, w) }", weights)
    run = run_one(model, "openvino:cpu", reference="onnx:cpu")
    assert run.outcome == "pass", run.message


def test_tensors_inside_a_branch_and_past_an_unknown_operator_are_rounded(tmp_path):
    text = """(float[64] x) => (float[64] y) { y = If(yes) <
        then_branch = a () => (float[64] t) { up = Add(x, big) \n t = Sub(up, big) },
        else_branch = b () => (float[64] e) { e = Neg(x) } > }"""
    branch = models.save(tmp_path / "a.onnx", text, {"big": np.float32(1000), "yes": np.bool_(True)})
    text = "(float[64] x) => (float[64] y) { g = com.microsoft.Gelu(x) \n up = Add(g, big) \n y = Sub(up, big) }"
    unknown = models.save(tmp_path / "b.onnx", text, {"big": np.float32(1000)})
    assert [first_output(run_one(model, ORT)).floor_rms > 1e-5 for model in (branch, unknown)] == [True, True]


def test_bfloat16_is_held_to_its_own_floor(tmp_path, monkeypatch):
    weights = {name: RANDOM.normal(0, 0.2, (32, 32)).astype(np.float32) for name in "vw"}
    text = "(float[16,32] x) => (float[16,32] y) { a = MatMul(x, v) \n b = Tanh(a) \n y = MatMul(b, w) }"
    model = models.save(tmp_path / "m.onnx", text, weights)
    honest = run_one(model, "planted:cpu,precision=bf16")
    assert (honest.outcome, first_output(honest).limits["floors"]) == ("pass", 4)
    assert first_output(honest).l2_rel > 1e-3
    plant(monkeypatch, n1=[1.05, 0])
    assert run_one(model, "planted:cpu,precision=bf16").outcome == "mismatch"


def test_where_no_floor_can_be_measured_it_says_so(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(double[4] x) => (double[4] y) { y = Neg(x) }")
    run = run_one(model, ORT)
    assert (run.outcome, first_output(run).rule) == ("pass", "default")
    assert "'y'" in run.warnings[0]


def test_a_table_that_is_only_stored_in_f16_loosens_nothing(tmp_path, monkeypatch):
    plant(monkeypatch, n2=[1.001, 0])
    text = "(int64[8] ids) => (float[8,16] y) { h = Gather(table, ids) \n f = Cast<to=1>(h) \n y = Tanh(f) }"
    model = models.save(tmp_path / "m.onnx", text, {"table": RANDOM.normal(size=(99, 16)).astype(np.float16)})
    assert run_one(model, "planted:cpu").outcome == "mismatch"


def test_a_derived_rule_that_cannot_fail_gives_no_verdict(tmp_path):
    text = "(float[64] x) => (float[64] y) { a = Add(x, big) \n y = Sub(a, big) }"
    run = run_one(models.save(tmp_path / "m.onnx", text, {"big": np.float32(1e6)}), ORT)
    assert run.outcome == "inconclusive"
    assert "zeros" in run.message


@pytest.mark.parametrize(
    ("last", "signature", "x"),
    [
        ("y = ArgMax<axis=1>(b)", "int64[2,1] y", [[0.3, 0.3], [0.1, 0.9]]),
        ("v, y = TopK(b, one)", "int64[2,1] y", [[0.3, 0.3], [0.1, 0.9]]),
        ("y = Cast<to=6>(b)", "int32[2,2] y", [[0.3, 0.3], [0.15, 0.95]]),
        ("q = QuantizeLinear(b, step) \n y = DequantizeLinear(q, step)", "float[2,2] y", [[0.3, 0.3], [0.1, 0.8]]),
    ],
)
def test_a_tie_that_tips_is_no_failure_and_a_real_error_is(last, signature, x, tmp_path):
    """3 is a tie, a whole number, and half a step. The stored outputs tip one way, and the runtime the other."""
    weights = {"ten": np.float32(10), "one": np.array([1]), "step": np.float32(2)}
    text = f"(float[2,2] x) => ({signature}) {{ a = Mul(x, ten) \n b = Add(a, nudge) \n {last} }}"
    hair = np.float32([[-5e-7, 0], [0, 0]])
    model, tipped = (models.save(tmp_path / f"{k}.onnx", text, weights | {"nudge": hair * k}) for k in (0, 1))
    x = {"x": np.float32(x)}
    run = verify(model, "openvino:cpu", inputs=x, reference_model=tipped, options=Options(time=0, diagnose=False)).runs[
        0
    ]
    # A float output's floor may itself take the jump in.
    assert first_output(run).linf > 0
    assert "tie" in run.message or (first_output(run).passed, first_output(run).rule) == (True, "floor")
    assert run.outcome != "mismatch"
    wrong = models.save(tmp_path / "wrong.onnx", text, weights | {"nudge": np.float32([[0, 0], [20, 0]])})
    assert (
        verify(wrong, ORT, inputs=x, reference_model=model, options=Options(time=0, diagnose=False)).verdict == "fail"
    )


def test_a_quantised_model_against_its_float_original(tmp_path):
    weights = {"w": RANDOM.normal(0, 0.3, (32, 10)).astype(np.float32), "zero": np.int8(0)}
    original = models.save(
        tmp_path / "float.onnx", "(float[64,32] x) => (float[64,10] logits) { logits = MatMul(x, w) }", weights
    )
    text = """(float[64,32] x) => (float[64,10] y)
              { q = QuantizeLinear(x, step, zero) \n d = DequantizeLinear(q, step, zero) \n y = MatMul(d, w) }"""

    def outcome(step, **rule):
        model = models.save(tmp_path / f"{step}.onnx", text, weights | {"step": np.float32(step)})
        options = Options(time=0, diagnose=False, rule=rule, checks=["first_run"])
        return (
            verify(model, "onnxruntime:cpu,optimize=false", reference_model=original, options=options).runs[0].outcome
        )

    assert [outcome(0.03), outcome(0.03, cosine=0.999), outcome(1, cosine=0.999)] == ["mismatch", "pass", "mismatch"]
    assert [outcome(step, top_k=3, agreement=0.97) for step in (0.03, 2)] == ["pass", "mismatch"]
    with pytest.raises(InputError, match="inputs"):
        verify(models.two_outputs(tmp_path / "other.onnx"), ORT, reference_model=original)


@pytest.mark.parametrize(("precision", "factor"), [("f32", 1.003), ("bf16", 0.5)])
def test_small_scores_beside_large_boxes_have_a_floor_of_their_own(precision, factor, tmp_path, monkeypatch):
    text = """(float[1,4,200] x) => (float[1,8,200] y)
              { scores = Sigmoid(x) \n boxes = Mul(x, size) \n y = Concat<axis=1>(boxes, scores) }"""
    model, target = (
        models.save(tmp_path / "m.onnx", text, {"size": np.float32(300)}),
        f"planted:cpu,precision={precision}",
    )
    assert run_one(model, target).outcome == "pass"
    plant(monkeypatch, n0=[factor, 0])
    assert run_one(model, target).outcome == "mismatch"


def test_a_jump_in_the_measurement_does_not_widen_the_limit(tmp_path, monkeypatch):
    plant(monkeypatch, n1=[1, 0.03])
    text = "(float[256,256] x) => (float[256,256] y) { a = Mul(x, k) \n y = Round(a) }"
    assert run_one(models.save(tmp_path / "m.onnx", text, {"k": np.float32(123.4)}), "planted:cpu").outcome != "pass"


@pytest.mark.parametrize(
    "text",
    [
        "(float[1,3,640,640] x) => (float[1,1,1,1] y) { a = Sigmoid(x) \n y = ReduceMean(a) }",
        "(float[64,64] x) => (float[64,64] y) { a = Mul(x, small) \n y = Erf(a) }",
        "(float[64,64] x) => (float[64,64] y) { a = Mul(x, small) \n y = Elu(a) }",
        """(float[2048,16] x) => (float[2048,16] y) { power = Pow(base, steps) \n angle = Div(places, power)
           turn = Cos(angle) \n y = Mul(x, turn) }""",
    ],
)
def test_honest_kernels_raise_no_alarm(text, tmp_path):
    weights = {"small": 0.02, "base": 10000, "steps": np.arange(16) / 16, "places": np.arange(2048)[:, None]}
    used = {name: np.float32(value) for name, value in weights.items() if name in text}
    run = run_one(models.save(tmp_path / "m.onnx", text, used), "openvino:cpu")
    assert run.outcome == "pass", run.message


def test_a_fourier_transform_of_any_length_raises_no_alarm(tmp_path):
    text = "(float[1,1600,1] x) => (float[1,8,201,2] y) { y = STFT(x, hop, window) }"
    model = models.save(tmp_path / "m.onnx", text, {"hop": np.int64(160), "window": np.hanning(400).astype(np.float32)})
    assert run_one(model, ORT).outcome == "pass"


def test_a_random_output_excuses_only_itself(tmp_path, monkeypatch):
    plant(monkeypatch, n0=[2, 0])
    text = "(float[4] x) => (float[4] y, float[4] z) { y = Neg(x) \n z = RandomNormalLike(x) }"
    assert run_one(models.save(tmp_path / "m.onnx", text), "planted:cpu").outcome == "mismatch"


def test_saturation_is_suspected_of_full_weights_only_without_vnni(tmp_path, monkeypatch):
    weights = {"w": RANDOM.integers(-127, 128, (32, 8), np.int8), "step": np.float32(1 / 32), "zero": np.int8(0)}
    text = """(float[4,32] x) => (float[4,8] y) { q = QuantizeLinear(x, step, zero)
              d = DequantizeLinear(q, step, zero)
              k = DequantizeLinear(w, step, zero) \n y = MatMul(d, k) }"""
    model, outcomes = models.save(tmp_path / "m.onnx", text, weights), []
    for lacks, factor in ((True, 1.05), (False, 1.05)):
        monkeypatch.setattr(execute, "lacks_vnni", lambda lacks=lacks: lacks)
        plant(monkeypatch, n3=[factor, 0])
        outcomes.append(run_one(model, "planted:cpu", checks=["first_run"]).outcome)
    assert outcomes == ["inconclusive", "mismatch"]


@pytest.mark.parametrize("last", ["Sigmoid", "Relu"])
def test_a_limit_is_never_zero(last, tmp_path, monkeypatch):
    """On the scaled input the reference gives only zeros."""
    text = f"(float[64] x) => (float[64] y) {{ a = Mul(x, steep) \n b = Sub(a, steep) \n y = {last}(b) }}"
    model = models.save(tmp_path / "m.onnx", text, {"steep": np.float32(200)})
    outcomes = []
    for offset in (2e-9, 1e-2):
        plant(monkeypatch, n2=[1, offset])
        outcomes.append(run_one(model, "planted:cpu").outcome)
    assert outcomes == ["pass", "mismatch"]


def test_only_a_runtime_that_uses_winograd_gets_its_allowance(tmp_path, monkeypatch):
    text = """(float[1,32,24,24] x) => (float[1,32,24,24] y, float[1,32,24,24] z)
              { y = Conv<pads=[1,1,1,1]>(x, w) \n z = Tanh(x) }"""
    model = models.save(tmp_path / "m.onnx", text, {"w": RANDOM.normal(0, 0.1, (32, 32, 3, 3)).astype(np.float32)})
    plain, fast = (check_named(run_one(model, target), "first_run") for target in ("openvino:cpu", "mnn:cpu"))
    assert (plain.passed, fast.passed) == (True, True)
    assert fast.outputs[0].limits["rms"] > 10 * plain.outputs[0].limits["rms"]
    assert fast.outputs[1].limits == plain.outputs[1].limits
    plant(monkeypatch, n0=[1 + 3e-5, 0])
    assert run_one(model, "planted:cpu").outcome == "mismatch"


def test_a_step_that_does_not_tip_takes_nothing_from_an_ill_conditioned_models_floor(tmp_path, monkeypatch):
    plant(monkeypatch, n4=[1, 3e-4])
    text = """(float[256] x) => (float[256] y)
              { s = Sign(x) \n a = Add(x, big) \n b = Sub(a, big) \n c = Mul(b, s) \n y = Neg(c) }"""
    assert run_one(models.save(tmp_path / "m.onnx", text, {"big": np.float32(1000)}), "planted:cpu").outcome == "pass"


def test_a_quantisers_integers_may_be_a_step_off_here_and_there_but_not_everywhere(tmp_path):
    text = "(float[64,32] x) => (int8[64,32] y) { a = Add(x, nudge) \n y = QuantizeLinear(a, step, zero) }"

    def saved(nudge):
        weights = {"nudge": np.float32(nudge), "step": np.float32(0.03), "zero": np.int8(0)}
        return models.save(tmp_path / f"{nudge}.onnx", text, weights)

    options = Options(time=0, diagnose=False, checks=["first_run"])
    runs = [verify(saved(n), "openvino:cpu", reference_model=saved(0), options=options).runs[0] for n in (1e-4, 0.015)]
    assert [(run.outcome, first_output(run).linf) for run in runs] == [("pass", 1), ("mismatch", 1)]


def test_noise_that_stays_random_does_not_widen_the_limit(tmp_path):
    text = "(float[8,64] x) => (float[8,64] y) { n = RandomNormalLike(x) \n s = Mul(n, scale) \n y = Add(x, s) }"
    model = models.save(tmp_path / "m.onnx", text, {"scale": np.float32(0.01)})
    x = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    assert run_one(model, "onnxruntime:cpu", {"x": x}, {"y": x * np.float32(1.02)}).outcome == "inconclusive"
