"""An ONNX model as an ordered list of nodes, any part of which can be made a model of its own."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import onnx
import onnx_ir as ir
from onnx import AttributeProto, ModelProto, helper, numpy_helper

from normcheck.formats.onnx.editing import names, reads, to_ir, unpacked, varying
from normcheck.formats.onnx.proto import inferred_types, load, save
from normcheck.formats.onnx.widening import widened
from normcheck.formats.origins import module_of
from normcheck.runtimes.layers import Layer, source_in_trace
from normcheck.schema.results import BlamedNode
from normcheck.signature import COMPARABLE, CONTAINERS, Array, Tensors

_LARGEST_PROTOBUF = 2**31 - 2**24


@dataclass(frozen=True)
class Cut:
    """Some nodes as a model of their own, with the inputs that they had in the whole."""

    model: ModelProto
    inputs: Tensors
    outputs: list[str]
    # Whether the whole has tensors of that type.
    has_bfloat16: bool = False

    def runnable(self) -> "Cut":
        """The cut in a form that a plain runtime takes. Few have kernels for bfloat16, but all can cast it."""
        return replace(self, model=widened(self.model)) if self.has_bfloat16 else self

    def save(self, path: Path) -> None:
        """Write the model. It looks for the whole's external data beside `path`."""
        save(self.model, path)

    def save_as_test(self, folder: Path, values: Mapping[str, Array], external_data_in: Path) -> None:
        """Write a folder in ONNX's test layout that needs no other file. `values` has the right outputs."""
        data_set = folder / "test_data_set_0"
        data_set.mkdir(parents=True)
        onnx.load_external_data_for_model(self.model, str(external_data_in))
        apart = sum(len(weight.raw_data) for weight in self.model.graph.initializer) > _LARGEST_PROTOBUF
        onnx.save(self.model, folder / "model.onnx", save_as_external_data=apart, location="weights.bin")
        for side, tensors in (("input", self.inputs), ("output", self.outputs)):
            for number, name in enumerate(tensors):
                onnx.save_tensor(numpy_helper.from_array(values[name], name), data_set / f"{side}_{number}.pb")


