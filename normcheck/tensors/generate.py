"""Inputs from a seed, valid for the model and likely to show a fault."""

import math
import re
from collections.abc import Mapping

import numpy as np

from normcheck.errors import InputError, suggest
from normcheck.formats.base import InputRole, ModelInfo
from normcheck.signature import Array, TensorInfo, Tensors

Ranges = Mapping[str, tuple[float, float]]
ALL_FLOATS = "*"
_MOST_ELEMENTS = 2**31
_MOST_PARAMETERS = 8


def check_generation(model: ModelInfo, shapes: Mapping[str, tuple[int, ...]], ranges: Ranges) -> None:
    """Refuse now whatever `generate` could not do."""
    for name in ranges.keys() - shapes.keys() - {ALL_FLOATS}:
        raise InputError(f"--range names no input {name!r}: {suggest(name, shapes)}")
    for info in model.signature.inputs:
        if info.dtype in (None, "str"):
            raise InputError(f"values for input {info.name!r} ({info}) cannot be generated. Give --inputs.")
        if math.prod(shapes[info.name]) > _MOST_ELEMENTS:
            raise InputError(
                f"input {info.name!r} would have over {_MOST_ELEMENTS:,} elements. Give a smaller --shape."
            )
        dtype = np.dtype(info.dtype)
        if bounds := _range_for(info, ranges):
            low, high = bounds if dtype.kind == "f" else (math.ceil(bounds[0]), math.floor(bounds[1]))
            least, most = _extremes(dtype)
            if not least <= low <= high <= most or math.isinf(high - low):
                raise InputError(
                    f"--range {bounds[0]:g}:{bounds[1]:g} does not fit input {info.name!r}, which is {dtype}."
                )
    if ALL_FLOATS in ranges and not any(np.dtype(info.dtype).kind == "f" for info in model.signature.inputs):
        raise InputError("--range without a name is for float inputs, and the model has none. Write NAME=LOW:HIGH.")


def generate(
    model: ModelInfo, shapes: Mapping[str, tuple[int, ...]], ranges: Ranges, seed: int, draw: int = 0
) -> Tensors:
    tensors = {}
    for position, info in enumerate(model.signature.inputs):
        random = np.random.default_rng([seed, draw, position])
        values = _values(model, info, shapes[info.name], _range_for(info, ranges), random)
        tensors[info.name] = np.asarray(values, dtype=info.dtype)
    return tensors


def vary(model: ModelInfo, inputs: Tensors, ranges: Ranges) -> dict[str, Tensors]:
    """Other inputs of the same shapes, by a word for how they were made."""
    has_data = any(array.ndim > 1 for array in inputs.values())
    free = {
        info.name: info
        for info in model.signature.inputs
        if info.name not in model.unused_inputs
        and not _is_mask(model, info, inputs[info.name].ndim)
        # Beside real data, a few numbers are parameters, such as scales or sizes, that may not be changed freely.
        and not (has_data and inputs[info.name].ndim <= 1 and inputs[info.name].size <= _MOST_PARAMETERS)
    }
    scaled = {}
    for name, info in free.items():
        if inputs[name].dtype.kind == "f" and not model.roles.get(name, InputRole()).table_size:
            # Towards the middle of the user's range, so that the values stay inside it.
            low, high = _range_for(info, ranges) or (0, 0)
            centre = 0 if low <= 0 <= high else (low + high) / 2
            scaled[name] = np.asarray(centre + (inputs[name] - centre) * 0.1, dtype=inputs[name].dtype)
    # Ids and pixels stay valid when they change places. And many models ignore their input's scale.
    shifted = {name: np.roll(inputs[name], 1) for name in free if inputs[name].ndim}
    return {
        word: inputs | changed
        for word, changed in (("scaled", scaled), ("shifted", shifted))
        if any(x.tobytes() != inputs[name].tobytes() for name, x in changed.items())
    }


def _range_for(info: TensorInfo, ranges: Ranges) -> tuple[float, float] | None:
    is_float = (info.dtype or "").startswith("float")
    return ranges.get(info.name) or (ranges.get(ALL_FLOATS) if is_float else None)


def _extremes(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _values(
    model: ModelInfo,
    info: TensorInfo,
    shape: tuple[int, ...],
    bounds: tuple[float, float] | None,
    random: "np.random.Generator",
) -> Array:
    dtype, role = np.dtype(info.dtype), model.roles.get(info.name, InputRole())
    if bounds and dtype.kind == "f":
        return random.uniform(*bounds, shape)
    if bounds:
        return random.integers(math.ceil(bounds[0]), math.floor(bounds[1]), shape, dtype, endpoint=True)
    if role.table_size:
        return random.integers(0, int(min(role.table_size - 1, _extremes(dtype)[1])), shape, endpoint=True)
    if _is_mask(model, info, len(shape)):
        mask = _padded_mask(shape, random)
        # PyTorch's key_padding_mask marks the padding; the others mark the tokens.
        return ~mask if "padding" in info.name.lower() else mask
    if dtype.kind == "f":
        # Signed, or Relu would look like Identity.
        return random.standard_normal(shape, dtype=np.float32)
    if dtype.itemsize == 1:
        least, most = _extremes(dtype)
        return random.integers(int(least), int(most), shape, endpoint=True)
    if re.search("token_?type|segment", info.name.lower()):
        return random.integers(0, 2, shape)
    # Small and positive is valid for most other uses: divisors, lengths, counts.
    return random.integers(1, 9, shape)


def _is_mask(model: ModelInfo, info: TensorInfo, rank: int) -> bool:
    role = model.roles.get(info.name, InputRole())
    if rank == 0 or role.table_size or len(model.signature.inputs) == 1:
        return False
    # A float "mask" of higher rank is as likely a picture or an additive bias.
    named = bool(re.search("masks?(?![a-z])", info.name.lower())) and (
        rank <= 2 or not (info.dtype or "").startswith("float")
    )
    return named or role.mask


def _padded_mask(shape: tuple[int, ...], random: "np.random.Generator") -> Array:
    """A mask of tokens, then padding. There is always some padding, so that an ignored mask shows."""
    length = shape[-1]
    kept = random.integers((length + 1) // 2, max(length - 1, (length + 1) // 2), (*shape[:-1], 1), endpoint=True)
    if kept.size > 1:
        kept.flat[0] = length
    return np.arange(length) < kept
