"""The layers of a quantised or 16-bit model: which errors each is to blame for, and what excluding it removes.

The two differ for the quantiser between two layers. Its range is that of the first layer's result, so the first is to
blame. But ONNX Runtime's quantiser keeps it as long as either layer is quantised, so both must be excluded.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, NodeProto, version_converter

from normcheck.formats.narrowing import NARROW_TYPES
from normcheck.formats.onnx.blocks import CLAMPS, CONVERSIONS, Block, Blocks, excluded_as
from normcheck.formats.onnx.lowering import lower_integer_operators, narrow
from normcheck.formats.onnx.proto import MOVERS, SHAPE_ONLY, inlined
from normcheck.formats.onnx.rounded_weights import WeightCheck, check_weights, has_quantised_weights
from normcheck.formats.onnx.same_operators import has_same_operators
from normcheck.formats.onnx.wiring import Wiring, tensors_read, with_inner

QUANTISED_OPERATOR = re.compile(r"uantize|^QLinear|Integer|NBits|Bnb4|^QGemm$|^QAttention$|^QEmbed")
# ONNX Runtime's quantiser gives these a quantised result if their input is quantised, and else leaves them alone.
_FOLLOWERS = {*MOVERS, *CLAMPS, "AveragePool", "GatherElements", "MaxPool", "Resize", "TopK"} - {"Concat", "Split"}
# By default it quantises the inputs and the result of these.
_USUAL = {
    "Add", "BatchNormalization", "Concat", "Conv", "ConvTranspose", "CumSum", "Gemm", "GlobalAveragePool",
    "InstanceNormalization", "LayerNormalization", "LeakyRelu", "MatMul", "Mul", "Pad", "Sigmoid", "Softmax", "Split",
    "Where",
}  # fmt: skip
_PRODUCTS = {"Conv": "Conv", "ConvInteger": "Conv", "Gemm": "Gemm", "MatMul": "MatMul", "MatMulInteger": "MatMul"}
_PRODUCTS |= {"ConvTranspose": "ConvTranspose", "MatMulNBits": "MatMul", "MatMulBnb4": "MatMul"}
# A fused attention has three projections and two products. A block with more is not one layer.
_MOST_PRODUCTS = 5
# The first operator set that can cast to each precision.
_FIRST_OPSET = {"f16": 7, "bf16": 13}


class UnmixableError(Exception):
    """The two models share too few tensors for a layer of one to stand in for the other's."""


class Choice(NamedTuple):
    """One mix of the two models: the layers' blocks that are ours, and the blocks whose quantiser is on."""

    blocks: frozenset[str] = frozenset()
    quantisers: frozenset[str] = frozenset()


@dataclass
class RoundedLayer:
    name: str
    operator: str
    # Its own block, and that of its bias if a node of its own adds that.
    blocks: list[str]
    # The blocks for whose quantisers it is to blame.
    quantisers: list[str] = field(default_factory=list)

    @property
    def alone(self) -> Choice:
        return Choice(frozenset(self.blocks), frozenset(self.quantisers))


