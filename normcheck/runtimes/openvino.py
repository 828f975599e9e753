"""OpenVINO on one named device. AUTO and HETERO are not offered: they move work without saying so."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from normcheck.runtimes.base import RNN_LENGTHS, Adapter, DeviceType, Hardware, Observation, UnavailableError
from normcheck.runtimes.native import libraries_exporting
from normcheck.runtimes.values import from_bfloat16_bits, to_bfloat16_bits
from normcheck.signature import Array, Signature, TensorInfo, Tensors

_NOT_WORK = {"Parameter", "Constant", "Result"}
_DRIVER_PROPERTIES = ("NPU_DRIVER_VERSION", "GPU_DRIVER_VERSION")
_NEEDS = {"gpu": "an Intel GPU and its OpenCL driver", "npu": "an Intel NPU and its driver"}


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
        self._compile([tuple(self.setup.shapes[name]) for name in self.input_names])

    def _compile(self, shapes: list[tuple[int, ...]]) -> None:
        import openvino

        device = self.setup.device
        config = {"PERFORMANCE_HINT": "LATENCY"}
        model = self.model
        if device == "npu":
            # An NPU takes static shapes only, and has no choice of precision.
            model = model.clone()
            model.reshape({place: openvino.PartialShape(list(shape)) for place, shape in enumerate(shapes)})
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
            config["INFERENCE_NUM_THREADS"] = str(self.setup.threads)
        name = "CPU" if device == "cpu" else _device_names(self.core, device)[self.setup.index]
        self.compiled = self.core.compile_model(model, name, config)
        self.request = self.compiled.create_infer_request()
        self.compiled_shapes = shapes
        self.bfloat16_inputs, self.bfloat16_outputs = (
            {place for place, port in enumerate(ports) if port.get_element_type() == openvino.Type.bf16}
            for ports in (self.compiled.inputs, self.compiled.outputs)
        )
        self.input_buffers: list[Array] = []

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
        if self.setup.device == "npu" and (shapes := [x.shape for x in feed]) != self.compiled_shapes:
            self._compile(shapes)
        values = (self._infer_bfloat16(feed) if self.bfloat16_inputs else self._infer(feed)).to_tuple()
        # The binding gives bfloat16's bits as float16.
        return {
            name: from_bfloat16_bits(values[place]) if place in self.bfloat16_outputs else values[place]
            for name, place in self.output_positions.items()
        }

    def step(self, inputs: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
        return self.run(dict(inputs))  # inputs are copied before a call writes over the last one's outputs

    def reset(self) -> None:
        self.request.reset_state()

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
        if self.setup.device == "cpu" and all(x.dtype.kind in "biuf" for x in feed):
            self.input_buffers = [tensor.data for tensor in self.request.input_tensors]
        return outputs

    def profile(self, inputs: Tensors, calls: int) -> list[tuple[str, str, float]]:
        # The CPU and GPU plugins keep a mean over all calls, and the NPU's gives the last call.
        for _ in range(calls):
            self.run(inputs)
        ran = (node for node in self.request.profiling_info if node.status.name == "EXECUTED")
        return [(node.node_name, node.node_type, node.real_time.total_seconds() * 1000) for node in ran]

    def observe(self) -> Observation:
        used = self.compiled.get_property("EXECUTION_DEVICES")
        # The NPU plugin answers with one name, the others with a list.
        names = [used] if isinstance(used, str) else used
        device = "+".join(sorted({name.partition(".")[0].lower() for name in names}))
        precision = "f16"
        if device != "npu":
            precision = self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        nodes = [op.get_friendly_name() for op in self.model.get_ops() if op.get_type_name() not in _NOT_WORK]
        return Observation(device, precision, {device: nodes})


def _device_names(core: Any, device: str) -> list[str]:
    """OpenVINO's names for the devices of one type, such as `["NPU"]` or `["GPU.0", "GPU.1"]`."""
    try:
        ids = core.get_property(device.upper(), "AVAILABLE_DEVICES")
    except RuntimeError as error:
        # The last line has the cause, behind the plugin's long path.
        detail = str(error).strip().splitlines()[-1].rpartition('": ')[2]
        raise UnavailableError(f"OpenVINO needs {_NEEDS[device]} ({detail})") from None
    if not ids:
        raise UnavailableError(f"OpenVINO finds no {device.upper()}; it needs {_NEEDS[device]}")
    return [device.upper()] if len(ids) == 1 else [f"{device.upper()}.{one}" for one in ids]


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
