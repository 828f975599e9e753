"""The step of a chain that went wrong, and the place at which two different graphs part."""

import json

import numpy as np
import openvino
import pytest

from normcheck import Options, verify
from support import models, tflite_models

RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.standard_normal((8, 8), np.float32) / 3 for name in ("w1", "w2")} | {
    "ones": np.ones(8, np.float32),
    "bias": RANDOM.standard_normal(8, np.float32),
}
ORIGINAL = """(float[2,n,8] x) => (float[2,n,8] y) {
    a = MatMul(x, w1) \n b = Add(a, bias) \n c = LayerNormalization<epsilon=1e-5>(b, ones)
    d = Tanh(c) \n e = MatMul(d, w2) \n y = Add(e, b) }"""
# The same with other names, with its norm written out, and with the middle in another layout.
CONVERTED = """(float[2,n,8] x) => (float[2,n,8] y) {
    t0 = MatMul(x, w1) \n t1 = Add(t0, bias) \n t2 = Transpose<perm=[0,2,1]>(t1)
    t3 = ReduceMean<axes=[1]>(t2) \n t4 = Sub(t2, t3) \n t5 = Mul(t4, t4) \n t6 = ReduceMean<axes=[1]>(t5)
    t7 = Add(t6, eps) \n t8 = Sqrt(t7) \n t9 = Div(t4, t8) \n t10 = Tanh(t9)
    t11 = Transpose<perm=[0,2,1]>(t10) \n t12 = MatMul(t11, w2) \n y = Add(t12, t1) }"""


def original(folder, name="original.onnx", text=ORIGINAL):
    return models.save(folder / name, text, WEIGHTS)


def converted(folder, text=CONVERTED, eps=1e-5, **weights):
    return models.save(folder / "converted.onnx", text, WEIGHTS | {"eps": np.float32(eps)} | weights)


def to_ir(source, path):
    openvino.save_model(openvino.convert_model(source), path)
    return path


def diagnosed(model, originals=None, target="onnxruntime:cpu", **files):
    [run] = verify(model, target, reference_model=originals, options=Options(time=0), **files).runs
    assert run.outcome in ("mismatch", "crash", "unsupported"), run.message
    return run.diagnosis


@pytest.mark.parametrize(
    ("change", "culprit", "tensor", "counterpart"),
    [
        ({"eps": 1e-3}, "n7", "t9", "c"),
        ({"text": CONVERTED.replace("Tanh", "Softsign")}, "n10", "t10", "d"),
        ({"text": CONVERTED.replace("Tanh", "Cos")}, "n10", "t10", "d"),
        ({"w2": WEIGHTS["w2"] * np.float32(1.001)}, "n12", "t12", "e"),
    ],
)
def test_tensors_are_paired_by_their_values_across_names_and_layouts(change, culprit, tensor, counterpart, tmp_path):
    found = diagnosed(converted(tmp_path, **change), original(tmp_path))
    assert (found.step, found.cause, found.complete) == ("converted.onnx", "node", True)
    assert (found.tensor.name, found.tensor.counterpart) == (tensor, counterpart)
    assert (culprit in found.nodes, found.nodes[-1]) == (True, f"n{tensor[1:]}")
    assert {"n0", "n1", "n2"}.isdisjoint(found.nodes)


@pytest.mark.parametrize("step", ["converted.onnx", "net.xml", "planted:cpu"])
def test_the_first_wrong_step_is_named_with_the_error_that_each_adds(step, tmp_path, monkeypatch):
    wrong = converted(tmp_path / "other", w2=WEIGHTS["w2"] * np.float32(1.1))
    between = converted(tmp_path) if step != "converted.onnx" else wrong
    model = to_ir(wrong if step == "net.xml" else between, tmp_path / "net.xml")
    monkeypatch.setenv("PLANTED", json.dumps({"n10": [1.1, 0]}))
    found = diagnosed(model, [between, original(tmp_path)], step if ":" in step else "openvino:cpu")
    names = [one.name for one in found.steps]
    assert (found.step, names[:3]) == (step, ["original.onnx", "converted.onnx", "net.xml"])
    assert [one.passed for one in found.steps[1:]] == [place < names.index(step) for place in (1, 2, 3)]
    assert [one.name for one in found.steps[1:] if one.added_l2_rel > 0.01] == [step]
    assert found.nodes == ["n10" if ":" in step else "n12"]


