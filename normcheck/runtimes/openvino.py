"""OpenVINO on one named device. AUTO and HETERO are not offered: they move work without saying so."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeAlias

from normcheck.runtimes.base import RNN_LENGTHS, Adapter, DeviceType, Hardware, Observation, UnavailableError
from normcheck.runtimes.native import libraries_exporting
from normcheck.runtimes.values import from_bfloat16_bits, to_bfloat16_bits
from normcheck.signature import Array, Signature, TensorInfo, Tensors

_NOT_WORK = {"Parameter", "Constant", "Result"}
_DRIVER_PROPERTIES = ("NPU_DRIVER_VERSION", "GPU_DRIVER_VERSION")
_NEEDS = {"gpu": "an Intel GPU and its OpenCL driver", "npu": "an Intel NPU and its driver"}
_INTEL = "vendor=0x8086 "
_BYPASS_CACHE = "NPU_BYPASS_UMD_CACHING"
_Shapes: TypeAlias = list[tuple[int, ...]]


class OpenVino(Adapter):
    module = "openvino"
    devices: ClassVar = {
        "cpu": DeviceType("cpu", "cpu"),
        "gpu": DeviceType("gpu", "gpu", winograd=64),
        "npu": DeviceType("npu", "npu", precision="f16"),
    }
    formats = frozenset({"onnx", "openvino", "tflite", "tensorflow"})
    switches = frozenset({"threads"})
    forkable = True
    ignores = frozenset({RNN_LENGTHS})

    @classmethod
    def version(cls) -> str:
        import openvino

        return str(openvino.__version__).partition("-")[0]

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        import openvino

        if device == "cpu":
            return [Hardware()]
        core = openvino.Core()
        found = []
        for index, name in enumerate(_device_names(core, device)):
            supported = core.get_property(name, "SUPPORTED_PROPERTIES")
            driver = next((str(core.get_property(name, k)) for k in _DRIVER_PROPERTIES if k in supported), None)
            found.append(Hardware(core.get_property(name, "FULL_DEVICE_NAME"), index, driver))
        return found

    def load(self) -> None:
        import openvino

        self.core = openvino.Core()
        for library in dict.fromkeys(libraries_exporting(self.setup, "create_extensions").values()):
            self.core.add_extension(library)
        self.model = self.core.read_model(
            self.setup.model, self.setup.config if self.setup.format == "openvino" else ""
        )
        # Or `add_outputs` names them after their Result layers. `convert_model` leaves a tuple's items unnamed.
        for port in self.model.outputs if self.setup.format == "openvino" else ():
            if not port.get_names():
                port.get_tensor().set_names({_name_by_layer(port)})
        inner = [name for name in self.setup.outputs if _find(self.model.outputs, name) is None]
        if self.setup.format != "onnx":
            self.model.add_outputs([self._inner_port(name) for name in inner])
        self.input_names = self._name_inputs()
        found = {name: _find(self.model.outputs, name) for name in self.setup.outputs}
        self.output_positions = {name: place for name, place in found.items() if place is not None}

    def _inner_port(self, name: str) -> Any:
        ports = [port for node in self.model.get_ordered_ops() for port in node.outputs()]
        place = _find(ports, name)
        if place is None:
            raise LookupError(f"OpenVINO keeps no tensor named {name!r} when it reads this model")
        return ports[place]

    def _name_inputs(self) -> list[str]:
        """The file's name for each input. OpenVINO drops unused inputs and renames pass-through ones."""
        ports = self.model.inputs
        names = {place: name for name in self.setup.shapes if (place := _find(ports, name)) is not None}
        spare = [name for name in self.setup.shapes if name not in [*names.values(), *self.setup.unused_inputs]]
        renamed = [place for place in range(len(ports)) if place not in names]
        if len(spare) == len(renamed):
            names.update(zip(renamed, spare, strict=True))
        return [names.get(place) or port.get_any_name() for place, port in enumerate(ports)]

    def prepare(self) -> None:
        device, model = self.setup.device, self.model
        # An NPU takes fixed sizes only. With free ones a GPU starts on general kernels, and swaps in faster ones as a
        # background thread compiles them, so its timed calls would not be alike. A state needs its sizes free.
        fixes = device == "npu" or (device == "gpu" and model.is_dynamic() and not model.get_variables())
        self.first = self._compile([tuple(self.setup.shapes[name]) for name in self.input_names] if fixes else None)
        # The latest one for other shapes than the first call's.
        self.other: _Compiled | None = None

    def _compiled_for(self, shapes: _Shapes | None) -> "_Compiled":
        """The compiled model for a call. The first one is kept, since it is the one that is timed."""
        if self.first.shapes in (None, shapes):
            return self.first
        shapes = shapes if self.setup.device == "npu" else None
        if self.other is None or self.other.shapes != shapes:
            self.other = None  # so that the device never holds three
            self.other = self._compile(shapes)
        return self.other

    def _compile(self, shapes: _Shapes | None) -> "_Compiled":
        import openvino

        device, model = self.setup.device, self.model
        name = "CPU" if device == "cpu" else _device_names(self.core, device)[self.setup.index]
        if shapes is not None:
            model = model.clone()
            model.reshape({place: openvino.PartialShape(list(shape)) for place, shape in enumerate(shapes)})
        return _Compiled(self.core.compile_model(model, name, self._config(name)), shapes, on_host=device == "cpu")

    def _config(self, name: str) -> dict[str, str]:
        device, config = self.setup.device, {"PERFORMANCE_HINT": "LATENCY"}
        if device == "npu":
            # The driver keeps what it has compiled, and `prepare_ms` would be the time to read that back.
            if _BYPASS_CACHE in self.core.get_property(name, "SUPPORTED_PROPERTIES"):
                config[_BYPASS_CACHE] = "YES"
        else:
            # Left alone, a CPU that has bf16 uses it and a GPU uses f16. There is no tf32 to ask for.
            config["INFERENCE_PRECISION_HINT"] = self.setup.precision.replace("tf32", "f32")
            # Both would also use 8 bits for a stateful model's cache, and for what meets weights of 4 or 8 bits.
            if self.model.get_variables():
                config["KV_CACHE_PRECISION"] = config["INFERENCE_PRECISION_HINT"]
            config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        if self.setup.profile:
            config["PERF_COUNT"] = "YES"
        if self.setup.threads:
            # The only threads that the GPU plugin lets one count are its compiler's.
            config["INFERENCE_NUM_THREADS" if device == "cpu" else "COMPILATION_NUM_THREADS"] = str(self.setup.threads)
        return config

    def signature(self) -> Signature:
        asked = [_describe(name, self.model.outputs[place]) for name, place in self.output_positions.items()]
        others = [
            _describe(port.get_any_name(), port)
            for place, port in enumerate(self.model.outputs)
            if place not in self.output_positions.values() and port.get_names()
        ]
        return Signature(tuple(map(_describe, self.input_names, self.model.inputs)), (*asked, *others))

    def run(self, inputs: Tensors) -> Tensors:
        feed = [inputs[name] for name in self.input_names]
        compiled = self.first if self.first.shapes is None else self._compiled_for([x.shape for x in feed])
        return compiled.infer(feed, self.output_positions)

    def step(self, inputs: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
        # Inputs are copied before a call writes over the last one's outputs.
        if self.setup.device != "gpu":
            return self.run(dict(inputs))
        # A cache grows with every step, so no size can be fixed.
        return self._compiled_for(None).infer([inputs[name] for name in self.input_names], self.output_positions)

    def reset(self) -> None:
        for compiled in filter(None, (self.first, self.other)):
            compiled.request.reset_state()

    def profile(self, inputs: Tensors, calls: int) -> list[tuple[str, str, float]]:
        # The CPU and GPU plugins keep a mean over all calls, and the NPU's gives the last call.
        for _ in range(calls):
            self.run(inputs)
        ran = (node for node in self.first.request.profiling_info if node.status.name == "EXECUTED")
        return [(node.node_name, node.node_type, node.real_time.total_seconds() * 1000) for node in ran]

    def observe(self) -> Observation:
        used = self.first.model.get_property("EXECUTION_DEVICES")
        # The NPU plugin answers with one name, the others with a list.
        names = [used] if isinstance(used, str) else used
        device = "+".join(sorted({name.partition(".")[0].lower() for name in names}))
        precision = "f16"
        if device != "npu":
            precision = self.first.model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        nodes = [op.get_friendly_name() for op in self.model.get_ops() if op.get_type_name() not in _NOT_WORK]
        return Observation(device, precision, {device: nodes})


class _Compiled:
    """A model that is ready to infer, with its inputs fixed to `shapes` unless those are None."""

    def __init__(self, model: Any, shapes: _Shapes | None, *, on_host: bool) -> None:
        import openvino

        self.model, self.shapes, self._on_host = model, shapes, on_host
        self.request = model.create_infer_request()
        self.bfloat16_inputs, self.bfloat16_outputs = (
            {place for place, port in enumerate(ports) if port.get_element_type() == openvino.Type.bf16}
            for ports in (model.inputs, model.outputs)
        )
        self.input_buffers: list[Array] = []

    def infer(self, feed: list[Array], output_positions: Mapping[str, int]) -> Tensors:
        values = (self._infer_bfloat16(feed) if self.bfloat16_inputs else self._infer(feed)).to_tuple()
        # The binding gives bfloat16's bits as float16.
        return {
            name: from_bfloat16_bits(values[place]) if place in self.bfloat16_outputs else values[place]
            for name, place in output_positions.items()
        }

    def _infer_bfloat16(self, feed: list[Array]) -> Any:
        from openvino import Tensor, Type

        bits = {place: to_bfloat16_bits(feed[place]) for place in self.bfloat16_inputs}
        tensors = [Tensor(bits[n].ravel(), list(x.shape), Type.bf16) if n in bits else x for n, x in enumerate(feed)]
        return self.request.infer(tensors, share_outputs=True)

    def _infer(self, feed: list[Array]) -> Any:
        """Copy the inputs straight into OpenVINO's buffers, and infer.

        With caches that the model has just emptied, the binding's way to copy inputs adds 1% to a call of 20 ms.
        """
        if [(x.shape, x.dtype) for x in feed] == [(x.shape, x.dtype) for x in self.input_buffers]:
            for buffer, array in zip(self.input_buffers, feed, strict=True):
                buffer[...] = array
            return self.request.infer(share_outputs=True)
        self.input_buffers = []  # another shape frees them
        outputs = self.request.infer(feed, share_outputs=True)
        if self._on_host and all(x.dtype.kind in "biuf" for x in feed):
            self.input_buffers = [tensor.data for tensor in self.request.input_tensors]
        return outputs


def _device_names(core: Any, device: str) -> list[str]:
    """OpenVINO's names for the devices of one type, such as `["NPU"]` or `["GPU.0", "GPU.1"]`."""
    try:
        ids = core.get_property(device.upper(), "AVAILABLE_DEVICES")
    except RuntimeError as error:
        # The last line has the cause, behind the plugin's long path.
        detail = str(error).strip().splitlines()[-1].rpartition('": ')[2]
        raise UnavailableError(f"OpenVINO needs {_NEEDS[device]} ({detail})") from None
    names = [device.upper()] if len(ids) == 1 else [f"{device.upper()}.{one}" for one in ids]
    if device == "gpu":
        # The plugin lists every OpenCL GPU, and a card's tiles as `GPU.0.1`. Each would get a second worker and lock.
        cards = [name for name in names if name.count(".") < 2]
        names = [name for name in cards if _INTEL in core.get_property(name, "DEVICE_ARCHITECTURE")]
    if not names:
        raise UnavailableError(
            f"OpenVINO finds no {'Intel ' if ids else ''}{device.upper()}; it needs {_NEEDS[device]}"
        )
    return names


def _find(ports: list[Any], name: str) -> int | None:
    """The position of the port with this name. TensorFlow's tensors gain a `:0`; an IR's may have none."""
    for place, port in enumerate(ports):
        if not port.get_names().isdisjoint((name, f"{name}:0")):
            return place
    return next((at for at, port in enumerate(ports) if not port.get_names() and _name_by_layer(port) == name), None)


def _name_by_layer(port: Any) -> str:
    """What an unnamed tensor is called: after its layer, and its place if it is not that layer's first output."""
    source = port.get_node().input_value(0) if port.get_node().get_type_name() == "Result" else port
    name, place = source.get_node().get_friendly_name(), source.get_index()
    return f"{name}.{place}" if place else str(name)


def _describe(name: str, port: Any) -> TensorInfo:
    import openvino

    element, partial = port.get_element_type(), port.get_partial_shape()
    dtype = None
    if element.is_static():
        dtype = {"string": "str", "bf16": "bfloat16"}.get(element.get_type_name()) or element.to_dtype().name
    shape = None
    if partial.rank.is_static:
        shape = tuple(size.get_length() if size.is_static else None for size in partial)
    layout = openvino.layout_helpers.get_layout(port)
    return TensorInfo(name, dtype, shape, None if layout.empty else str(layout).strip("[]").replace(",", ""))
