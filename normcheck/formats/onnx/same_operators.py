"""Whether both versions of a block do the same, as far as their nodes show.

Swapping a block for the original's also undoes a bug in it. That must not pass for a cost of precision.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from onnx import AttributeProto, NodeProto, defs, helper

from normcheck.formats.onnx.blocks import CONVERSIONS, Block, Part
from normcheck.formats.onnx.proto import MOVERS

_SAME_ARITHMETIC = {"ConvInteger": "Conv", "MatMulInteger": "MatMul", "MatMulNBits": "MatMul", "Gemm": "MatMul"}
# Optimisers fold these into their neighbours or into constants, and quantisers add some of them.
_COME_AND_GO = {
    *MOVERS, "Add", "BatchNormalization", "ConstantOfShape", "Div", "Dropout", "Equal", "Mul", "Pad", "Range", "Shape",
    "Sub", "Where",
}  # fmt: skip
# ONNX's own operators that an optimiser makes of several others.
_FUSED = {"Attention", "Gelu", "HardSwish", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
_COMMUTATIVE = {"Add", "Max", "Min", "Mul", "Sum"}
# The first follows from the weight, and a quantiser may transpose that.
_FREE_ATTRIBUTES = {"kernel_shape", "transB"}
_NO_PLAIN_VALUE = (AttributeProto.GRAPH, AttributeProto.GRAPHS, AttributeProto.TENSOR)


def has_same_operators(block: Block) -> bool:
    """What was fused cannot be compared, and is taken to be the same."""
    assert block.theirs
    ours, theirs = _work(block.ours), _work(block.theirs)
    if any(node.op_type in _FUSED or (node.domain and node.op_type not in _SAME_ARITHMETIC) for node in ours):
        return [node.op_type for node in ours] != [node.op_type for node in theirs] or _are_alike(block, ours, theirs)
    theirs = theirs[:-1] if block.has_folded_clamp else theirs
    if [node.op_type for node in ours] == [node.op_type for node in theirs]:
        return _are_alike(block, ours, theirs)
    ours, theirs = ([node for node in side if node.op_type not in _COME_AND_GO] for side in (ours, theirs))
    kinds = [[_SAME_ARITHMETIC.get(node.op_type, node.op_type) for node in side] for side in (ours, theirs)]
    if sorted(kinds[0]) != sorted(kinds[1]):
        return False
    # A padding may have been folded into a convolution.
    is_one_convolution = kinds[0] == ["Conv"] and all(node.op_type != "Pad" for node in block.theirs.nodes)
    return not is_one_convolution or _have_same_attributes(ours[0], theirs[0])


def _work(part: Part) -> list[NodeProto]:
    return [node for node in part.nodes if node.op_type not in CONVERSIONS and node.output[0] in part.wiring.live]


def _are_alike(block: Block, ours: list[NodeProto], theirs: list[NodeProto]) -> bool:
    """For two lists of the same operators."""
    assert block.theirs
    for one, other in zip(ours, theirs, strict=True):
        if not _have_same_attributes(one, other) or len([*filter(None, one.input)]) < len([*filter(None, other.input)]):
            return False
        for own, its in zip(one.input, other.input, strict=False):
            indices = block.theirs.wiring.stored(its)
            if indices is not None and indices.data_type == indices.INT64:
                values = block.ours.wiring.constant(own), block.theirs.wiring.constant(its)
                if values[0] is not None and values[1] is not None and not np.array_equal(values[0], values[1]):
                    return False
    sources = [list(_float_sources(part)) for part in (block.ours, block.theirs)]
    is_ordered = len(ours) == 1 and ours[0].op_type not in _COMMUTATIVE
    return sources[0] == sources[1] if is_ordered else {*sources[0]} == {*sources[1]}


def _float_sources(part: Part) -> Iterator[str]:
    """The blocks that a part reads, in the order of its nodes' inputs, and through any change of their type."""
    for node in _work(part):
        for name in node.input:
            while name not in part.taps and (maker := part.wiring.maker(name)) and maker.op_type in CONVERSIONS:
                name = maker.input[0]
            if name in part.taps and "int" not in part.wiring.types.get(name, ""):
                yield part.taps[name].block


def _have_same_attributes(one: NodeProto, other: NodeProto) -> bool:
    ours, theirs = (
        {a.name: helper.get_attribute_value(a) for a in node.attribute if a.type not in _NO_PLAIN_VALUE}
        for node in (one, other)
    )
    either = {name: value for name, value in (ours | theirs).items() if name not in _FREE_ATTRIBUTES}
    return all(
        ours[name] == value if name in ours and name in theirs else _is_default(other, name, value)
        for name, value in either.items()
    )


def _is_default(node: NodeProto, name: str, value: object) -> bool:
    """An optimiser writes out what a file leaves unsaid. Where the default is not known, the value may be it."""
    if name in ("dilations", "pads", "strides"):
        return isinstance(value, list) and {*value} <= {0 if name == "pads" else 1}
    with suppress(defs.SchemaError, KeyError):
        default = defs.get_schema(node.op_type).attributes[name].default_value
        # The default axis has changed between operator sets.
        if default.type and name != "axis":
            return bool(helper.get_attribute_value(default) == value)
    return True