def test_a_targets_fault_behind_a_right_conversion_gets_its_node_and_reproducer(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", json.dumps({"n8": [1.01, 0]}))
    found = diagnosed(converted(tmp_path), original(tmp_path), "planted:cpu")
    assert (found.step, found.nodes, bool(found.reproducer)) == ("planted:cpu", ["n8"], True)


def test_an_ir_is_not_blamed_for_what_openvino_gets_wrong_in_its_source_too(tmp_path):
    text = """(float[1,1,4,4] x) => (float[1,1,8,8] y) { a = Sin(x)
              b = Resize<mode="cubic", exclude_outside=1>(a, "", scales) \n y = Neg(b) }"""
    source = models.save(tmp_path / "m.onnx", text, {"scales": np.float32([1, 1, 2, 2])})
    found = diagnosed(to_ir(source, tmp_path / "m.xml"), source, "openvino:cpu")
    assert (found.step, found.nodes) == ("openvino:cpu", ["n1"])


@pytest.mark.parametrize(
    ("body", "constant", "as_ir"),
    [
        ("s = ReduceSum<keepdims=0>(a, one) \n y = Div(s, five)", "five", False),
        ("r = Reshape(a, shape) \n y = ReduceMean<axes=[1], keepdims=0>(r)", "shape", False),
        ("r = Reshape(a, shape) \n y = ReduceMean<axes=[1], keepdims=0>(r)", "shape", True),
    ],
)
def test_a_frozen_size_is_found_from_the_constant_that_equals_it(body, constant, as_ir, tmp_path):
    head = "(float[2,n,8] x) => (float[2,8] y) { a = Tanh(x) \n "
    right = models.save(tmp_path / "right.onnx", head + "y = ReduceMean<axes=[1], keepdims=0>(a) }")
    weights = {"one": np.int64([1]), "five": np.float32(5), "shape": np.int64([2, 5, 8])}
    model = models.save(tmp_path / "frozen.onnx", f"{head}{body} }}", weights)
    if as_ir:
        model = to_ir(model, tmp_path / "frozen.xml")
    found = diagnosed(model, right, "openvino:cpu")
    assert (found.step, found.nodes[-1]) == (model.name, "n2" if constant == "five" else "n1")
    assert " is 5, and wrong where " in found.message
    assert repr(constant) in found.message


@pytest.mark.parametrize(
    ("right", "frozen", "constant"),
    [
        ("g = Gather<axis=1>(a, last) \n y = Identity(g)", "y = Gather<axis=1>(a, four)", "'four' = 4,"),
        (
            "n1 = Shape<start=1, end=2>(a) \n f = Cast<to=1>(n1) \n r = Sqrt(f) \n y = Div(a, r)",
            "y = Div(a, root)",
            "'root' = 2.2361,",
        ),
    ],
)
def test_a_frozen_size_is_found_in_a_last_index_or_a_square_root(right, frozen, constant, tmp_path):
    head = f"(float[b,n,8] x) => (float[b,{'n,' * ('Div' in right)}8] y) {{ a = Tanh(x) \n "
    weights = {"last": np.int64(-1), "four": np.int64(4), "root": np.float32(5**0.5)}
    right, frozen = (
        models.save(tmp_path / f"{n}.onnx", f"{head}{body} }}", weights) for n, body in enumerate([right, frozen])
    )
    message = diagnosed(frozen, right).message
    assert "is right where n is 5, and wrong" in message
    assert constant in message


def test_the_right_values_in_a_wrong_order_blame_the_node_that_orders_them(tmp_path):
    text = """(float[1,8,4,4] x) => (float[1,2,8,8] y) { a = Tanh(x) \n b = DepthToSpace<blocksize=2, mode="CRD">(a)
              y = MatMul(b, w1) }"""
    wrong = converted(tmp_path, text.replace("CRD", "DCR").replace("a = Tanh(x)", "t = Tanh(x) \n a = Identity(t)"))
    found = diagnosed(wrong, original(tmp_path, text=text))
    assert ([one.operator for one in found.details], found.tensor.counterpart) == (["DepthToSpace"], "b")


def test_a_lost_node_is_not_taken_for_a_wrong_shape_of_the_next(tmp_path):
    text = "(float[6,8] x) => (float[6] y) { a = MatMul(x, w1) \n b = Cos(a) \n y = MatMul(b, bias) }"
    wrong = converted(tmp_path, "(float[6,8] x) => (float[6] z) { t = MatMul(x, w1) \n z = MatMul(t, bias) }")
    found = diagnosed(wrong, original(tmp_path, text=text))
    assert (found.nodes, "runs Cos" in found.message, "shape" in found.message) == (["n1"], True, False)


def test_the_model_that_lost_an_output_is_the_step(tmp_path):
    both = "(float[4] x) => (float[4] y, float[4] z) { y = Sin(x) \n z = Cos(x) }"
    first, second = (
        models.save(tmp_path / f"{n}.onnx", both.replace("Cos", op)) for n, op in enumerate(["Cos", "Sin"])
    )
    lacking = models.save(tmp_path / "lacking.onnx", "(float[4] x) => (float[4] y) { y = Sin(x) }")
    assert diagnosed(lacking, [second, first]).step == "lacking.onnx"
    assert diagnosed(to_ir(lacking, tmp_path / "m.xml"), [lacking, first], "openvino:cpu").step == "lacking.onnx"


def test_stored_outputs_that_no_runtime_gives_point_at_the_file(tmp_path):
    x = {"x": RANDOM.standard_normal((2, 3, 8), np.float32)}
    found = diagnosed(converted(tmp_path), inputs=x, expected={"y": x["x"]})
    assert (found.step, "--reference-model" in found.message) == ("converted.onnx", True)


def test_the_first_wrong_tensor_of_a_tflite_model(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", json.dumps({"b1": [1, 20_000]}))
    found = diagnosed(tflite_models.quantised_convolutions(tmp_path / "m.tflite", 4), target="planted:cpu")
    assert (found.step, found.nodes, found.details[0].operator) == ("planted:cpu", ["a2"], "CONV_2D")
    assert (found.tensor.name, found.tensor.paired_by) == ("a2", "name")
