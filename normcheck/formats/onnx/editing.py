"""An ONNX model in onnx-ir, where graphs are edited: the way there and back, and what flows where.

Importing onnx-ir takes 0.3 s, nearly all of it for SymPy, so nothing that only reads a model imports this module.

onnx-ir drops sparse weights, and refuses sparse attributes, maps, and strings that are not UTF-8. Runtimes accept all
of them, so each is packed into a stand-in on the way there, and unpacked on the way back.
"""

import logging
import secrets
from collections.abc import Iterable, Iterator
from typing import TypeVar

import onnx_ir as ir
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from normcheck.formats.onnx.proto import SHAPE_ONLY, parts

# This marks a stand-in. It is random, or a file could forge one and so hide a path from the check of external data.
_PACKED = secrets.token_hex()
_FOREIGN_ATTRIBUTES = {AttributeProto.UNDEFINED, AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS}
_Proto = TypeVar("_Proto", ModelProto, NodeProto)

# Without a handler, Python prints the library's warnings about flaws that runtimes forgive.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def to_ir(proto: ModelProto) -> ir.Model:
    """The model in onnx-ir. It shares its weights with `proto`, in which the stand-ins are left."""
    for part in parts(proto):
        if isinstance(part, GraphProto):
            for weight in part.sparse_initializer:
                part.initializer.append(_stand_in(weight.values.name, weight))
                part.value_info.add(name=weight.values.name)  # or onnx-ir would declare the stand-in's type
            part.ClearField("sparse_initializer")
        elif isinstance(part, AttributeProto):
            if part.type in _FOREIGN_ATTRIBUTES or not all(text.isascii() for text in part.strings):
                part.CopyFrom(AttributeProto(name=part.name, type=part.TENSOR, t=_stand_in("", part)))
        elif isinstance(part, ValueInfoProto) and part.type.WhichOneof("value") not in (None, "tensor_type"):
            part.type.opaque_type.name = part.type.SerializeToString().hex()
            part.type.opaque_type.domain = _PACKED
    model = ir.serde.deserialize_model(proto)
    # An input that is also an output has been given the output's declaration, which may say less.
    for declared, value in zip(proto.graph.input, model.graph.inputs, strict=True):
        ir.serde.deserialize_value_info_proto(declared, value)
    return model


def _stand_in(name: str, message: AttributeProto | SparseTensorProto) -> TensorProto:
    content = message.SerializeToString()
    return TensorProto(
        name=name, doc_string=_PACKED, data_type=TensorProto.UINT8, dims=[len(content)], raw_data=content
    )


def unpacked(proto: _Proto) -> _Proto:
    """Put back what the stand-ins hold, in a model or node that onnx-ir has serialised."""
    for part in parts(proto):
        if isinstance(part, GraphProto):
            for place in reversed(range(len(part.initializer))):
                if part.initializer[place].doc_string == _PACKED:
                    part.sparse_initializer.add().ParseFromString(part.initializer.pop(place).raw_data)
        elif isinstance(part, AttributeProto) and part.t.doc_string == _PACKED:
            part.ParseFromString(part.t.raw_data)
        elif isinstance(part, ValueInfoProto) and part.type.opaque_type.domain == _PACKED:
            part.type.ParseFromString(bytes.fromhex(part.type.opaque_type.name))
    return proto


def names(values: Iterable[ir.Value | None]) -> list[str]:
    """The names of these values, without the optional ones that are left out."""
    return [value.name for value in values if value is not None and value.name]


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type is ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type is ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def reads(node: ir.Node) -> list[str]:
    """A node's inputs, and what its subgraphs take from outside themselves."""
    found = names(node.inputs)
    for graph in subgraphs(node):
        own = {*names(graph.inputs), *graph.initializers, *(name for inner in graph for name in names(inner.outputs))}
        used = [name for inner in graph for name in reads(inner)] + names(graph.outputs)
        found += [name for name in used if name not in own]
    return list(dict.fromkeys(found))


def varying(graph: ir.Graph, outside: Iterable[str] = ()) -> set[str]:
    """The tensors that change with the values of a graph's inputs, or of those from `outside` that it reads.

    The others are weights, or arithmetic on shapes.
    """
    found = {*outside, *(name for name in names(graph.inputs) if name not in graph.initializers)}
    for node in graph:
        if node.op_type not in SHAPE_ONLY and not found.isdisjoint(reads(node)):
            found.update(names(node.outputs))
            for inner in subgraphs(node):
                found |= varying(inner, {*found, *names(inner.inputs)})
    return found