class RoundedLayers:
    """With `shares_quantisers`, a float node reads a tensor quantised if any other does, as in the QDQ form."""

    def __init__(self, blocks: Blocks, *, shares_quantisers: bool) -> None:
        self.blocks, self.shares_quantisers = blocks, shares_quantisers
        every = blocks.all
        self._quantised = [name for name, block in every.items() if block.quantiser]
        self._forced: set[str] = set()
        self._far_readers: dict[str, list[str]] = {}
        self._readers: dict[str, list[str]] = defaultdict(list)
        for name, block in every.items():
            for source in dict.fromkeys(tap.block for tap in block.ours.taps.values()):
                self._readers[source] += [] if _operators(block) <= SHAPE_ONLY else [name]
        # The blocks that round, or for whose sake a quantiser is there.
        self._rounding = {name for name, block in every.items() if self._rounds_inside(block)}
        self._rounding |= {name for name in every if self._is_enclosed(name) and _operators(every[name]) <= _USUAL}
        # NNCF moves a quantiser up through the nodes that only move values, away from the layers that it is for.
        for name in self._unasked():
            self._far_readers[name] = [one for one in self._behind_movers(name) if _operators(every[one]) <= _USUAL]
            self._rounding.update(self._far_readers[name])
        # A quantiser that those do not explain shows that all operators were quantised, as `get_qdq_config` has it.
        # Those that only move values then ask for a quantised input, though they add no error of their own.
        if self._unasked():
            self._rounding |= set(filter(self._is_enclosed, every))
            moving = (name for name in self._quantised if self._followed(name) in self._quantised)
            self._forced = {name for name in moving if _operators(every[name]) - {*CLAMPS}}
            self._rounding |= self._forced
        for name in self._unasked():
            self._rounding.update(self._reading_quantised(name) or [name] * bool(every[name].ours.nodes))
        # Its names for the nodes of each of those blocks.
        self.names = {name: self._names(block) for name, block in every.items() if name in self._rounding}
        self.checks = {name: _check(every[name]) for name in self.names}
        # These differ from the original's by more than rounding, so they stay as they are in every mix.
        self.changed = [name for name, check in self.checks.items() if not check.is_rounding]
        self.layers = self._layers()

    def admit_changed(self) -> None:
        """Rank the changed blocks too, where the original has a version of them."""
        self.changed = [name for name in self.changed if not self.blocks.all[name].theirs]
        self.layers = self._layers()

    def only(self, choice: Choice) -> Choice:
        """The mix in which nothing else rounds."""
        return Choice(choice.blocks.union(self.changed), choice.quantisers.union(self.changed))

    def excluding(self, names: Collection[str]) -> Choice:
        """The mix that the quantiser would write if it were told to exclude these nodes."""
        kept = frozenset(block for block, own in self.names.items() if not set(own) <= set(names))
        return Choice(kept, frozenset(name for name in self._quantised if not kept.isdisjoint(self.askers(name))))

    def askers(self, block: str) -> list[str]:
        """The blocks that must all be in float for a block's quantiser to go."""
        found = [name for name in (block, *self._reading_quantised(block)) if name in self._rounding]
        found += self._far_readers.get(block, ())
        source = self._followed(block)
        return [*self.askers(source), *found] if source in self._quantised else found

    def feeders(self, layer: RoundedLayer) -> list[RoundedLayer]:
        """The layers whose quantised results a layer with no weights combines. It inherits their outliers."""
        part = self.blocks.all[layer.blocks[0]].ours
        read = set() if has_quantised_weights(part) else {tap.block for tap in part.taps.values()}
        return [other for other in self.layers if other is not layer and not read.isdisjoint(other.quantisers)]

    def hand_over(self, layer: RoundedLayer, feeder: RoundedLayer) -> None:
        """Blame another layer for the quantisers behind this one."""
        place = self.blocks.ours.places.get
        behind = [name for name in layer.quantisers if place(name, -1) >= place(layer.blocks[0], 0)]
        feeder.quantisers += behind
        layer.quantisers = [name for name in layer.quantisers if name not in behind]

    def result_of(self, layer: RoundedLayer) -> str:
        """The block that gives a layer's result. What a Relu then drops is no part of that."""
        return self.clamp_behind(layer.blocks[-1]) or layer.blocks[-1]

    def clamp_behind(self, block: str) -> str | None:
        readers = self._readers[block]
        is_clamp = len(readers) == 1 and _operators(self.blocks.all[readers[0]]) <= {*CLAMPS}
        return readers[0] if is_clamp and self._followed(readers[0]) else None

    def _layers(self) -> list[RoundedLayer]:
        layers: dict[str, RoundedLayer] = {}
        owners: dict[str, RoundedLayer] = {}
        for name, block in self.blocks.all.items():
            sources = [tap.block for tap in block.ours.taps.values()]
            before = owners.get(sources[0]) if len(sources) == 1 else None
            is_bias = _operators(block) == {"Add"} and before and before.operator in _PRODUCTS
            if before and is_bias and before.blocks == sources and len(self._readers[sources[0]]) == 1:
                owners[name] = before
                before.blocks += [name] if name not in self.changed else []
            elif name in self.names and name not in self.changed and name not in self._forced:
                main = _main(block)
                layer = RoundedLayer(self.names[name][0], _PRODUCTS.get(main.op_type, main.op_type), [])
                # A node with several results is several blocks.
                owners[name] = layers.setdefault(layer.name, layer)
                owners[name].blocks.append(name)
            elif (source := self._followed(name)) in owners:
                owners[name] = owners[source]
        for name in self._quantised:
            # What no layer makes is quantised for those that read it.
            for owner in [name] if name in owners else self._served(name):
                if owner in owners and name not in owners[owner].quantisers:
                    owners[owner].quantisers.append(name)
        return list(layers.values())

    def _behind_movers(self, block: str) -> Iterator[str]:
        for reader in self._readers[block]:
            if self._followed(reader) and not self.blocks.all[reader].quantiser:
                yield from (one for one in self._readers[reader] if not self._followed(one))
                yield from self._behind_movers(reader)

    def _served(self, block: str) -> Iterator[str]:
        yield from self._far_readers.get(block, ())
        for reader in self._reading_quantised(block):
            if self._followed(reader):
                yield from self._served(reader)
            elif reader in self._rounding:
                yield reader

    def _followed(self, name: str) -> str | None:
        """The block whose values this one only moves, picks or clamps."""
        part = self.blocks.all[name].ours
        if (name in self._rounding and name not in self._forced) or not _operators(self.blocks.all[name]) <= _FOLLOWERS:
            return None
        return next((part.taps[node.input[0]].block for node in part.nodes if {*node.input[:1]} & {*part.taps}), None)

    def _reading_quantised(self, block: str) -> list[str]:
        every = self.blocks.all
        return [name for name in self._readers[block] if (block, True) in every[name].ours.taps.values()]

    def _unasked(self) -> list[str]:
        return [name for name in self._quantised if not self.askers(name)]

    def _is_enclosed(self, name: str) -> bool:
        """Whether a block computes from quantised floats alone, and its result is quantised."""
        block = self.blocks.all[name]
        part, types = block.ours, self.blocks.ours.types
        if not block.quantiser or _operators(block) <= _FOLLOWERS:
            return False
        floats = (tap for read, tap in part.taps.items() if "float" in types.get(read, "float"))
        return all(tap.is_quantised for tap in floats)

    def _rounds_inside(self, block: Block) -> bool:
        if not _work(block) or _operators(block) <= SHAPE_ONLY:
            return False
        if any(QUANTISED_OPERATOR.search(node.op_type) for node in with_inner(block.ours.nodes)):
            return True
        return has_quantised_weights(block.ours) or (is_narrowed(block) and block.dtype not in NARROW_TYPES)

    def _names(self, block: Block) -> list[str]:
        """The main node, and any other that is quantised. Those that scale an integer kernel's result are not.

        A node with no name goes by its first output in the original.
        """
        if not _main(block).name and block.theirs and block.theirs.nodes:
            live = block.theirs.wiring.live
            made = [node for node in block.theirs.nodes if node.output[0] in live]
            return [next((node for node in made if node.op_type not in _FOLLOWERS), made[-1]).output[0]]
        nodes = with_inner(block.ours.nodes)
        dequantised = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
        others = (
            node
            for node in nodes
            if node.op_type not in CONVERSIONS | _FOLLOWERS
            and (QUANTISED_OPERATOR.search(node.op_type) or not dequantised.isdisjoint(node.input))
        )
        return list(dict.fromkeys(map(excluded_as, (_main(block), *others))))


