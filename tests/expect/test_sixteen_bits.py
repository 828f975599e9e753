"""Models and conversions in 16 bits: each output's floor follows what lies upstream of it."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from normcheck import Options, verify
from normcheck.expect import expect
from support import models
from support.running import check_named, plan_of, run_one

RANDOM = np.random.default_rng(0)
ORT, REAL_F16 = "onnxruntime:cpu", "onnxruntime:webgpu,precision=f16"
DENSE = """(float[8,2048] x) => (float[8,32] y)
           { a = MatMul(x, v) \n b = Add(a, bias) \n c = Tanh(b) \n y = MatMul(c, w) }"""
WEIGHTS = {
    name: RANDOM.normal(0, deviation, shape).astype(np.float32)
    for name, deviation, shape in (("v", 0.02, (2048, 512)), ("bias", 0.3, (512,)), ("w", 0.05, (512, 32)))
}


def dense(path, **changes):
    return models.save(path, DENSE, WEIGHTS | changes)


def in_f16(source, **options):
    path = source.with_suffix(".f16.onnx")
    onnx.save(convert_float_to_float16(onnx.load(source), **options), path)
    return path


def against(model, original, target, **options):
    options = Options(time=0, diagnose=False, **options)
    return verify(model, target, reference_model=original, options=options).runs[0]


def first_output(run):
    return check_named(run, "first_run").outputs[0]


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_the_truth_of_a_16_bit_model_is_computed_in_f32(keep_io_types, tmp_path, supervision):
    text = "(float[64] x) => (float[64] y) { a = Add(x, big) \n y = Sub(a, big) }"
    model = in_f16(models.save(tmp_path / "m.onnx", text, {"big": np.float32(64)}), keep_io_types=keep_io_types)
    plan = plan_of(model, "openvino:cpu", reference="onnx:cpu")
    x, truth = plan.first_sample().inputs["x"], expect(plan, "f32", supervision).samples[0].outputs["y"]
    assert truth.dtype == x.dtype
    np.testing.assert_allclose(truth, x, atol=1e-4)


@pytest.fixture(scope="module")
def real_f16(tmp_path_factory):
    """WebGPU may open on a driver that has no f16."""
    model = models.save(tmp_path_factory.mktemp("f16") / "m.onnx", "(float16[4] x) => (float16[4] y) { y = Neg(x) }")
    probe = run_one(model, REAL_F16, allow_software=True, checks=[])
    if probe.outcome in ("unavailable", "unsupported"):
        pytest.skip(probe.message)


@pytest.mark.usefixtures("real_f16")
def test_a_device_that_really_sums_in_f16_passes_and_a_dropped_bias_does_not(tmp_path):
    original = dense(tmp_path / "m.onnx")
    half, lacking = (
        in_f16(path, keep_io_types=True) for path in (original, dense(tmp_path / "b.onnx", bias=0 * WEIGHTS["bias"]))
    )
    alone = run_one(half, REAL_F16, allow_software=True)
    assert alone.outcome == "pass", alone.message
    # Far more than the rounding of stored values alone explains.
    assert first_output(alone).l2_rel > 2e-3
    outcomes = [against(model, original, REAL_F16, allow_software=True).outcome for model in (half, lacking)]
    assert outcomes == ["pass", "mismatch"]


@pytest.mark.parametrize("target", [ORT, "openvino:cpu"])
@pytest.mark.parametrize("keep_io_types", [True, False])
def test_a_16_bit_model_has_a_floor_and_passes_on_a_processor(target, keep_io_types, tmp_path):
    run = run_one(in_f16(dense(tmp_path / "m.onnx"), keep_io_types=keep_io_types), target)
    assert (run.outcome, first_output(run).rule) == ("pass", "floor")


@pytest.mark.parametrize("original_is_mixed", [True, False])
def test_a_16_bit_branch_loosens_only_its_own_output(original_is_mixed, tmp_path):
    def saved(name, scale, through):
        text = f"""(float[4,16] x) => (float[4,16] a, float[4,16] b)
                   {{ a = Mul(x, s) \n h = Cast<to={through}>(x) \n t = Tanh(h) \n b = Cast<to=1>(t) }}"""
        return models.save(tmp_path / name, text, {"s": np.float32(scale)})

    original = saved("original.onnx", 2, 10 if original_is_mixed else 1)
    assert against(saved("right.onnx", 2 + 2**-22, 10), original, "onnx:cpu").outcome == "pass"
    wrong = against(saved("wrong.onnx", 2.001, 10), original, "onnx:cpu")
    assert [output.passed for output in check_named(wrong, "first_run").outputs] == [False, True]


def test_weights_that_are_stored_in_16_bits_get_that_floor_and_no_more(tmp_path):
    openvino = pytest.importorskip("openvino")
    original = dense(tmp_path / "m.onnx")

    def converted(source, **options):
        openvino.save_model(openvino.Core().read_model(source), tmp_path / "m.xml", **options)
        return against(tmp_path / "m.xml", original, "openvino:cpu")

    stored, computed = converted(original), against(in_f16(original, keep_io_types=True), original, "openvino:cpu")
    assert (stored.outcome, computed.outcome) == ("pass", "pass")
    assert 1e-4 < first_output(stored).l2_rel < first_output(stored).limits["l2_rel"] < 3e-3
    assert first_output(computed).limits["l2_rel"] > first_output(stored).limits["l2_rel"]
    assert converted(dense(tmp_path / "off.onnx", w=WEIGHTS["w"] * 1.005)).outcome == "mismatch"
    assert first_output(converted(original, compress_to_fp16=False)).limits["l2_rel"] < 1e-4


def test_16_bit_constants_and_branches_are_widened_too(tmp_path):
    text = """(float16[64] x) => (float16[64] y) { k = Constant<value = float16 {15360}>()
        y = If(yes) <then_branch = a () => (float16[64] t) { up = Add(x, k) \n t = Mul(up, w) },
                     else_branch = b () => (float16[64] e) { e = Neg(x) } > }"""
    model = models.save(tmp_path / "m.onnx", text, {"yes": np.bool_(True), "w": np.float16(RANDOM.normal(size=64))})
    run = run_one(model, "onnx:cpu")
    assert (run.outcome, first_output(run).rule, first_output(run).limits["floors"]) == ("pass", "floor", 4)


def test_weights_in_constant_nodes_tell_the_models_precision(tmp_path):
    text = """(float[2] x) => (float[2] y) { k = Constant<value = float16[2] {15360, 16384}>()
              h = Cast<to=10>(x) \n p = Mul(h, k) \n y = Cast<to=1>(p) }"""
    assert plan_of(models.save(tmp_path / "m.onnx", text), ORT).model.info.precision == "f16"


def test_an_output_whose_length_rounding_would_tip_still_has_a_floor(tmp_path, supervision):
    """These counts are less than one f16 rounding below a whole number."""
    text = """(float[64] x) => (float[n] y) { a = Mul(x, zero) \n b = Add(a, counts) \n h = Cast<to=10>(b)
        c = Floor(h) \n d = Cast<to=7>(c) \n n = ReduceSum(d) \n wide = Tile(x, n) \n s = Cast<to=10>(wide)
        t = Tanh(s) \n y = Cast<to=1>(t) }"""
    model = models.save(tmp_path / "m.onnx", text, {"zero": np.float32(0), "counts": np.full(64, 1.9999, np.float32)})
    plan = plan_of(model, "openvino:cpu", checks=["first_run"])
    assert "y" in expect(plan, "f32", supervision).samples[0].floors


@pytest.mark.usefixtures("real_f16")
def test_a_conversion_without_weights_asks_for_the_type_that_it_casts_to(tmp_path):
    text = "(float[3,50] x) => (float[3,50] y) { h = Cast<to=10>(x) \n s = Softmax(h) \n y = Cast<to=1>(s) }"
    run = run_one(models.save(tmp_path / "m.onnx", text), "onnxruntime:webgpu,precision=f16")
    assert run.outcome == "pass", run.message


def test_on_an_f16_device_quantisers_keep_their_near_limit_and_floats_their_whole_allowance(tmp_path, supervision):
    """`y` has f16's errors alone. So has `late`, since its quantiser gets whole numbers. `steps` has a quantiser's."""
    text = """(float[64,512] x) => (float[64,32] y, float[64,32] late, float[64,32] steps) {
        y = MatMul(x, w)
        q = QuantizeLinear(x, one, zero) \n same = DequantizeLinear(q, one, zero) \n late = MatMul(same, w)
        r = QuantizeLinear(y, one, zero) \n steps = DequantizeLinear(r, one, zero) }"""
    model = models.save(tmp_path / "m.onnx", text, {"w": WEIGHTS["w"], "one": np.float32(1), "zero": np.int8(0)})
    inputs = {"x": np.random.default_rng(0).integers(-4, 5, (64, 512)).astype(np.float32)}
    plan = plan_of(model, ORT, {"inputs": [models.npz(tmp_path / "x.npz", **inputs)]}, checks=["first_run"])
    floors = expect(plan, "f16", supervision).samples[0].floors
    limits = {name: floor.allowed * floor.rms for name, floor in floors.items()}
    assert limits["late"] == pytest.approx(limits["y"], rel=0.1)
    assert floors["steps"].allowed * floors["steps"].linf < 2, "two whole steps are a fault"
