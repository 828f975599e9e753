"""OpenCV's DNN module: its own, Halide, CUDA and Vulkan back ends."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from normcheck.errors import InputError
from normcheck.runtimes import nvidia, vulkan
from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, Option, Setup, UnavailableError
from normcheck.runtimes.native import printed_so_far
from normcheck.runtimes.opencv import dumps, halide_schedule, opencl
from normcheck.runtimes.opencv.onnx import with_typed_outputs
from normcheck.runtimes.opencv.tensors import CaffeMap, TensorFlowMap, TensorMap, TfLiteMap, blob
from normcheck.runtimes.prototext import read_text
from normcheck.signature import Array, Signature, TensorInfo, Tensors

_BACKENDS = {"cpu": "OPENCV", "opencl": "OPENCV", "cuda": "CUDA", "vulkan": "VKCOM"}
# How the dumps spell the devices.
_LABELLED_DEVICES = {"CPU": "cpu", "OCL": "opencl", "CUDA": "cuda", "VULKAN": "vulkan"}
_NEEDS = {
    "opencl": "OpenCV finds no OpenCL device; install the GPU's OpenCL driver or, for a software device, PoCL "
    "(Debian's pocl-opencl-icd and ocl-icd-libopencl1), and check any OPENCV_OPENCL_DEVICE",
    "cuda": "it needs an NVIDIA GPU and an OpenCV built with OPENCV_DNN_CUDA=ON, which no wheel is; "
    "name such a build with env=",
    "vulkan": "it needs a Vulkan driver and an OpenCV built with WITH_VULKAN=ON, which no wheel is; "
    "name such a build with env=",
}
_NOT_WORK = {"Const", "Dropout", "Identity", "Silence", "Split"}
# ONNX's names for the layers that only move values, where OpenCV's differ.
_OPERATORS = {"Crop": "Slice", "Padding": "Pad", "Permute": "Transpose", "Reorg": "SpaceToDepth"}
_TEXT_SUFFIXES = (".prototxt", ".cfg", ".pbtxt")


class OpenCv(Adapter):
    module = "cv2"
    devices: ClassVar = {
        "cpu": DeviceType("cpu", "cpu", extra="opencv", winograd=16),
        "opencl": DeviceType("gpu", "opencl", extra="opencv"),
        "cuda": DeviceType("gpu", "cuda", extra="opencv", winograd=64),
        "vulkan": DeviceType("gpu", "vulkan", extra="opencv"),
    }
    formats = frozenset({"caffe", "darknet", "onnx", "tensorflow", "tflite", "torch7"})
    switches = frozenset({"threads", "optimize"})
    options: ClassVar = {
        "backend": Option(("opencv", "halide"), default="opencv", probed=True),
        "schedule": Option(check_file=halide_schedule.check_file),
    }
    loose_tensors = True
    # Not forkable: some of its wrong answers come and go from process to process, and forks showed fewer of them.

    def __init__(self, setup: Setup) -> None:
        """Map the model's tensors. That reads its files here, where it is not timed as OpenCV's work."""
        super().__init__(setup)
        if "schedule" in setup.options and not _uses_halide(setup):
            raise InputError("only Halide follows a schedule. Add backend=halide, or leave schedule out.")
        self.weights = self.text = ""
        for file in filter(None, (setup.model, setup.config)):
            if file.endswith(_TEXT_SUFFIXES):
                # OpenCV's parsers stumble over a byte order mark.
                self.text = "graph.txt"
                Path(self.text).write_text(read_text(Path(file)), encoding="utf-8")
            elif setup.format == "onnx":
                self.weights = str(with_typed_outputs(Path(file), Path("typed.onnx")))
            else:
                self.weights = file
        self.tensors = self._map_tensors()

    @classmethod
    def environment(cls, device: str, precision: str) -> dict[str, str]:
        if device == "opencl":
            # Left alone, OpenCV takes only a GPU, and runs on the CPU without one.
            wanted = {"OPENCV_OPENCL_DEVICE": ":GPU|CPU:", "OPENCV_DNN_OPENCL_ALLOW_ALL_DEVICES": "1"}
        else:
            # Or it opens an OpenCL device that this run does not hold. cuDNN and cuBLAS may use TF32 unasked.
            wanted = {"OPENCV_OPENCL_RUNTIME": "disabled", "NVIDIA_TF32_OVERRIDE": "0"}
        return {name: value for name, value in wanted.items() if name not in os.environ}

    @classmethod
    def version(cls) -> str:
        import cv2

        return str(cv2.__version__)

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        import cv2

        if not (4, 14) <= (cv2.getVersionMajor(), cv2.getVersionMinor()) < (5, 0):
            raise UnavailableError(f"this is OpenCV {cv2.__version__}; install opencv-python-headless>=4.14,<5")
        if not _offered(_BACKENDS[device], device.upper()):
            raise UnavailableError(_NEEDS[device])
        found = [Hardware()]
        if device == "opencl":
            chosen = cv2.ocl.Device.getDefault()
            found = [Hardware(chosen.name(), driver=chosen.driverVersion(), software=_opencl_is_software())]
        elif device == "cuda":
            found = [Hardware(gpu.name, index, gpu.driver) for index, gpu in enumerate(nvidia.gpus())]
        elif device == "vulkan":
            found = [Hardware("the Vulkan device that OpenCV chooses", software=vulkan.has_only_software())]
        if _offered("HALIDE", device.upper()):
            found += [replace(hardware, options={"backend": "halide"}) for hardware in found]
        return found

    def _map_tensors(self) -> TensorMap:
        import cv2

        if self.setup.format == "caffe":
            return CaffeMap(Path(self.text))
        if self.setup.format == "tflite":
            return TfLiteMap(self._read(), self.setup.shapes)
        if self.setup.format != "tensorflow":
            return TensorMap()
        if not self.text:
            cv2.dnn.writeTextGraph(self.weights, "nodes.txt")
        return TensorFlowMap(Path(self.text or "nodes.txt"))

    def _read(self) -> Any:
        from cv2 import dnn

        match self.setup.format:
            case "caffe":
                return dnn.readNetFromCaffe(self.text, self.weights)
            case "darknet":
                return dnn.readNetFromDarknet(self.text, self.weights)
            case "tensorflow":
                return dnn.readNetFromTensorflow(self.weights, self.text)
            case "tflite":
                return dnn.readNetFromTFLite(self.weights)
            case "torch7":
                net = dnn.readNetFromTorch(self.weights)
                net.setInputsNames(list(self.setup.shapes))
                return net
        return dnn.readNetFromONNX(self.weights)

    def load(self) -> None:
        self.net = self._read()
        self.input_ports = self._input_ports()
        layers = set(self.net.getLayerNames())
        self.output_layers = [self._output_layer(name, layers) for name in self.setup.outputs]

    def _output_layer(self, name: str, layers: set[str]) -> str:
        layer, port = self.tensors.locate(name, layers)
        if layer not in layers:
            raise LookupError(f"OpenCV keeps no tensor named {name!r} when it reads this model")
        if not port:
            return layer
        # A layer's name gives only its first output.
        self.net.registerOutput(alias := f"{layer}:{port}", self.net.getLayerId(layer), port)
        return alias

    def prepare(self) -> None:
        """Choose the back end and the device. OpenCV allocates and compiles only in the first call."""
        import cv2

        setup = self.setup
        if setup.threads:
            cv2.setNumThreads(setup.threads)
            os.environ["HL_NUM_THREADS"] = str(setup.threads)
        if setup.device == "cuda":
            cv2.cuda.setDevice(setup.index)
        if setup.device == "opencl":
            # Halide opens a device of its own.
            os.environ.setdefault("HL_OCL_DEVICE_TYPE", "cpu" if _opencl_is_software() else "gpu")
        self.net.enableFusion(setup.optimize)
        schedule = self._checked_schedule() if "schedule" in setup.options else ""
        backend = "HALIDE" if _uses_halide(setup) else _BACKENDS[setup.device]
        target = setup.device.upper()
        # A CPU that has no f16 is still labelled CPU_FP16 if asked, so only what is offered is asked for.
        if setup.precision == "f16" and _offered(backend, f"{target}_FP16"):
            target += "_FP16"
        self._choose(backend, target, schedule)

    def _checked_schedule(self) -> str:
        import cv2

        path = Path("schedule.txt").absolute()
        path.write_text(halide_schedule.for_opencv(Path(self.setup.options["schedule"])), encoding="utf-8")
        storage = cv2.FileStorage()
        try:
            storage.open(str(path), cv2.FILE_STORAGE_READ)
            entries = storage.getNode("scheduling").keys()
        except cv2.error as error:
            raise InputError(f"OpenCV cannot read the schedule: {str(error).strip()}") from None
        halide_schedule.check_names(entries, self.net.getLayerNames())
        return str(path)

    def _choose(self, backend: str, target: str, schedule: str) -> None:
        from cv2 import dnn

        self.net.setPreferableBackend(getattr(dnn, f"DNN_BACKEND_{backend}"))
        self.net.setPreferableTarget(getattr(dnn, f"DNN_TARGET_{target}"))
        self.net.setHalideScheduler(schedule)
        self.choice, self.inferred = (backend, target, schedule), False

    def signature(self) -> Signature:
        import cv2

        try:
            # An empty shape asks for the file's own. An empty list would crash.
            ids, _, given = self.net.getLayersShapes([()])
            shapes = dict(zip(ids.reshape(-1).tolist(), given, strict=True))
        except cv2.error:  # it has none, or has open sizes
            shapes = {}

        def describe(name: str, layer: int, port: int) -> TensorInfo:
            sizes = [int(size) for size in shapes[layer][port]] if port < len(shapes.get(layer, ())) else []
            if not self.tensors.moves_channels(name, len(sizes)):
                return TensorInfo(name, shape=tuple(sizes) or None)
            return TensorInfo(name, shape=(sizes[0], *sizes[2:], sizes[1]), layout="NHWC" if len(sizes) == 4 else None)

        inputs = tuple(describe(name, 0, port) for name, port in self.input_ports.items())
        # To OpenCV every shape is a default. Under other inputs it says nothing, and the first call tells.
        if any(info.shape != tuple(self.setup.shapes[info.name]) for info in inputs):
            return Signature(
                tuple(TensorInfo(info.name) for info in inputs), tuple(map(TensorInfo, self.setup.outputs))
            )
        outputs = zip(self.setup.outputs, self.output_layers, strict=True)
        return Signature(inputs, tuple(describe(name, self.net.getLayerId(layer), 0) for name, layer in outputs))

    def _input_ports(self) -> dict[str, int]:
        """The port of each input to feed. OpenCV raises if it is given one that no layer reads."""
        entry = self.net.getLayer(0)
        used = (name for name in self.setup.shapes if name not in self.setup.unused_inputs)
        return {name: port for name in used if (port := entry.outputNameToIndex(name)) >= 0}

    def run(self, inputs: Tensors) -> Tensors:
        for name in self.input_ports:
            self.net.setInput(self._to_opencv(name, inputs[name]), name)
        values = self.net.forward(self.output_layers)
        self.inferred = True
        return {
            name: np.moveaxis(value, 1, -1) if self.tensors.moves_channels(name, value.ndim) else value
            for name, value in zip(self.setup.outputs, values, strict=True)
        }

    def _to_opencv(self, name: str, array: Array) -> Any:
        if self.tensors.moves_channels(name, array.ndim):
            array = np.moveaxis(array, -1, 1)
        # Only quantised layers take anything but float32.
        return blob(array if array.dtype == np.int8 else array.astype(np.float32, copy=False))

    def profile(self, inputs: Tensors, calls: int) -> list[tuple[str, str, float]]:
        import cv2

        names = self.net.getLayerNames()
        ticks = np.zeros((calls, len(names)))
        for call in range(calls):
            self.run(inputs)
            ticks[call] = self.net.getPerfProfile()[1].reshape(-1)
        times = zip(names, np.median(ticks, axis=0) / cv2.getTickFrequency() * 1000, strict=True)
        # A layer that was fused into another has no time.
        return [(name.removeprefix("onnx_node!"), self.net.getLayer(name).type, float(ms)) for name, ms in times if ms]

    def observe(self) -> Observation:
        if not self.inferred:  # a change of back end clears what the net knows
            self.net.forward(self.output_layers)
            self.inferred = True
        labels = dumps.labels(self.net)
        work = {name: label for name, label in labels.items() if self.net.getLayer(name).type not in _NOT_WORK}
        placement: dict[str, list[str]] = {}
        for name, label in (work or labels).items():
            placement.setdefault(self._place(name, label), []).append(name.removeprefix("onnx_node!"))
        # A layer whose kernel does not compile runs on the CPU and keeps its label. Only the log tells.
        failed = set(re.findall(r"OpenCL program build log: (\S+)\s+Status -", printed_so_far()))
        # OpenCV compiles the dummy only to learn whether the driver knows an option of Intel's.
        for kernel in sorted(failed - {"dnn/dummy"}):
            placement.setdefault("cpu", []).append(f"whatever needs kernel {kernel}, which did not compile")
        # Even a layer that fell back is labelled with the target that the net settled on.
        device, _, half = next(iter(labels.values())).partition("/")[2].partition("_")
        types = {name.removeprefix("onnx_node!"): self.net.getLayer(name).type for name in labels}
        operators = {name: _OPERATORS.get(kind, kind) for name, kind in types.items()}
        return Observation(_LABELLED_DEVICES[device], "f16" if half else "f32", placement, operators)

    def _place(self, name: str, label: str) -> str:
        backend, _, target = label.partition("/")
        if label.startswith("OCV/OCL") and not opencl.has_kernel(self.net.getLayer(name), half=target.endswith("FP16")):
            return "cpu"
        if backend != "OCV" or self.choice[0] == "OPENCV":
            return _LABELLED_DEVICES[target.removesuffix("_FP16")]
        # What another back end leaves runs on the CPU, whatever its label says.
        return "OpenCV's own back end" if self.setup.device == "cpu" else "cpu"

    def swap_partner(self) -> Setup | None:
        """The same model on the plain CPU path.

        That path itself has no partner: its verdict must not hang on another device.
        """
        if self.setup.device == "cpu" and not _uses_halide(self.setup):
            return None
        return replace(self.setup, device="cpu", index=0, precision="f32", options={})

    def swap_backends(self, other: Self) -> None:
        mine, theirs = self.choice, other.choice
        self._choose(*theirs)
        other._choose(*mine)


def _uses_halide(setup: Setup) -> bool:
    return setup.options.get("backend") == "halide"


def _offered(backend: str, target: str) -> bool:
    from cv2 import dnn

    return getattr(dnn, f"DNN_TARGET_{target}") in dnn.getAvailableTargets(getattr(dnn, f"DNN_BACKEND_{backend}"))


def _opencl_is_software() -> bool:
    from cv2 import ocl

    return bool(ocl.Device.getDefault().type() & ocl.DEVICE_TYPE_CPU)
