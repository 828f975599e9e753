"""Give each output of an ONNX file a type, since OpenCV refuses one without.

An inner tensor that `--output` exposes may have no declared type.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

# Field numbers of `onnx.proto`. The child may have no protobuf package.
_GRAPH, _OUTPUT, _TYPE = 7, 12, 2
# type { tensor_type { elem_type: FLOAT shape {} } }, which OpenCV only logs.
_ANY_TYPE = bytes.fromhex("12060a0408011200")


def with_typed_outputs(model: Path, copy: Path) -> Path:
    """A model whose outputs all have a type. That is `model` itself, or else `copy`."""
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for begin, start, end in _fields(data, _GRAPH, 0, len(data)):
            untyped = [
                place for place in _fields(data, _OUTPUT, start, end) if not any(_fields(data, _TYPE, *place[1:]))
            ]
            if not untyped:
                continue
            parts, done = [], start
            for output_begin, output_start, output_end in untyped:
                parts += [data[done:output_begin], _field(_OUTPUT, data[output_start:output_end] + _ANY_TYPE)]
                done = output_end
            copy.write_bytes(data[:begin] + _field(_GRAPH, b"".join([*parts, data[done:end]])) + data[end:])
            return copy
    return model


def _fields(data: mmap.mmap, number: int, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Where each embedded message with this number has its key, its first byte and its end."""
    while at < end:
        begin = at
        key, at = _varint(data, at)
        if key & 7 in (1, 5):
            at += 8 if key & 7 == 1 else 4
            continue
        size, at = _varint(data, at)
        if key & 7 == 2:
            if key >> 3 == number:
                yield begin, at, at + size
            at += size


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _field(number: int, content: bytes) -> bytes:
    head, size = bytearray([number << 3 | 2]), len(content)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + content
