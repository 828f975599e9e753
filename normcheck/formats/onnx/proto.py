"""An ONNX model as the protocol buffer that its file holds: how to read and walk it, and the types of its tensors."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, BinaryIO

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, shape_inference

# The outputs of these operators follow an input's shape, and none of its values.
SHAPE_ONLY = {"Shape", "Size", "EyeLike"}
# These operators only move values about.
MOVERS = {
    "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose",
    "Unsqueeze",
}  # fmt: skip
# Shape inference needs the values of small weights only.
_SMALL = 1024
_LARGE_BYTES = 2**14
# Protobuf's wire types.
_VARINT, _SIZED = 0, 2


def load(path: Path) -> ModelProto:
    """Read a model without its external data, whatever the file's suffix."""
    return ModelProto.FromString(path.read_bytes())


def save(model: ModelProto, path: Path) -> None:
    """Write a model as a new file, because a runtime may still have the last one at `path` mapped."""
    path.unlink(missing_ok=True)
    path.write_bytes(model.SerializeToString())


def add_outputs(graph: GraphProto, names: Iterable[str]) -> None:
    """Make these tensors outputs too, each with the type that the graph declares for it, if any."""
    described = {value.name: value for value in graph.value_info}
    graph.output.extend(described.get(name) or helper.make_empty_tensor_value_info(name) for name in names)


def inlined(model: ModelProto) -> ModelProto:
    """The model with the bodies of its local functions in place of their calls, or as it is if ONNX cannot do that."""
    if model.functions:
        from onnx import inliner

        with suppress(Exception):
            return inliner.inline_local_functions(model)
    return model


def parts(message: Any) -> Iterator[Any]:
    """A message and all those inside it, down to tensors and value infos.

    The walk follows the schema, so it misses none: in subgraphs, functions, their defaults, or sparse tensors.
    """
    yield message
    if message.DESCRIPTOR.name not in ("TensorProto", "ValueInfoProto"):
        for field, value in message.ListFields():
            if field.message_type:
                for part in value if field.is_repeated else [value]:
                    yield from parts(part)


def graphs_in(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    """The subgraphs of these nodes, at every depth."""
    for node in nodes:
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield graph
                yield from graphs_in(graph.node)


def attribute(node: NodeProto, name: str, default: int) -> int:
    return next((one.i for one in node.attribute if one.name == name), default)


def dtype_name(code: int) -> str:
    """Numpy's name for one of ONNX's element types, or `str`."""
    return "str" if code == TensorProto.STRING else helper.tensor_dtype_to_np_dtype(code).name


def inferred_types(model: ModelProto) -> dict[str, str]:
    """Numpy's name for each tensor's type, or "sequence" and the like. Those that ONNX cannot infer are absent."""
    graph = model.graph
    # Inference copies its model, so it gets one without large weights. Files often declare inner types wrongly,
    # so those are left out too.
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
    return _declared_types(graph) | _declared_types(shape_inference.infer_shapes(skeleton).graph)


def _declared_types(graph: GraphProto) -> dict[str, str]:
    types: dict[str, str] = {}
    for part in (graph, *graphs_in(graph.node)):
        types |= {weight.name: dtype_name(weight.data_type) for weight in part.initializer}
        for value in (*part.input, *part.value_info, *part.output):
            if (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
                types[value.name] = str(kind).removesuffix("_type")
            elif value.type.tensor_type.elem_type:
                types[value.name] = dtype_name(value.type.tensor_type.elem_type)
    return types


def outline(path: Path, location: str | None = None) -> ModelProto:
    """Read a model without the bytes of its large weights, which would take twice the file's size in memory.

    With a `location`, those weights become external data in a file of that name, which must be a copy of this one.
    The nodes come in an order in which they can run.
    """
    model = ModelProto()
    with path.open("rb") as file:
        _merge(model, file, 0, path.stat().st_size, ("graph", "initializer", "raw_data"), location)
    _sort(model.graph)
    return model


def _sort(graph: GraphProto) -> None:
    """Put the nodes in an order in which they can run. Runtimes forgive another, and converters to f16 write one."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    needs = []
    for node in graph.node:
        bodies = list(graphs_in([node]))
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                _sort(body)
        used = [*node.input, *(name for body in bodies for inner in body.node for name in inner.input)]
        needs.append({makers[name] for name in used if name in makers})
    if any(other > place for place, others in enumerate(needs) for other in others):
        with suppress(CycleError):  # a runtime will say so
            order = list(TopologicalSorter(dict(enumerate(needs))).static_order())
            nodes = GraphProto(node=[graph.node[place] for place in order]).node
            graph.ClearField("node")
            graph.node.extend(nodes)


def _merge(message: Any, file: BinaryIO, start: int, end: int, route: tuple[str, ...], location: str | None) -> None:
    """Read a span of the file into `message`, without the large fields at the end of `route`.

    All the rest goes to protobuf, which also judges what is damaged.
    """
    field, at, left_out = message.DESCRIPTOR.fields_by_name[route[0]], start, None
    while at < end:
        file.seek(at)
        (number, kind), value = divmod(_varint(file), 8), _varint(file)
        body = file.tell()
        after = body + value if kind == _SIZED else body
        if kind not in (_VARINT, _SIZED) or value < 0 or after > end:
            break
        if number == field.number and after - body > _LARGE_BYTES:
            _merge_bytes(message, file, start, at)
            if route[1:]:
                part = getattr(message, field.name)
                _merge(part.add() if field.is_repeated else part, file, body, after, route[1:], location)
            else:
                message.ClearField(field.name)  # of two, the last one counts
                left_out = {"location": location, "offset": body, "length": after - body}
            start = after
        at = after
    _merge_bytes(message, file, start, end)
    if location and left_out and not message.HasField(field.name) and message.data_location != message.EXTERNAL:
        message.data_location = message.EXTERNAL
        message.ClearField("external_data")
        for key, entry in left_out.items():
            message.external_data.add(key=key, value=str(entry))


def _merge_bytes(message: Any, file: BinaryIO, start: int, end: int) -> None:
    file.seek(start)
    message.MergeFromString(file.read(end - start))


def _varint(file: BinaryIO) -> int:
    """Read one of protobuf's integers of variable length. It is -1 if it has no end."""
    value = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1) or b"\x80")
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    return -1
