"""One ONNX graph as names and nodes: what makes and reads each tensor, and what its constants hold."""

from collections import defaultdict
from collections.abc import Container, Iterable
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from normcheck.formats.onnx.proto import graphs_in, inferred_types
from normcheck.signature import Array


class Wiring:
    """A model whose nodes are in an order in which they can run. Its external data lies in `folder`."""

    def __init__(self, model: ModelProto, folder: Path) -> None:
        self.model, self.folder, self.nodes = model, folder, list(model.graph.node)
        self.weights = {weight.name: weight for weight in model.graph.initializer}
        self.inputs = [value.name for value in model.graph.input if value.name not in self.weights]
        self.outputs = [value.name for value in model.graph.output]
        self.types = inferred_types(model)
        # The place of the node that makes each tensor.
        self.places = {name: place for place, node in enumerate(self.nodes) for name in node.output if name}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        # The tensors that depend on the inputs, by their values or their shapes.
        self.live = set(self.inputs)
        for node in self.nodes:
            read = tensors_read(node)
            for name in read:
                self.readers[name].append(node)
            if not self.live.isdisjoint(read):
                self.live.update(filter(None, node.output))

    def maker(self, tensor: str) -> NodeProto | None:
        return self.nodes[self.places[tensor]] if tensor in self.places else None

    def behind(self, tensor: str, ends: Container[str]) -> list[NodeProto]:
        """The nodes that make a tensor from constants and from the tensors in `ends`, in order."""
        found, waiting = set[int](), [tensor]
        while waiting:
            if (place := self.places.get(waiting.pop())) is not None and place not in found:
                found.add(place)
                waiting += (name for name in tensors_read(self.nodes[place]) if name not in ends)
        return [self.nodes[place] for place in sorted(found)]

    def stored(self, name: str) -> TensorProto | None:
        """The constant of that name, if it is a weight or a Constant node's tensor."""
        node = self.maker(name)
        if node is not None and node.op_type == "Constant" and node.attribute[0].name == "value":
            return node.attribute[0].t
        if node is not None and node.op_type == "Identity":
            return self.stored(node.input[0])
        return self.weights.get(name)

    def constant(self, name: str) -> Array | None:
        stored = self.stored(name)
        return None if stored is None else numpy_helper.to_array(self.with_data(stored))

    def with_data(self, tensor: TensorProto) -> TensorProto:
        """The tensor with its bytes inside. ONNX's own reader refuses a file that has a second hard link."""
        if tensor.data_location != tensor.EXTERNAL:
            return tensor
        entry = {pair.key: pair.value for pair in tensor.external_data}
        with (self.folder / entry["location"]).open("rb") as file:
            file.seek(int(entry.get("offset", 0)))
            content = file.read(int(entry.get("length", -1)))
        return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=content)


def with_inner(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """These nodes, and those of their subgraphs."""
    nodes = list(nodes)
    return [*nodes, *(node for graph in graphs_in(nodes) for node in graph.node)]


def tensors_read(node: NodeProto) -> list[str]:
    """A node's inputs, and every name that its subgraphs read, whether it is from outside them or not."""
    results = (value.name for graph in graphs_in([node]) for value in graph.output)
    return list(dict.fromkeys(filter(None, (*(name for one in with_inner([node]) for name in one.input), *results))))
