"""LiteRT's interpreter: with XNNPACK or, under `optimize=false`, with its reference kernels alone."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, Setup
from normcheck.runtimes.tflite_file import expose, read_graph
from normcheck.signature import Array, Signature, TensorInfo, Tensors


class LiteRt(Adapter):
    module = "ai_edge_litert"
    devices: ClassVar = {"cpu": DeviceType("cpu", "cpu", extra="litert")}
    formats = frozenset({"tflite"})
    switches = frozenset({"threads", "optimize"})
    forkable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.graph = read_graph(Path(setup.model), setup.format)
        # Of a tensor that is no output, `get_tensor` gives whatever lies in its reused memory.
        self.model, _ = expose(Path(setup.model), self.graph, setup.outputs, Path("exposed.tflite"))

    @classmethod
    def version(cls) -> str:
        import ai_edge_litert.interpreter

        return str(ai_edge_litert.__version__)

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        return [Hardware()]

    def load(self) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.BUILTIN if self.setup.optimize else OpResolverType.BUILTIN_REF
        self.interpreter = Interpreter(
            str(self.model), num_threads=self.setup.threads, experimental_op_resolver_type=kernels
        )
        self.inputs = self._places(self.interpreter.get_input_details())
        outputs = self._places(self.interpreter.get_output_details())
        self.outputs = {name: outputs[name] for name in self.setup.outputs}

    def _places(self, details: list[dict[str, Any]]) -> dict[str, int]:
        return {self.graph.tensors[tensor["index"]].name: int(tensor["index"]) for tensor in details}

    def prepare(self) -> None:
        self._allocate([tuple(self.setup.shapes[name]) for name in self.inputs])

    def _allocate(self, shapes: list[tuple[int, ...]]) -> None:
        self.shapes: list[tuple[int, ...]] | None = None
        for place, shape in zip(self.inputs.values(), shapes, strict=True):
            self.interpreter.resize_tensor_input(place, shape)
        self.interpreter.allocate_tensors()
        self.shapes = shapes

    def signature(self) -> Signature:
        sides = (self.interpreter.get_input_details(), self.interpreter.get_output_details())
        return Signature(*(tuple(map(self._describe, side)) for side in sides))

    def _describe(self, tensor: dict[str, Any]) -> TensorInfo:
        dtype = np.dtype(tensor["dtype"])
        shape = tuple(int(size) if size >= 0 else None for size in tensor["shape_signature"])
        name = self.graph.tensors[tensor["index"]].name
        # A scalar and a tensor of unknown rank both show an empty shape.
        return TensorInfo(name, "str" if dtype.kind in "SU" else dtype.name, shape or None)

    def run(self, inputs: Tensors) -> Tensors:
        if (shapes := [inputs[name].shape for name in self.inputs]) != self.shapes:
            self._allocate(shapes)
        if self.graph.stateful:
            # A reference's answers are cached one by one, so none may depend on the call before it.
            self.interpreter.reset_all_variables()
        for name, place in self.inputs.items():
            self.interpreter.set_tensor(place, inputs[name])
        self.interpreter.invoke()
        return {name: _decoded(self.interpreter.get_tensor(place)) for name, place in self.outputs.items()}

    def observe(self) -> Observation:
        # The interpreter leaves the processor only through a delegate that it is given, and has no precision to set.
        return Observation("cpu", "f32", {"cpu": self.graph.node_names()})


def _decoded(array: Array) -> Array:
    return np.strings.decode(array.astype(bytes)) if array.dtype.kind == "O" else array
