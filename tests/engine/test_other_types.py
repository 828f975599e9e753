"""Sequences, maps, optionals, bfloat16 and sizes of 0, from the model's file to the diagnosis."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser
from safetensors.numpy import save_file

from normcheck import Options, verify
from normcheck.execute import execute
from normcheck.records.trace import Trace
from normcheck.runtimes.values import as_array, from_bfloat16_bits, structure_of, to_bfloat16_bits
from normcheck.schema.targets import Target
from support import models
from support.running import plan_of, run_one

ORT = "onnxruntime:cpu"
BF16 = models.X.astype(ml_dtypes.bfloat16)


def classifier(path, keys, activation="Softmax"):
    kind, attribute = ("string", "strings") if isinstance(keys[0], str) else ("int64", "int64s")
    text = f"""<ir_version: 10, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        g (float[n,4] x) => (seq(map({kind}, float)) p) {{
            [scores] s = {activation}(x)
            [maps] p = ai.onnx.ml.ZipMap<classlabels_{attribute} = {str(keys).replace("'", '"')}>(s) }}"""
    onnx.save(parser.parse_model(text), path)
    return path


def splitter(path, sizes):
    text = "(float[2,4] x) => (seq(float) parts) { e = Exp(x) \n parts = SplitToSequence<axis=1>(e, sizes) }"
    return models.save(path, text, {"sizes": np.int64(sizes)})


def against(model, original, **options):
    return verify(model, ORT, reference_model=original, options=Options(time=0, **options)).runs[0]


@pytest.mark.parametrize(("keys", "others"), [([3, 1, 2, 0], [4, 1, 2, 0]), (list("abcd"), list("abce"))])
def test_a_classifiers_maps_are_compared_by_key(keys, others, tmp_path):
    model = classifier(tmp_path / "m.onnx", keys)
    for _ in ("cold", "cached"):
        run = run_one(model, ORT)
        assert (run.outcome, run.checks[1].outputs[0].rule) == ("pass", "floor"), run.message
        renamed = against(classifier(tmp_path / "renamed.onnx", others), model)
        assert (renamed.outcome, "key" in renamed.message, renamed.diagnosis.nodes) == ("mismatch", True, ["maps"])
    assert against(classifier(tmp_path / "swapped.onnx", keys[::-1]), model, diagnose=False).outcome == "mismatch"
    wrong = against(classifier(tmp_path / "wrong.onnx", keys, "Sigmoid"), model)
    assert (wrong.outcome, wrong.diagnosis.nodes) == ("mismatch", ["scores"])


@pytest.mark.parametrize(("keys", "outcome"), [("dcba", "pass"), ("abce", "mismatch")])
def test_maps_as_the_librarys_expected_outputs(keys, outcome, tmp_path):
    model, zeros = classifier(tmp_path / "m.onnx", list("abcd"), "Exp"), np.zeros((2, 4), np.float32)
    run = run_one(model, ORT, {"x": zeros}, {"p": [dict.fromkeys(keys, 1.0)] * 2})
    assert run.outcome == outcome, run.message


@pytest.mark.parametrize("target", [ORT, "onnx:cpu"])
def test_a_sequence_of_different_shapes(target, tmp_path):
    run = run_one(splitter(tmp_path / "m.onnx", [1, 3]), target)
    assert run.outcome == "pass", run.message


@pytest.mark.parametrize(("sizes", "outcome"), [([1, 3], "pass"), ([1, 3, 0], "mismatch"), ([3, 1], "mismatch")])
def test_a_stored_sequence_must_have_the_same_length_and_shapes(sizes, outcome, tmp_path):
    folder = splitter(tmp_path / "model.onnx", sizes).parent
    models.data_set(folder, 0, [np.ones((2, 4), np.float32)])
    parts = [np.full((2, size), np.e, np.float32) for size in (1, 3)]
    (folder / "test_data_set_0/output_0.pb").write_bytes(numpy_helper.from_list(parts).SerializeToString())
    assert run_one(folder, ORT).outcome == outcome


@pytest.mark.parametrize("target", [ORT, "onnx:cpu"])
def test_an_optional(target, tmp_path):
    model = models.save(
        tmp_path / "m.onnx", "(float[2,4] x) => (optional(float[2,4]) y) { e = Exp(x) \n y = Optional(e) }"
    )
    run = run_one(model, target)
    assert run.outcome == "pass", run.message


def test_a_record_keeps_the_structure(supervision, tmp_path):
    target = Target.parse(ORT)
    trace = execute(plan_of(classifier(tmp_path / "m.onnx", list("abcd")), target), target, supervision)
    trace.save(tmp_path / "trace")
    saved = structure_of(Trace.load(tmp_path / "trace").calls[0].outputs["p"])
    assert saved == structure_of(trace.calls[0].outputs["p"])
    assert "key 'd'" in saved


def test_an_absent_value_differs_from_an_empty_one():
    assert len({structure_of(as_array(value)) for value in (None, [], {}, [np.zeros(0)])}) == 4


@pytest.fixture
def in_bfloat16(tmp_path):
    text = "(bfloat16[n,4] x) => (bfloat16[n,4] y) { w = Cast<to=1>(x) \n r = Relu(w) \n y = Cast<to=16>(r) }"
    return models.save(tmp_path / "m.onnx", text)


@pytest.mark.parametrize("target", [ORT, "openvino:cpu", "onnx:cpu"])
def test_bfloat16_goes_in_and_comes_out(target, in_bfloat16):
    right = np.maximum(models.X, 0)
    outcomes = [run_one(in_bfloat16, target, {"x": BF16}, {"y": y}).outcome for y in (right, right * 1.5)]
    assert outcomes == ["pass", "mismatch"]
    generated = run_one(in_bfloat16, target)
    assert generated.outcome == "pass", generated.message


@pytest.mark.parametrize("suffix", ["npy", "pb", "safetensors", "bin"])
def test_files_of_bfloat16(suffix, in_bfloat16, tmp_path):
    writers = {
        "npy": np.save,
        "pb": lambda path, array: onnx.save_tensor(numpy_helper.from_array(array), path),
        "safetensors": lambda path, array: save_file({path.stem: array}, path),
        "bin": lambda path, array: path.write_bytes(array.tobytes()),
    }
    for name, array in (("x", BF16), ("y", np.where(models.X > 0, BF16, 0).astype(BF16.dtype))):
        writers[suffix](tmp_path / f"{name}.{suffix}", array)
    run = run_one(in_bfloat16, ORT, [tmp_path / f"x.{suffix}"], [tmp_path / f"y.{suffix}"])
    assert (run.outcome, run.checks[1].outputs[0].max_expected) == ("pass", 4), run.message


def test_a_fault_between_bfloat16_tensors_is_found(in_bfloat16):
    run = run_one(in_bfloat16, "faulty:cpu,fault=relu_is_identity", diagnose=True)
    assert (run.outcome, run.diagnosis.nodes, bool(run.diagnosis.reproducer)) == ("mismatch", ["n1"], True)


def test_a_model_that_computes_in_bfloat16_is_diagnosed(tmp_path):
    text = "(bfloat16[n,4] x) => (bfloat16[n,4] y) { m = MatMul(x, w) \n a = Add(m, b) \n y = Tanh(a) }"
    right, wrong = (
        models.save(tmp_path / f"{bias}.onnx", text, {"w": BF16.repeat(2, 0) / BF16[1, 0], "b": BF16[bias]})
        for bias in (0, 1)
    )
    assert run_one(right, "onnx:cpu").outcome == "pass"
    [run] = verify(wrong, "onnx:cpu", reference_model=right, options=Options(time=0)).runs
    assert (run.outcome, run.diagnosis.nodes) == ("mismatch", ["n1"]), run.diagnosis.message


def test_a_sequence_of_float16_has_a_floor(tmp_path):
    text = "(float[n,4] x) => (seq(float16) parts) { h = Cast<to=10>(x) \n e = Exp(h) \n parts = SplitToSequence(e) }"
    run = run_one(models.save(tmp_path / "m.onnx", text), ORT)
    assert (run.outcome, run.checks[1].outputs[0].rule) == ("pass", "floor"), run.message


def test_rounding_to_bfloat16_is_the_usual_one():
    bits = np.random.default_rng(0).integers(0, 2**32, 10000, np.uint32)
    values = np.concatenate([bits, bits & 0xFFFF8000]).view(np.float32)
    with np.errstate(invalid="ignore"):
        usual = values.astype(ml_dtypes.bfloat16).astype(np.float32)
        np.testing.assert_array_equal(from_bfloat16_bits(to_bfloat16_bits(values)), usual)


@pytest.mark.parametrize("target", [ORT, "openvino:cpu", "onnx:cpu", "onnxruntime:webgpu"])
def test_tensors_with_a_size_of_0(target, tmp_path):
    text = """(float[n,4] past, float[2,4] x) => (float[m,4] y, float[n,4] old)
        { c = Concat<axis=0>(past, x) \n y = Exp(c) \n old = Neg(past) }"""
    model, empty = models.save(tmp_path / "m.onnx", text), np.zeros((0, 4), np.float32)
    run = run_one(model, target, {"past": empty, "x": models.X}, shapes={"past": [0, 4]})
    if run.outcome == "unavailable":
        pytest.skip(run.message)
    assert run.outcome == "pass", run.message
    other = {"y": np.exp(models.X), "old": np.zeros((0, 3), np.float32)}
    assert run_one(model, target, {"past": empty, "x": models.X}, other).outcome == "mismatch"
