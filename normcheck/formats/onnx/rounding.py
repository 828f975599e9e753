"""Rewrite a model so that it rounds each float that it computes, by an amount that more inputs choose.

Veltkamp's split, p = x * (2**s + 1) and r = p - (p - x), drops s bits with only Mul and Sub, and leaves small
integers alone. The graph gives x - gain * (x - r): with gain 1 that is r.
"""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import ModelProto
from onnx.inliner import inline_local_functions

from normcheck.formats.onnx.editing import names, reads, subgraphs, to_ir, unpacked, varying
from normcheck.formats.onnx.proto import MOVERS, add_outputs, inferred_types, load, save
from normcheck.signature import Array, Tensors

# The rewritten model takes these three inputs beside its own.
_SPLIT, _GAIN, _FINE_GAIN = "normcheck::split", "normcheck::gain", "normcheck::fine_gain"
# From here on a rounding stands for a 16-bit type, and not for float32's own.
_COARSE_BITS = 10
# The split would overflow on infinities and mask values, so it sees them clipped, and they pass unchanged.
_LARGEST = 1e30
# With fewer input channels, the transforms of a fast convolution cost more than they save.
_WIDE = 8
# Below this many bytes, a second copy of a model costs less than a garbage collection.
_WORTH_COLLECTING = 2**23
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
    """One setting of a rewritten model: each float loses `bits` bits, and the error is multiplied by `gain`."""

    bits: int
    gain: float = 1

    def feed(self, inputs: Tensors) -> Tensors:
        """The inputs that make the rewritten model round in this way.

        The model's own inputs are rounded too, since a sum can magnify that where no tensor lies between.
        """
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
    model, traits = _with_rounding(source, destination, ask_types)
    if source.stat().st_size > _WORTH_COLLECTING:
        gc.collect()  # onnx-ir's nodes refer to each other in circles, and so hold on to a copy of the weights
    save(model, destination)
    return traits


def _with_rounding(
    source: Path, scratch: Path, ask_types: Callable[[list[str]], Mapping[str, str]]
) -> tuple[ModelProto, Traits]:
    proto = load(source)
    versions = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    if min(versions, default=7) < 7:
        raise TooOldError("its operator set is older than 7")
    if proto.functions:
        proto = inline_local_functions(proto)
    types, outputs = inferred_types(proto), [value.name for value in proto.graph.output]
    if unknown := [name for node in proto.graph.node for name in node.output if name and name not in types]:
        add_outputs(proto.graph, set(unknown).difference(outputs))
        save(proto, scratch)
        types |= ask_types(unknown)
        del proto.graph.output[len(outputs) :]
    model = to_ir(proto)
    model.ir_version = max(model.ir_version, 4)
    opset = model.opset_imports.get("ai.onnx") or model.opset_imports.setdefault("", 13)
    rewriter = _Rewriter(model.graph, types, opset)
    rewriter.rewrite(model.graph)
    return unpacked(ir.serde.serialize_model(model)), rewriter.traits


def _traits(graph: ir.Graph, changing: set[str], types: Mapping[str, str]) -> Traits:
    """The traits that show before the rewriting, which finds the rest."""
    nodes = list(graph.all_nodes())
    computed = {name for node in nodes if node.op_type not in MOVERS for name in names(node.outputs)} & changing
    weights = {name: value.const_value for name, value in graph.initializers.items() if value.const_value is not None}
    kernels = (names(node.inputs)[1] for node in nodes if node.op_type in ("Conv", "ConvTranspose"))
    shapes = [weights[name].shape.numpy() for name in kernels if name in weights]
    int8 = (w for w in weights.values() if w.dtype is ir.DataType.INT8 and not isinstance(w, ir.ExternalTensor))
    return Traits(
        wide_convolution=any(len(shape) > 3 and shape[1] >= _WIDE and min(shape[2:]) > 1 for shape in shapes),
        reduces=any(node.op_type.startswith(("Reduce", "Global")) or "Norm" in node.op_type for node in nodes),
        full_int8=any(weight.shape.rank() > 1 and weight.numpy().max(initial=0) > 64 for weight in int8),
        narrow_types=frozenset({types.get(name, "") for name in computed} & {"float16", "bfloat16"}),
    )


