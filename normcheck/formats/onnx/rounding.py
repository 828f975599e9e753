"""Rewrite a model so that it computes in float32, and makes the errors that a correct device may make.

More inputs choose the errors' pattern and size: see `simulation.py`.

At f32, three things count as more than one rounding, and only at their own nodes:
- A sum of K terms as sqrt(1 + K/2048), and a reduction as sqrt(1 + K/8), at most 50. A Fourier transform as 50.
- Erf, Sigmoid and the like get an absolute error.
- A convolution that suits Winograd's algorithm as the device's `winograd`: 512 on MNN and 16 on OpenCV's CPU, as
  measured, and a guess of 64 on CUDA, TensorRT and OpenVINO's GPU.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import ModelProto
from onnx.inliner import inline_local_functions

from normcheck.formats.narrowing import NARROW_TYPES
from normcheck.formats.onnx.editing import names, reads, subgraphs, to_ir, unpacked, varying
from normcheck.formats.onnx.error_nodes import Errors
from normcheck.formats.onnx.proto import MOVERS, SHAPE_ONLY, add_outputs, inferred_types, save
from normcheck.formats.onnx.simulation import Simulation, Upstream
from normcheck.formats.onnx.widening import widen
from normcheck.schema.targets import coarsest

# With fewer input channels, the transforms of Winograd's algorithm cost more than they save.
_WIDE = 8
# Integer kernels round their multipliers and biases, so what a quantiser gets may be off by this many 16-bit roundings.
_BEFORE_QUANTISER, _QUANTISER_ROUNDINGS = "tf32", 8
# With an `accuracy_level`, MatMulNBits may hold its input in 16 bits, or in blocks of 8-bit integers.
_BLOCK_ROUNDINGS = 64
# Steps by the specification, although they stay among floats. Every other step leaves them, which shows in the types.
_STEPS = {"Ceil", "Floor", "GridSample", "Hardmax", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"}
# Their kernels are accurate next to 1, not next to their result, which near zero is far smaller.
_ABSOLUTE = {"Celu", "Elu", "Erf", "Gelu", "Mish", "Selu", "Sigmoid", "Softplus"}
# ONNX does not say what these give for a NaN among their candidates.
_PICKERS = {"ArgMax", "ArgMin", "GlobalMaxPool", "MaxPool", "MaxRoiPool", "ReduceMax", "ReduceMin", "TopK"}
# These give values that they were given, so they round nothing.
_COPIES = {
    *MOVERS, *_PICKERS, "Abs", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "GatherElements", "GatherND",
    "If", "Max", "Min", "Neg", "Pad", "Relu", "SpaceToDepth", "Tile", "Trilu", "Where",
}  # fmt: skip
# Every runtime gets the same float32 value from these, given the same input.
_EXACT = {"Cast", "CastLike", "DequantizeLinear"}
# Their float parameters decide a shape, from this input on.
_SIZING = {"Range": 0, "Resize": 1, "Upsample": 1}


class TooOldError(Exception):
    """The model's operators do not broadcast as the rounding needs."""


def write_rounded(
    proto: ModelProto, simulation: Simulation, destination: Path, ask_types: Callable[[list[str]], Mapping[str, str]]
) -> dict[str, Upstream]:
    """Write the model with its roundings, and say what they do upstream of each output. `proto` is used up.

    The model's external data must lie beside `destination`. ONNX cannot infer types past an operator that it does not
    know, but a runtime can. `ask_types` gets the names of those tensors, at a time when `destination` holds the model
    with them among its outputs.
    """
    versions = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    if min(versions, default=7) < 7:
        raise TooOldError("its operator set is older than 7")
    if proto.functions:
        proto = inline_local_functions(proto)
    types, outputs = inferred_types(proto), [value.name for value in proto.graph.output]
    if unknown := [name for node in proto.graph.node for name in node.output if name and name not in types]:
        add_outputs(proto.graph, set(unknown).difference(outputs))
        save(proto, destination)
        types |= ask_types(unknown)
        del proto.graph.output[len(outputs) :]
    model = to_ir(proto)
    model.ir_version = max(model.ir_version, 4)
    opset = model.opset_imports.get("ai.onnx") or model.opset_imports.setdefault("", 13)
    rewriter = _Rewriter(model.graph, types, opset, simulation, destination.parent)
    rewriter.rewrite(model.graph)
    # Outputs stay float32, so that a floor can be finer than their type's steps.
    for value in model.graph.outputs:
        if value.producer() and types.get(value.name or "") in NARROW_TYPES:
            value.dtype = ir.DataType.FLOAT
    widen(model.graph)
    save(unpacked(ir.serde.serialize_model(model)), destination)
    return {name: rewriter.upstream.get(name, Upstream()) for name in outputs}


