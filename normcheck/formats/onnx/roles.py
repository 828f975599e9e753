"""Follow each input through an ONNX graph to learn which values are valid for it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from normcheck.formats.base import InputRole
from normcheck.signature import Dimension, TensorInfo

# Operators whose outputs hold values of their first input, unchanged.
_CARRIERS = {
    "Cast", "CastLike", "Expand", "Flatten", "Gather", "GatherElements", "Identity", "Pad", "Reshape",
    "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
# Operators that look their second input up in their first.
_LOOKUPS = {"Gather", "GatherBlockQuantized", "GatherElements", "ScatterElements"}
# For each input of ONNX Runtime's fused embedding that holds ids, the input that is its table.
_EMBEDDING_TABLES = {0: 2, 1: 4, 8: 3}


def input_roles(graphs: Sequence[GraphProto], inputs: Sequence[TensorInfo]) -> dict[str, InputRole]:
    flow = _Flow(graphs, inputs)
    return {info.name: flow.role(info) for info in inputs}


class _Flow:
    """A model's tensors with their makers and users, across all its subgraphs."""

    def __init__(self, graphs: Sequence[GraphProto], inputs: Sequence[TensorInfo]) -> None:
        self.users: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self.makers: dict[str, NodeProto] = {}
        self.constants: dict[str, TensorProto] = {}
        self.shapes: dict[str, Sequence[Dimension]] = {info.name: info.shape or () for info in inputs}
        for graph in graphs:
            self.constants.update((tensor.name, tensor) for tensor in graph.initializer)
            for value in graph.value_info:
                self.shapes[value.name] = [size.dim_value or None for size in value.type.tensor_type.shape.dim]
            for node in graph.node:
                self.makers.update(dict.fromkeys(node.output, node))
                for position, name in enumerate(node.input):
                    self.users[name].append((node, position))
                if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                    self.constants[node.output[0]] = node.attribute[0].t

    def role(self, info: TensorInfo) -> InputRole:
        uses = list(self._uses(info.name))
        tables = [size - offset for node, position, offset in uses if (size := self._table_size(node, position))]
        return InputRole(
            table_size=max(1, min(tables)) if tables else None,
            mask=not tables
            and (info.dtype or "").startswith(("int", "uint"))
            and any(self._masks(node, position) for node, position, _ in uses),
            sizes=self._channels(info.name),
        )

    def _uses(self, start: str) -> Iterator[tuple[NodeProto, int, int]]:
        """Each node that sees the input's values: where, and with what constant added on the way."""
        pending, seen = [(start, 0)], {start}
        while pending:
            name, offset = pending.pop()
            for node, position in self.users[name]:
                yield node, position, offset
                added = self._scalar(node.input[1 - position]) if node.op_type == "Add" else None
                carries = node.op_type in _CARRIERS and position == 0
                if carries or added is not None or node.op_type == "Concat" or (node.op_type == "Where" and position):
                    fresh = [output for output in node.output if output not in seen]
                    seen.update(fresh)
                    pending.extend((output, offset + int(added or 0)) for output in fresh)

    def _table_size(self, node: NodeProto, position: int) -> int | None:
        if node.op_type in _LOOKUPS and position == 1:
            axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
            return self._size(node.input[0], axis)
        if node.op_type == "EmbedLayerNormalization" and position in _EMBEDDING_TABLES:
            return self._size(node.input[_EMBEDDING_TABLES[position]], 0)
        if node.op_type == "OneHot" and position == 0:
            return int(self._scalar(node.input[1]) or 0)
        return None

    def _masks(self, node: NodeProto, position: int) -> bool:
        """Whether the node reads its input as yes or no: `1 - x`, or a cast to bool."""
        if node.op_type == "Sub" and position == 1:
            return self._scalar(node.input[0]) == 1
        return node.op_type == "Cast" and any(a.name == "to" and a.i == TensorProto.BOOL for a in node.attribute)

    def _channels(self, name: str) -> dict[int, int]:
        for node, position in self.users[name]:
            if node.op_type == "Conv" and position == 0 and (size := self._size(node.input[1], 1)):
                return {1: size * next((a.i for a in node.attribute if a.name == "group"), 1)}
            if node.op_type == "MatMul" and position == 0 and (size := self._size(node.input[1], -2)):
                return {-1: size}
        return {}

    def _size(self, name: str, axis: int) -> int | None:
        for _ in range(8):  # bounded, since a damaged file may hold a cycle
            maker = self.makers.get(name)
            if maker is None or maker.op_type not in ("Cast", "DequantizeLinear", "Identity"):
                break
            name = maker.input[0]
        shape = self.constants[name].dims if name in self.constants else self.shapes.get(name, ())
        size = shape[axis] if -len(shape) <= axis < len(shape) else None
        return size if isinstance(size, int) else None

    def _scalar(self, name: str) -> float | None:
        tensor = self.constants.get(name)
        if tensor is None or any(size != 1 for size in tensor.dims) or tensor.data_location == tensor.EXTERNAL:
            return None
        value = numpy_helper.to_array(tensor).item()
        return value if isinstance(value, int | float) and abs(value) < 2**31 else None
