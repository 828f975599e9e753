"""The values that numpy has no type for, as plain arrays: bfloat16, and ONNX's sequences, maps and optionals.

bfloat16 is held as float32, which loses nothing. A container is held as one array of all its elements. Its structure,
which is its lengths, keys and shapes, goes with the array and must be equal on both sides.
"""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from normcheck.signature import Array

# Phrases such as "length 3" and "key 'cat'", in a fixed order. A tensor has none.
Structure: TypeAlias = tuple[str, ...]


def as_array(value: object) -> Array:
    """What a runtime gave or a file held, as one array. Anything else raises `TypeError`."""
    if value is None:
        return with_structure(np.zeros(0, np.float32), ["no value"])
    if isinstance(value, Mapping):
        keys = sorted(value, key=_key)
        # A file may hold a map's numbers as tensors of one element.
        items = [
            item.reshape(()) if isinstance(item := value[key], np.ndarray) and item.size == 1 else item for key in keys
        ]
        return _joined(items, [f"{len(keys)} keys", *(f"key {_key(key)!r}" for key in keys)])
    if isinstance(value, list | tuple):
        return _joined(value, [f"length {len(value)}"])
    if not isinstance(value, np.ndarray | np.generic | int | float | str | bytes):
        raise TypeError(f"a {type(value).__name__}")
    array = np.asarray(value)
    if array.dtype.kind in "OST":
        return np.array(array.tolist(), dtype=str).reshape(array.shape)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if not issubclass(array.dtype.type, np.bool_ | np.integer | np.floating | np.str_):
        raise TypeError(str(array.dtype))
    return array


def _key(key: object) -> int | str:
    return key.decode() if isinstance(key, bytes) else str(key) if isinstance(key, str) else int(str(key))


def _joined(items: list[object] | tuple[object, ...], structure: list[str]) -> Array:
    """Items that are alike are stacked, so that a classifier's maps become rows of scores. Others are concatenated."""
    parts = [as_array(item) for item in items]
    forms = [(*structure_of(part), f"an item of shape {list(part.shape)}") for part in parts]
    if len(set(forms)) == 1:
        array, structure = np.stack(parts), [*structure, *forms[0]]
    else:
        array = np.concatenate([part.ravel() for part in parts]) if parts else np.zeros(0, np.float32)
        structure = [*structure, *(phrase for form in forms for phrase in form)]
    # Runtimes give a map's float32 values as Python's floats.
    if parts and all(type(item) is float for item in items):
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float32)
        array = narrow if np.array_equal(narrow, array, equal_nan=True) else array
    return with_structure(array, structure)


def structure_of(array: Array) -> Structure:
    metadata = array.dtype.metadata
    return metadata.get("structure", ()) if metadata else ()


def with_structure(array: Array, structure: Iterable[str]) -> Array:
    """A view with this structure, or with none. It lies in the dtype, so copies keep it, but `.npy` files do not."""
    structure = tuple(structure)
    if structure == structure_of(array):
        return array
    return array.view(np.dtype(array.dtype.str, metadata={"structure": structure}) if structure else array.dtype.str)


def identical(one: Array, other: Array) -> bool:
    return (one.dtype, structure_of(one)) == (other.dtype, structure_of(other)) and np.array_equal(one, other)


def structure_difference(got: Array, expected: Array) -> tuple[str, str] | None:
    """The first phrases that differ. A plain array, as a user may store for a container, has none to compare."""
    pairs = zip(structure_of(got), structure_of(expected), strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def from_bfloat16_bits(bits: Array) -> Array:
    """Widen an array of any 2-byte type whose bytes are bfloat16 values."""
    return np.asarray(bits.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def to_bfloat16_bits(values: Array) -> Array:
    """Round to the nearest bfloat16, with ties to even, and give its bits."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16, order="C")
