"""Conversions against their originals, through the whole engine."""

import numpy as np
import openvino
import pytest

from normcheck import Options, verify
from support import models

RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": RANDOM.standard_normal((4, 3, 3, 3), np.float32), "table": RANDOM.standard_normal((9, 5), np.float32)}
ORIGINAL = """(float[1,3,8,6] image, int64[1,7] ids) => (float[1,4,6,4] heat, float[1,7,5] p)
    { heat = Conv(image, w) \n logits = Gather(table, ids) \n p = Softmax(logits) }"""
TWO_ALIKE = "(float[2,4] x) => (float[2,4] a, float[2,4] b) { a = Neg(x) \n b = Abs(x) }"


def converted(tmp_path, text, original=ORIGINAL, inputs=(), weights=WEIGHTS, **options):
    model, original = (models.save(tmp_path / f"{n}.onnx", one, weights) for n, one in enumerate((text, original)))
    options = Options(time=0, **options)
    return verify(model, "openvino:cpu", inputs=inputs, reference_model=original, options=options).runs[0]


@pytest.mark.parametrize(("last", "outcome"), [("Identity", "pass"), ("Relu", "mismatch")])
def test_renamed_reordered_channels_last_and_narrowed(tmp_path, last, outcome):
    text = f"""(int32[1,7] args_1, float[1,8,6,3] args_0) => (float[1,7,5] out_0, float[1,6,4,4] out_1)
        {{ t = Transpose<perm=[0,3,1,2]>(args_0) \n c = Conv(t, w) \n r = {last}(c)
           out_1 = Transpose<perm=[0,2,3,1]>(r) \n g = Gather(table, args_1) \n out_0 = Softmax(g) }}"""
    run = converted(tmp_path, text)
    assert run.outcome == outcome, run.message


@pytest.mark.parametrize(
    ("outputs", "asked"), [("float[1,4,6,4] heat", ["heat"]), ("float[1,4,6,4] heat, float[1,7,5] logits", ["logits"])]
)
def test_a_lost_output_or_last_node_fails_unless_it_is_asked_for(tmp_path, outputs, asked):
    text = ORIGINAL.replace("float[1,4,6,4] heat, float[1,7,5] p", outputs)
    lost, meant = converted(tmp_path, text), converted(tmp_path, text, outputs=asked)
    assert (lost.outcome, meant.outcome) == ("mismatch", "pass")
    assert "'p'" in " ".join([lost.message, *lost.warnings])


@pytest.mark.parametrize(
    ("outputs", "outcome"),
    [
        ("p = Neg(x) \n q = Abs(x)", "pass"),
        ("p = Abs(x) \n q = Neg(x)", "inconclusive"),
        ("p = Abs(x) \n q = Abs(x)", "mismatch"),
    ],
)
def test_outputs_that_only_their_order_pairs(tmp_path, outputs, outcome):
    run = converted(tmp_path, f"(float[2,4] x) => (float[2,4] p, float[2,4] q) {{ {outputs} }}", TWO_ALIKE)
    assert run.outcome == outcome, run.message


def test_an_original_of_two_files(tmp_path):
    model = models.save(tmp_path / "m.onnx", ORIGINAL, WEIGHTS)
    openvino.save_model(openvino.Core().read_model(model), tmp_path / "ir.xml", compress_to_fp16=False)
    assert (
        verify(model, "onnxruntime:cpu", reference_model=tmp_path / "ir.xml", options=Options(time=0)).verdict == "pass"
    )


def test_a_quantised_model_is_held_to_the_users_limits_on_the_users_inputs_only(tmp_path):
    weights = {"w": RANDOM.standard_normal((32, 10), np.float32), "step": np.float32(0.1), "zero": np.int8(0)}
    original = "(float[4,32] x) => (float[4,10] y) { y = MatMul(x, w) }"
    text = original.replace(
        "y = MatMul(x", "q = QuantizeLinear(x, step, zero) \n d = DequantizeLinear(q, step, zero) \n y = MatMul(d"
    )
    x = RANDOM.standard_normal((4, 32), np.float32)
    runs = [converted(tmp_path, text, original, {"x": x * k}, weights, rule={"cosine": 0.999}) for k in (1, 0.1)]
    assert [run.outcome for run in runs] == ["pass", "mismatch"]


def test_labels_of_one_byte_are_known_by_the_graph(tmp_path):
    original = "(float[64,9] x) => (uint8[64] y) { i = ArgMax<axis=1, keepdims=0>(x) \n y = Cast<to=2>(i) }"
    run = converted(tmp_path, original.replace("ArgMax", "ArgMin"), original, rule={"linf": 8})
    assert run.outcome == "mismatch"


def test_a_batch_that_the_model_does_not_keep(tmp_path):
    text = "(float[batch,10] x) => (float[batch,10] y) { y = Slice(x, start, end) }"
    model = models.save(tmp_path / "m.onnx", text, {"start": np.array([0]), "end": np.array([2])})
    inputs = models.npz(tmp_path / "five.npz", x=RANDOM.standard_normal((5, 10), np.float32))
    [run] = verify(model, "openvino:cpu", inputs=inputs, options=Options(time=0)).runs
    assert (run.outcome, "five.npz" in run.message) == ("mismatch", True)


@pytest.mark.parametrize(("factor", "outcome"), [(1, "pass"), (1.02, "mismatch")])
def test_a_compressed_ir_against_the_stored_outputs_of_its_original(tmp_path, factor, outcome):
    x, w = RANDOM.standard_normal((2, 9), np.float32), WEIGHTS["table"]
    original = models.save(tmp_path / "m.onnx", "(float[2,9] x) => (float[2,5] y) { y = MatMul(x, w) }", {"w": w})
    openvino.save_model(openvino.Core().read_model(original), tmp_path / "m.xml")
    stored = {"inputs": {"x": x}, "expected": {"y": x @ w * np.float32(factor)}}
    assert verify(tmp_path / "m.xml", "openvino:cpu", **stored, options=Options(time=0)).runs[0].outcome == outcome