class Graph:
    """A model's nodes in an order in which they can run, each known by its place in that order.

    Constants, and nodes that lead to no output, have no place.
    """

    def __init__(self, path: Path, outputs: Iterable[str]) -> None:
        """Read the model, and count `outputs` among its own."""
        proto = load(path)
        types = inferred_types(proto)
        # Arrays hold these as float32.
        self._bfloat16 = {name for name, kind in types.items() if kind == "bfloat16"}
        # Sealed values cannot be fed, so no cut begins at one, or ends at one but a container that the model returns.
        self._sealed = {name for name, kind in types.items() if kind not in COMPARABLE} - self._bfloat16
        del proto.graph.value_info[:]  # a cut declares only its inputs and outputs
        self._model = to_ir(proto)
        graph = self._model.graph
        self._inputs = {value.name: value for value in graph.inputs}
        self._containers = {
            value.name: value.type for value in graph.outputs if types.get(value.name or "") in CONTAINERS
        }
        self._constants = {node.outputs[0].name: node for node in graph if node.op_type == "Constant"}
        self._varying = varying(graph)
        self.outputs = list(dict.fromkeys((*names(graph.outputs), *outputs)))
        self._nodes = self._in_order()
        self._reads = [reads(node) for node in self._nodes]
        self._makes = [names(node.outputs) for node in self._nodes]
        self._maker = {name: place for place, made in enumerate(self._makes) for name in made}
        self._users: dict[str, list[int]] = defaultdict(list)
        for place, read in enumerate(self._reads):
            for name in read:
                self._users[name].append(place)

    def _in_order(self) -> list[ir.Node]:
        """The nodes depth first, with weights' own nodes last. What a runtime fuses then lies close together."""
        nodes = (node for node in self._model.graph if node.op_type != "Constant")
        makers = {name: node for node in nodes for name in names(node.outputs)}
        ordered: list[ir.Node] = []
        seen: set[ir.Node] = set()
        pending = [(name, False) for name in reversed(self.outputs)]
        while pending:
            name, ready = pending.pop()
            if ready:
                ordered.append(makers[name])
            elif name in makers and makers[name] not in seen:
                seen.add(makers[name])
                sources = sorted(reads(makers[name]), key=lambda source: source not in self._varying)
                pending += [(name, True), *((source, False) for source in reversed(sources))]
        return ordered

    def name(self, place: int) -> str:
        """A node's name, or that of its first output if it has none."""
        return self._nodes[place].name or self._makes[place][0]

    def __len__(self) -> int:
        return len(self._nodes)

    def describe(self, place: int) -> BlamedNode:
        node = unpacked(ir.serde.serialize_node(self._nodes[place]))
        attributes = {attribute.name: _plain(attribute) for attribute in node.attribute}
        return BlamedNode(name=self.name(place), operator=node.op_type, domain=node.domain, attributes=attributes)

    def layer(self, place: int) -> Layer:
        node, name = self._nodes[place], self.name(place)
        source = source_in_trace(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
        module = module_of(name, node.metadata_props)
        return Layer(name, node.op_type, tuple(self._reads[place]), tuple(self._makes[place]), module, source)

    def operator(self, place: int) -> str:
        return self._nodes[place].op_type

    def made_by(self, places: Iterable[int]) -> list[str]:
        """The outputs of these nodes that are used, and that a runtime can return."""
        made = (name for place in places for name in self._makes[place])
        made = (name for name in made if name not in self._sealed or name in self._containers)
        return [name for name in made if self._users.get(name) or name in self.outputs]

    def leaving(self, places: Collection[int]) -> list[str]:
        """What the rest of the model needs from these nodes. Exposing no more leaves their fusions as they were."""
        inside = set(places)
        # A node whose sealed output is needed outside is run there, so its inputs leave in its place.
        for place in sorted(inside, reverse=True):
            if any(n in self._sealed and not inside.issuperset(self._users[n]) for n in self._makes[place]):
                inside.remove(place)
        made = self.made_by(sorted(inside))
        return [name for name in made if name in self.outputs or not inside.issuperset(self._users[name])]

    def after(self, places: Collection[int]) -> list[int]:
        """The other nodes that depend on these."""
        reached = set(places)
        for place in range(min(places), len(self._nodes)):
            if any(self._maker.get(name) in reached for name in self._reads[place]):
                reached.add(place)
        return sorted(reached - set(places))

    def before(self, places: Collection[int]) -> list[int]:
        """The other nodes on which these depend."""
        reached = set(places)
        for place in range(max(places), -1, -1):
            if place in reached:
                reached.update(self._maker[name] for name in self._reads[place] if name in self._maker)
        return sorted(reached - set(places))

    def cut(
        self, places: Collection[int], outputs: Sequence[str], values: Mapping[str, Array], *, typed: bool = False
    ) -> Cut:
        """These nodes alone, fed from `values`. With `typed`, outputs are declared as they are there too."""
        inside = set(places)
        for place in range(max(places), -1, -1):
            if place in inside:
                inside.update(self._maker[n] for n in self._reads[place] if n in self._sealed and n in self._maker)
        source = self._model
        inputs, declared, weights, constants = {}, [], [], []
        needed = (name for place in sorted(inside) for name in self._reads[place])
        for name in dict.fromkeys(name for name in needed if self._maker.get(name) not in inside):
            if name in source.graph.initializers:
                weights.append(ir.Value(name=name, const_value=source.graph.initializers[name].const_value))
            elif name in self._constants:
                constants.append(self._constants[name])
            elif name in self._varying:
                inputs[name] = values[name]
                declared.append(self._inputs.get(name) or self._declare(name, values[name]))
            else:
                # Many runtimes take a shape or a kernel only as a constant.
                tensor = ir.serde.deserialize_tensor(numpy_helper.from_array(self._in_own_type(name, values[name])))
                weights.append(ir.Value(name=name, const_value=tensor))
        # A view copies no node. Its ends are values of their own, which meet the nodes' by name once it is serialised.
        view = ir.GraphView(
            declared,
            [self._declare(name, values[name]) if typed else ir.Value(name=name) for name in outputs],
            nodes=[*constants, *(self._nodes[place] for place in sorted(inside))],
            initializers=weights,
            opset_imports=source.opset_imports,
            name="cut",
        )
        model = ir.Model(
            cast(ir.Graph, view),
            ir_version=max(source.ir_version, 4),
            producer_name="normcheck",
            functions=list(source.functions.values()),
        )
        return Cut(unpacked(ir.serde.serialize_model(model)), inputs, list(outputs), bool(self._bfloat16))

    def _declare(self, name: str, value: Array) -> ir.Value:
        if name in self._containers:
            return ir.Value(name=name, type=self._containers[name])
        return _declare(name, self._in_own_type(name, value))

    def _in_own_type(self, name: str, value: Array) -> Array:
        return value.astype(ir.DataType.BFLOAT16.numpy()) if name in self._bfloat16 else value


def passing_through(value: Array) -> Cut:
    """A model that only copies its input."""
    x, y = _declare("x", value), _declare("y", value)
    copy = ir.node("Identity", [x], outputs=[y], name="")
    graph = ir.Graph([x], [y], nodes=[copy], opset_imports={"": 13}, name="copy")
    return Cut(ir.serde.serialize_model(ir.Model(graph, ir_version=8)), {"x": value}, ["y"])


def _declare(name: str, value: Array) -> ir.Value:
    return ir.val(name, ir.DataType(helper.np_dtype_to_tensor_dtype(value.dtype)), value.shape)


def _plain(attribute: AttributeProto) -> Any:
    """An attribute's value as JSON can hold it. A tensor or a graph is only named by its kind."""

    def plain(value: object) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, float):
            return float(f"{value:.7g}") if abs(value) < float("inf") else str(value)
        if isinstance(value, list):
            return [plain(item) for item in value[:64]]
        return value if isinstance(value, int) else f"<{type(value).__name__.removesuffix('Proto').lower()}>"

    return plain(helper.get_attribute_value(attribute))
