"""Which of a model's nodes do its real arithmetic, and which only work on shapes and indices or move values."""

from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto

from normcheck.formats.onnx.proto import MOVERS, SHAPE_ONLY, graphs_in, inferred_types, load, save

# These select, copy, fill or convert values, whatever their type.
NO_ARITHMETIC = MOVERS | SHAPE_ONLY | {
    "Cast", "CastLike", "Compress", "ConcatFromSequence", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout",
    "GatherElements", "GatherND", "NonZero", "OneHot", "Optional", "OptionalGetElement", "OptionalHasElement", "Pad",
    "Range", "ReverseSequence", "ScatterElements", "ScatterND", "SequenceAt", "SequenceConstruct", "SequenceEmpty",
    "SequenceErase", "SequenceInsert", "SequenceLength", "SpaceToDepth", "SplitToSequence", "Tile", "Trilu", "Where",
    "ZipMap",
}  # fmt: skip
# These are arithmetic on integers and on constants too.
_PRODUCTS = {"Conv", "ConvInteger", "ConvTranspose", "Einsum", "Gemm", "MatMul", "MatMulInteger"}
_INDEX_TYPES = {"bool", "int32", "int64"}
_BRANCHES = {"If", "Loop", "Scan", "SequenceMap"}


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """The nodes of a graph and of its subgraphs, each after those that it reads and before its own bodies."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from all_nodes(body)


def light_nodes(model: ModelProto, placed: Collection[str]) -> dict[str, str]:
    """The operator of each node that does no real arithmetic, under the node's name and under its outputs'.

    `placed` are the names that a runtime reported. A branch or loop stands for its body if none of that is among them.
    """
    nodes = list(all_nodes(model.graph))
    work = _arithmetic(model, nodes)
    for node in nodes:
        inner = [one for body in graphs_in([node]) for one in body.node]
        if any(one.output[0] in work for one in inner) and not any(one.name in placed for one in inner):
            work.add(node.output[0])
    light = {name: node.op_type for node in nodes for name in (node.name, *node.output) if name}
    for node in nodes:
        if node.output[0] in work:
            for name in (node.name, *node.output):
                light.pop(name, None)
    return light


def _arithmetic(model: ModelProto, nodes: list[NodeProto]) -> set[str]:
    """The first output of each node that computes with the model's data."""
    graph, types = model.graph, inferred_types(model)
    first = {value.name for value in graph.input} - {weight.name for weight in graph.initializer}
    last = {value.name for value in graph.output}
    # The tensors that depend on the inputs' values, and the integers that are sums of 8-bit products.
    data, sums = first | {value.name for body in graphs_in(graph.node) for value in body.input}, set[str]()
    work, on_integers = set[str](), set[str]()
    for node in nodes:
        operator, tensors = node.op_type, [name for name in (*node.input, *node.output) if name]
        made_anew = operator in _PRODUCTS | _BRANCHES or operator.startswith("Random")
        if not made_anew and (operator in SHAPE_ONLY or data.isdisjoint(node.input)):
            continue
        data.update(node.output)
        if operator in _PRODUCTS or not sums.isdisjoint(node.input):
            sums.update(name for name in node.output if types.get(name) == "int32")
        converts_at_border = (operator == "QuantizeLinear" and node.input[0] in first) or (
            operator == "DequantizeLinear" and node.output[0] in last
        )
        if operator in _BRANCHES or converts_at_border or (operator in NO_ARITHMETIC and not _reduces(node)):
            continue
        indices = all(types.get(name) in _INDEX_TYPES and name not in sums for name in tensors)
        (on_integers if indices and operator not in _PRODUCTS else work).add(node.output[0])
    # In a model that computes nothing else, the integers are no indices but the work itself.
    return work or on_integers


def _reduces(node: NodeProto) -> bool:
    """Whether it is a scatter that adds or multiplies."""
    return any(attribute.name == "reduction" and attribute.s != b"none" for attribute in node.attribute)


def has_unnamed_nodes(model: ModelProto) -> bool:
    return not all(node.name for node in all_nodes(model.graph))


def name_nodes(source: Path, destination: Path) -> None:
    """Write the model with each unnamed node named after its first output."""
    model = load(source)
    taken = {node.name for node in all_nodes(model.graph)}
    for node in all_nodes(model.graph):
        stem = next(filter(None, node.output), node.op_type)
        if not node.name:
            node.name = next(
                name for number in count() if (name := f"{stem}_{number}" if number else stem) not in taken
            )
            taken.add(node.name)
    save(model, destination)
