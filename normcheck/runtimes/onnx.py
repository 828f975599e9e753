"""The evaluator that ships with the ONNX specification: slow, in numpy, and independent of every runtime."""

from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation
from normcheck.signature import Signature, TensorInfo, Tensors


class OnnxEvaluator(Adapter):
    module = "onnx"
    devices: ClassVar = {"cpu": DeviceType("cpu", "cpu")}
    formats = frozenset({"onnx"})
    forkable = True

    @classmethod
    def version(cls) -> str:
        import onnx.reference

        return onnx.__version__

    @classmethod
    def preload(cls) -> None:
        """The evaluator imports its operators, each a module, only when it first meets a graph."""
        import_module("onnx.reference.ops")
        import_module("normcheck.runtimes.onnx_mends")

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        return [Hardware()]

    def load(self) -> None:
        import onnx

        self.model = onnx.load(self.setup.model, format="protobuf")

    def prepare(self) -> None:
        from onnx import TensorProto, helper
        from onnx.reference import ReferenceEvaluator

        from normcheck.runtimes.onnx_mends import mends

        libraries = list(self.setup.custom_ops.values())
        new_ops = mends(self.model, libraries) if self.setup.as_truth else None
        self.evaluator = ReferenceEvaluator(self.model, new_ops=new_ops)
        graph = self.model.graph
        self.bfloat16_inputs = {
            value.name: helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
            for value in graph.input
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16
        }
        self.optionals = {value.name for value in graph.output if value.type.HasField("optional_type")}

    def signature(self) -> Signature:
        weights = {tensor.name for tensor in self.model.graph.initializer}
        return Signature(
            tuple(TensorInfo(name) for name in self.evaluator.input_names if name not in weights),
            tuple(TensorInfo(name) for name in self.evaluator.output_names),
        )

    def run(self, inputs: Tensors) -> Tensors:
        feed = {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in inputs.items()}
        feed |= {name: feed[name].astype(dtype) for name, dtype in self.bfloat16_inputs.items() if name in feed}
        with np.errstate(all="ignore"):
            values: Any = self.evaluator.run(self.setup.outputs, feed)
        # It holds an optional as a list of one item.
        return {
            name: value[0] if name in self.optionals and isinstance(value, list) and len(value) == 1 else value
            for name, value in zip(self.setup.outputs, values, strict=True)
        }

    def observe(self) -> Observation:
        return Observation("cpu", "f32", {"cpu": [node.name or node.op_type for node in self.model.graph.node]})
