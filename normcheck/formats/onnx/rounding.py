"""Rewrite a model so that it rounds each float that it computes, by an amount that more inputs choose.

Veltkamp's split, p = x * (2**s + 1) and r = p - (p - x), drops s bits with only Mul and Sub, and leaves small
integers alone. The graph gives x - gain * (x - r): with gain 1 that is r.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from onnx.inliner import inline_local_functions

from normcheck.formats.onnx import load
from normcheck.formats.onnx.flow import MOVERS, inferred_types, reads, subgraphs, varying, with_subgraphs
from normcheck.formats.onnx.schema import schema, to_array
from normcheck.signature import Array, Tensors

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

_SPLIT, _GAIN, _FINE_GAIN, _LOW, _HIGH, _ONE = (
    f"normcheck::{name}" for name in ("split", "gain", "fine_gain", "low", "high", "one")
)
# From here on a rounding stands for a 16-bit type, and not for float32's own.
_COARSE_BITS = 10
# The split would overflow on infinities and mask values, so it sees them clipped, and they pass unchanged.
_LARGEST = 1e30
# With fewer input channels, the transforms of a fast convolution cost more than they save.
_WIDE = 8
# Steps by the specification, although they stay among floats. Every other step leaves them, which shows in the types.
_STEPS = {"Ceil", "Floor", "GridSample", "Hardmax", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"}
# Their kernels are accurate next to 1, not next to their result, which near zero is far smaller.
_ABSOLUTE = {"Celu", "Elu", "Erf", "Gelu", "Mish", "Selu", "Sigmoid", "Softplus"}
# Every runtime gets the same value from these, given the same constants.
_EXACT = {*MOVERS, "Cast", "CastLike", "Constant", "ConstantOfShape", "DequantizeLinear"}
# Their float parameters decide a shape.
_SIZING = {"Range", "Resize", "Upsample"}


@dataclass(frozen=True)
class Rounding:
    bits: int
    gain: float = 1

    def feed(self, inputs: Tensors) -> Tensors:
        """The model's own inputs are rounded too, since a sum can magnify that where no tensor lies between."""
        split, gain = np.float32(2**self.bits + 1), np.float32(self.gain)

        def rounded(x: Array) -> Array:
            safe = np.clip(x, -_LARGEST, _LARGEST)
            product = safe * split
            return np.asarray(x - gain * (safe - (product - (product - safe))), np.float32)

        own = {name: rounded(x) if x.dtype == np.float32 else x for name, x in inputs.items()}
        fine_gain = gain if self.bits < _COARSE_BITS else np.float32(0)
        return own | {_SPLIT: np.asarray(split), _GAIN: np.asarray(gain), _FINE_GAIN: np.asarray(fine_gain)}


@dataclass
class Traits:
    """What the rewriting learnt of the model."""

    # Somewhere a tiny change can become a large one: a comparison, a cast to integers, a quantiser.
    jumps: bool = False
    quantised: bool = False
    # It has a convolution large enough for a runtime to compute by a fast algorithm.
    wide_convolution: bool = False
    reduces: bool = False
    # It has int8 weights that use more than seven bits.
    full_int8: bool = False
    # The 16-bit float types in which it computes.
    narrow_types: frozenset[str] = frozenset()


class TooOldError(Exception):
    """The model's operators do not broadcast as the rounding needs."""


def write_rounded(source: Path, destination: Path, ask_types: Callable[[list[str]], Mapping[str, str]]) -> Traits:
    """Write the model with its roundings. It looks for its external data beside `destination`.

    ONNX cannot infer types past an operator that it does not know, but a runtime can. `ask_types` gets the names
    of those tensors, at a time when `destination` holds the model with them among its outputs.
    """
    model = load(source)
    if any(entry.domain in ("", "ai.onnx") and entry.version < 7 for entry in model.opset_import):
        raise TooOldError("its operator set is older than 7")
    if model.functions:
        model = inline_local_functions(model)
    graph = model.graph
    types, outputs = inferred_types(model), len(graph.output)
    if unknown := [name for node in graph.node for name in node.output if name and name not in types]:
        for name in set(unknown) - {value.name for value in graph.output}:
            graph.output.add().name = name
        destination.write_bytes(model.SerializeToString())
        types |= ask_types(unknown)
        del graph.output[outputs:]
    weights = {one.name for one in graph.initializer} | {one.values.name for one in graph.sparse_initializer}
    character = _add_rounding(model, [value.name for value in graph.input if value.name not in weights], types)
    destination.unlink(missing_ok=True)  # a runtime may still have it mapped
    destination.write_bytes(model.SerializeToString())
    return character


def _add_rounding(model: ModelProto, inputs: list[str], types: Mapping[str, str]) -> Traits:
    """Changes `model` in place."""
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
    if opset is None:
        model.opset_import.add(domain="", version=(opset := 13))
    nodes = [node for graph in with_subgraphs(model.graph) for node in graph.node]
    changing = varying(model.graph, inputs)
    character = _character(model.graph, nodes, changing, types)
    _Rewriter(changing, _derived_constants(nodes, changing, types), types, opset, character).rewrite(model.graph)
    model.ir_version = max(model.ir_version, 4)
    for name in (_SPLIT, _GAIN, _FINE_GAIN):
        scalar = model.graph.input.add(name=name).type.tensor_type
        scalar.elem_type = schema.TensorProto.FLOAT
        scalar.shape.SetInParent()
    for name, value in ((_LOW, -_LARGEST), (_HIGH, _LARGEST), (_ONE, 1)):
        model.graph.initializer.add(name=name, data_type=schema.TensorProto.FLOAT, float_data=[value])
    return character


