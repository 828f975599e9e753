"""Qualcomm's compiler, on its simulator or on an NPU."""

import threading
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from normcheck import InputError, Options, verify
from normcheck.execute.devices import probe_devices
from normcheck.runtimes.base import Setup, UnavailableError
from normcheck.runtimes.onnxruntime import OnnxRuntime
from normcheck.sandbox.local import LocalTransport
from normcheck.schema.targets import Target
from normcheck_workers.canary import Canary, built_in_job
from normcheck_workers.device_engine import DeviceEngine
from normcheck_workers.offers import NativeCode, make_offers
from support import models, quantising
from support.running import run_one

pytestmark = pytest.mark.skipif(not find_spec("onnxruntime_qnn"), reason="needs `uv sync --group simulators`")
QNN = "onnxruntime:qnn"
PRODUCT = "(float[n,4] x) => (float[n,4] y) { y = MatMul(x, w) }"
WEIGHTS = {"w": np.eye(4, dtype=np.float32)}


@pytest.fixture
def simulator():
    if not OnnxRuntime.probe("qnn")[0].software:
        pytest.skip("this is a real NPU")


def opened(model, shapes, **setup):
    adapter = OnnxRuntime(Setup("qnn", "onnx", str(model), shapes, ["y"], **{"precision": "f16"} | setup))
    adapter.load()
    adapter.prepare()
    return adapter


@pytest.mark.parametrize("convert", [quantising.half, quantising.static])
def test_a_right_model_passes_with_every_node_on_the_npu_and_a_wrong_one_fails(convert, tmp_path):
    right = convert(quantising.net(tmp_path / "net.onnx"), tmp_path / "right.onnx")
    lacking = quantising.weights() | {"b2": np.zeros(8, np.float32)}
    wrong = convert(quantising.net(tmp_path / "lacking.onnx", lacking), tmp_path / "wrong.onnx")
    options = Options(time=0, diagnose=False, allow_software=True, allow_fallback=False, checks=["first_run"])
    given = {"inputs": {"x": quantising.SAMPLES}, "options": options}
    [good], [bad] = verify(right, QNN, **given).runs, verify(wrong, QNN, reference_model=right, **given).runs
    assert (good.outcome, bad.outcome) == ("pass", "mismatch"), (good.message, bad.message)
    assert (list(good.environment.placement), good.environment.precision) == (["qnn"], "f16")
    assert good.worst_norms().l2_rel > 1e-4, "the arithmetic is not the processor's"


@pytest.mark.parametrize(
    ("soc", "asked", "observed", "kept"),
    [(None, "f16", "f16", 2**-9), (None, "f32", "f16", 2**-9), ("sm8350", "f16", "f32", 2**-9 + 2**-12),
     ("sc8480xp", "bf16", "bf16", 0)],
)  # fmt: skip
def test_the_observed_precision_is_what_the_model_gets(soc, asked, observed, kept, simulator, tmp_path):
    model, options = models.save(tmp_path / "m.onnx", PRODUCT, WEIGHTS), {"soc": soc} if soc else {}
    adapter = opened(model, {"x": [2, 4]}, precision=asked, options=options)
    y = adapter.run({"x": np.full((2, 4), 1 + 2**-9 + 2**-12, np.float32)})["y"]
    assert (adapter.observe().precision, y - 1) == (observed, pytest.approx(kept, abs=1e-6))


def test_a_chip_without_floats_takes_only_quantised_models(simulator, tmp_path):
    floats = models.save(tmp_path / "m.onnx", PRODUCT, WEIGHTS)
    quantised = quantising.static(floats, tmp_path / "int8.onnx", feed={"x": models.X})
    for model, device in ((floats, "cpu"), (quantised, "qnn")):
        seen = opened(model, {"x": [2, 4]}, options={"soc": "sm7325"}).observe()
        assert (seen.precision, list(seen.placement)) == (None, [device])


