"""ONNX Runtime on its CPU, CUDA, TensorRT, WebGPU and QNN execution providers."""

import json
import os
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np

from normcheck.runtimes import nvidia
from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, Option, Setup
from normcheck.runtimes.native import libraries_exporting, printed_by
from normcheck.runtimes.onnxruntime import bfloat16, cuda, qnn, resident, webgpu
from normcheck.runtimes.onnxruntime.builds import PROVIDERS, device_of, placement_in
from normcheck.runtimes.onnxruntime.sizes import with_fixed_sizes
from normcheck.signature import Signature, TensorInfo, Tensors

# Who takes the nodes that a provider leaves, in order. A plugin is added to the session's options instead.
_CHAINS = {"cpu": ["cpu"], "cuda": ["cuda", "cpu"], "tensorrt": ["tensorrt", "cuda", "cpu"], "webgpu": [], "qnn": []}
# QNN leaves a model with free sizes to the CPU, and TensorRT puts off building its engine until the first call.
_FIXING_SIZES = ("qnn", "tensorrt")
_DTYPES = {"float": "float32", "double": "float64", "string": "str"}
_VERBOSE = 0
_Shapes: TypeAlias = dict[str, list[int]]


class OnnxRuntime(Adapter):
    module = "onnxruntime"
    devices: ClassVar = {
        "cpu": DeviceType("cpu", "cpu", extra="cpu"),
        "cuda": DeviceType("gpu", "cuda", extra="cuda", winograd=64, keeps_types=True),
        "tensorrt": DeviceType("gpu", "cuda", extra="cuda", winograd=64),
        "webgpu": DeviceType("gpu", "webgpu", extra="webgpu", keeps_types=True),
        # Version 2.7.0 of the plugin gets a HardSigmoid and its Mul right only while they have no names.
        "qnn": DeviceType("npu", "qnn", precision="f16", extra="qnn", minds_names=True),
    }
    formats = frozenset({"onnx"})
    switches = frozenset({"threads", "optimize"})
    options: ClassVar = {"soc": Option(spelling=qnn.spell_soc)}
    forkable = True

    def __init__(self, setup: Setup) -> None:
        """Try QNN's settings. That is done here, so that it is not timed and a refusal is not blamed on the model."""
        super().__init__(setup)
        if setup.device == "qnn":
            self._qnn_precision = qnn.observed_precision(
                setup.options.get("soc"), setup.precision, setup.model_precision
            )
        self._placement: dict[str, list[str]] = {}
        self._operators: dict[str, str] = {}
        # The latest session for other shapes than the first call's, and the sizes that are fixed in it.
        self._other: tuple[_Shapes, Any] | None = None

    @classmethod
    def version(cls) -> str:
        import onnxruntime

        return str(onnxruntime.__version__)

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        if device in ("cuda", "tensorrt"):
            return cuda.probe(device)
        if device == "qnn":
            return [qnn.probe()]
        return [webgpu.probe() if device == "webgpu" else Hardware()]

    @classmethod
    def try_out(cls, device: str, index: int) -> None:
        if device in ("cuda", "tensorrt"):
            cuda.try_out(device, index)

    def load(self) -> None:
        fixed = self._fixed_model(self.setup.shapes)
        self._sizes_were_fixed = fixed is not None
        self.session = self._read(fixed)

    def prepare(self) -> None:
        self._initialize(self.session)

    def _fixed_model(self, shapes: _Shapes) -> bytes | None:
        if shapes and self.setup.device in _FIXING_SIZES:
            return with_fixed_sizes(Path(self.setup.model), shapes)
        return None

    def _session_for(self, shapes: _Shapes) -> Any:
        """The session for a call, where sizes were fixed. The first one is kept, since it is the one that is timed."""
        if shapes == self.setup.shapes:
            return self.session
        # TensorRT follows changing shapes by itself, so one session with free sizes serves all the others.
        shapes = {} if self.setup.device == "tensorrt" else shapes
        if self._other is None or self._other[0] != shapes:
            self._other = None  # so that the device never holds three
            session = self._read(self._fixed_model(shapes))
            self._initialize(session)
            self._note_placement()
            self._note_fallback(*self._placement_of(session, shapes))
            self._other = shapes, session
        return self._other[1]

    def _read(self, fixed: bytes | None = None, *, verbose: bool = False) -> Any:
        """A session that is not initialised, of the model's file or of these bytes in its place."""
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
        if self.setup.device == "qnn":
            qnn.add_provider(options, self.setup.options.get("soc"), self.setup.precision)
        if fixed:
            folder = str(Path(self.setup.model).parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        if self.setup.device == "tensorrt":
            native.register_tensorrt_plugins_as_custom_ops(options, self._provider_options("tensorrt"))
        # The class under InferenceSession: only it loads and initialises in two steps, and it never
        # retries a failed call on the CPU.
        return native.InferenceSession(options, fixed or self.setup.model, not fixed, False)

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
        # A size that the file leaves free is still free to change.
        session = self._read() if self._sizes_were_fixed else self.session
        return Signature(tuple(map(_describe, session.inputs_meta)), tuple(map(_describe, session.outputs_meta)))

    @cached_property
    def _bfloat16(self) -> set[str]:
        return bfloat16.names_in(self.session)

    def run(self, inputs: Tensors) -> Tensors:
        session = self.session
        if self._sizes_were_fixed:
            session = self._session_for({name: list(array.shape) for name, array in inputs.items()})
        if self._bfloat16:
            return bfloat16.run(session, inputs, self.setup.outputs, self._bfloat16)
        return dict(zip(self.setup.outputs, session.run(self.setup.outputs, inputs, None), strict=True))

    def step(self, inputs: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
        if kept and self.devices[self.setup.device].kind == "gpu" and not self._bfloat16:
            # A cache grows with every step, so no size can be fixed.
            session = self._session_for({}) if self._sizes_were_fixed else self.session
            return resident.run(session, inputs, self.setup.outputs, kept)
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
        self._note_placement()
        return Observation(device, self._precision(device), self._placement, self._operators)

    def _note_placement(self) -> None:
        if not self._placement:
            self._placement, self._operators = self._placement_of(self.session, self.setup.shapes)

    def _note_fallback(self, placement: dict[str, list[str]], operators: dict[str, str]) -> None:
        """Add another session's placement. A node that left the device at any shapes counts as having left it."""
        own = self.setup.device
        for device, nodes in placement.items():
            if device != own:
                known, left = self._placement.get(device, []), set(nodes)
                self._placement[device] = known + list((Counter(nodes) - Counter(known)).elements())
                self._placement[own] = [node for node in self._placement.get(own, []) if node not in left]
                self._operators |= {node: operators[node] for node in left & operators.keys()}

    def _placement_of(self, session: Any, shapes: _Shapes) -> tuple[dict[str, list[str]], dict[str, str]]:
        """Each device's nodes, and each node's operator."""
        placement: dict[str, list[str]] = {}
        operators: dict[str, str] = {}
        if hasattr(session, "get_provider_graph_assignment_info"):
            for part in session.get_provider_graph_assignment_info():
                nodes = placement.setdefault(device_of(part.ep_name), [])
                nodes.extend(node.name or node.op_type for node in part.get_nodes())
                operators |= {node.name or node.op_type: node.op_type for node in part.get_nodes()}
            # Version 1.30 leaves a plugin's nodes out.
            is_current = [int(part) for part in self.version().split(".")[:2]] >= [1, 32]
            if is_current or _CHAINS[self.setup.device] or self.setup.device in placement:
                return placement, operators
        # Older versions only log it. A second session does that, since logging would slow the timed one.
        return placement_in(printed_by(lambda: self._initialize(self._read(self._fixed_model(shapes), verbose=True))))

    def _precision(self, device: str) -> str | None:
        if device == "cpu":
            return "f32"
        if device == "qnn":
            return self._qnn_precision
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
