"""Fix the free sizes of an ONNX file's inputs, for the providers that compile a model for one set of shapes.

ONNX Runtime can override only a size that has a name, and gives all sizes of one name the same value. Exporters leave
many unnamed, or call them all `?`, so the inputs' types are rewritten instead.
"""

import mmap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from normcheck.runtimes.protowire import field, fields, integer, read_varint

# Field numbers of `onnx.proto`, from the model down to one size of an input.
_GRAPH, _INPUT, _NAME, _TYPE, _TENSOR, _SHAPE, _DIMENSION, _SIZE = 7, 11, 1, 2, 1, 2, 1, 1


def with_fixed_sizes(model: Path, shapes: Mapping[str, Sequence[int]]) -> bytes | None:
    """The model with each free size of these inputs as in their shapes. None if they have no free size.

    A size that the file fixes stays, so that the runtime still refuses an input of another.
    """
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def fix_input(start: int, end: int) -> bytes | None:
            name = "".join(data[at:to].decode() for _, at, to in fields(data, _NAME, start, end))
            if name not in shapes:
                return None
            return _edited(data, (_TYPE, _TENSOR), start, end, lambda at, to: _fix_tensor(data, at, to, shapes[name]))

        return _edited(data, (_GRAPH, _INPUT), 0, len(data), fix_input)


def _edited(
    data: mmap.mmap, path: Sequence[int], start: int, end: int, edit: Callable[[int, int], bytes | None]
) -> bytes | None:
    """A message with those at the end of this path of fields replaced. None if `edit` gives None for them all."""
    if not path:
        return edit(start, end)
    parts, done = [], start
    for begin, inner_start, inner_end in fields(data, path[0], start, end):
        if (inner := _edited(data, path[1:], inner_start, inner_end, edit)) is not None:
            parts += [data[done:begin], field(path[0], inner)]
            done = inner_end
    return b"".join([*parts, data[done:end]]) if parts else None


def _fix_tensor(data: mmap.mmap, start: int, end: int, shape: Sequence[int]) -> bytes | None:
    declared = next(fields(data, _SHAPE, start, end), None)
    if declared is None:  # not even its rank is fixed
        return data[start:end] + field(_SHAPE, b"".join(field(_DIMENSION, integer(_SIZE, size)) for size in shape))
    dimensions = list(fields(data, _DIMENSION, *declared[1:]))
    if len(dimensions) != len(shape):
        return None
    places = {at: place for place, (_, at, _) in enumerate(dimensions)}

    def fix_size(at: int, to: int) -> bytes | None:
        # Some exporters write -1 for a free size.
        is_fixed = at < to and data[at] == _SIZE << 3 and read_varint(data, at + 1)[0] < 2**63
        return None if is_fixed else integer(_SIZE, shape[places[at]])

    return _edited(data, (_SHAPE, _DIMENSION), start, end, fix_size)
