"""Rewrite a model so that it computes in float32 wherever it asks for 16 bits. That is its meaning."""

import onnx_ir as ir
from onnx import ModelProto
from onnx.inliner import inline_local_functions

from normcheck.formats.onnx.editing import to_ir, unpacked
from normcheck.formats.onnx.proto import inferred_types

_NARROW = {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}
# The attributes by which an operator is told the type of its result.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def widened(proto: ModelProto) -> ModelProto:
    """The model in float32, with the same signature."""
    proto = inline_local_functions(proto) if proto.functions else proto
    types, model = inferred_types(proto), to_ir(proto)
    for value in model.graph.outputs:
        if value.type is None and (dtype := _NARROW.get(types.get(value.name or "", ""))):
            value.dtype = dtype
    widen(model.graph)
    return unpacked(ir.serde.serialize_model(model))


def widen(graph: ir.Graph) -> None:
    """Widen a graph in place. Weights are cast when the model runs, so none has to be read here."""
    outputs = {value.name: value.dtype for value in graph.outputs if _is_narrow(value) and value.producer()}
    for value in graph.outputs:
        # A container cannot be cast back, so its elements stay wide, whatever it was declared to hold.
        if isinstance(value.type, ir.OpaqueType) and value.producer():
            value.type = None
    for part in (graph, *graph.subgraphs()):
        sources = dict.fromkeys([*part.initializers.values(), *(part.inputs if part is graph else ())])
        for value in (*part.inputs, *(value for node in part for value in node.outputs)):
            if _is_narrow(value) and value not in sources:
                value.dtype = ir.DataType.FLOAT
        for node in list(part):
            _retype(node)
        for value in filter(_is_narrow, sources):
            cast = _cast(value, ir.DataType.FLOAT, f"{value.name}::wide", outputs_too=part is not graph)
            part.insert_before(part[0], cast) if len(part) else part.append(cast)
    for place, value in enumerate(graph.outputs):
        if (dtype := outputs.get(name := value.name)) and name:
            value.name = f"{name}::wide"
            graph.append(cast := ir.node("Cast", [value], {"to": dtype}, outputs=[ir.val(name, dtype)], name=""))
            graph.outputs[place] = cast.outputs[0]


def _is_narrow(value: ir.Value) -> bool:
    return value.dtype in _NARROW.values()


def _retype(node: ir.Node) -> None:
    """Make a node give float32 where it was told to give 16 bits."""
    for name in _TYPE_ATTRIBUTES:
        if (found := node.attributes.get(name)) is not None and found.value in _NARROW.values():
            node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
    held = node.attributes.get("value") if node.op_type in ("Constant", "ConstantOfShape") else None
    if held is not None and held.as_tensor().dtype in _NARROW.values():
        value = node.outputs[0]
        name, value.name, value.type = value.name or "", f"{value.name}::narrow", None
        node.append(_cast(value, ir.DataType.FLOAT, name, outputs_too=True))


def _cast(value: ir.Value, dtype: ir.DataType, name: str, *, outputs_too: bool) -> ir.Node:
    """A node that casts a value. Its result takes over the value's users."""
    result = ir.val(name, dtype)
    for user, place in value.uses():
        user.replace_input_with(place, result)
    if outputs_too:
        value.replace_all_uses_with(result, replace_graph_outputs=True)
    return ir.node("Cast", [value], {"to": dtype}, outputs=[result], name="")
