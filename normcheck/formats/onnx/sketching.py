"""The sketch of an ONNX model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from normcheck.formats.sketch import MOST_KNOWN_VALUES, Body, Known, Sketch, Step

_PLAIN_ATTRIBUTES = {
    AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS, AttributeProto.STRING,
    AttributeProto.STRINGS,
}  # fmt: skip


def sketch(model: ModelProto, inputs: Sequence[str]) -> Sketch:
    """The sketch shares nothing with `model`, whose memory can then be freed."""
    reader = _Reader()
    body = reader.body(model.graph, None)
    opsets = {_domain(one.domain): one.version for one in model.opset_import}
    return Sketch(body, {name: name for name in inputs}, reader.constants, reader.declared, opsets)


class _Reader:
    """Reads graphs, and renames the tensors of subgraphs, since two branches may use the same names."""

    def __init__(self) -> None:
        self.constants: dict[str, Known] = {}
        self.declared: dict[str, Known] = {}
        self._subgraphs = 0

    def body(self, graph: GraphProto, outer: dict[str, str] | None) -> Body:
        renamed: dict[str, str] = {}
        if outer is not None:
            self._subgraphs += 1
            own = [one.name for part in (graph.input, graph.initializer) for one in part]
            own += [name for node in graph.node for name in node.output if name]
            renamed = outer | {name: f"{name}\0{self._subgraphs}" for name in own}
        for tensor in graph.initializer:
            self.constants[renamed.get(tensor.name, tensor.name)] = _constant(tensor)
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.declared[renamed.get(value.name, value.name)] = _declared(value)
        steps = [step for node in graph.node if (step := self._step(node, renamed))]
        return Body(steps, [renamed.get(value.name, value.name) for value in graph.output])

    def _step(self, node: NodeProto, renamed: dict[str, str]) -> Step | None:
        inputs, outputs = node.input[:], node.output[:]
        if renamed:
            inputs, outputs = ([renamed.get(name, name) for name in names] for names in (inputs, outputs))
        attributes: dict[str, Any] = {}
        graphs = {}
        for one in node.attribute:
            if one.type == AttributeProto.GRAPH:
                graphs[one.name] = one.g
            elif one.type == AttributeProto.TENSOR:
                attributes[one.name] = _constant(one.t)
            elif one.type in _PLAIN_ATTRIBUTES and not one.ref_attr_name:
                attributes[one.name] = helper.get_attribute_value(one)
        if node.op_type == "Constant" and outputs and attributes:
            self.constants[outputs[0]] = _literal(*attributes.popitem())
            return None
        bodies = [self.body(graphs[name], renamed) for name in sorted(graphs, reverse=True)]
        return Step(node.op_type, inputs, outputs, attributes, _domain(node.domain), node.name, bodies)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _constant(tensor: TensorProto) -> Known:
    shape, value = tuple(tensor.dims), None
    if math.prod(shape) <= MOST_KNOWN_VALUES and tensor.data_location != tensor.EXTERNAL:
        with suppress(Exception):  # its bytes were left out or are damaged
            value = numpy_helper.to_array(tensor)
    return Known(tensor.data_type, shape, value)


def _literal(attribute: str, content: Any) -> Known:
    if isinstance(content, Known):
        return content
    if "string" in attribute:
        return Known(TensorProto.STRING, np.shape(content))
    value = np.array(content, np.float32 if "float" in attribute else np.int64)
    return Known(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape, value)


def _declared(value: ValueInfoProto) -> Known:
    tensor = value.type.tensor_type
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    return Known(tensor.elem_type, shape if tensor.HasField("shape") else None)
