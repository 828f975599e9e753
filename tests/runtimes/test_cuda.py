"""The CUDA and TensorRT paths, against a fake driver library and a fake session."""

import ctypes
import subprocess
from types import SimpleNamespace

import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state as native

from normcheck.runtimes import nvidia
from normcheck.runtimes.base import Setup, UnavailableError
from normcheck.runtimes.onnxruntime import OnnxRuntime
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


def starts_on(monkeypatch, provider):
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *_, **__: SimpleNamespace(get_providers=lambda: [provider])
    )


def test_a_listed_provider_that_runs_on_the_cpu_is_unavailable(monkeypatch):
    starts_on(monkeypatch, CPU)
    with pytest.raises(UnavailableError, match="CUDA 13"):
        OnnxRuntime.probe("cuda")


def test_probe_preloads_libraries_and_names_each_gpu(monkeypatch, preloads):
    starts_on(monkeypatch, TENSORRT)
    found = [(gpu.index, gpu.name, gpu.driver) for gpu in OnnxRuntime.probe("tensorrt")]
    assert found == [(0, "Old", "590.1 (CUDA 13.2)"), (1, "New", "590.1 (CUDA 13.2)")]
    assert preloads == ["cuda", "tensorrt"]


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
