"""A quantised or 16-bit ONNX model beside its float original, both cut at the tensors that they share.

Quantisers and converters keep the names of tensors, give or take a suffix. A block is what makes one shared tensor
from others: in our model perhaps an integer kernel with its scaling, in theirs a convolution with its batch norm. So
either version can stand in for the other, whatever was folded or fused.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import NamedTuple

from onnx import NodeProto, helper

from normcheck.formats.narrowing import NARROW_TYPES
from normcheck.formats.onnx.proto import MOVERS
from normcheck.formats.onnx.wiring import Wiring, tensors_read

QUANTISER_PAIR = ("QuantizeLinear", "DequantizeLinear")
# These change only how values are held.
CONVERSIONS = {*QUANTISER_PAIR, "Cast", "DynamicQuantizeLinear", "Identity"}
# A quantiser whose range suits them takes the place of these.
CLAMPS = ("Clip", "Relu")
_TENSOR_SUFFIX = re.compile(r"(_?quantized::\w+|_QuantizeLinear_Input)$")
_NODE_SUFFIX = re.compile(r"(_quant|(_matmul)?_Q[248]|_Bnb4)$")


class Tap(NamedTuple):
    """A block's result as another block reads it."""

    block: str
    # Whether it is read behind that block's quantiser.
    is_quantised: bool = False


@dataclass(frozen=True)
class Part:
    """One model's version of a block. A block that is an input of the model has no nodes."""

    wiring: Wiring
    nodes: list[NodeProto]
    output: str
    taps: dict[str, Tap]


@dataclass(frozen=True)
class Block:
    ours: Part
    # None where the original has no such tensor, or makes it from one that we lack.
    theirs: Part | None
    # The QuantizeLinear and DequantizeLinear behind the result, with the nodes that make their constants.
    quantiser: Part | None

    @property
    def dtype(self) -> str | None:
        """The type in which its result goes to other blocks."""
        part = self.theirs or self.ours
        return part.wiring.types.get(part.output)

    @property
    def has_folded_clamp(self) -> bool:
        """Whether their version ends with a Relu or a Clip, which ours leaves to its quantiser."""
        ours, theirs = (part and part.nodes and part.nodes[-1].op_type in CLAMPS for part in (self.ours, self.theirs))
        return bool(self.quantiser and theirs and not ours)

    @property
    def in_float(self) -> Part:
        """The version to run of a block that rounds nothing, whether or not its quantiser is on."""
        return self.theirs if self.theirs and self.has_folded_clamp else self.ours


def excluded_as(node: NodeProto) -> str:
    """The name that a node had when the quantiser saw it. One with no name goes by its first output."""
    return _NODE_SUFFIX.sub("", node.name) or _TENSOR_SUFFIX.sub("", node.output[0])


