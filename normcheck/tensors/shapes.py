"""Choose a concrete shape for each generated input."""

from collections.abc import Mapping, Sequence

from normcheck.errors import InputError, suggest
from normcheck.formats.base import InputRole, ModelInfo
from normcheck.signature import Dimension, TensorInfo

# Above 1, where broadcasting hides faults, and unlike each other, so that swapped axes show.
_BATCH, _CHANNELS, _LENGTH = 2, 3, 16
# Survives the five halvings of a typical convolutional net.
_SIDE = 64


def bind_shapes(model: ModelInfo, asked: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    """A concrete shape for each input.

    A symbolic dimension gets one size across all inputs, whether the user gave it or not.
    """
    inputs = {info.name: info for info in model.signature.inputs}
    symbols = _asked_symbols(inputs, asked)
    fixed = {}
    for info in inputs.values():
        rank = len(info.shape or ())
        sizes = {
            **dict(enumerate(model.default_shapes.get(info.name, ()))),
            **model.roles.get(info.name, InputRole()).sizes,
        }
        for axis, size in sizes.items():
            if isinstance(size, int) and info.shape and -rank <= axis < rank:
                fixed[info.name, axis % rank] = size
                if isinstance(symbol := info.shape[axis], str):
                    symbols.setdefault(symbol, size)

    def size_of(info: TensorInfo, axis: int, size: Dimension) -> int:
        if isinstance(size, int):
            return size
        rank = len(info.shape or ())
        if size is None:
            return fixed.get((info.name, axis)) or _default("", axis, rank)
        if size not in symbols and "+" in size:  # such as "past_length + length"
            terms = (term.strip() for term in size.split("+"))
            return sum(int(term) if term.isdecimal() else size_of(info, axis, term) for term in terms)
        return symbols.setdefault(size, _default(size.lower(), axis, rank))

    shapes = {}
    for name, info in inputs.items():
        if name in asked:
            shapes[name] = tuple(asked[name])
        elif info.shape is None:
            raise InputError(
                f"the model declares no shape for input {name!r}. Give --shape {name}=1x3x224x224 or --inputs."
            )
        else:
            shapes[name] = tuple(size_of(info, axis, size) for axis, size in enumerate(info.shape))
    return shapes


def rebind_shapes(
    model: ModelInfo, shapes: Mapping[str, tuple[int, ...]], changes: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    """`shapes` with the changes of one point of a sweep. What shares a dimension with a change follows it."""
    inputs = {info.name: info for info in model.signature.inputs}
    named = {size for info in inputs.values() for size in info.shape or ()}
    changes = dict(changes)
    # Whatever the model calls its first axis.
    batch = changes.pop("batch")[0] if len(changes.get("batch", ())) == 1 and "batch" not in {*inputs, *named} else None
    symbols = _asked_symbols(inputs, changes, "--sweep")
    batched = [
        name for name, info in inputs.items() if shapes[name] and not isinstance((info.shape or (None,))[0], int)
    ]
    if batch and not batched:
        raise InputError("--sweep: the model's batch size is fixed. Export it with an open first dimension.")
    if batch:
        symbols |= {first: batch for name in batched if isinstance(first := (inputs[name].shape or (0,))[0], str)}
    before = _asked_symbols(inputs, shapes)

    def resized(declared: Dimension, size: int) -> int:
        terms = [term.strip() for term in declared.split("+")] if isinstance(declared, str) else []
        moved = sum(symbols[term] - before[term] for term in terms if term in symbols and term in before)
        return symbols.get(str(declared), size + moved) if terms else size

    found = {}
    for name, info in inputs.items():
        sizes = list(map(resized, info.shape or shapes[name], shapes[name]))
        found[name] = tuple(changes.get(name) or ([batch, *sizes[1:]] if batch and name in batched else sizes))
    return found


def spelt(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())


def _default(symbol: str, axis: int, rank: int) -> int:
    if "seq" in symbol or "len" in symbol:
        return _LENGTH
    if "batch" in symbol or axis == 0:
        return _BATCH
    if "channel" in symbol:
        return _CHANNELS
    return _SIDE if rank == 4 else _LENGTH


def _asked_symbols(
    inputs: Mapping[str, TensorInfo], asked: Mapping[str, Sequence[int]], flag: str = "--shape"
) -> dict[str, int]:
    known = {size: None for info in inputs.values() for size in info.shape or () if isinstance(size, str)}
    symbols: dict[str, int] = {}
    for name, sizes in asked.items():
        dimensions: Sequence[Dimension]
        if name in inputs:
            if not inputs[name].shape_fits(given := TensorInfo(name, shape=tuple(sizes))):
                raise InputError(f"{flag} for input {name!r}: got {given}, the model takes {inputs[name]}.")
            dimensions = inputs[name].shape or ()
        elif name in known and len(sizes) == 1:
            dimensions = [name]
        else:
            raise InputError(f"{flag} names no input or dimension {name!r}: {suggest(name, [*inputs, *known])}")
        for symbol, size in zip(dimensions, sizes, strict=False):
            if isinstance(symbol, str) and symbols.setdefault(symbol, size) != size:
                raise InputError(f"{flag} gives dimension {symbol!r} both {symbols[symbol]} and {size}.")
    return symbols
