"""An ONNX model as the protocol buffer that its file holds: how to walk it, and the types of its tensors."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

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
