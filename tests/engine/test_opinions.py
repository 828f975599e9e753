"""Who is believed: second opinions on the reference, known gaps, and results that ONNX leaves open."""

import json

import numpy as np
import onnx
import pytest
from onnx import parser

from normcheck import Options, verify
from normcheck.engine import opinions
from support import models
from support.running import run_one

RANDOM = np.random.default_rng(0)
ORT = "onnxruntime:cpu"
# ONNX Runtime sizes the padding without the dilation, with its optimiser on or off.
SHARED_FAULT = """(float[1,2,9] x) => (float[1,2,1] y) { a = Tanh(x)
    b = AveragePool<auto_pad="SAME_UPPER", dilations=[2], kernel_shape=[3]>(a) \n y = GlobalAveragePool(b) }"""


def recurrent(path, operator):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    weights = {
        name: RANDOM.normal(0, 0.5, (2, gates * 6, size)).astype(np.float32) for name, size in (("w", 5), ("r", 6))
    }
    text = f"""(float[steps,batch,5] x, int32[batch] lengths) => (float[steps,2,batch,6] y, float[2,batch,6] h)
               {{ y, h = {operator}<direction="bidirectional", hidden_size=6>(x, w, r, , lengths) }}"""
    return models.save(path, text, weights, opset=16)


PADDED = {"x": RANDOM.normal(size=(7, 3, 5)).astype(np.float32), "lengths": np.int32([7, 2, 4])}


def test_a_kernel_that_the_reference_shares_is_caught_and_named(tmp_path):
    run = run_one(models.save(tmp_path / "m.onnx", SHARED_FAULT, opset=19), ORT, diagnose=True)
    assert (run.outcome, run.diagnosis.nodes) == ("mismatch", ["n1"])


def test_one_dissenting_witness_leaves_no_verdict_and_so_does_none(tmp_path, monkeypatch):
    monkeypatch.setattr(opinions, "is_installed", lambda target: target.runtime != "openvino")
    assert run_one(models.save(tmp_path / "m.onnx", SHARED_FAULT, opset=19), ORT).outcome == "inconclusive"
    monkeypatch.setattr(opinions, "is_installed", lambda target: False)
    assert (
        run_one(models.save(tmp_path / "a.onnx", "(float[9] x) => (float[9] y) { y = Sin(x) }"), ORT).outcome
        == "inconclusive"
    )


def test_a_wrong_witness_is_outvoted(tmp_path):
    text = """(float[1,1,4,4] x) => (float[1,1,8,8] y)
              { y = Resize<mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1>(x, , scales) }"""
    model = models.save(tmp_path / "m.onnx", text, {"scales": np.float32([1, 1, 2, 2])}, opset=18)
    wrong, right = run_one(model, "openvino:cpu"), run_one(model, ORT)
    assert (wrong.outcome, right.outcome) == ("mismatch", "pass")
    assert "onnx:cpu" in right.message


def test_limits_that_suit_only_one_runtime_do_not_bind_the_witness(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[64,64] x) => (float[64,64] y) { y = Erf(x) }")
    assert run_one(model, ORT, rule={"linf": 0}).outcome == "pass"


def test_the_evaluator_checks_the_standard_operators_around_a_foreign_one(tmp_path, monkeypatch):
    monkeypatch.setattr(opinions, "is_installed", lambda target: target.runtime != "openvino")
    right = "(float[4,8] x) => (float[4,8] y) { a = com.microsoft.QuickGelu(x) \n y = Tanh(a) }"
    wrong = SHARED_FAULT.replace("Tanh", "com.microsoft.QuickGelu")
    runs = [run_one(models.save(tmp_path / f"{len(text)}.onnx", text, opset=19), ORT) for text in (right, wrong)]
    assert [run.outcome for run in runs] == ["pass", "inconclusive"]


@pytest.mark.parametrize(
    ("target", "reference", "outcome"),
    [
        (ORT, None, "pass"),
        (ORT, "openvino:cpu", "pass"),
        ("openvino:cpu", None, "mismatch"),
        ("openvino:cpu", "onnx:cpu", "mismatch"),
        ("onnx:cpu", "openvino:cpu", "mismatch"),
    ],
)
def test_runtimes_that_ignore_the_lengths_of_sequences_decide_nothing(target, reference, outcome, tmp_path):
    options = Options(time=0, reference=reference, diagnose=outcome == "mismatch")
    [run] = verify(recurrent(tmp_path / "m.onnx", "GRU"), target, inputs=PADDED, options=options).runs
    assert run.outcome == outcome, run.message


