from pathlib import Path
from typing import ClassVar

import numpy as np
import openvino
import pytest

from normcheck import InputError
from normcheck.runtimes.base import Setup, UnavailableError
from normcheck.runtimes.openvino import OpenVino
from support import models
from support.running import run_one


@pytest.fixture
def ir(tmp_path):
    weights = models.with_external_data(tmp_path / "source.onnx")
    openvino.save_model(openvino.Core().read_model(tmp_path / "source.onnx"), tmp_path / "net.xml", False)
    return tmp_path / "net.xml", {"y": models.X @ weights}


def test_ir_finds_its_weights_beside_it_or_by_config(ir, tmp_path):
    xml, answer = ir
    assert run_one(xml, "openvino:cpu", {"x": models.X}, answer).outcome == "pass"
    moved = xml.with_suffix(".bin").rename(tmp_path / "other.dat")
    with pytest.raises(InputError, match=r"\.bin file"):
        run_one(xml, "openvino:cpu")
    assert run_one(xml, "openvino:cpu", {"x": models.X}, answer, config=moved).outcome == "pass"
    moved.write_bytes(moved.read_bytes()[:100])
    with pytest.raises(InputError, match=r"other\.dat is truncated"):
        run_one(xml, "openvino:cpu", config=moved)


def test_ir_whose_tensors_have_no_names(tmp_path):
    x = openvino.opset13.parameter([2, 4], np.float32, name="x")
    openvino.save_model(openvino.Model([openvino.opset13.relu(x, name="act")], [x]), tmp_path / "net.xml")
    answer = tmp_path / "answer.npy"
    np.save(answer, models.ANSWER["y"])
    run = run_one(tmp_path / "net.xml", "openvino:cpu", {"x": models.X}, answer)
    assert run.outcome == "pass", run.message


def test_unused_and_passed_through_inputs_keep_their_names(tmp_path):
    text = """(float[2,4] idle, float[2,4] through, float[2,4] x) => (float[2,4] same, float[2,4] y, float[2,4] again)
              { same = Identity(through) \n y = Relu(x) \n again = Identity(y) }"""
    run = run_one(models.save(tmp_path / "m.onnx", text), "openvino:cpu")
    assert run.outcome == "pass", run.message


def test_tflite_sine_model(shared):
    x = np.array([[0.5], [1.5], [4.0]], np.float32)
    inputs, answer = {"serving_default_dense_input:0": x}, {"StatefulPartitionedCall:0": np.sin(x)}
    model = shared / "public/trained/hello_world_float.tflite"
    assert run_one(model, "openvino:cpu", inputs, answer, rule={"linf": 0.1}).outcome == "pass"
    assert run_one(model, "openvino:cpu", inputs, answer, rule={"linf": 1e-4}).outcome == "mismatch"


def test_frozen_tensorflow_upscaler_keeps_a_flat_picture_flat(shared):
    grey, answer = np.full((1, 16, 16, 1), 0.5, np.float32), np.full((1, 1, 32, 32), 0.5, np.float32)
    model = shared / "public/trained/ESPCN_x2.pb"
    run = run_one(model, "openvino:cpu", {"IteratorGetNext": grey}, {"NCHW_output": answer}, rule={"l1": 0.02})
    assert run.outcome == "pass", run.message


class FakeAccelerators:
    """A Core with two NPUs and some GPUs, which compiles for the CPU and records what it was asked."""

    # The vendor of each GPU. The second has two tiles, and the last two are NVIDIA's and AMD's.
    gpus: ClassVar = {"0": 0x8086, "1": 0x8086, "1.0": 0x8086, "1.1": 0x8086, "2": 0x10DE, "3": 0x1002}

    def __init__(self, real, compiled):
        self.real, self.compiled, self.read_model = real, compiled, real.read_model

    def get_property(self, device, key):
        if key == "DEVICE_ARCHITECTURE":
            return f"GPU: vendor={self.gpus[device[4:] or '0']:#x} arch=v12.0.0"
        return {
            "AVAILABLE_DEVICES": ["3720", "4000"] if device == "NPU" else list(self.gpus),
            "SUPPORTED_PROPERTIES": {f"{device[:3]}_DRIVER_VERSION": "RO", "NPU_BYPASS_UMD_CACHING": "RW"},
            "FULL_DEVICE_NAME": f"Fake {device}",
            f"{device[:3]}_DRIVER_VERSION": 1234,
        }[key]

    def compile_model(self, model, device, config):
        self.compiled.append((device, config, str(model.input().partial_shape)))
        return self.real.compile_model(model, "CPU")


