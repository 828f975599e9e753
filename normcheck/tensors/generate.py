"""Values from a seed, valid for an input's role and likely to show a fault."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from normcheck.errors import InputError, suggest
from normcheck.flow.roles import MOST_SETTINGS
from normcheck.formats.base import InputRole, ModelInfo
from normcheck.signature import Array, TensorInfo, Tensors
from normcheck.tensors.shapes import is_named_mask

Ranges = Mapping[str, tuple[float, float]]
ALL_FLOATS = "*"
_MOST_ELEMENTS = 2**31
_FEW = 12
_WORDS = ("one", "red", "small", "house", "is", "near", "the", "river")


class Style(NamedTuple):
    """The values of inputs that their roles leave open."""

    # Without a range they are standard normal: signed, or Relu would look like Identity.
    floats: tuple[float, float] | None = None
    # Small and positive is valid for most uses: divisors, lengths, counts.
    integers: tuple[int, int] = (1, 8)
    # Multiplies thresholds, which may let nothing through.
    thresholds: float = 1
    # Values rise along the last axis, as the corners of a box do.
    rising: bool = False
    # Values fade but for a band in the middle, since a detector looks for something that stands out.
    patch: bool = False
    # Ids and listed values come from a few of all, as the letters of a text do.
    few: bool = False
    # Masks and lengths leave some padding, so that a runtime which ignores them shows.
    padded: bool = True


QUIET = Style((-0.1, 0.1), (1, 1), thresholds=0.001, padded=False)
LOUD = Style(thresholds=0.1, patch=True, few=True), Style((-8, 8), thresholds=0.01), Style((-30, 30), thresholds=-1)
# The first is the usual one. The others are for when the reference finds no real answer in it.
STYLES = (
    Style(),
    Style((0.1, 1), (1, 2), thresholds=0.1, padded=False),
    QUIET,
    Style((1, 255), (8, 32), rising=True),
    Style((-2, -0.1), (0, 1), thresholds=4),
    LOUD[-1]._replace(integers=(0, 0), padded=False),
)


def check_generation(inputs: Sequence[TensorInfo], shapes: Mapping[str, tuple[int, ...]], ranges: Ranges) -> None:
    """Refuse now whatever `generate` could not do for these inputs. `shapes` has all of the model's."""
    for name in ranges.keys() - shapes.keys() - {ALL_FLOATS}:
        raise InputError(f"--range names no input {name!r}: {suggest(name, shapes)}")
    for name in ranges.keys() - {info.name for info in inputs} - {ALL_FLOATS}:
        raise InputError(f"--range is for generated inputs, and {name!r} is given. Leave one of them out.")
    for info in inputs:
        if info.dtype is None:
            raise InputError(f"values for input {info.name!r} ({info}) cannot be generated. Give --inputs.")
        if math.prod(shapes[info.name]) > _MOST_ELEMENTS:
            raise InputError(
                f"input {info.name!r} would have over {_MOST_ELEMENTS:,} elements. Give a smaller --shape."
            )
        dtype = np.dtype(info.dtype)
        if bounds := range_for(info, ranges):
            if dtype.kind == "U":
                raise InputError(f"--range is for numbers, and input {info.name!r} holds strings.")
            low, high = bounds if dtype.kind == "f" else (math.ceil(bounds[0]), math.floor(bounds[1]))
            least, most = extremes(dtype)
            if not least <= low <= high <= most or math.isinf(high - low):
                raise InputError(
                    f"--range {bounds[0]:g}:{bounds[1]:g} does not fit input {info.name!r}, which is {dtype}."
                )
    if ALL_FLOATS in ranges and not any(np.dtype(info.dtype).kind == "f" for info in inputs):
        raise InputError("--range without a name is for float inputs, and none is generated. Write NAME=LOW:HIGH.")


def completed(model: ModelInfo, info: TensorInfo, role: InputRole, shapes: Mapping[str, tuple[int, ...]]) -> InputRole:
    """An input's role, with what its name and the other inputs say where the graph says nothing."""
    rank, is_float, is_alone = len(shapes[info.name]), "float" in (info.dtype or ""), len(shapes) == 1
    # A float "mask" of higher rank is as likely a picture or an additive bias.
    is_mask = role.mask or (is_named_mask(info) and (rank <= 2 or not is_float))
    role = replace(role, mask=is_mask and not (rank == 0 or role.table_size or is_alone))
    named = rank <= 1 and "int" in (info.dtype or "") and re.search("len(gth)?s?(?![a-z])", info.name.lower())
    if role.length == 0 or (named and role == InputRole()):
        sequences = [
            size
            for other in model.signature.inputs
            for declared, size in list(zip(other.shape or (), shapes[other.name], strict=False))[1:]
            if not isinstance(declared, int)
        ]
        sequences += [shape[1] for shape in shapes.values() if len(shape) > 1]
        return replace(role, length=next(iter(sequences), None))
    return role