def _derived_constants(graph: ir.Graph, changing: set[str], types: Mapping[str, str]) -> set[str]:
    """The floats computed from weights and shapes alone, such as a positional encoding, unless they decide a size."""
    nodes = [node for part in (graph, *graph.subgraphs()) for node in part]
    fragile: set[str] = set()
    for node in reversed(nodes):
        made = names(node.outputs)
        leaves_floats = any("float" not in types.get(name, "float") for name in made)
        if node.op_type in _SIZING or (
            changing.isdisjoint(made) and (leaves_floats or node.op_type in _STEPS or not fragile.isdisjoint(made))
        ):
            fragile.update(names(node.inputs))
    return {name for node in nodes if node.op_type not in _EXACT for name in names(node.outputs)} - changing - fragile


class _Rewriter:
    """Puts a rounding behind each float32 tensor of a graph, and notes the model's traits on the way."""

    def __init__(self, graph: ir.Graph, types: Mapping[str, str], opset: int) -> None:
        self._types, self._opset, self._count = types, opset, 0
        self._changing = varying(graph)
        self._constants = _derived_constants(graph, self._changing, types)
        self.traits = _traits(graph, self._changing, types)
        settings = [ir.val(name, ir.DataType.FLOAT, []) for name in (_SPLIT, _GAIN, _FINE_GAIN)]
        graph.inputs.extend(settings)
        self._split, self._gain, self._fine_gain = settings
        self._low, self._high, self._one = (self._constant(graph, value) for value in (-_LARGEST, _LARGEST, 1))

    def rewrite(self, graph: ir.Graph) -> None:
        for node in list(graph):
            for inner in subgraphs(node):
                self.rewrite(inner)
            made = [name for name in names(node.outputs) if name in self._changing]
            floats_in = [name for name in reads(node) if self._is_float(name)]
            leaves_floats = bool(floats_in) and not all(map(self._is_float, made))
            if made and (leaves_floats or node.op_type in _STEPS or node.domain):
                self.traits.jumps = True
            if floats_in and any(self._types.get(name) in ("int8", "uint8") for name in made):
                self.traits.quantised = True
                if self._changing.isdisjoint(floats_in):
                    self._round_scales(node)
            for value in node.outputs:
                if self._is_float32(value) and (value.name in made or value.name in self._constants):
                    self._round_output(node, value)

    def _round_scales(self, node: ir.Node) -> None:
        """Round the scales of a node that rescales between integers. That moves what it rounds, out of reach inside."""
        for place, value in enumerate(node.inputs):
            if value is not None and self._is_float32(value):
                node.replace_input_with(place, rounded := self._fresh())
                node.prepend(self._rounding(value, rounded, self._gain))

    def _round_output(self, node: ir.Node, value: ir.Value) -> None:
        """Round one output of a node. The rounded tensor takes over its name and its users."""
        # 16-bit devices mostly fold constants in float32.
        gain = self._gain if value.name in self._changing else self._fine_gain
        rounded = ir.Value(name=value.name, type=value.type, shape=value.shape)
        value.replace_all_uses_with(rounded, replace_graph_outputs=True)
        value.name, value.type, value.shape = self._fresh().name, None, None
        steps = []
        if node.op_type in _ABSOLUTE:
            steps = self._rounding(value, value := self._fresh(), self._fine_gain, beside_one=True)
        node.append(steps + self._rounding(value, rounded, gain))

    def _rounding(self, x: ir.Value, result: ir.Value, gain: ir.Value, *, beside_one: bool = False) -> list[ir.Node]:
        """The nodes that round `x` into `result`. With `beside_one`, the error is that of rounding `x` + 1."""
        nodes = []

        def step(operator: str, *inputs: ir.Value, **attributes: float) -> ir.Value:
            nodes.append(ir.node(operator, inputs, attributes, outputs=[self._fresh()], name=""))
            return nodes[-1].outputs[0]

        old = self._opset < 11
        safe = step("Clip", x, min=-_LARGEST, max=_LARGEST) if old else step("Clip", x, self._low, self._high)
        if beside_one:
            safe = step("Add", safe, self._one)
        product = step("Mul", safe, self._split)
        error = step("Sub", safe, step("Sub", product, step("Sub", product, safe)))
        nodes.append(ir.node("Sub", [x, step("Mul", error, gain)], outputs=[result], name=""))
        return nodes

    def _constant(self, graph: ir.Graph, number: float) -> ir.Value:
        value = self._fresh()
        value.const_value = ir.tensor(np.array(number, np.float32))
        graph.register_initializer(value)
        return value

    def _fresh(self) -> ir.Value:
        self._count += 1
        return ir.Value(name=f"normcheck::{self._count}")

    def _is_float(self, name: str) -> bool:
        return "float" in self._types.get(name, "")

    def _is_float32(self, value: ir.Value) -> bool:
        return self._types.get(value.name or "") == "float32"
