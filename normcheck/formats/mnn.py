"""MNN files. Field numbers are those of its `MNN.fbs` and the schemas that it includes."""

from pathlib import Path

from normcheck.errors import InputError
from normcheck.formats.base import Format, InputRole, ModelInfo
from normcheck.runtimes.flatbuffer import Table
from normcheck.signature import Signature, TensorInfo

# As MNN computes with them: it has no 64-bit or boolean tensors.
_DTYPES = {
    1: "float32", 2: "float32", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "str", 9: "int32", 10: "int32",
    11: "int8", 12: "uint8", 13: "int32", 17: "uint16",
}  # fmt: skip
# The third is NC4HW4: NCHW to its user, packed by channel only inside MNN.
_LAYOUTS = {0: "NCHW", 1: "NHWC", 2: "NCHW"}
_BINARY, _CONST, _GATHER, _GATHER_V2, _INPUT = 7, 11, 30, 31, 34
_FROM_ONNX, _STATIC = 3, 2
# For Blob, Convolution2D, Scale and LayerNorm: the field with an offset into the weight file, then sizes.
_EXTERNAL_FIELDS = {7: 9, 9: 6, 58: 3, 88: 5}
_BLOB = 7
# A Blob's vectors, and the bytes of an element of each.
_BLOB_VECTORS = {0: 4, 3: 1, 4: 1, 5: 4, 6: 8, 7: 4}


def read(path: Path, config: Path | None) -> ModelInfo:
    net = Table(path.read_bytes())
    operators, names = net.tables(3), net.strings(7)
    _read_the_end(net, operators)
    _refuse_own_paths([*operators, *(op for subgraph in net.tables(10) for op in subgraph.tables(4))])
    source = net.number(6, "b")
    inputs = [_describe(names[op.integers(4)[0]], op.table(2), source) for op in operators if op.number(5) == _INPUT]
    used = {names[index] for op in operators for index in op.integers(0) if index >= 0}
    made = [names[index] for op in operators if op.number(5) not in (_INPUT, _CONST) for index in op.integers(4)]
    # Only some files list their outputs. The others' are the tensors that nothing reads.
    outputs = net.strings(4) or [name for name in made if name not in used]
    if not outputs:
        raise ValueError("it computes nothing")
    return ModelInfo(
        # The file holds neither their types nor their shapes.
        Signature(tuple(inputs), tuple(map(TensorInfo, outputs))),
        inner={name: TensorInfo(name) for name in made},
        unused_inputs=frozenset(info.name for info in inputs if info.name not in {*used, *outputs}),
        roles=_lookups(operators, names),
        config_bytes=max(map(_external_end, operators)),
        shapes_are_defaults=net.number(9, "b") != _STATIC,
    )


def _read_the_end(net: Table, operators: list[Table]) -> None:
    """Read what lies last in the file, so that a truncated one raises.

    A flatbuffer is written backwards, so a cut takes the label, MNN's version or the first operator.
    """
    net.string(0)
    if net.place(2):
        net.table(2).string(2)
    first = operators[0]
    first.string(3)
    if first.number(1, "B") == _BLOB:
        for field, size in _BLOB_VECTORS.items():
            first.table(2).span(field, size)


def _refuse_own_paths(operators: list[Table]) -> None:
    """Refuse an operator that has an `externalPath`.

    MNN would open that path as it stands. Its converter writes none.
    """
    for path in filter(None, (operator.string(7) for operator in operators)):
        raise InputError(f"an operator reads its weights from the path {path!r}. Convert the model again.")


def _describe(name: str, declared: Table, source: int) -> TensorInfo:
    shape = tuple(size if size >= 0 else None for size in declared.integers(0))
    layout = _LAYOUTS.get(declared.number(2, "b", default=2)) if len(shape) == 4 else None
    # No sizes mean an unknown rank, except from ONNX, whose inputs always have one.
    known = bool(shape) or source == _FROM_ONNX
    return TensorInfo(name, _DTYPES.get(declared.number(1, default=1)), shape if known else None, layout)


def _external_end(operator: Table) -> int:
    field = _EXTERNAL_FIELDS.get(operator.number(1, "B"))
    return sum(operator.table(2).integers(field, "q")) if field else 0


def _lookups(operators: list[Table], names: list[str]) -> dict[str, InputRole]:
    constants = {op.integers(4)[0]: op.table(2) for op in operators if op.number(5) == _CONST}
    # The converter puts an addition and a remainder before each lookup, for negative ids.
    sources: dict[int, int] = {}
    sizes: dict[str, int] = {}
    for operator in operators:
        inputs = operator.integers(0)
        if operator.number(5) == _BINARY and inputs[1] in constants:
            sources[operator.integers(4)[0]] = sources.get(inputs[0], inputs[0])
        elif operator.number(5) in (_GATHER, _GATHER_V2) and inputs[0] in constants:
            axes = [axis for index in inputs[2:] if index in constants for axis in constants[index].integers(5)]
            if shape := constants[inputs[0]].integers(0):
                name, size = names[sources.get(inputs[1], inputs[1])], shape[axes[0] if axes else 0]
                sizes[name] = min(size, sizes.get(name, size))
    return {name: InputRole(table_size=size) for name, size in sizes.items()}


FORMAT = Format("mnn", "MNN", (".mnn",), read, ("mnn:cpu",), config_suffix=".mnn.weight")
