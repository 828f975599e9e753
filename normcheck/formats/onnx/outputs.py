"""What a graph says of the nature of its tensors, which decides how they are compared."""

from onnx import GraphProto

from normcheck.formats.onnx.proto import MOVERS

# The place of the output that holds indices, by operator.
_INDICES = {"ArgMax": 0, "ArgMin": 0, "TopK": 1, "NonZero": 0, "NonMaxSuppression": 0}
_COUNTING = {"NonZero", "NonMaxSuppression", "Compress", "Unique", "Loop"}


def indices(graph: GraphProto) -> frozenset[str]:
    """The tensors that hold indices, such as class labels, in whatever type."""
    found: set[str] = set()
    for node in graph.node:
        if (place := _INDICES.get(node.op_type)) is not None:
            found.update(node.output[place : place + 1])
        elif (node.op_type in MOVERS or node.op_type == "Cast") and found.intersection(node.input[:1]):
            found.update(node.output)
    return frozenset(found)


def sized_by_values(graph: GraphProto) -> frozenset[str]:
    """The tensors whose size may depend on the inputs' values, as the number of a detector's boxes does."""
    found: set[str] = set()
    for node in graph.node:
        # Vendors have operators of their own for non-maximum suppression.
        if node.op_type in _COUNTING or "nms" in node.op_type.lower() or not found.isdisjoint(node.input):
            found.update(filter(None, node.output))
    return frozenset(found)