def layers_between(
    ours: ModelProto, theirs: ModelProto, folder: Path, ends: Mapping[str, str], simulated: str | None = None
) -> RoundedLayers:
    """The layers that we round and they do not. With `simulated`, those are all of theirs, at that precision.

    The external data of both lies in `folder`. `ends` has their names for our inputs and outputs.
    """
    ours, theirs = inlined(ours), inlined(theirs)
    exact = Wiring(_in_opset(theirs, max(_opset(ours), _FIRST_OPSET.get(simulated or "", 0))), folder)
    ours = narrow(exact, simulated) if simulated else ours
    is_qdq = not lower_integer_operators(ours)
    try:
        layers = RoundedLayers(Blocks(Wiring(ours, folder), exact, ends), shares_quantisers=is_qdq)
    except CycleError:
        raise UnmixableError from None
    sizes = [sum(node.op_type in _PRODUCTS for node in _work(layers.blocks.all[name])) for name in layers.names]
    if not sizes or max(sizes) > (_MOST_PRODUCTS if sizes[1:] else 1):
        raise UnmixableError
    return layers


def _opset(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def _in_opset(model: ModelProto, opset: int) -> ModelProto:
    """Quantisers raise the operator set. Most layers mean the same in each, so one that does not convert is kept."""
    if _opset(model) != opset:
        with suppress(RuntimeError, version_converter.ConvertError):
            return version_converter.convert_version(model, opset)
    return model


def is_narrowed(block: Block) -> bool:
    types = block.ours.wiring.types
    names = (name for node in block.ours.nodes for name in (*tensors_read(node), *node.output))
    return any(types.get(name) in NARROW_TYPES for name in names)


def _work(block: Block) -> list[NodeProto]:
    """The nodes that do more than make constants and change types."""
    live = block.ours.wiring.live
    return [node for node in block.ours.nodes if node.op_type not in CONVERSIONS and node.output[0] in live]


def _operators(block: Block) -> set[str]:
    return {node.op_type for node in _work(block)}


def _main(block: Block) -> NodeProto:
    nodes = _work(block) or block.ours.nodes
    ranked = (
        *(node for node in with_inner(nodes) if node.op_type in _PRODUCTS),
        *(node for node in nodes if node.op_type not in _FOLLOWERS | SHAPE_ONLY),
    )
    return next(iter(ranked), nodes[-1])


def _check(block: Block) -> WeightCheck:
    if block.theirs and has_same_operators(block):
        return check_weights(block.ours, block.theirs)
    return WeightCheck(is_rounding=False)