@pytest.mark.parametrize("setup", [{"options": {"soc": "9999"}}, {"precision": "bf16"}])
def test_settings_that_the_plugin_refuses_are_not_blamed_on_the_model(setup, simulator, tmp_path):
    with pytest.raises(UnavailableError):
        opened(models.save(tmp_path / "m.onnx", PRODUCT, WEIGHTS), {"x": [2, 4]}, **setup)


def test_a_chip_has_one_spelling_and_only_on_this_device():
    assert {str(Target.parse(f"{QNN},soc={one}")) for one in ("43", "SM8550", "sm8550")} == {f"{QNN},soc=sm8550"}
    assert Target.parse(f"{QNN},soc=103").own_options == {"soc": "103"}
    for wrong in (f"{QNN},soc=sm855", f"{QNN},soc=0", "onnxruntime:cpu,soc=sm8550"):
        with pytest.raises(InputError, match="soc"):
            Target.parse(wrong)


def test_other_shapes_are_compiled_again_with_the_external_data_and_the_sizes_stay_free(tmp_path):
    adapter = opened(models.scaled(tmp_path / "m.onnx", 2, rows="?"), {"x": [2, 32]})
    for rows in (2, 3, 2, 5):
        x = np.arange(rows * 32, dtype=np.float32).reshape(rows, 32)
        assert adapter.run({"x": x})["y"] == pytest.approx(x * 2, rel=1e-3)
    assert list(adapter.observe().placement) == ["qnn"]
    assert adapter.signature().inputs[0].shape == (None, 32)


def test_a_node_that_leaves_the_npu_only_at_a_later_shape_is_fallback(tmp_path):
    model = onnx.load(models.save(tmp_path / "m.onnx", "(float[n] x) => (float[n] y) { y = Tanh(x) }"))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "m.onnx")
    # The NPU takes five axes at most.
    sets = [{"x": models.X}, {"x": models.X.reshape(1, 2, 1, 2, 1, 2)}]
    run = run_one(tmp_path / "m.onnx", QNN, sets, [{"y": np.tanh(one["x"])} for one in sets], checks=["first_run"])
    assert (run.outcome, run.environment.fallback_arithmetic) == ("fallback", ["n0"]), run.message
    assert opened(tmp_path / "m.onnx", {"x": [2, 4]}).observe().placement == {"qnn": ["n0"]}


def test_a_model_with_unnamed_nodes_is_run_as_it_is(tmp_path):
    text = "(float[2,4] x) => (float[2,4] y) { gate = HardSigmoid<alpha=0.16666667>(x) \n y = Mul(x, gate) }"
    model = onnx.load(models.save(tmp_path / "m.onnx", text))
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, tmp_path / "m.onnx")
    answer = {"y": models.X * np.clip(models.X / 6 + 0.5, 0, 1)}
    run = run_one(tmp_path / "m.onnx", QNN, {"x": models.X}, answer, checks=["first_run"])
    assert run.outcome == "pass", run.message


def test_a_workers_canary_is_right_on_it(tmp_path):
    [offer] = make_offers(probe_devices(["qnn"]), NativeCode())
    canary = Canary(DeviceEngine(offer, NativeCode(), LocalTransport()), [built_in_job(tmp_path, QNN)])
    assert canary.check([QNN], threading.Event()).passed


def test_the_simulator_needs_its_flag_and_is_not_timed_on_either_side_of_a_gate(simulator, tmp_path):
    model, other = models.scaled(tmp_path / "m.onnx", 2), models.scaled(tmp_path / "other.onnx", 3)
    assert run_one(model, QNN, checks=[], allow_software=False).outcome == "unavailable"
    options = Options(time=0.01, diagnose=False, allow_software=True, checks=["first_run"])
    [changed] = verify(model, QNN, base_model=other, options=options).runs
    [same] = verify(model, "openvino:cpu", base_target=QNN, options=options).runs
    assert [(run.outcome, run.comparison) for run in (changed, same)] == [("mismatch", None), ("inconclusive", None)]
    assert "simulator" in same.message
