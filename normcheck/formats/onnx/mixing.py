"""Models in which some layers are a quantised or 16-bit model's, and the others its float original's."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from normcheck.formats.onnx.blocks import Block, Part, Tap
from normcheck.formats.onnx.proto import graphs_in, save
from normcheck.formats.onnx.rounded_layers import Choice, RoundedLayer, RoundedLayers, is_narrowed
from normcheck.formats.onnx.wiring import Wiring
from normcheck.signature import Array, Tensors

_SWITCHES, _GAUGES = "normcheck::switches", "normcheck::gauges"
_FLOATS = {"float32": TensorProto.FLOAT, "float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}
_LARGEST_PROTOBUF = 2**31 - 2**27
_LARGEST_F16 = 65504


class Reading(NamedTuple):
    """What a layer does alone to its own result."""

    # The sums of the squares of the exact result and of the error.
    signal: float
    noise: float
    # The largest share of any of its tensors' values that lie outside their range.
    clipped: float


class _Value(NamedTuple):
    name: str
    dtype: str | None


def write_mix(layers: RoundedLayers, choice: Choice, path: Path) -> None:
    """Write one mix as a plain model with our signature. Not every runtime reads external data, so it has none."""
    writer = _Writer(layers, holds=False)
    for name in layers.blocks.all:
        writer.add(name, choice)
    writer.save(path, writer.outputs(), with_data=True)


def write_switched(layers: RoundedLayers, path: Path, inner: Sequence[str]) -> Callable[[Choice], Tensors]:
    """Write a model that is any mix, so that it is loaded once. The result gives the input that chooses one.

    The results of the `inner` blocks are among its outputs.
    """
    writer = _Writer(layers)
    for name in layers.blocks.all:
        writer.add_switched(name)
    switches = writer.switches
    writer.save(
        path, writer.outputs(inner), [helper.make_tensor_value_info(_SWITCHES, TensorProto.BOOL, [len(switches)])]
    )
    return lambda choice: {_SWITCHES: np.array([name in choice[kind] for kind, name in switches], bool)}


def write_gauged(layers: RoundedLayers, path: Path) -> tuple[str, Callable[[Array], list[Reading]]]:
    """Write the mix in which nothing rounds, with each layer's rounded version beside it.

    This gives its one output's name, and what turns that into a reading for each layer.
    """
    writer = _Writer(layers)
    gauges: dict[str, list[str]] = {}
    for name in layers.blocks.all:
        writer.add(name, layers.only(Choice()))
    for layer in layers.layers:
        gauges[layer.name] = writer.gauges(layer)
    writer.nodes.append(helper.make_node("Concat", [x for own in gauges.values() for x in own], [_GAUGES], axis=0))
    writer.save(path, [helper.make_empty_tensor_value_info(_GAUGES)])

    def read(values: Array) -> list[Reading]:
        parts = np.split(values, np.cumsum([len(own) for own in gauges.values()])[:-1])
        return [Reading(float(own[0]), float(own[1]), float(max(own[2:], default=0))) for own in parts]

    return _GAUGES, read


class _Writer:
    """Copies blocks into one graph, under fresh names. With `holds`, every runtime stores an f16 tensor as one."""

    def __init__(self, layers: RoundedLayers, *, holds: bool = True) -> None:
        self._layers, self._blocks, self._holds = layers, layers.blocks.all, holds
        self.nodes: list[NodeProto] = []
        # For each, the field of a `Choice` that holds it, and its block.
        self.switches: list[tuple[int, str]] = []
        self._weights: dict[str, tuple[Wiring, TensorProto]] = {}
        self._values: dict[Tap, _Value] = {}
        self._count = 0

    def add(self, name: str, choice: Choice) -> None:
        block, layers = self._blocks[name], self._layers
        part = block.ours if name in choice.blocks else block.theirs or block.ours
        result = self._copy(part if name in layers.names else block.in_float, self.nodes, choice)
        self._values[Tap(name)] = self._values[Tap(name, is_quantised=True)] = result
        if block.quantiser and name in choice.quantisers:
            self._values[Tap(name, is_quantised=True)] = self._copy(block.quantiser, self.nodes)

    def add_switched(self, name: str) -> None:
        block = self._blocks[name]
        if name in self._layers.names and block.theirs:
            result = self._either((0, name), block.ours, block.theirs, block.dtype)
        else:
            result = self._copy(block.in_float, self.nodes)
        self._values[Tap(name)] = self._values[Tap(name, is_quantised=True)] = result
        if block.quantiser:
            unquantised = Part(block.ours.wiring, [], name, {name: Tap(name)})
            self._values[Tap(name, is_quantised=True)] = self._either(
                (1, name), block.quantiser, unquantised, block.dtype
            )

    def _either(self, switch: tuple[int, str], on: Part, off: Part, dtype: str | None) -> _Value:
        condition = self._node("Gather", [_SWITCHES, self._constant(np.array(len(self.switches)))])
        self.switches.append(switch)
        branches = {}
        for key, part in (("then_branch", on), ("else_branch", off)):
            nodes: list[NodeProto] = []
            result = self._as(self._copy(part, nodes), dtype, nodes)
            result = result if nodes else self._node("Identity", [result], nodes)
            branches[key] = helper.make_graph(nodes, key, [], [helper.make_empty_tensor_value_info(result)])
        return _Value(self._node("If", [condition], None, **branches), dtype)

    def gauges(self, layer: RoundedLayer) -> list[str]:
        """Run a layer alone beside the blocks that were added, and give the tensors of its `Reading`."""
        exact, last = self._values, self._layers.result_of(layer)
        self._values = dict(exact)
        alone = self._layers.only(layer.alone)
        for name, block in self._blocks.items():
            if name in (*layer.blocks, last):
                self.add(name, alone)
            elif block.quantiser and name in layer.quantisers:
                self._values[Tap(name, is_quantised=True)] = self._copy(block.quantiser, self.nodes)
            if name == last:
                break
        rounded, self._values = self._values, exact
        got, right = (self._wide(values[Tap(last, is_quantised=True)]) for values in (rounded, exact))
        sums = [self._node("ReduceSumSquare", [one]) for one in (right, self._node("Sub", [got, right]))]
        flat = self._constant(np.array([1]))
        return [self._node("Reshape", [one, flat]) for one in (*sums, *self._shares_clipped(layer))]

    def _shares_clipped(self, layer: RoundedLayer) -> Iterator[str]:
        ranges = {name: _range(self._blocks[name]) for name in layer.quantisers}
        for name in (name for name in layer.blocks if is_narrowed(self._blocks[name])):
            is_f16 = "bfloat16" not in self._blocks[name].ours.wiring.types.values()
            ranges[name] = (-_LARGEST_F16, _LARGEST_F16) if is_f16 else None
        for name, bounds in ranges.items():
            if bounds and self._blocks[name].dtype in (None, *_FLOATS):
                value = self._wide(self._values[Tap(self._layers.clamp_behind(name) or name)])
                low, high = (self._constant(np.array(bound, np.float64)) for bound in bounds)
                outside = self._node("Or", [self._node("Less", [value, low]), self._node("Greater", [value, high])])
                yield self._node("ReduceMean", [self._node("Cast", [outside], to=TensorProto.DOUBLE)])

    def _wide(self, value: _Value) -> str:
        """In float64, since the square of a mask's value is beyond float32."""
        return self._node("Cast", [self._as(value, "float32", self.nodes)], to=TensorProto.DOUBLE)

    def outputs(self, inner: Sequence[str] = ()) -> list[ValueInfoProto]:
        ours = self._layers.blocks.ours
        for name in (name for name in ours.outputs if name not in ours.inputs):
            value = self._as(self._values[self._layers.blocks.taps[name]], ours.types.get(name), self.nodes)
            self.nodes.append(helper.make_node("Identity", [value], [name]))
        for name in inner:
            self.nodes.append(helper.make_node("Identity", [self._values[Tap(name, is_quantised=True)].name], [name]))
        return [*ours.model.graph.output, *map(helper.make_empty_tensor_value_info, inner)]

    def save(
        self,
        path: Path,
        outputs: Sequence[ValueInfoProto],
        more_inputs: Sequence[ValueInfoProto] = (),
        *,
        with_data: bool = False,
    ) -> None:
        ours, theirs = self._layers.blocks.ours, self._layers.blocks.theirs
        inputs = [value for value in ours.model.graph.input if value.name in ours.inputs]
        versions = {entry.domain: entry for one in (theirs, ours) for entry in one.model.opset_import}
        model = ModelProto(
            ir_version=max(ours.model.ir_version, theirs.model.ir_version, 4),
            producer_name="normcheck",
            opset_import=versions.values(),
            graph=helper.make_graph(self.nodes, "mix", [*inputs, *more_inputs], outputs),
        )
        sizes = (
            math.prod(weight.dims) * helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize
            for _, weight in self._weights.values()
        )
        with_data = with_data and sum(sizes) < _LARGEST_PROTOBUF
        for name, (wiring, weight) in self._weights.items():
            copy = model.graph.initializer.add()
            copy.CopyFrom(wiring.with_data(weight) if with_data else weight)
            copy.name = name
        save(model, path)

    def _copy(self, part: Part, nodes: list[NodeProto], choice: Choice | None = None) -> _Value:
        """Add one version of a block to `nodes`, and give its result."""
        wiring, names = part.wiring, {name: name for name in part.wiring.inputs}
        for name, tap in part.taps.items():
            # In the QOperator form, a float node reads what another float node made, whoever else quantises it.
            is_float = wiring is self._layers.blocks.theirs and not self._layers.shares_quantisers
            tap = Tap(tap.block) if is_float and choice and tap.block not in choice.blocks else tap
            names[name] = self._as(self._values[tap], wiring.types.get(name), nodes)
        prefix = self._fresh()

        def renamed(name: str) -> str:
            if name in wiring.weights:
                own = f"{'rounded' if wiring is self._layers.blocks.ours else 'float'}::{name}"
                self._weights[own] = wiring, wiring.weights[name]
                return own
            return names.get(name) or (name and f"{prefix}/{name}")

        for node in part.nodes:
            nodes.append(copy := NodeProto())
            copy.CopyFrom(node)
            _rename(copy, renamed, prefix)
        return _Value(renamed(part.output), wiring.types.get(part.output))

    def _as(self, value: _Value, dtype: str | None, nodes: list[NodeProto]) -> str:
        if value.dtype == dtype or value.dtype not in _FLOATS or dtype not in _FLOATS:
            return value.name
        # On the CPU, ONNX Runtime computes f16 in f32, and drops a cast that lies next to such a node.
        name = self._node("Identity", [value.name], nodes) if self._holds and value.dtype == "float16" else value.name
        name = self._node("Cast", [name], nodes, to=_FLOATS[dtype])
        return self._node("Identity", [name], nodes) if self._holds and dtype == "float16" else name

    def _node(
        self, operator: str, inputs: list[str], nodes: list[NodeProto] | None = None, **attributes: object
    ) -> str:
        name = self._fresh()
        node = helper.make_node(operator, inputs, [name], name)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        (self.nodes if nodes is None else nodes).append(node)
        return name

    def _constant(self, value: Array) -> str:
        name = self._fresh()
        self._weights[name] = self._layers.blocks.ours, numpy_helper.from_array(value)
        return name

    def _fresh(self) -> str:
        self._count += 1
        return f"normcheck::{self._count}"


