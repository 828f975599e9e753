"""The CUDA and TensorRT paths, against a fake driver library and a fake session."""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state as native

from normcheck.runtimes import BUILT_IN, nvidia
from normcheck.runtimes.base import Setup, UnavailableError
from normcheck.runtimes.onnxruntime import OnnxRuntime
from normcheck.sandbox.child import Handler
from support import models
from support.servers import program

CUDA, TENSORRT, CPU = "CUDAExecutionProvider", "TensorrtExecutionProvider", "CPUExecutionProvider"
DRIVER = """
#include <stdio.h>
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, device ? "New" : "Old"); return 0; }
int cuDeviceGetAttribute(int *value, int what, int device) { *value = device ? 9 : 7; return what != 75; }
int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "590.1"); return 0; }
int nvmlShutdown(void) { return 0; }
"""


class Session:
    def __init__(self, *arguments):
        pass

    def initialize_session(self, providers, options, disabled):
        self.options = dict(zip(providers, options, strict=True))

    def get_providers(self):
        return list(self.options)

    def get_provider_options(self):
        return self.options

    def get_provider_graph_assignment_info(self):
        parts = ((self.get_providers()[0], "relu"), (CPU, "det"))
        nodes = [(ep, SimpleNamespace(name=name, op_type=name.title())) for ep, name in parts]
        return [SimpleNamespace(ep_name=ep, get_nodes=lambda node=node: [node]) for ep, node in nodes]


@pytest.fixture(autouse=True)
def preloads(tmp_path, monkeypatch):
    library = tmp_path / "driver.so"
    subprocess.run([program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", library], input=DRIVER.encode(), check=True)
    driver, calls = ctypes.CDLL(str(library)), []
    monkeypatch.setattr(nvidia.ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("cuda"))
    monkeypatch.setattr(nvidia, "preload_tensorrt", lambda: calls.append("tensorrt"))
    monkeypatch.setattr(native, "register_tensorrt_plugins_as_custom_ops", lambda *_: None, raising=False)
    return calls


@pytest.fixture
def gpus(monkeypatch):
    """Sessions really compute, on the processor. `used` notes each one's GPUs, and `lacking` plants a fault."""
    real, state = onnxruntime.InferenceSession, SimpleNamespace(used=set(), lacking=None, broken=None)

    def session(model, providers, enable_fallback):
        indexes = {int(options["device_id"]) for _, options in providers}
        state.used |= indexes
        if state.broken in indexes:
            raise RuntimeError("CUDA failure 46: CUDA-capable device(s) is/are busy or unavailable")

        def run(outputs, inputs):
            if state.lacking == "cuDNN" and onnx.load_from_string(model).graph.node[0].op_type == "Conv":
                raise RuntimeError("NOT_IMPLEMENTED : Status Message: cuDNN is unavailable or disabled")
            return real(model, providers=[CPU]).run(outputs, inputs)

        started = [name for name, _ in providers if name != state.lacking]
        return SimpleNamespace(get_providers=lambda: [*started, CPU], run=run)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    return state


def probe(device, index=None):
    """As the child answers a run, or without an index `normcheck devices`."""
    handler = Handler(Path())
    handler.start(BUILT_IN["onnxruntime"])
    return [(gpu["index"], gpu["name"], gpu["driver"]) for gpu in handler.probe(device, index)["found"]]


@pytest.mark.parametrize(
    ("device", "lacking", "named"),
    [("cuda", CUDA, "CUDA 13"), ("cuda", "cuDNN", "cuDNN is"), ("tensorrt", "cuDNN", "cuDNN is"),
     ("tensorrt", TENSORRT, "TensorRT 10")],
)  # fmt: skip
@pytest.mark.parametrize("index", [None, 1])
def test_a_missing_library_is_unavailable_before_any_model_meets_it(device, lacking, named, index, gpus):
    gpus.lacking = lacking
    with pytest.raises(UnavailableError, match=named):
        probe(device, index)


def test_probe_preloads_libraries_and_names_each_gpu(gpus, preloads):
    assert probe("tensorrt") == [(0, "Old", "590.1 (CUDA 13.2)"), (1, "New", "590.1 (CUDA 13.2)")]
    assert preloads == ["cuda", "tensorrt"]


@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_a_run_touches_only_its_own_gpu_and_a_broken_one_hides_no_other(device, gpus):
    gpus.broken = 0
    probe(device, 1)
    assert gpus.used == {1}
    assert len(probe(device)) == 2
    with pytest.raises(UnavailableError, match="GPU 0"):
        probe(device, 0)


def test_tensorrt_is_prepared_with_fixed_sizes_and_one_free_session_serves_the_others(monkeypatch, tmp_path):
    prepared = []

    class OnTheProcessor(native.InferenceSession):
        def initialize_session(self, providers, options, disabled):
            prepared.append(self.inputs_meta[0].shape)
            super().initialize_session([CPU], [{}], disabled)

    monkeypatch.setattr(native, "InferenceSession", OnTheProcessor)
    model = models.scaled(tmp_path / "m.onnx", 2, rows="n")
    adapter = OnnxRuntime(Setup("tensorrt", "onnx", str(model), {"x": [2, 32]}, ["y"]))
    adapter.load()
    adapter.prepare()
    assert prepared == [[2, 32]]
    for rows in (2, 3, 2, 5):
        assert np.array_equal(adapter.run({"x": np.ones((rows, 32), np.float32)})["y"], np.full((rows, 32), 2))
    assert prepared == [[2, 32], ["n", 32]]


@pytest.mark.parametrize(
    ("device", "index", "asked", "model", "observed"),
    [
        ("cuda", 1, "f32", "f32", "f32"),
        ("cuda", 1, "tf32", "f32", "tf32"),
        ("cuda", 0, "tf32", "f32", "f32"),
        ("cuda", 1, "f16", "f32", "f32"),
        ("cuda", 1, "f16", "f16", "f16"),
        ("tensorrt", 1, "f32", "f32", "f32"),
        ("tensorrt", 1, "tf32", "f32", "tf32"),
        ("tensorrt", 1, "f16", "f32", "f16"),
        ("tensorrt", 1, "bf16", "f32", "bf16"),
        ("tensorrt", 0, "bf16", "f32", "f32"),
    ],
)
def test_precision_is_set_and_read_back(device, index, asked, model, observed, monkeypatch):
    monkeypatch.setattr(native, "InferenceSession", Session)
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    for name, value in OnnxRuntime.environment(device, asked).items():
        monkeypatch.setenv(name, value)
    adapter = OnnxRuntime(Setup(device, "onnx", "m", {}, [], index=index, precision=asked, model_precision=model))
    adapter.load()
    adapter.prepare()
    seen = adapter.observe()
    assert adapter.session.options[CUDA] == {"device_id": str(index), "use_tf32": "1" if asked == "tf32" else "0"}
    assert (seen.device, seen.precision, seen.placement) == (device, observed, {device: ["relu"], "cpu": ["det"]})
