"""ONNX Runtime on its CPU, CUDA, TensorRT and WebGPU execution providers."""

import json
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from normcheck.runtimes import nvidia
from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, UnavailableError
from normcheck.runtimes.native import libraries_exporting, printed_by
from normcheck.runtimes.onnxruntime import bfloat16, resident, webgpu
from normcheck.runtimes.onnxruntime.builds import PROBE_MODEL, PROVIDERS, device_of, placement_in
from normcheck.signature import Signature, TensorInfo, Tensors

# Who takes the nodes that a provider leaves, in order. A plugin is added to the session's options instead.
_CHAINS = {"cpu": ["cpu"], "cuda": ["cuda", "cpu"], "tensorrt": ["tensorrt", "cuda", "cpu"], "webgpu": []}
_DTYPES = {"float": "float32", "double": "float64", "string": "str"}
_VERBOSE = 0


class OnnxRuntime(Adapter):
    module = "onnxruntime"
    devices: ClassVar = {
        "cpu": DeviceType("cpu", "cpu", extra="cpu"),
        "cuda": DeviceType("gpu", "cuda", extra="cuda", winograd=64, keeps_types=True),
        "tensorrt": DeviceType("gpu", "cuda", extra="cuda", winograd=64),
        "webgpu": DeviceType("gpu", "webgpu", extra="webgpu", keeps_types=True),
    }
    formats = frozenset({"onnx"})
    switches = frozenset({"threads", "optimize"})
    forkable = True

    @classmethod
    def version(cls) -> str:
        import onnxruntime

        return str(onnxruntime.__version__)

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        import onnxruntime

        if device == "cpu":
            return [Hardware()]
        if device == "webgpu":
            return [webgpu.probe()]
        if PROVIDERS[device] not in onnxruntime.get_available_providers():
            raise UnavailableError(
                f"this build of ONNX Runtime has no {PROVIDERS[device]}; on a machine with an NVIDIA GPU, "
                "install normcheck's 'cuda' extra in place of 'cpu'"
            )
        gpus = nvidia.gpus()
        onnxruntime.preload_dlls()
        if device == "tensorrt":
            nvidia.preload_tensorrt()
        # A provider whose libraries are missing is still listed, and runs on the CPU without raising.
        session = onnxruntime.InferenceSession(PROBE_MODEL, providers=[PROVIDERS[device]], enable_fallback=False)
        if session.get_providers()[0] != PROVIDERS[device]:
            needs = "CUDA 13, cuDNN 9 and TensorRT 10" if device == "tensorrt" else "CUDA 13 and cuDNN 9"
            raise UnavailableError(f"{PROVIDERS[device]} did not start; it needs {needs}")
        return [Hardware(gpu.name, index, gpu.driver) for index, gpu in enumerate(gpus)]

    def load(self) -> None:
        self.session = self._read()

    def prepare(self) -> None:
        self._initialize(self.session)

    def _read(self, *, verbose: bool = False) -> Any:
        import onnxruntime
        from onnxruntime.capi import _pybind_state as native

        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.intra_op_num_threads = self.setup.threads or 0
        if not self.setup.timed:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.setup.as_truth:  # it makes a few calls, and weights that are not packed can stay mapped
            options.add_session_config_entry("session.disable_prepacking", "1")
        if not self.setup.optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling = self.setup.profile and not verbose
        if verbose:
            options.log_severity_level = _VERBOSE
        for library in dict.fromkeys(libraries_exporting(self.setup, "RegisterCustomOps").values()):
            options.register_custom_ops_library(library)
        if self.setup.device == "webgpu":
            webgpu.add_provider(options)
        if self.setup.device == "tensorrt":
            native.register_tensorrt_plugins_as_custom_ops(options, self._provider_options("tensorrt"))
        # The class under InferenceSession: only it loads and initialises in two steps, and it never
        # retries a failed call on the CPU.
        return native.InferenceSession(options, self.setup.model, True, False)

    def _initialize(self, session: Any) -> None:
        chain = _CHAINS[self.setup.device]
        session.initialize_session(
            [PROVIDERS[device] for device in chain],
            [self._provider_options(device) for device in chain],
            set(),
        )

    def _provider_options(self, device: str) -> dict[str, str]:
        index, precision = str(self.setup.index), self.setup.precision
        if device == "cuda":
            return {"device_id": index, "use_tf32": str(int(precision == "tf32"))}
        if device == "tensorrt":
            return {
                "device_id": index,
                "trt_fp16_enable": str(precision == "f16"),
                "trt_bf16_enable": str(precision == "bf16"),
            }
        return {}

    @classmethod
    def environment(cls, device: str, precision: str) -> dict[str, str]:
        if device == "webgpu":
            return webgpu.environment()
        # TensorRT uses TF32 by default, and its provider has no option against that.
        return {"NVIDIA_TF32_OVERRIDE": "0"} if device == "tensorrt" and precision == "f32" else {}

    def signature(self) -> Signature:
        return Signature(
            tuple(map(_describe, self.session.inputs_meta)), tuple(map(_describe, self.session.outputs_meta))
        )

    @cached_property
    def _bfloat16(self) -> set[str]:
        return bfloat16.names_in(self.session)

    def run(self, inputs: Tensors) -> Tensors:
        if self._bfloat16:
            return bfloat16.run(self.session, inputs, self.setup.outputs, self._bfloat16)
        return dict(zip(self.setup.outputs, self.session.run(self.setup.outputs, inputs, None), strict=True))

    def step(self, inputs: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
        if kept and self.devices[self.setup.device].kind == "gpu" and not self._bfloat16:
            return resident.run(self.session, inputs, self.setup.outputs, kept)
        return self.run(dict(inputs))  # each call's outputs are new arrays

    def profile(self, inputs: Tensors, calls: int) -> list[tuple[str, str, float]]:
        for _ in range(calls):
            self.run(inputs)
        events = json.loads(Path(self.session.end_profiling()).read_text(errors="replace"), strict=False)
        # The first call is the cold one. Times are in microseconds.
        warm = [event["ts"] for event in events if event["name"] == "model_run"][1:]
        # A node in a loop runs several times in one call.
        by_call: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * len(warm))
        for event in events:
            if event["cat"] == "Node" and event["name"].endswith("_kernel_time") and warm and event["ts"] >= warm[0]:
                node = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]
                by_call[node][bisect_right(warm, event["ts"]) - 1] += event["dur"]
        return [(node, operator, float(np.median(times)) / 1000) for (node, operator), times in by_call.items()]

    def observe(self) -> Observation:
        device = device_of(self.session.get_providers()[0])
        return Observation(device, self._precision(device), *self._placement)

    @cached_property
    def _placement(self) -> tuple[dict[str, list[str]], dict[str, str]]:
        """Each device's nodes, and each node's operator."""
        placement: dict[str, list[str]] = {}
        operators: dict[str, str] = {}
        if hasattr(self.session, "get_provider_graph_assignment_info"):
            for part in self.session.get_provider_graph_assignment_info():
                nodes = placement.setdefault(device_of(part.ep_name), [])
                nodes.extend(node.name or node.op_type for node in part.get_nodes())
                operators |= {node.name or node.op_type: node.op_type for node in part.get_nodes()}
            # Version 1.30 leaves a plugin's nodes out.
            if self.setup.device != "webgpu" or "webgpu" in placement:
                return placement, operators
        # Older versions only log it. A second session does that, since logging would slow the timed one.
        return placement_in(printed_by(lambda: self._initialize(self._read(verbose=True))))

    def _precision(self, device: str) -> str:
        if device == "cpu":
            return "f32"
        # Like the CUDA provider, it computes in the model's own types.
        if device == "webgpu":
            return self.setup.model_precision
        options = self.session.get_provider_options()[PROVIDERS[device]]
        ampere = nvidia.gpus()[int(options["device_id"])].generation >= 8

        def enabled(key: str) -> bool:
            return options.get(key, "0").lower() in ("1", "true")

        if enabled("trt_fp16_enable"):
            return "f16"
        if enabled("trt_bf16_enable") and ampere:
            return "bf16"
        # The CUDA provider converts nothing: it computes in the model's own types.
        if self.setup.model_precision != "f32":
            return self.setup.model_precision
        allowed = ampere and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        return "tf32" if allowed and (device == "tensorrt" or enabled("use_tf32")) else "f32"


def _describe(value: Any) -> TensorInfo:
    if not value.type.startswith("tensor("):
        return TensorInfo(value.name)
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    # A scalar and a tensor of unknown rank both show an empty shape.
    return TensorInfo(value.name, _DTYPES.get(dtype, dtype), tuple(value.shape) or None)