@pytest.fixture
def on_fake(monkeypatch, tmp_path):
    real, compiled = openvino.Core(), []
    monkeypatch.setattr(openvino, "Core", lambda: FakeAccelerators(real, compiled))
    model = models.save(tmp_path / "m.onnx", "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }")

    def open_on(device, precision, **more):
        setup = Setup(device, "onnx", str(model), {"x": [2, 4]}, ["y"], index=1, precision=precision, **more)
        adapter = OpenVino(setup)
        adapter.load()
        adapter.prepare()
        return adapter, compiled

    return open_on


def test_an_npu_gets_static_shapes_and_is_compiled_again_for_others(on_fake):
    adapter, compiled = on_fake("npu", "f16")
    for x in (models.X, models.X[:1], models.X, models.X[:1]):
        assert np.allclose(adapter.run({"x": x})["y"], np.maximum(x, 0), rtol=0.01)
    assert [(device, shape) for device, _, shape in compiled] == [("NPU.4000", "[2,4]"), ("NPU.4000", "[1,4]")]
    assert [(found.index, found.name, found.driver) for found in OpenVino.probe("npu")] == [
        (0, "Fake NPU.3720", "1234"),
        (1, "Fake NPU.4000", "1234"),
    ]
    assert adapter.observe().device == "cpu", "the device is read back, not assumed"


def test_a_gpu_is_told_its_index_and_precision(on_fake):
    _, [(device, config, _)] = on_fake("gpu", "f32")
    assert (device, config["INFERENCE_PRECISION_HINT"]) == ("GPU.1", "f32")


def test_only_intels_cards_are_listed_and_each_once(on_fake, monkeypatch):
    assert [(found.index, found.name) for found in OpenVino.probe("gpu")] == [(0, "Fake GPU.0"), (1, "Fake GPU.1")]
    monkeypatch.setattr(FakeAccelerators, "gpus", {"0": 0x10DE})
    with pytest.raises(UnavailableError, match="Intel"):
        OpenVino.probe("gpu")


@pytest.mark.parametrize(
    ("device", "more", "wanted"), [("gpu", {"threads": 3}, ("_THREADS", "3")), ("npu", {}, ("_CACHING", "YES"))]
)
def test_the_real_plugin_knows_each_property_that_it_is_sent(device, more, wanted, on_fake):
    """With no device it answers no question, but its library holds the name of each property that it has."""
    plugin = next(Path(openvino.__file__).with_name("libs").glob(f"*intel_{device}_plugin*"), None)
    if plugin is None:
        pytest.skip(f"this wheel has no {device} plugin")
    _, [(_, config, _)] = on_fake(device, "f16", **more)
    library = plugin.read_bytes()
    assert [name for name in config if name.encode() + b"\0" not in library] == []
    assert [value for name, value in config.items() if name.endswith(wanted[0])] == [wanted[1]]


def test_a_gpu_is_timed_at_fixed_sizes_and_one_free_model_serves_the_others(on_fake):
    adapter, compiled = on_fake("gpu", "f32")
    for x in (models.X, models.X[:1], models.X, np.tile(models.X, (2, 1))):
        assert np.allclose(adapter.run({"x": x})["y"], np.maximum(x, 0), rtol=0.01)
    assert np.allclose(adapter.step({"x": models.X}, ["y"])["y"], models.ANSWER["y"], rtol=0.01)
    assert [shape for _, _, shape in compiled] == ["[2,4]", "[?,4]"]


def test_bf16_passes_where_the_processor_has_it_and_is_fallback_elsewhere(tmp_path):
    core, model = openvino.Core(), tmp_path / "m.onnx"
    models.with_external_data(model)
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
    has_it = compiled.get_property("INFERENCE_PRECISION_HINT") == openvino.Type.bf16
    run = run_one(model, "openvino:cpu,precision=bf16")
    assert (run.outcome, run.environment.precision) == (("pass", "bf16") if has_it else ("fallback", "f32"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8", "bool"])
def test_every_call_sees_its_own_inputs_as_values_and_shapes_change(tmp_path, dtype):
    kind = {"float32": "float"}.get(dtype, dtype)
    text = f"({kind}[n,m] x, float k) => (float[n,m] y) {{ wide = Cast<to=1>(x) \n y = Mul(wide, k) }}"
    adapter = OpenVino(Setup("cpu", "onnx", str(models.save(tmp_path / "m.onnx", text)), {"x": [2, 4], "k": []}, ["y"]))
    adapter.load()
    adapter.prepare()
    numbers = np.random.default_rng(0)
    for call, shape in enumerate([(2, 4), (4, 2), (300, 400), (0, 4), (2, 4)] * 2):
        for k in np.float32([call + 1, call + 2, -1]):
            x = np.asfortranarray(numbers.integers(0, 4, shape).astype(dtype))
            np.testing.assert_array_equal(adapter.run({"x": x, "k": np.array(k)})["y"], x * k)