@pytest.mark.parametrize("operator", ["RNN", "LSTM"])
def test_the_evaluator_as_a_reference_honours_lengths(operator, tmp_path):
    options = Options(time=0, reference="onnx:cpu", diagnose=False)
    assert verify(recurrent(tmp_path / "m.onnx", operator), ORT, inputs=PADDED, options=options).verdict == "pass"


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "y = LogSoftmax<axis=1>(x)",
        "y = BatchNormalization<momentum=0.9>(x, c, c, c, c)",
        "q = QuantizeLinear(x, step) \n y = DequantizeLinear(q, step)",
    ],
)
def test_the_evaluator_as_a_reference_knows_old_operators(body, tmp_path):
    weights = {name: np.float32(value) for name, value in (("c", [1, 2, 3]), ("step", 2**-6)) if f" {name}" in body}
    model = models.save(
        tmp_path / "m.onnx", f"(float[2,3,4,4] x) => (float[2,3,4,4] y) {{ {body} }}", weights, opset=11
    )
    assert run_one(model, ORT, reference="onnx:cpu").outcome == "pass"


def test_an_unsorted_top_k_may_come_in_any_order_but_must_be_the_top(tmp_path, monkeypatch):
    text = "(float[2,40] x) => (float[2,9] v, int64[2,9] i) { v, i = TopK<sorted=0>(x, k) }"
    model = models.save(tmp_path / "m.onnx", text, {"k": np.array([9])})
    assert run_one(model, ORT, reference="onnx:cpu").outcome == "pass"
    monkeypatch.setenv("PLANTED", json.dumps({"n0": [1.01, 0]}))
    assert run_one(model, "planted:cpu", reference="onnx:cpu").outcome == "mismatch"


def test_what_follows_from_an_open_order_is_no_failure(tmp_path):
    text = "(float[2,40] x) => (float[2,9] y) { v, i = TopK<sorted=0>(x, k) \n y = Mul(v, w) }"
    model = models.save(tmp_path / "m.onnx", text, {"k": np.array([9]), "w": np.arange(9, dtype=np.float32)})
    assert run_one(model, ORT, reference="onnx:cpu").outcome == "inconclusive"


def test_a_nan_in_a_pool_excuses_its_own_window_only(tmp_path):
    text = "(float[1,1,8,8] x) => (float[1,1,4,4] y) { y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }"
    model, x = models.save(tmp_path / "m.onnx", text), RANDOM.normal(size=(1, 1, 8, 8)).astype(np.float32)
    x[0, 0, 0, 0] = x[0, 0, 3, 3] = np.nan
    windows = x.reshape(1, 1, 4, 2, 4, 2)

    def outcome(y):
        return verify(model, ORT, inputs={"x": x}, expected={"y": y}, options=Options(time=0, diagnose=False)).verdict

    assert "fail" not in [outcome(pick(windows, axis=(3, 5))) for pick in (np.max, np.nanmax)]
    assert outcome(np.max(windows, axis=(3, 5)) * np.float32(1.01)) == "fail"


def test_a_witness_of_the_original_need_not_have_the_conversions_types(tmp_path):
    text = "({0}[4,8] x) => ({0}[4,8] y) {{ y = Tanh(x) }}"
    half, original = (models.save(tmp_path / f"{dtype}.onnx", text.format(dtype)) for dtype in ("float16", "float"))
    assert verify(half, ORT, reference_model=original, options=Options(time=0)).runs[0].outcome == "pass"


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        (
            """(string[6] x) => (int64[6] y, string[6] z) {
            y = ai.onnx.ml.CategoryMapper<cats_strings=["a","b","c"], cats_int64s=[4,5,6]>(x)
            z = ai.onnx.ml.CategoryMapper<cats_strings=["d","e"], cats_int64s=[4,5]>(y) }""",
            17,
        ),
        ("(float[3,4] x, int64[1,4] i, float[1,4] u) => (float[3,4] y) { y = Scatter(x, i, u) }", 9),
    ],
)
def test_the_evaluator_is_a_witness_for_operators_that_it_lacks(text, opset, tmp_path, monkeypatch):
    monkeypatch.setattr(opinions, "is_installed", lambda target: target.runtime != "openvino")
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "ai.onnx.ml" : 1]>'
    onnx.save(parser.parse_model(f"{header} graph {text}"), tmp_path / "m.onnx")
    assert run_one(tmp_path / "m.onnx", ORT).outcome == "pass"


def test_an_order_is_left_open_inside_a_local_function_too(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        graph (float[3,40] x) => (float[3,9] y) <int64[1] k = {9}> { y = local.Best(x, k) }
        <domain: "local", opset_import: ["" : 17]> Best (a, b) => (v) { v, i = TopK<sorted=0>(a, b) }"""
    onnx.save(parser.parse_model(text), tmp_path / "m.onnx")
    assert run_one(tmp_path / "m.onnx", ORT, reference="onnx:cpu").outcome == "pass"


def test_a_reference_that_raises_names_the_input_set(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2,4] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }")
    run = run_one(model, "openvino:cpu", [{"x": models.X, "s": np.int64(s)} for s in ([4, 2], [5, 5])])
    assert (run.outcome, "input set 1" in run.message) == ("error", True)
