"""An ONNX model without the bytes of its large weights. Reading those takes twice the file's size in memory."""

from pathlib import Path
from typing import Any, BinaryIO

from onnx import ModelProto

_LARGE_BYTES = 2**14
# Protobuf's wire types.
_VARINT, _SIZED = 0, 2


def outline(path: Path) -> ModelProto:
    model = ModelProto()
    with path.open("rb") as file:
        _merge(model, file, 0, path.stat().st_size, ("graph", "initializer", "raw_data"))
    return model


def _merge(message: Any, file: BinaryIO, start: int, end: int, route: tuple[str, ...]) -> None:
    """Read a span of the file into `message`, without the large fields at the end of `route`.

    All the rest goes to protobuf, which also judges what is damaged.
    """
    field, at = message.DESCRIPTOR.fields_by_name[route[0]], start
    while at < end:
        file.seek(at)
        (number, kind), value = divmod(_varint(file), 8), _varint(file)
        body = file.tell()
        after = body + value if kind == _SIZED else body
        if kind not in (_VARINT, _SIZED) or value < 0 or after > end:
            break
        if number == field.number and after - body > _LARGE_BYTES:
            _merge_bytes(message, file, start, at)
            if route[1:]:
                part = getattr(message, field.name)
                _merge(part.add() if field.is_repeated else part, file, body, after, route[1:])
            else:
                message.ClearField(field.name)  # of two, the last one counts
            start = after
        at = after
    _merge_bytes(message, file, start, end)


def _merge_bytes(message: Any, file: BinaryIO, start: int, end: int) -> None:
    file.seek(start)
    message.MergeFromString(file.read(end - start))


def _varint(file: BinaryIO) -> int:
    """Read one of protobuf's integers of variable length. It is -1 if it has no end."""
    value = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1) or b"\x80")
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    return -1
