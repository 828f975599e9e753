"""What flows where in an ONNX graph, and of which type."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from normcheck.formats.onnx.schema import dtype_name

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

# Their outputs follow an input's shape, and none of its values.
_SHAPE_ONLY = {"Shape", "Size", "EyeLike"}
# They only move values about.
MOVERS = {
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
# Their first output has the type of their first input.
KEEP_TYPE = MOVERS | {
    *("Abs", "Add", "Clip", "Div", "Erf", "Exp", "Log", "Max", "Min", "Mul", "Neg", "Pow", "Sqrt", "Sub", "Sum"),
    *("Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Sigmoid", "Softmax", "Tanh"),
    *("AveragePool", "Conv", "ConvTranspose", "Gemm", "GlobalAveragePool", "GlobalMaxPool", "MatMul", "MaxPool"),
    *("BatchNormalization", "LayerNormalization", "Pad", "ReduceMean", "ReduceSum", "Resize"),
}
# Shape inference needs the values of small weights only.
_SMALL = 1024


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def with_subgraphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from with_subgraphs(inner)


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside themselves."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}  # type: ignore[attr-defined]
        own |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in reads(inner)] + [value.name for value in graph.output]
        names += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def varying(graph: GraphProto, sources: Iterable[str]) -> set[str]:
    """The tensors that change with the values of `sources`. The others are weights, or arithmetic on shapes."""
    found = set(sources)
    for node in graph.node:
        if node.op_type not in _SHAPE_ONLY and not found.isdisjoint(reads(node)):
            found.update(filter(None, node.output))
            for inner in subgraphs(node):
                found |= varying(inner, {*found, *(value.name for value in inner.input)})
    return found


def inferred_types(model: ModelProto) -> dict[str, str]:
    """Numpy's name for each tensor's type, or "sequence" and the like. Those that ONNX cannot infer are absent."""
    from onnx import helper, shape_inference

    graph = model.graph
    skeleton = helper.make_model(
        helper.make_graph(graph.node, "skeleton", graph.input, graph.output),
        ir_version=max(model.ir_version, 4),
        opset_imports=model.opset_import,
        functions=model.functions,
    )
    declared = {value.name for value in graph.input}
    for weight in graph.initializer:
        if math.prod(weight.dims) <= _SMALL and weight.data_location != weight.EXTERNAL:
            skeleton.graph.initializer.append(weight)
        elif weight.name not in declared:
            skeleton.graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    return declared_types(graph) | declared_types(shape_inference.infer_shapes(skeleton).graph)


def evident_types(graph: GraphProto) -> dict[str, str]:
    """Those that follow from a flat graph's inputs and weights, with no runtime and no import of ONNX."""
    types = declared_types(graph, sources_only=True)
    for node in graph.node:
        if node.op_type in KEEP_TYPE and not node.domain and node.input[0] in types:
            types[node.output[0]] = types[node.input[0]]
    return types


def declared_types(graph: GraphProto, *, sources_only: bool = False) -> dict[str, str]:
    """`sources_only` leaves out what nodes compute, which files often declare wrongly."""
    types: dict[str, str] = {}
    for part in with_subgraphs(graph):
        types |= {weight.name: dtype_name(weight.data_type) for weight in part.initializer}
        for value in part.input if sources_only else (*part.input, *part.value_info, *part.output):
            if (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
                types[value.name] = str(kind).removesuffix("_type")
            elif value.type.tensor_type.elem_type:
                types[value.name] = dtype_name(value.type.tensor_type.elem_type)
    return types