class Blocks:
    """All blocks, by the name of our tensor, in an order in which they can run.

    `ends` has their name for each of our inputs and outputs that is the same tensor in both models.
    """

    def __init__(self, ours: Wiring, theirs: Wiring, ends: Mapping[str, str]) -> None:
        self.ours, self.theirs, self._ends = ours, theirs, ends
        self._their_nodes = {node.name: node for node in theirs.nodes if node.name}
        self._our_names = {_TENSOR_SUFFIX.sub("", name) for name in ours.live}
        self.taps: dict[str, Tap] = {}
        self._quantisers: dict[str, Part] = {}
        # Our block for each of their tensors that has one.
        self._shared: dict[str, str] = {}
        for name in (*ours.inputs, *(name for node in ours.nodes for name in node.output if name in ours.live)):
            if name not in self.taps:
                self._share(name)
        self.taps |= {name: Tap(name) for name in ours.outputs if name not in self.taps}
        counterparts = {block: name for name, block in self._shared.items()}
        found: dict[str, Block] = {}
        needs: dict[str, set[str]] = {}
        waiting = [self.taps[name].block for name in ours.outputs]
        while waiting:
            if (name := waiting.pop()) not in found:
                found[name] = block = self._block(name, counterparts.get(name))
                parts = filter(None, (block.ours, block.theirs))
                needs[name] = {tap.block for part in parts for tap in part.taps.values()}
                waiting += needs[name]
        in_file_order = sorted(needs, key=lambda name: ours.places.get(name, -1))
        order = TopologicalSorter({name: sorted(needs[name]) for name in in_file_order}).static_order()
        self.all = {name: found[name] for name in order}

    def _share(self, name: str) -> None:
        """Make one of our tensors the end of a block, if they have it too."""
        ours, theirs = self.ours, self.theirs
        pairs = list(self._pairs_behind(name))
        copies = [node.output[0] for pair in pairs for node in pair]
        other = self._counterpart(name, copies)
        dtypes = ours.types.get(name), theirs.types.get(other or "")
        is_alike = None in dtypes or dtypes[0] == dtypes[1]
        if other is None or other in self._shared or not (is_alike or {*dtypes} <= {"float32", *NARROW_TYPES}):
            if name in ours.inputs:
                self.taps[name] = Tap(name)
            return
        self._shared[other], self.taps[name] = name, Tap(name)
        if pairs and is_alike:
            result = pairs[0][1].output[0]
            self._quantisers[name] = Part(ours, ours.behind(result, {name}), result, {name: Tap(name)})
            self.taps |= {back.output[0]: Tap(name, is_quantised=True) for _, back in pairs}

    def _pairs_behind(self, name: str) -> Iterator[tuple[NodeProto, NodeProto]]:
        """The first quantiser of a tensor, and its copies: each reader may have one of its own."""
        ours, first = self.ours, None
        for there in ours.readers[name]:
            if there.op_type == "QuantizeLinear" and ours.live.isdisjoint(there.input[1:]):
                for back in (one for one in ours.readers[there.output[0]] if one.op_type == "DequantizeLinear"):
                    first = first or (self._grid(there), self._grid(back))
                    if first == (self._grid(there), self._grid(back)):
                        yield there, back

    def _grid(self, node: NodeProto) -> list[object]:
        """A quantiser's scale and zero point, as something that compares."""
        values = ((name, self.ours.constant(name)) for name in node.input[1:])
        return [name if value is None else (value.dtype, value.tobytes()) for name, value in values]

    def _counterpart(self, name: str, copies: list[str]) -> str | None:
        """Their tensor for one of ours, which has these copies behind its quantiser."""
        theirs, names = self.theirs, [name, *copies]
        if end := next((self._ends[one] for one in names if one in self._ends), None):
            return end
        plain = {_TENSOR_SUFFIX.sub("", one) for one in names}
        known = [one for one in plain if one in theirs.live and one in theirs.places]
        found = max(known, key=theirs.places.__getitem__, default=None)
        folded: tuple[str, ...] = CLAMPS if copies else ()
        node = self.ours.maker(name)
        twin = self._their_nodes.get(excluded_as(node)) if node else None
        if not found and node and twin and twin.op_type == node.op_type and node.output[0] == name:
            found = twin.output[0] if twin.output[0] not in self._our_names else None
            folded = (*folded, "BatchNormalization")
        while found and len(readers := theirs.readers[found]) == 1 and readers[0].op_type in folded:
            if readers[0].output[0] in self._our_names or self._runs(readers[0].op_type, names):
                break
            found = readers[0].output[0]
        return found if found not in self._ends.values() else None

    def _runs(self, operator: str, names: list[str]) -> bool:
        return any(node.op_type == operator for name in names for node in self.ours.readers[name])

    def _block(self, name: str, counterpart: str | None) -> Block:
        nodes = self._without_repeated_quantisers(self.ours.behind(name, self.taps))
        taps = {read: self.taps[read] for node in nodes for read in tensors_read(node) if read in self.taps}
        ours, theirs = Part(self.ours, nodes, name, taps), None
        if counterpart is not None:
            nodes = self.theirs.behind(counterpart, self._shared)
            read = [one for node in nodes for one in tensors_read(node)]
            unquantised = {tap.block for tap in taps.values() if not tap.is_quantised}
            if all(one in self._shared or one not in self.theirs.inputs for one in read):
                sources = {one: self._shared[one] for one in read if one in self._shared}
                taps = {one: Tap(block, block not in unquantised) for one, block in sources.items()}
                theirs = Part(self.theirs, nodes, counterpart, taps)
        return Block(ours, theirs, self._quantisers.get(name))

    def _without_repeated_quantisers(self, nodes: list[NodeProto]) -> list[NodeProto]:
        """A block that reshapes its input may quantise it again in the same way. That error is its input's own."""
        grids = {
            read: self._grid(self._quantisers[tap.block].nodes[-1])
            for node in nodes
            for read in node.input[:1]
            if (tap := self.taps.get(read)) and tap.is_quantised
        }
        kept = []
        for node in nodes:
            grid = grids.get(node.input[0]) if node.input else None
            is_repeat = node.op_type in QUANTISER_PAIR and grid == self._grid(node)
            if grid and (is_repeat or node.op_type in MOVERS - {"Concat"}):
                grids |= dict.fromkeys(node.output, grid)
            kept.append(helper.make_node("Identity", node.input[:1], node.output) if is_repeat else node)
        return kept
