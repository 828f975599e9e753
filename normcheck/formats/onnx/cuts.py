"""An ONNX model as an ordered list of nodes, any part of which can be made a model of its own."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from normcheck.formats.onnx import load
from normcheck.formats.onnx.flow import inferred_types, reads, varying
from normcheck.schema.results import BlamedNode
from normcheck.signature import COMPARABLE, Array, Tensors

_LARGEST_PROTOBUF = 2**31 - 2**24


@dataclass(frozen=True)
class Cut:
    """Some nodes as a model of their own, with the inputs that they had in the whole."""

    model: ModelProto
    inputs: Tensors
    outputs: list[str]

    def save(self, path: Path) -> None:
        """Write the model. It looks for the whole's external data beside `path`."""
        path.unlink(missing_ok=True)  # a runtime may still have the last one mapped
        path.write_bytes(self.model.SerializeToString())

    def save_as_test(self, folder: Path, values: Mapping[str, Array], external_data_in: Path) -> None:
        """Write a folder in ONNX's test layout that needs no other file. `values` has the right outputs."""
        data_set = folder / "test_data_set_0"
        data_set.mkdir(parents=True)
        onnx.load_external_data_for_model(self.model, str(external_data_in))
        apart = sum(len(weight.raw_data) for weight in self.model.graph.initializer) > _LARGEST_PROTOBUF
        onnx.save(self.model, folder / "model.onnx", save_as_external_data=apart, location="weights.bin")
        for side, names in (("input", self.inputs), ("output", self.outputs)):
            for number, name in enumerate(names):
                onnx.save_tensor(numpy_helper.from_array(values[name], name), data_set / f"{side}_{number}.pb")


class Graph:
    """Nodes are known by their position in `nodes`. Constants and nodes that lead to no output have none."""

    def __init__(self, path: Path, outputs: Iterable[str]) -> None:
        """`outputs` are added to the model's own."""
        self._model = model = load(path)
        graph = model.graph
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._sparse = {weight.values.name: weight for weight in graph.sparse_initializer}
        self._constants = {node.output[0]: node for node in graph.node if node.op_type == "Constant"}
        self._inputs = {v.name: v for v in graph.input if v.name not in self._weights and v.name not in self._sparse}
        self._varying = varying(graph, self._inputs)
        # They cannot cross between processes, so no cut begins or ends at one.
        self._sealed = {name for name, kind in inferred_types(model).items() if kind not in COMPARABLE}
        self.outputs = list(dict.fromkeys((*(value.name for value in graph.output), *outputs)))
        self.nodes = self._in_order()
        self._reads = [reads(node) for node in self.nodes]
        self._maker = {name: place for place, node in enumerate(self.nodes) for name in node.output if name}
        self._users: dict[str, list[int]] = defaultdict(list)
        for place, names in enumerate(self._reads):
            for name in names:
                self._users[name].append(place)

    def _in_order(self) -> list[NodeProto]:
        """Depth first, with weights' own nodes last: what a runtime fuses then lies close together."""
        makers = {name: node for node in self._model.graph.node if node.op_type != "Constant" for name in node.output}
        ordered: list[NodeProto] = []
        seen: set[str] = set()
        pending = [(name, False) for name in reversed(self.outputs)]
        while pending:
            name, ready = pending.pop()
            if ready:
                ordered.append(makers[name])
            elif name in makers and name not in seen:
                seen.update(makers[name].output)
                sources = sorted(reads(makers[name]), key=lambda source: source not in self._varying)
                pending += [(name, True), *((source, False) for source in reversed(sources))]
        return ordered

    def name(self, place: int) -> str:
        node = self.nodes[place]
        return node.name or next(filter(None, node.output))

    def __len__(self) -> int:
        return len(self.nodes)

    def describe(self, place: int) -> BlamedNode:
        node = self.nodes[place]
        attributes = {attribute.name: _plain(attribute) for attribute in node.attribute}
        return BlamedNode(name=self.name(place), operator=node.op_type, domain=node.domain, attributes=attributes)

    def operator(self, place: int) -> str:
        return self.nodes[place].op_type

    def made_by(self, places: Iterable[int]) -> list[str]:
        """Those of their outputs that are used, and can be returned."""
        names = (name for place in places for name in self.nodes[place].output)
        return [name for name in names if name not in self._sealed and (self._users.get(name) or name in self.outputs)]

    def leaving(self, places: Collection[int]) -> list[str]:
        """What the rest of the model needs from these nodes. Exposing no more leaves their fusions as they were."""
        inside = set(places)
        # A node whose sealed output is needed outside is run there, so its inputs leave in its place.
        for place in sorted(inside, reverse=True):
            if any(n in self._sealed and not inside.issuperset(self._users[n]) for n in self.nodes[place].output):
                inside.remove(place)
        made = self.made_by(sorted(inside))
        return [name for name in made if name in self.outputs or not inside.issuperset(self._users[name])]

    def after(self, places: Collection[int]) -> list[int]:
        """The other nodes that depend on these."""
        reached = set(places)
        for place in range(min(places), len(self.nodes)):
            if any(self._maker.get(name) in reached for name in self._reads[place]):
                reached.add(place)
        return sorted(reached - set(places))

    def before(self, places: Collection[int]) -> list[int]:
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
        model = ModelProto(ir_version=max(source.ir_version, 4), producer_name="normcheck")
        model.opset_import.extend(source.opset_import)
        model.functions.extend(source.functions)
        graph, inputs = model.graph, {}
        graph.name = "cut"
        needed = (name for place in sorted(inside) for name in self._reads[place])
        for name in dict.fromkeys(name for name in needed if self._maker.get(name) not in inside):
            if name in self._weights:
                graph.initializer.append(self._weights[name])
            elif name in self._sparse:
                graph.sparse_initializer.append(self._sparse[name])
            elif name in self._constants:
                graph.node.append(self._constants[name])
            elif name in self._varying:
                inputs[name] = values[name]
                graph.input.append(self._inputs.get(name) or _declare(name, values[name]))
            else:
                # Many runtimes take a shape or a kernel only as a constant.
                graph.initializer.append(numpy_helper.from_array(values[name], name))
        graph.node.extend(self.nodes[place] for place in sorted(inside))
        graph.output.extend(_declare(name, values[name]) if typed else ValueInfoProto(name=name) for name in outputs)
        return Cut(model, inputs, list(outputs))


def passing_through(value: Array) -> Cut:
    """A model that only copies its input."""
    graph = helper.make_graph(
        [helper.make_node("Identity", ["x"], ["y"])], "copy", [_declare("x", value)], [_declare("y", value)]
    )
    return Cut(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), {"x": value}, ["y"])


def _declare(name: str, value: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _plain(attribute: AttributeProto) -> Any:
    def plain(value: object) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, float):
            return float(f"{value:.7g}") if abs(value) < float("inf") else str(value)
        if isinstance(value, list):
            return [plain(item) for item in value[:64]]
        return value if isinstance(value, int) else f"<{type(value).__name__.removesuffix('Proto').lower()}>"

    return plain(helper.get_attribute_value(attribute))