def _fragile(graph: ir.Graph, changing: set[str], types: Mapping[str, str]) -> set[str]:
    """The floats that decide a size, or a constant that is no float. They must stay exact."""
    fragile: set[str] = set()
    for node in reversed([node for part in (graph, *graph.subgraphs()) for node in part]):
        made = names(node.outputs)
        leaves_floats = any("float" not in types.get(name, "float") for name in made) or node.op_type in _STEPS
        if node.op_type in _SIZING:
            fragile.update(names(node.inputs[_SIZING[node.op_type] :]))
        elif node.op_type not in SHAPE_ONLY and changing.isdisjoint(made) and (leaves_floats or fragile & set(made)):
            fragile.update(names(node.inputs))
    return fragile


class _Rewriter:
    """Puts an error behind each float that a graph takes or computes, and follows what lies upstream of each."""

    def __init__(
        self, graph: ir.Graph, types: Mapping[str, str], opset: int, simulation: Simulation, folder: Path
    ) -> None:
        self._types, self._simulation, self._folder = types, simulation, folder
        self._changing = varying(graph)
        self._fragile = _fragile(graph, self._changing, types)
        self._inputs = [value for value in graph.inputs if not value.is_initializer()]
        self._errors = Errors(graph, opset)
        self.upstream: dict[str, Upstream] = {}

    def rewrite(self, graph: ir.Graph) -> None:
        nodes, weights = list(graph), [value for value in graph.initializers.values() if value.name in self._types]
        sources = [(value, self._simulation.weights) for value in weights if self._simulation.weights != "f32"]
        # Inputs too, since a sum can magnify their error where no tensor lies between.
        sources += [(value, self._simulation.tensors) for value in self._inputs if value.graph is graph]
        sources = [(value, precision) for value, precision in sources if self._may_round(value) == "float32"]
        self.upstream |= {str(value.name): Upstream(precision) for value, precision in sources}
        self.upstream |= {str(value.name): Upstream(full_int8=True) for value in weights if self._is_full_int8(value)}
        for node in nodes:
            self._rewrite_node(node)
        # Last, since the nodes read the length of their sums from their weights.
        for value, precision in sources:
            users = [use for use in value.uses() if use.node.op_type not in SHAPE_ONLY]
            rounded = self._errors.rounded(value, precision)
            for user, place in users:
                user.replace_input_with(place, rounded)
            graph.insert_before(graph[0], self._errors.take()) if len(graph) else self._errors.take()

    def _rewrite_node(self, node: ir.Node) -> None:
        read, made = reads(node), names(node.outputs)
        for inner in subgraphs(node):
            # A loop's body takes what the loop was given.
            self.upstream |= dict.fromkeys(names(inner.inputs), Upstream.joined(map(self.upstream.get, read)))
            self.rewrite(inner)
        if node.op_type in SHAPE_ONLY:
            return
        results = [name for inner in subgraphs(node) for name in names(inner.outputs)]
        parts = [*map(self.upstream.get, (*read, *results)), self._steps(node, read, made)]
        if node.op_type == "Constant" and (held := node.attributes.get("value")) is not None:
            parts.append(Upstream(full_int8=self._uses_eight_bits(held.as_tensor())))
        rounded = [self._round_folded_weight(node), *(self._round_output(node, value) for value in node.outputs)]
        joined = Upstream.joined([*parts, *map(Upstream, filter(None, rounded))])
        source = parts[0] if node.op_type in MOVERS | {"MaxPool"} else parts[-1]
        self.upstream |= dict.fromkeys(made, replace(joined, counts_steps=bool(source and source.counts_steps)))

    def _steps(self, node: ir.Node, read: list[str], made: list[str]) -> Upstream:
        """Whether a node can turn a tiny change into a large one. A quantiser's input gets its own error here."""
        floats = [name for name in read if self._is_float(name)]
        if self._changing.isdisjoint(made):
            return Upstream()
        jumps = bool(floats and not all(map(self._is_float, made))) or node.op_type in _STEPS or bool(node.domain)
        small_integers = any(self._types.get(name, "").endswith(("int4", "int8", "int16")) for name in made)
        quantised = bool(floats) and small_integers and node.op_type not in _EXACT
        # An operator from integers to integers rounds out of reach inside, so its scales get the error.
        inexact = [name for name in floats if name in self._changing] or floats
        picks = node.op_type in _PICKERS and self._types.get(read[0]) in ("float32", *NARROW_TYPES)
        for place, value in enumerate(node.inputs):
            if value is not None and quantised and value.name in inexact:
                node.replace_input_with(place, self._errors.rounded(value, _BEFORE_QUANTISER, _QUANTISER_ROUNDINGS))
            elif value is not None and picks and place == 0:
                node.replace_input_with(place, self._errors.without_nan(value))
        if narrows := node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level", 0) > 1:
            assert node.inputs[0]
            node.replace_input_with(0, self._errors.rounded(node.inputs[0], _BEFORE_QUANTISER, _BLOCK_ROUNDINGS))
        node.prepend(self._errors.take())
        return Upstream(
            _BEFORE_QUANTISER if quantised or narrows else "f32", jumps, quantised, picks=picks, counts_steps=quantised
        )

    def _round_folded_weight(self, node: ir.Node) -> str | None:
        """Round a 16-bit weight once more, where a runtime may fold the scaling that follows into it."""
        weight = node.inputs[1] if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") else None
        if weight is None or weight.name in self._changing or (dtype := self._may_round(weight)) not in NARROW_TYPES:
            return None
        scalings = (
            user for user in node.outputs[0].consumers() if user.op_type in ("BatchNormalization", "Div", "Mul")
        )
        if not any(len(self._changing.intersection(names(user.inputs))) == 1 for user in scalings):
            return None
        node.replace_input_with(1, self._errors.rounded_anew(weight, NARROW_TYPES[dtype]))
        node.prepend(self._errors.take())
        return NARROW_TYPES[dtype]

    def _round_output(self, node: ir.Node, value: ir.Value) -> str | None:
        """Round one output of a node, if a device may, and give the precision. The result takes over name and users."""
        dtype, changing, simulation = self._may_round(value), value.name in self._changing, self._simulation
        if node.op_type == "Constant":
            precision = simulation.weights if dtype == "float32" and simulation.weights != "f32" else None
        elif dtype in NARROW_TYPES:
            precision = coarsest(NARROW_TYPES[dtype], simulation.tensors)
        else:
            # Runtimes fold constants in float32, and then hold the result as a weight.
            precision = simulation.tensors if changing else simulation.weights
        copies = node.op_type in _COPIES - {"Constant"} or (node.op_type in _EXACT and precision == "f32")
        if not dtype or not precision or copies:
            return None
        users, errors = value.uses(), self._errors
        sums = changing and (precision == "f32" or simulation.narrow_sums)
        factor = errors.accumulation(node, value, precision) if sums else None
        if precision == "f32" and simulation.winograd and _suits_winograd(node):
            factor = simulation.winograd
        rounded = errors.rounded(errors.offset(value) if node.op_type in _ABSOLUTE else value, precision, factor)
        for user, place in users:
            user.replace_input_with(place, rounded)
        if node.graph is not None and value.is_graph_output():
            node.graph.outputs[:] = [rounded if one is value else one for one in node.graph.outputs]
        rounded.name, rounded.type, rounded.shape = value.name, value.type, value.shape
        value.name, value.type, value.shape = errors.fresh_name(), None, None
        node.append(errors.take())
        return precision

    def _may_round(self, value: ir.Value) -> str | None:
        """The type of a float that may be rounded."""
        dtype = self._types.get(value.name or "")
        return dtype if dtype in ("float32", *NARROW_TYPES) and value.name not in self._fragile else None

    def _is_float(self, name: str) -> bool:
        return "float" in self._types.get(name, "")

    def _is_full_int8(self, value: ir.Value) -> bool:
        return value.const_value is not None and self._uses_eight_bits(value.const_value)

    def _uses_eight_bits(self, weight: ir.TensorProtocol) -> bool:
        if weight.dtype is not ir.DataType.INT8 or len(weight.shape) < 2 or not weight.size:
            return False
        if isinstance(weight, ir.ExternalTensor):  # onnx-ir refuses a file that has a second hard link
            return (
                int(np.fromfile(self._folder / weight.location, np.int8, weight.size, offset=weight.offset or 0).max())
                > 64
            )
        return int(weight.numpy().max()) > 64


def _suits_winograd(node: ir.Node) -> bool:
    """Whether it is a dense convolution of pictures, with a small kernel, no stride and enough channels."""
    weight = node.inputs[1] if node.op_type == "Conv" else None
    if weight is None or any(
        size != 1 for key in ("strides", "dilations") for size in node.attributes.get_ints(key, ())
    ):
        return False
    if (held := ir.convenience.get_const_tensor(weight)) is None:
        return max(node.attributes.get_ints("kernel_shape", [3])) > 1
    shape = held.shape.numpy()
    return len(shape) > 3 and shape[1] >= _WIDE and max(shape[2:]) > 1
