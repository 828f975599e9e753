"""ONNX files: what a model says about itself, and how to make its inner tensors outputs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import GraphProto, TensorProto, ValueInfoProto

from normcheck.formats.base import Format, ModelInfo
from normcheck.formats.onnx.files import external_data
from normcheck.formats.onnx.noise import can_fix_noise, fix_noise, random_operators, random_tensors
from normcheck.formats.onnx.outputs import indices, sized_by_values
from normcheck.formats.onnx.proto import (
    MOVERS,
    add_outputs,
    attribute,
    dtype_name,
    graphs_in,
    inlined,
    load,
    outline,
    save,
)
from normcheck.formats.onnx.sketching import sketch
from normcheck.formats.onnx.upstream import features, narrowing, unordered
from normcheck.signature import Dimension, Signature, TensorInfo

_FLOAT_TYPES: dict[int, str] = {
    TensorProto.FLOAT: "f32", TensorProto.DOUBLE: "f32", TensorProto.FLOAT16: "f16", TensorProto.BFLOAT16: "bf16"
}  # fmt: skip


def read(path: Path, config: Path | None) -> ModelInfo:
    model = outline(path)
    # A file cut at a field's border still parses, and the operator sets come last.
    if not (model.graph.output and model.opset_import):
        raise ValueError("it has no outputs or no operator set")
    graph = model.graph
    graphs = [graph, *graphs_in(graph.node)]
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {tensor.values.name for tensor in graph.sparse_initializer}
    inputs = tuple(_describe(value) for value in graph.input if value.name not in weights)
    outputs = tuple(map(_describe, graph.output))
    described = {value.name: _describe(value) for value in graph.value_info}
    used = {name for part in graphs for node in part.node for name in node.input}
    used |= {value.name for part in graphs for value in part.output}
    whole = inlined(model)
    flat = whole.graph
    layouts = _layouts(flat)
    inputs, outputs = (
        tuple(replace(info, layout=layouts.get(info.name)) if len(info.shape or ()) == 4 else info for info in side)
        for side in (inputs, outputs)
    )
    return ModelInfo(
        Signature(inputs, outputs),
        inner={name: described.get(name, TensorInfo(name)) for node in graph.node for name in node.output if name},
        unused_inputs=frozenset(info.name for info in inputs if info.name not in used),
        sketch=sketch(whole, [info.name for info in inputs]),
        precision=_precision([flat, *graphs_in(flat.node)]),
        narrowing=narrowing(flat),
        unordered=unordered(flat),
        features=features([flat, *graphs_in(flat.node)]),
        random=random_tensors(model),
        random_operators=random_operators(model),
        noise_can_be_fixed=can_fix_noise(model),
        indices=indices(flat),
        sized_by_values=sized_by_values(flat),
        external_data=external_data(model),
    )


def expose(source: Path, names: Sequence[str], destination: Path, *, fixed_noise: bool = False) -> None:
    """Write the model with these inner tensors among its outputs and, if asked, with noise that is always the same.

    This is the model under test, so it stays out of onnx-ir, which would tidy its nodes and declare more types.
    """
    model = load(source)
    add_outputs(model.graph, names)
    if fixed_noise:
        fix_noise(model)
    save(model, destination)


def _describe(value: ValueInfoProto) -> TensorInfo:
    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        return TensorInfo(value.name, kind and kind.removesuffix("_type"))
    tensor = value.type.tensor_type
    dtype = dtype_name(tensor.elem_type) if tensor.elem_type else None
    shape: tuple[Dimension, ...] | None = None
    if tensor.HasField("shape"):
        # Some exporters write -1, or the name "?", for a size that they do not know.
        shape = tuple(
            size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param.strip("?") or None
            for size in tensor.shape.dim
        )
    return TensorInfo(value.name, dtype, shape)


def _layouts(graph: GraphProto) -> dict[str, str]:
    """The layout of each picture.

    ONNX states none, but a convolution implies one, and so does the transposition that feeds it.
    """
    layouts = {}
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "MaxPool", "AveragePool"):
            layouts.update(dict.fromkeys((*node.input[:1], *node.output[:1]), "NCHW"))
    for node in reversed(graph.node):
        if node.op_type in ("Cast", "DequantizeLinear", "Div", "Mul", "Sub") and node.output[0] in layouts:
            layouts[node.input[0]] = layouts[node.output[0]]
        elif node.op_type == "Transpose" and node.attribute:
            order = list(node.attribute[0].ints)
            if order == [0, 3, 1, 2] and node.output[0] in layouts:
                layouts[node.input[0]] = "NHWC"
            elif order == [0, 2, 3, 1] and layouts.get(node.input[0]) == "NCHW":
                layouts[node.output[0]] = "NHWC"
    return layouts


def _precision(graphs: Sequence[GraphProto]) -> str:
    """The type of most float weights. Weights that are only stored small and cast up do not count."""
    computed_with = {value.name for graph in graphs for value in graph.output}
    nodes = [node for graph in graphs for node in graph.node]
    for node in reversed(nodes):
        if node.op_type != "Cast" and (node.op_type not in MOVERS or not computed_with.isdisjoint(node.output)):
            computed_with.update(node.input)
    sizes: Counter[str] = Counter()
    weights = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    weights |= {
        name: one.t
        for node in nodes
        if node.op_type == "Constant"
        for name, one in zip(node.output, node.attribute, strict=False)
    }
    for name, tensor in weights.items():
        if name in computed_with and tensor.data_type in _FLOAT_TYPES:
            sizes[_FLOAT_TYPES[tensor.data_type]] += math.prod(tensor.dims)
    if not sizes:
        types = (value.type.tensor_type.elem_type for value in graphs[0].input if value.name in computed_with)
        sizes.update(_FLOAT_TYPES[found] for found in types if found in _FLOAT_TYPES)
    if not sizes:  # it casts its inputs first, as a conversion that keeps their types does
        read = {name for node in nodes if node.op_type not in ("Cast", *MOVERS) for name in node.input}
        types = (attribute(one, "to", 0) for one in nodes if one.op_type == "Cast" and read.intersection(one.output))
        sizes.update(_FLOAT_TYPES[found] for found in types if found in _FLOAT_TYPES)
    return max(sizes, key=sizes.__getitem__, default="f32")


FORMAT = Format("onnx", "ONNX", (".onnx",), read, ("onnxruntime:cpu,optimize=false", "onnx:cpu"))
