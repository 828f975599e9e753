"""What lies upstream of each tensor of an ONNX model and bears on how it is compared: 16-bit types, open order."""

from collections.abc import Sequence

from onnx import GraphProto, NodeProto, TensorProto

from normcheck.formats.narrowing import Narrowing, NarrowingFlow
from normcheck.formats.onnx.proto import MOVERS, SHAPE_ONLY, attribute, graphs_in
from normcheck.runtimes.base import RNN_LENGTHS

_NARROW: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
# The results of these are no floats, whatever they read.
_LEAVE_FLOATS = {
    "ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "NonZero",
    "QuantizeLinear",
}  # fmt: skip
# These keep each value in its place, or else whatever order the values had.
_KEEP_PLACES = {"Cast", "Exp", "Identity", "Log", "Neg", "Relu", "Sigmoid", "Softmax"}


def narrowing(graph: GraphProto) -> dict[str, Narrowing]:
    """The narrowing of each tensor that has any."""
    flow = NarrowingFlow()
    _follow(graph, flow, {})
    return flow.found


def _follow(graph: GraphProto, flow: NarrowingFlow, types: dict[str, str]) -> None:
    """`types` gets the tensors that are of a 16-bit type. ONNX's inference would stop at an unknown operator."""
    for value in graph.input:
        if dtype := _NARROW.get(value.type.tensor_type.elem_type):
            types[value.name] = dtype
    for weight in graph.initializer:
        if dtype := _NARROW.get(weight.data_type):
            types[weight.name] = dtype
            flow.weight(weight.name, dtype)
    for node in graph.node:
        if node.op_type in SHAPE_ONLY or not node.output:
            continue
        bodies = [body for one in node.attribute for body in ([one.g] if one.HasField("g") else one.graphs)]
        for body in bodies:
            _follow(body, flow, types)
        read = [*node.input, *(value.name for body in bodies for value in body.output)]
        dtype = _result_type(node, read, types)
        if node.op_type == "Constant":
            flow.weight(node.output[0], dtype)
        else:
            flow.node(read, node.output, None if node.op_type in MOVERS or bodies else dtype)
        if dtype:
            types |= dict.fromkeys(node.output, dtype)


def _result_type(node: NodeProto, read: Sequence[str], types: dict[str, str]) -> str | None:
    if node.op_type == "Cast":
        return _NARROW.get(attribute(node, "to", 0))
    if node.op_type in ("Constant", "ConstantOfShape"):
        return _NARROW.get(node.attribute[0].t.data_type) if node.attribute else None
    if node.op_type in _LEAVE_FLOATS:
        return None
    deciding = read[1:] if node.op_type == "CastLike" else read[:1] if node.op_type in MOVERS else read
    return next((types[name] for name in deciding if name in types), None)


def unordered(graph: GraphProto) -> dict[str, int | None]:
    """The tensors that depend on the order in which an unsorted TopK gives its results, which ONNX leaves open.

    Each has the axis along which it holds those results, or None if they have been mixed since.
    """
    found: dict[str, int | None] = {}
    for node in graph.node:
        inner = [one for body in graphs_in([node]) for one in body.node]
        reads_one = node.op_type not in SHAPE_ONLY and any(
            name in found for one in (node, *inner) for name in one.input
        )
        if reads_one or any(map(_is_unsorted, inner)):
            along = node.op_type != "Softmax" or attribute(node, "axis", -1) == found.get(node.input[0])
            found |= dict.fromkeys(
                node.output, found[node.input[0]] if node.op_type in _KEEP_PLACES and along else None
            )
        elif _is_unsorted(node):
            found |= dict.fromkeys(node.output, attribute(node, "axis", -1))
    return found


def features(graphs: Sequence[GraphProto]) -> frozenset[str]:
    """What the model uses of the things that some runtime is known to ignore."""
    recurrent = (node for graph in graphs for node in graph.node if node.op_type in ("GRU", "LSTM", "RNN"))
    return frozenset(RNN_LENGTHS for node in recurrent if any(node.input[4:5]))


def _is_unsorted(node: NodeProto) -> bool:
    return node.op_type == "TopK" and not attribute(node, "sorted", 1)