def _rename(node: NodeProto, renamed: Callable[[str], str], prefix: str) -> None:
    graphs: list[GraphProto] = list(graphs_in([node]))
    for one in (node, *(inner for graph in graphs for inner in graph.node)):
        one.name = f"{prefix}/{one.name or one.output[0]}"
        one.input[:], one.output[:] = list(map(renamed, one.input)), list(map(renamed, one.output))
    for graph in graphs:
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = renamed(value.name)
        for weight in graph.initializer:
            weight.name = renamed(weight.name)


def input_ranges(layers: RoundedLayers) -> dict[str, tuple[float, float]]:
    """The values that each quantised input was calibrated for."""
    blocks = {name: layers.blocks.all.get(name) for name in layers.blocks.ours.inputs}
    return {name: bounds for name, block in blocks.items() if block and block.quantiser and (bounds := _range(block))}


def _range(block: Block) -> tuple[float, float] | None:
    """The values that a block's quantiser holds to within half a step, if it has one scale and makes integers."""
    assert block.quantiser
    wiring = block.quantiser.wiring
    node = next(node for node in reversed(block.quantiser.nodes) if node.op_type == "QuantizeLinear")
    scale = wiring.constant(node.input[1])
    zero = wiring.constant(node.input[2]) if any(node.input[2:]) else np.zeros((), np.uint8)
    if scale is None or zero is None or scale.size != 1 or zero.dtype.kind not in "iu":
        return None
    limits = np.iinfo(zero.dtype)
    return (limits.min - zero.item() - 0.5) * scale.item(), (limits.max - zero.item() + 0.5) * scale.item()