def is_setting(shape: tuple[int, ...], shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether an input is a few numbers beside real data. They are parameters, which may not be changed freely."""
    return len(shape) <= 1 and math.prod(shape) <= MOST_SETTINGS and any(len(other) > 1 for other in shapes.values())


def generate(
    info: TensorInfo,
    shape: tuple[int, ...],
    role: InputRole,
    bounds: tuple[float, float] | None,
    style: Style,
    random: "np.random.Generator",
    *,
    first: bool,
) -> Array:
    """One input's values, within the user's `bounds` if there are any. The `first` draw takes the likeliest ones."""
    dtype = np.dtype(info.dtype)
    if bounds or not math.prod(shape):
        return np.asarray(_between(bounds or (0, 0), dtype, shape, random), dtype)
    values = np.array(_values(info, shape, role, style, random, first), object if dtype.kind == "U" else dtype)
    if style.few and (role.table_size or role.choices) and not (role.distinct or role.length) and shape:
        values = np.take_along_axis(values, random.integers(0, min(_FEW, shape[-1]), shape), -1)
    for place, column in role.columns.items():
        values[..., place] = _values(info, shape[:-1], column, style, random, first)
    sizes = [column.table_size or 1 for column in role.columns.values()]
    if role.distinct and len(sizes) == (shape or (0,))[-1] and math.prod(shape[:-1]) <= math.prod(sizes) < 2**62:
        places = random.choice(math.prod(sizes), shape[:-1], replace=False)
        values[...] = np.stack(np.unravel_index(places, sizes), -1)
    return np.asarray(values, dtype)


def vary(model: ModelInfo, inputs: Tensors, roles: Mapping[str, InputRole], ranges: Ranges) -> dict[str, Tensors]:
    """Other inputs of the same shapes, by a word for how they were made."""
    shapes = {name: array.shape for name, array in inputs.items()}
    free = {
        info.name: info
        for info in model.signature.inputs
        if info.name not in model.unused_inputs
        and not (roles[info.name].mask or roles[info.name].values or is_setting(shapes[info.name], shapes))
    }
    scaled, shifted = {}, {}
    for name, info in free.items():
        role, array = roles[name], inputs[name]
        listed = [bool(one.table_size or one.choices) for one in (role, *role.columns.values())]
        if array.dtype.kind == "f" and not any(listed):
            # Towards the middle of the valid range, so that the values stay inside it.
            low, high = range_for(info, ranges) or role.bounds or (0, 0)
            centre = 0 if low <= 0 <= high else (low + high) / 2
            scaled[name] = np.asarray(centre + (array - centre) * 0.1, dtype=array.dtype)
        # Ids and pixels stay valid when they change places. And many models ignore their input's scale.
        if array.ndim:
            shifted[name] = np.roll(array, array.shape[-1] if any(listed[1:]) else 1)
    return {
        word: inputs | changed
        for word, changed in (("scaled", scaled), ("shifted", shifted))
        if any(x.tobytes() != inputs[name].tobytes() for name, x in changed.items())
    }


def range_for(info: TensorInfo, ranges: Ranges) -> tuple[float, float] | None:
    is_float = (info.dtype or "").startswith("float")
    return ranges.get(info.name) or (ranges.get(ALL_FLOATS) if is_float else None)


def extremes(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _values(
    info: TensorInfo, shape: tuple[int, ...], role: InputRole, style: Style, random: "np.random.Generator", first: bool
) -> Array:
    dtype, count = np.dtype(info.dtype), math.prod(shape)
    if dtype.kind == "U":
        return _choose(role.choices or _WORDS, shape, random, first)
    least, most = extremes(dtype)
    if role.values:
        return np.asarray(np.clip(np.resize(role.values, shape), least, most))
    if role.length:
        return _lengths(int(min(role.length, most)), shape, random, padded=style.padded and (count > 1 or not first))
    if role.table_size:
        size = int(min(role.table_size - 1, most)) + 1
        low = min(max(math.ceil(role.bounds[0]), 0), size - 1) if role.bounds else 0
        if role.distinct:
            return low + _distinct(size - low, shape, random)
        return random.integers(low, size - 1, shape, endpoint=True)
    if role.mask:
        # PyTorch's key_padding_mask marks the padding; most others mark the tokens.
        marks_padding = "padding" in info.name.lower() if role.marks_padding is None else role.marks_padding
        # Booleans may be meant either way, and a row of nothing but padding has no one right answer.
        is_unsure = dtype.kind == "b" and role.marks_padding is None and not marks_padding
        mask = _padded_mask(shape, random, one_full=not is_unsure) if style.padded else np.ones(shape, bool)
        return ~mask if marks_padding else mask
    if choices := [choice for choice in role.choices if not isinstance(choice, str) and least <= choice <= most]:
        return _choose(choices, shape, random, first)
    if dtype.kind == "f":
        if role.bounds and len(shape) <= 1 and count <= MOST_SETTINGS:
            return _between(role.bounds, dtype, shape, random) * (style.thresholds if role.threshold else 1)
        bounds = _shared(role.bounds, style.floats)
        values = _between(bounds, dtype, shape, random) if bounds else random.standard_normal(shape, dtype=np.float32)
        if style.patch and shape and not bounds:
            return _faded(values)
        return np.sort(values) if style.rising and shape else values
    if dtype.kind == "b" and count == 1:
        return np.full(shape, True)
    if role.bounds or dtype.itemsize == 1:
        return _between(role.bounds or (least, most), dtype, shape, random)
    if re.search("token_?type|segment", info.name.lower()):
        return random.integers(0, 2, shape)
    return random.integers(style.integers[0], style.integers[1] + 1, shape)


def _faded(values: Array) -> Array:
    long_axes = [axis for axis, size in enumerate(values.shape) if axis and size >= 32]
    faded = values / 50
    band = [slice(None)] * values.ndim
    for axis, eighths in zip(reversed(long_axes), (1, 3, 3), strict=False):
        margin = values.shape[axis] * eighths // 8
        band[axis] = slice(margin, -margin)
    faded[tuple(band)] = values[tuple(band)]
    return faded


def _shared(own: tuple[float, float] | None, other: tuple[float, float] | None) -> tuple[float, float] | None:
    """What two ranges share, or else the second."""
    if own and other and max(own[0], other[0]) < min(own[1], other[1]) / 2:
        return max(own[0], other[0]), min(own[1], other[1])
    return other or own


def _between(
    bounds: tuple[float, float], dtype: np.dtype, shape: tuple[int, ...], random: "np.random.Generator"
) -> Array:
    if dtype.kind == "U":
        return np.zeros(shape, dtype)
    low, high = (min(max(end, extremes(dtype)[0]), extremes(dtype)[1]) for end in bounds)
    if dtype.kind == "f":
        return random.uniform(low, high, shape)
    return random.integers(math.ceil(low), max(math.floor(high), math.ceil(low)), shape, dtype, endpoint=True)


def _choose(
    choices: Sequence[float | str], shape: tuple[int, ...], random: "np.random.Generator", first: bool
) -> Array:
    """Each choice about as often as the others. A lone value is the first choice at first, and then another."""
    count = math.prod(shape)
    if count == 1:
        return np.full(shape, choices[0 if first or len(choices) == 1 else int(random.integers(1, len(choices)))])
    places = random.permutation(np.resize(random.permutation(len(choices)), count))
    return np.take(choices, places).reshape(shape)


def _distinct(size: int, shape: tuple[int, ...], random: "np.random.Generator") -> Array:
    """Indices that all differ or, if there are too many for that, differ along every axis that is short enough."""
    if math.prod(shape) <= size:
        return random.choice(size, shape, replace=False)
    return np.asarray(random.permutation(size)[np.indices(shape).sum(0) % size])


def _lengths(full: int, shape: tuple[int, ...], random: "np.random.Generator", *, padded: bool) -> Array:
    """Lengths that fall, as packed sequences need. Of several, the first is the full one."""
    if not padded:
        return np.full(shape, full)
    lengths = np.sort(random.integers((full + 1) // 2, max(full - 1, (full + 1) // 2), math.prod(shape), endpoint=True))
    if lengths.size > 1:
        lengths[-1] = full
    return lengths[::-1].reshape(shape)


def _padded_mask(shape: tuple[int, ...], random: "np.random.Generator", *, one_full: bool) -> Array:
    """A mask of tokens, then padding. There is always some padding, so that an ignored mask shows."""
    if not shape:
        return np.array(True)
    length = shape[-1]
    kept = random.integers((length + 1) // 2, max(length - 1, (length + 1) // 2), (*shape[:-1], 1), endpoint=True)
    if kept.size > 1 and one_full:
        kept.flat[0] = length
    return np.arange(length) < kept
