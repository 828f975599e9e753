"""The graph of a TFLite or Circle file, for the format's reader and for the adapters.

Field numbers are those of `schema.fbs`.
"""

import mmap
import shutil
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from normcheck.runtimes.flatbuffer import Table
from normcheck.signature import TensorInfo

_MARKS = {"tflite": b"TFL3", "circle": b"CIR0"}
_DTYPES = {
    0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 5: "str", 6: "bool", 7: "int16",
    8: "complex64", 9: "int8", 10: "float64", 11: "complex128", 12: "uint64", 13: "resource", 14: "variant",
    15: "uint32", 16: "uint16", 17: "int4", 18: "bfloat16",
}  # fmt: skip
_CUSTOM, GATHER = 32, 36


@dataclass(frozen=True)
class Operator:
    code: int
    # Places in the graph's tensors. An optional one that is left out is -1.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Read for GATHER only.
    axis: int = 0


@dataclass(frozen=True)
class Graph:
    """The first subgraph, which is the one that runs. Its tensors have unique names."""

    tensors: list[TensorInfo]
    operators: list[Operator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Those of every subgraph, and whether each use of one has an options field.
    custom_ops: dict[str, bool]
    # It has variable tensors, such as an LSTM's state, which outlast a call.
    stateful: bool
    # Older Circle files can say so.
    channels_first: bool
    # The largest scale of each quantised tensor, by its place.
    scales: dict[int, float]
    # The first zero point of each that has one.
    zero_points: dict[int, int]

    def names(self, places: Sequence[int]) -> list[str]:
        return [self.tensors[place].name for place in places]

    def node_names(self) -> list[str]:
        """A name for each operator. It has none of its own, so it goes by its first output."""
        return self.names([operator.outputs[0] for operator in self.operators if operator.outputs])


def read_graph(path: Path, format_name: str) -> Graph:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[4:8] != _MARKS[format_name]:
            raise ValueError(f"it lacks the {_MARKS[format_name].decode()} mark")
        model = Table(data)
        for buffer in model.tables(4):
            buffer.span(0)
            # Over 2 GB, weights lie behind the flatbuffer, at an offset and a size.
            if buffer.number(1, "Q") + buffer.number(2, "Q") > len(data):
                raise ValueError("it ends before its weights do")
        # Codes below 127 are in a one-byte field, which is the only one that older files have.
        kinds = [(max(kind.number(0, "b"), kind.number(3)), kind.string(1)) for kind in model.tables(1)]
        subgraphs = model.tables(2)
        custom_ops: dict[str, bool] = {}
        for operator in (operator for subgraph in subgraphs for operator in subgraph.tables(3)):
            code, name = kinds[operator.number(0, "I")]
            if code == _CUSTOM:
                custom_ops[name] = custom_ops.get(name, True) and bool(operator.place(5))
        main = subgraphs[0]
        return Graph(
            tensors=_tensors(main.tables(0), main.integers(1)),
            operators=[_operator(table, kinds[table.number(0, "I")][0]) for table in main.tables(3)],
            inputs=main.integers(1),
            outputs=main.integers(2),
            custom_ops=custom_ops,
            stateful=any(tensor.number(5, "b") for subgraph in subgraphs for tensor in subgraph.tables(0)),
            channels_first=format_name == "circle" and main.number(5, "b") == 1,
            scales=_scales(main.tables(0)),
            zero_points=_zero_points(main.tables(0)),
        )


def expose(source: Path, graph: Graph, names: Sequence[str], copy: Path) -> tuple[Path, list[str]]:
    """A model that has these tensors among its outputs, and all its outputs. That is `source`, or else `copy`."""
    places = {info.name: place for place, info in enumerate(graph.tensors)}
    outputs = [*graph.outputs, *(places[name] for name in names if places[name] not in graph.outputs)]
    if len(outputs) == len(graph.outputs):
        return source, graph.names(outputs)
    shutil.copyfile(source, copy)
    with copy.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0) as data:
            field, end = Table(data).tables(2)[0].place(2), len(data) + -len(data) % 4
            if not field:
                raise LookupError("the model has no list of outputs to add a tensor to")
            # A flatbuffer's references point forwards, so a longer list can go behind everything else.
            struct.pack_into("<I", data, field, end - field)
        file.seek(end)
        file.write(struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs))
    return copy, graph.names(outputs)


def _tensors(tables: list[Table], inputs: tuple[int, ...]) -> list[TensorInfo]:
    names = [table.string(3) for table in tables]
    uses = Counter(names)
    # An empty shape is a scalar if `has_rank` is set. Files from before that field gave every input a shape.
    knows_rank = any(table.number(8, "b") for table in tables)
    found = []
    for place, (name, table) in enumerate(zip(names, tables, strict=True)):
        # `shape` has 1 where `shape_signature` has -1, for a size that may change.
        shape = tuple(size if size >= 0 else None for size in table.integers(7) or table.integers(0))
        ranked = shape or (table.number(8, "b") if knows_rank else place in inputs)
        dtype = _DTYPES.get(code := table.number(1, "b"), f"tflite_type_{code}")
        # Stripped files have no names, and two outputs under one name would be compared as one.
        unique = name if name and uses[name] == 1 else f"{name or 'tensor'}#{place}"
        found.append(TensorInfo(unique, dtype, shape if ranked else None))
    return found


def _scales(tables: list[Table]) -> dict[int, float]:
    listed = {place: table.table(4).floats(2) for place, table in enumerate(tables) if table.place(4)}
    return {place: max(scales) for place, scales in listed.items() if any(scales)}


def _zero_points(tables: list[Table]) -> dict[int, int]:
    listed = {place: table.table(4).integers(3, "q") for place, table in enumerate(tables) if table.place(4)}
    return {place: points[0] for place, points in listed.items() if points}


def _operator(table: Table, code: int) -> Operator:
    axis = table.table(4).number(0) if code == GATHER and table.place(4) else 0
    return Operator(code, table.integers(1), table.integers(2), axis)
