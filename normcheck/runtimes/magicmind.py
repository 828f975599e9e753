"""Cambricon MagicMind on an MLU. Written to the vendor's Python API; it has not met hardware."""

from typing import Any, ClassVar

import numpy as np

from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, UnavailableError
from normcheck.signature import Signature, TensorInfo, Tensors

_DTYPES = {"float": "float32", "half": "float16"}


class MagicMind(Adapter):
    module = "magicmind"
    devices: ClassVar = {"mlu": DeviceType("npu", "mlu")}
    formats = frozenset({"magicmind"})

    @classmethod
    def version(cls) -> str:
        import magicmind.python.runtime

        return str(getattr(magicmind, "__version__", "unknown"))

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        import magicmind.python.runtime as mm

        with mm.System() as system:
            count = system.device_count()
        if not count:
            raise UnavailableError("MagicMind finds no MLU; check the card and its driver with cnmon")
        return [Hardware("Cambricon MLU", index) for index in range(count)]

    def load(self) -> None:
        import magicmind.python.runtime as mm

        self.model = mm.Model()
        _succeed("deserialize_from_file", self.model.deserialize_from_file(self.setup.model))
        self.input_names, self.output_names = self.model.get_input_names(), self.model.get_output_names()

    def prepare(self) -> None:
        import magicmind.python.runtime as mm

        self.device = mm.Device()
        self.device.id = self.setup.index
        _succeed("Device.active", self.device.active())
        config = mm.Model.EngineConfig()
        config.device_type = "MLU"
        self.engine = _made("create_i_engine", self.model.create_i_engine(config))
        self.context = _made("create_i_context", self.engine.create_i_context())
        self.queue = _made("create_queue", self.device.create_queue())
        self.inputs = _made("create_inputs", self.context.create_inputs())

    def signature(self) -> Signature:
        def side(which: str) -> tuple[TensorInfo, ...]:
            names, dtypes, dimensions = (
                getattr(self.model, f"get_{which}_{what}")() for what in ("names", "data_types", "dimensions")
            )
            if len(names) != getattr(self.model, f"get_{which}_num")():
                raise RuntimeError(f"the model's count of {which}s differs from its list of their names")
            return tuple(map(_describe, names, dtypes, dimensions))

        return Signature(side("input"), side("output"))

    def run(self, inputs: Tensors) -> Tensors:
        for tensor, name in zip(self.inputs, self.input_names, strict=True):
            _succeed("from_numpy", tensor.from_numpy(np.ascontiguousarray(inputs[name])))
            _succeed("Tensor.to", tensor.to(self.device))
        outputs: list[Any] = []
        _succeed("enqueue", self.context.enqueue(self.inputs, outputs, self.queue))
        _succeed("Queue.sync", self.queue.sync())
        named = zip(self.output_names, outputs, strict=False)
        return {name: tensor.asnumpy() for name, tensor in named if name in self.setup.outputs}

    def observe(self) -> Observation:
        # An engine for "MLU" is made there or not at all. Its precision was fixed when the model was built,
        # and the API gives neither that nor its nodes.
        return Observation("mlu", None, {})

    def close(self) -> None:
        # Each depends on those after it.
        del self.inputs, self.context, self.engine, self.model, self.queue, self.device


def _succeed(call: str, status: Any) -> None:
    """Raise if a call's status is a failure. Some calls return nothing, or the object itself, in place of one."""
    if hasattr(status, "ok") and not status.ok():
        raise RuntimeError(f"{call} failed: {status}")


def _made(call: str, made: Any) -> Any:
    if made is None:
        raise RuntimeError(f"{call} failed")
    return made


def _describe(name: str, dtype: object, dimensions: Any) -> TensorInfo:
    word = str(dtype).rpartition(".")[2].lower()  # such as DataType.FLOAT32
    return TensorInfo(
        name, _DTYPES.get(word, word), tuple(size if size >= 0 else None for size in dimensions.GetDims())
    )