def _character(graph: GraphProto, nodes: list[NodeProto], changing: set[str], types: Mapping[str, str]) -> Traits:
    computed = {name for node in nodes if node.op_type not in MOVERS for name in node.output} & changing
    kernels = {weight.name: list(weight.dims) for weight in graph.initializer}
    shapes = [kernels.get(node.input[1], []) for node in nodes if node.op_type in ("Conv", "ConvTranspose")]
    bytes_ = (
        w for w in graph.initializer if w.data_type == w.INT8 and len(w.dims) > 1 and w.data_location != w.EXTERNAL
    )
    return Traits(
        wide_convolution=any(len(shape) > 3 and shape[1] >= _WIDE and min(shape[2:]) > 1 for shape in shapes),
        reduces=any(node.op_type.startswith(("Reduce", "Global")) or "Norm" in node.op_type for node in nodes),
        full_int8=any(to_array(weight).max(initial=0) > 64 for weight in bytes_),
        narrow_types=frozenset({types.get(name, "") for name in computed} & {"float16", "bfloat16"}),
    )


def _derived_constants(nodes: list[NodeProto], changing: set[str], types: Mapping[str, str]) -> set[str]:
    """Floats computed from weights and shapes alone, such as a positional encoding, unless they decide a size."""
    fragile: set[str] = set()
    for node in reversed(nodes):
        leaves_floats = any("float" not in types.get(name, "float") for name in node.output)
        if node.op_type in _SIZING or (
            changing.isdisjoint(node.output)
            and (leaves_floats or node.op_type in _STEPS or not fragile.isdisjoint(node.output))
        ):
            fragile.update(name for name in node.input if name not in changing)
    return {name for node in nodes if node.op_type not in _EXACT for name in node.output} - changing - fragile


class _Rewriter:
    def __init__(
        self, changing: set[str], constants: set[str], types: Mapping[str, str], opset: int, character: Traits
    ) -> None:
        self.changing, self._constants, self._types, self._opset = changing, constants, types, opset
        self.character = character
        self._count = 0

    def rewrite(self, graph: GraphProto) -> None:
        nodes: list[NodeProto] = []
        for node in graph.node:
            for inner in subgraphs(node):
                self.rewrite(inner)
            made = [name for name in node.output if name in self.changing]
            floats_in = [name for name in reads(node) if self._is_float(name)]
            leaves_floats = bool(floats_in) and not all(map(self._is_float, made))
            if made and (leaves_floats or node.op_type in _STEPS or node.domain not in ("", "ai.onnx")):
                self.character.jumps = True
            if floats_in and any(self._types.get(name) in ("int8", "uint8") for name in made):
                self.character.quantised = True
                if self.changing.isdisjoint(floats_in):
                    # It rescales between integers, out of reach. Moving its scales moves what it rounds.
                    for place, name in enumerate(node.input):
                        if self._types.get(name) == "float32":
                            node.input[place] = self._fresh()
                            nodes += self._round(name, node.input[place])
            after = []
            for place, name in enumerate(node.output):
                if self._types.get(name) == "float32" and (name in made or name in self._constants):
                    source = node.output[place] = self._fresh()
                    if node.op_type in _ABSOLUTE:
                        after += self._round(source, source := self._fresh(), _FINE_GAIN, beside_one=True)
                    # 16-bit devices mostly fold constants in float32.
                    after += self._round(source, name, _GAIN if name in made else _FINE_GAIN)
            nodes += [node, *after]
        rewritten = schema.GraphProto(node=nodes)
        graph.ClearField("node")
        graph.node.extend(rewritten.node)

    def _is_float(self, name: str) -> bool:
        return "float" in self._types.get(name, "")

    def _fresh(self) -> str:
        self._count += 1
        return f"normcheck::{self._count}"

    def _round(self, source: str, result: str, gain: str = _GAIN, *, beside_one: bool = False) -> list[NodeProto]:
        clipped, product, rest, rounded, error, scaled = (self._fresh() for _ in range(6))
        clip = schema.NodeProto(op_type="Clip", input=[source], output=[clipped])
        if self._opset >= 11:
            clip.input.extend([_LOW, _HIGH])
        else:
            for name, bound in (("min", -_LARGEST), ("max", _LARGEST)):
                clip.attribute.add(name=name, f=bound, type=schema.AttributeProto.FLOAT)
        safe = self._fresh() if beside_one else clipped
        steps = (
            *([("Add", clipped, _ONE, safe)] if beside_one else []),
            ("Mul", safe, _SPLIT, product),
            ("Sub", product, safe, rest),
            ("Sub", product, rest, rounded),
            ("Sub", safe, rounded, error),
            ("Mul", error, gain, scaled),
            ("Sub", source, scaled, result),
        )
        return [clip, *(schema.NodeProto(op_type=kind, input=[a, b], output=[out]) for kind, a, b, out in steps)]
