"""Give each output of an ONNX file a type, since OpenCV refuses one without.

An inner tensor that `--output` exposes may have no declared type.
"""

import mmap
from pathlib import Path

from normcheck.runtimes.protowire import field, fields

# Field numbers of `onnx.proto`.
_GRAPH, _OUTPUT, _TYPE = 7, 12, 2
# type { tensor_type { elem_type: FLOAT shape {} } }, which OpenCV only logs.
_ANY_TYPE = bytes.fromhex("12060a0408011200")


def with_typed_outputs(model: Path, copy: Path) -> Path:
    """A model whose outputs all have a type. That is `model` itself, or else `copy`."""
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for begin, start, end in fields(data, _GRAPH, 0, len(data)):
            untyped = [place for place in fields(data, _OUTPUT, start, end) if not any(fields(data, _TYPE, *place[1:]))]
            if not untyped:
                continue
            parts, done = [], start
            for output_begin, output_start, output_end in untyped:
                parts += [data[done:output_begin], field(_OUTPUT, data[output_start:output_end] + _ANY_TYPE)]
                done = output_end
            copy.write_bytes(data[:begin] + field(_GRAPH, b"".join([*parts, data[done:end]])) + data[end:])
            return copy
    return model
