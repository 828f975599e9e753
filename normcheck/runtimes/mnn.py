"""MNN through its session API, as its `testModel` uses it. Models of other formats are converted first.

Its module API runs more graphs, but from Python it does not tell which back end it took.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from normcheck.errors import InputError
from normcheck.runtimes import vulkan
from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, UnavailableError
from normcheck.runtimes.prototext import TextMessage, read_text
from normcheck.signature import Array, Signature, TensorInfo, Tensors

_FORWARD_TYPES = {"cpu": 0, "metal": 1, "cuda": 2, "opencl": 3, "vulkan": 7}
# 13 is the CPU with its vector extensions.
_DEVICES = {number: device for device, number in _FORWARD_TYPES.items()} | {13: "cpu"}
# High, low and low with bf16. There is no tf32 to ask for.
_PRECISION_MODES = {"f32": 1, "tf32": 1, "f16": 2, "bf16": 3}
_FRAMEWORKS = {"onnx": "ONNX", "caffe": "CAFFE", "tflite": "TFLITE", "tensorflow": "TF"}
_ERRORS = {1: "OUT_OF_MEMORY", 2: "NOT_SUPPORT", 3: "COMPUTE_SIZE_ERROR", 4: "NO_EXECUTION", 5: "INVALID_VALUE"}
# Values of `SessionInfoCode` and `SessionMode` in Interpreter.hpp.
_BACKENDS, _RESIZE_STATUS, _RESIZE_DEFER = 2, 3, 7
# Only f32 keeps the first. bf16 loses the second too, and the third is too large for f16.
_TELLING_VALUES = np.array([1 + 2**-12, 1 + 2**-9, 2**17], np.float32)


class Mnn(Adapter):
    module = "MNN"
    devices: ClassVar = {
        device: DeviceType("cpu" if device == "cpu" else "gpu", device, extra="mnn", winograd=512)
        for device in _FORWARD_TYPES
    }
    formats = frozenset({"mnn", *_FRAMEWORKS})
    switches = frozenset({"threads"})
    aliases: ClassVar = {str(number): device for device, number in _FORWARD_TYPES.items()}
    # int64 and bool become int32, every float becomes float32, and a dense layer's output may gain two axes.
    loose_tensors = True
    forkable = True

    @classmethod
    def version(cls) -> str:
        import MNN

        return str(MNN.version())

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        if device == "cpu":
            return [Hardware()]
        if _identity_net({"backend": _FORWARD_TYPES[device]}).device() != device:
            raise UnavailableError(
                f"MNN would run on the CPU instead: this build has no {device} back end, or it found no device. "
                f"The published wheel is CPU only; name a build made with -DMNN_{device.upper()}=ON with env=."
            )
        # From Python, MNN neither names its devices nor lets one be chosen.
        return [Hardware(f"MNN's default {device} device", software=device == "vulkan" and vulkan.has_only_software())]

    def load(self) -> None:
        setup = self.setup
        self.config = {"backend": _FORWARD_TYPES[setup.device], "precision": _PRECISION_MODES[setup.precision]}
        if setup.threads:
            if setup.device != "cpu":
                raise InputError("on a GPU, MNN reads the thread count as a tuning mode. Leave 'threads' out.")
            self.config["numThread"] = setup.threads
        # MNN's name for each tensor that is asked for.
        self.outputs = {name: name for name in setup.outputs}
        path = setup.model if setup.format == "mnn" else self._convert()
        self.net = _Net(path, channels_last=setup.format in ("tflite", "tensorflow"))

    def _convert(self) -> str:
        # The native module itself: its wrapper, MNN.tools, installs packages and reports to an outside host.
        import _tools

        folder = Path(tempfile.mkdtemp(dir="."))
        source = self._caffe_source(folder) if self.setup.format == "caffe" else ["--modelFile", self.setup.model]
        converted = folder / "converted.mnn"
        command = ["mnnconvert", "-f", _FRAMEWORKS[self.setup.format], *source, "--MNNModel", str(converted)]
        with _in_its_own_words():
            # Left alone, it writes LSTM and GRU as loops, which a session cannot run.
            command += ["--bizCode", "normcheck", "--useOriginRNNImpl"]
            # It would also swap GELU for an approximation, which is not the high precision that was asked for.
            _tools.mnnconvert([*command, "--useGeluApproximation", str(int(self.setup.precision != "f32"))])
            # It returns True whatever happened.
            if not converted.exists():
                raise RuntimeError("the converter wrote no model")
        return str(converted)

    def _caffe_source(self, folder: Path) -> list[str]:
        files = {Path(file).suffix: file for file in (self.setup.model, self.setup.config) if file}
        original = Path(files[".prototxt"])
        names = _caffe_names(TextMessage.read(original))
        self.outputs = {name: names.get(name, name) for name in self.outputs}
        # The converter takes no byte order mark, and wants weights even for a net that has none.
        prototxt = folder / "net.prototxt"
        prototxt.write_text(read_text(original), encoding="utf-8")
        return ["--prototxt", str(prototxt), "--modelFile", files.get(".caffemodel", os.devnull)]

    def prepare(self) -> None:
        self.net.open(self.config, self.outputs)
        self.net.resize({name: tuple(shape) for name, shape in self.setup.shapes.items()})

    def signature(self) -> Signature:
        outputs = (TensorInfo.of(name, port.array) for name, port in self.net.outputs.items())
        inputs = (_reopened(info, self.setup.shapes[info.name]) for info in self.net.declared_inputs)
        return Signature(tuple(inputs), tuple(outputs))

    def run(self, inputs: Tensors) -> Tensors:
        return self.net.run(inputs)

    def observe(self) -> Observation:
        return Observation(self.net.device(), self._precision, *self.net.placement())

    @cached_property
    def _precision(self) -> str:
        """The precision that these settings give, told by which values survive them.

        MNN takes any precision in silence, and reports none.
        """
        net = _identity_net(self.config)
        return _precision_that_gives(net.run({"x": np.tile(_TELLING_VALUES, (1, 2, 1, 1))})["y"][0, 0, 0])


class _Port:
    """A session's tensor and its plain copy on the host. The tensor's own memory is packed by channel."""

    def __init__(self, name: str, tensor: Any, order: int) -> None:
        import MNN

        _dtype(name, tensor)
        self._name, self._tensor = name, tensor
        self._host = MNN.Tensor(tensor, order)
        # A view, which does not keep its tensor alive.
        self.array: Array = self._host.getNumpyData()

    def write(self, values: Array) -> None:
        mine = self.array
        exact = mine.dtype.kind != "f"
        if exact == (values.dtype.kind == "f") or values.dtype.kind not in "biuf":
            raise TypeError(f"input {self._name!r} is {values.dtype}, and MNN has made it {mine.dtype}")
        np.copyto(mine, values, casting="unsafe")
        if exact and mine.dtype != values.dtype and not np.array_equal(mine, values):
            raise OverflowError(f"MNN has made input {self._name!r} {mine.dtype}, which cannot hold its values")
        self._copy(self._tensor.copyFrom)

    def read(self) -> Array:
        self._copy(self._tensor.copyToHostTensor)
        return self.array

    def _copy(self, copy: Callable[[Any], bool]) -> None:
        if self.array.size and not copy(self._host):
            raise RuntimeError(f"MNN could not copy {self._name!r} between the host and the device")


class _Net:
    """One .mnn file and its one session."""

    def __init__(self, path: str, *, channels_last: bool = False) -> None:
        import MNN

        self._channels_last = channels_last
        with _in_its_own_words():
            self._interpreter = MNN.Interpreter(path)
        # The file's own input shapes may be stand-ins that do not work.
        self._interpreter.setSessionMode(_RESIZE_DEFER)

    def open(self, config: dict[str, int], outputs: dict[str, str]) -> None:
        """Start the session. `outputs` maps the name to return each tensor under to MNN's own."""
        with _in_its_own_words():
            self._session = self._interpreter.createSession(config | {"saveTensors": tuple(outputs.values())})
        # Without those that no operator reads.
        self._input_tensors = self._interpreter.getSessionInputAll(self._session)
        kept = self._interpreter.getSessionOutputAll(self._session)
        for name, own_name in outputs.items():
            if own_name not in kept:
                raise LookupError(f"MNN keeps no tensor named {name!r} in this model")
        self._output_tensors = {name: kept[own_name] for name, own_name in outputs.items()}
        self.declared_inputs = tuple(_describe(name, tensor) for name, tensor in self._input_tensors.items())

    def resize(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._shapes = None
        for name, tensor in self._input_tensors.items():
            if name not in shapes:
                raise LookupError(f"MNN wants an input {name!r} that the file does not have")
            self._interpreter.resizeTensor(tensor, shapes[name])
        with _in_its_own_words():
            # This too returns True whatever happened.
            self._interpreter.resizeSession(self._session)
            if self._interpreter.getSessionInfo(self._session, _RESIZE_STATUS):
                raise RuntimeError("MNN could not prepare the model for these input shapes")
        self._inputs = {name: self._port(name, tensor) for name, tensor in self._input_tensors.items()}
        self.outputs = {name: self._port(name, tensor) for name, tensor in self._output_tensors.items()}
        self._shapes = shapes

    def _port(self, name: str, tensor: Any) -> _Port:
        import MNN

        # Between its convolutions, MNN puts channels first whatever the source did.
        restore = self._channels_last and len(tensor.getShape()) == 4 and name not in self._input_tensors
        return _Port(name, tensor, MNN.Tensor_DimensionType_Tensorflow if restore else tensor.getDimensionType())

    def run(self, inputs: Tensors) -> Tensors:
        if (shapes := {name: values.shape for name, values in inputs.items()}) != self._shapes:
            self.resize(shapes)
        for name, port in self._inputs.items():
            port.write(inputs[name])
        _check(self._interpreter.runSession(self._session))
        return {name: port.read() for name, port in self.outputs.items()}

    def device(self) -> str:
        number = self._interpreter.getSessionInfo(self._session, _BACKENDS)
        return _DEVICES.get(number, f"forward type {number}")

    def placement(self) -> tuple[dict[str, list[str]], dict[str, str]]:
        """Each device's operators, and the type of each.

        A GPU session leaves to the CPU what it cannot do. Only those operators write to host memory.
        """
        device = self.device()
        placement: dict[str, list[str]] = {}
        types = {}

        def note(outputs: tuple[Any, ...], operator: Any) -> bool:
            placement.setdefault("cpu" if any(map(_on_host, outputs)) else device, []).append(operator.getName())
            # MNN lowers all that only moves values to one operator.
            types[operator.getName()] = operator.getType().replace("Raster", "Identity")
            return True

        # False from the first callback skips the operator's work.
        _check(self._interpreter.runSessionWithCallBackInfo(self._session, lambda inputs, operator: False, note))
        return placement, types


def _caffe_names(net: TextMessage) -> dict[str, str]:
    """MNN's name for each layer's output and each blob: the blob's, or the layer's if that works in place."""
    of_blobs: dict[str, str] = {}
    of_layers = {}
    for layer in net.messages("layer", "layers"):
        name = layer.value("name")
        for top in reversed(layer.values("top")):
            # The converter removes a Dropout.
            in_place = of_blobs.get(top, top) if layer.value("type").lower() == "dropout" else name
            of_blobs[top] = of_layers[name] = in_place if top in layer.values("bottom") else top
    # A blob is what its last layer left in it, even if an earlier layer has its name.
    return of_layers | of_blobs


def _identity_net(config: dict[str, int]) -> _Net:
    """A convolution that changes nothing, opened with these settings."""
    from MNN import expr

    shape = (1, 2, 1, len(_TELLING_VALUES))
    x = expr.placeholder(list(shape), expr.NC4HW4, expr.float)
    y = expr.conv2d(x, expr.const([1.0, 0.0, 0.0, 1.0], [2, 2, 1, 1], expr.NCHW), expr.const([0.0, 0.0], [2]))
    x.name, y.name = "x", "y"
    expr.save([y], "identity.mnn")
    net = _Net("identity.mnn")
    net.open(config, {"y": "y"})
    net.resize({"x": shape})
    return net


def _precision_that_gives(values: Array) -> str:
    fine, coarse, large = values == _TELLING_VALUES
    if not large:
        return "f16"
    return "f32" if fine else "tf32" if coarse else "bf16"


def _check(code: int) -> None:
    if code:
        raise RuntimeError(f"runSession returned error {code} {_ERRORS.get(code, '')}")


def _on_host(tensor: Any) -> bool:
    try:
        tensor.getHost()
    except ValueError:  # Python refuses to wrap a null pointer
        return False
    return True


def _dtype(name: str, tensor: Any) -> str:
    import MNN

    known = {MNN.Halide_Type_Float: "float32", MNN.Halide_Type_Int: "int32", MNN.Halide_Type_Uint8: "uint8"}
    if tensor.getDataType() not in known:
        raise TypeError(f"MNN's Python binding passes only float32, int32 and uint8 tensors, and {name!r} is none")
    return known[tensor.getDataType()]


def _describe(name: str, tensor: Any) -> TensorInfo:
    import MNN

    shape = tuple(size if size >= 0 else None for size in tensor.getShape())
    layout = "NHWC" if tensor.getDimensionType() == MNN.Tensor_DimensionType_Tensorflow else "NCHW"
    # A scalar and a tensor of unknown rank both show an empty shape.
    return TensorInfo(name, _dtype(name, tensor), shape or None, layout if len(shape) == 4 else None)


def _reopened(info: TensorInfo, fed: list[int]) -> TensorInfo:
    """An input with its batch size open again. The converter writes 1 for an open one."""
    if info.shape and fed and info.shape[0] == 1 != fed[0]:
        return replace(info, shape=(None, *info.shape[1:]))
    return info


@contextmanager
def _in_its_own_words() -> Iterator[None]:
    """Add MNN's last printed lines to an error, and all of them to the log.

    MNN prints why it fails, and raises no reason.
    """
    with tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace") as printed:
        log = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            yield
        except Exception as error:
            printed.seek(0)
            raise RuntimeError(f"{error}. MNN says: {' '.join(printed.readlines()[-3:]) or 'nothing'}") from None
        finally:
            os.dup2(log, 1)
            os.close(log)
            printed.seek(0)
            print(printed.read(), end="")
