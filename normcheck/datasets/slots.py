"""A model's inputs as a data set fills them, and the filling of one from arrays of numbers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, islice
from typing import Any

import numpy as np

from normcheck.datasets.labels import numbers
from normcheck.datasets.source import Chunk, Unreadable
from normcheck.errors import InputError, quoted
from normcheck.formats.base import InputRole, ModelInfo
from normcheck.runtimes.values import from_bfloat16_bits, to_bfloat16_bits
from normcheck.schema.spec import JobSpec
from normcheck.signature import Array, Dimension, TensorInfo
from normcheck.tensors.image import layout_of
from normcheck.tensors.preprocessing import Size
from normcheck.tensors.sets import EVERY_TENSOR


@dataclass(frozen=True)
class Slot:
    """One input, with the sizes that `--shape` and the model's file give to its open axes."""

    info: TensorInfo
    # Its own name, and then its other ones.
    names: tuple[str, ...]
    # How it would hold pictures: NCHW or NHWC.
    layout: str
    # How `--layout` says that arrays hold them.
    stated_layout: str | None
    # The scale and the zero point of an input whose integers stand for real values.
    quantised: tuple[float, int] | None = None

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def dtype(self) -> str:
        return self.info.as_held().dtype or "float32"

    def cast(self, values: Array) -> Array:
        """The values in the input's type. Those that would change by more than rounding are refused."""
        if self.quantised and values.dtype != self.dtype:
            scale, zero = self.quantised
            limits = np.iinfo(self.dtype)
            return np.clip(np.round(values / scale) + zero, limits.min, limits.max).astype(self.dtype)
        if self.info.dtype == "bfloat16":
            return from_bfloat16_bits(to_bfloat16_bits(values.astype(np.float32)))
        if values.dtype == self.dtype or (self.info.dtype is None and values.dtype != np.float64):
            return values
        with np.errstate(all="ignore"):
            array = values.astype(self.dtype)
        wrong = np.isinf(array) & np.isfinite(values) if array.dtype.kind == "f" else array != values
        if wrong.any():
            raise InputError(f"its value {values[wrong][0]} does not fit input {self.name!r}, which is {self.dtype}.")
        return array


def slots_of(model: ModelInfo, spec: JobSpec, usual_layout: str, aliases: Mapping[str, str]) -> list[Slot]:
    """What `--shape` says of other models' inputs is passed over, since one job feeds several."""
    slots, model = [], model if model.default_shapes else model.with_open_shapes()
    for info in model.signature.inputs:
        names = tuple(dict.fromkeys((info.name, aliases.get(info.name, info.name))))
        asked = next((spec.shapes[name] for name in names if name in spec.shapes), None)
        shape = info.shape if info.shape is not None else asked and (None,) * len(asked)
        # A default batch is for training.
        given = {axis: size for axis, size in enumerate(model.default_shapes.get(info.name, ())) if axis}
        given |= {
            axis % len(shape): size for axis, size in model.roles.get(info.name, InputRole()).sizes.items() if shape
        }
        for axis, symbol in enumerate(shape or ()):
            named = spec.shapes.get(str(symbol)) or (spec.shapes.get("batch") if not axis else None)
            if asked and len(asked) == len(shape or ()):
                given[axis] = asked[axis]
            elif named and len(named) == 1:
                given[axis] = named[0]
        sizes = (size if isinstance(size, int) else given.get(axis) or size for axis, size in enumerate(shape or ()))
        sized = replace(info, shape=None if shape is None else tuple(sizes))
        layout = layout_of(sized, layout_by_channels(sized.shape or ()) or usual_layout)
        stated = next((spec.layouts[name] for name in (*names, EVERY_TENSOR) if name in spec.layouts), None)
        slots.append(Slot(sized, names, layout, stated, model.quantised.get(info.name)))
    return slots


def layout_by_channels(shape: Sequence[Dimension]) -> str | None:
    """The layout of a shape whose last three axes have a picture's number of channels at only one end."""
    for channels in (3, 1, 4) if len(shape) > 2 else ():
        if channels in (shape[-3], shape[-1]):
            return None if shape[-3] == shape[-1] else "NCHW" if shape[-3] == channels else "NHWC"
    return None


@dataclass
class Prepared:
    """The samples of one chunk. Each list has an entry for each, which means nothing for one that has `failed`."""

    # The index of the first, and the places of all in their source.
    start: int
    places: Array
    inputs: dict[str, Sequence[Any] | Array] = field(default_factory=dict)
    labels: Sequence[Any] | None = None
    tokens: Sequence[int | None] | None = None
    file_sizes: Sequence[Size | None] | None = None
    fed_sizes: Sequence[Size | None] | None = None
    peak: float | None = None
    # Why each cannot be read, by its position in the chunk.
    failed: dict[int, str] = field(default_factory=dict)


class Filler(ABC):
    """Makes some of a model's inputs from some of a data set's columns."""

    slots: Sequence[Slot]
    columns: Sequence[str]
    # Whether the first axis of those inputs is the batch. If so, a sample's arrays lack it.
    batched: bool
    # What it does, in words.
    said: str | None = None

    @abstractmethod
    def fill(self, chunk: Chunk, into: Prepared) -> None: ...


def usable(cell: Any, column: str) -> Any:
    if cell is None or isinstance(cell, Unreadable):
        raise InputError(cell.reason if cell else f"its {column!r} is empty.")
    return cell


def array_of(cell: Any, column: str) -> Array:
    if (array := numbers(usable(cell, column))) is None:
        wanted = "a list of numbers of one shape" if isinstance(cell, list) else f"a number: {str(cell)[:40]!r}"
        raise InputError(f"its {column!r} is not {wanted}.")
    return array


class ArrayFiller(Filler):
    """An input from one column, or from several that each hold one number of it."""

    def __init__(self, slot: Slot, columns: Sequence[str], first: tuple[int, ...]) -> None:
        """`first` is the shape of the first sample."""
        self.slots, self.columns = [slot], columns
        self._slot, self._layouts, shape = slot, (slot.stated_layout, slot.layout), slot.info.shape
        self.batched = shape is None or (bool(shape) and _fit(first, shape[1:], self._layouts) is not None)
        if len(columns) > 1:
            self.said = f"the columns {quoted(columns)}, in that order"
        self._wanted = shape[1:] if shape and self.batched else shape
        if _fit(first, self._wanted, self._layouts) is None:
            named = repr(columns[0]) if len(columns) == 1 else f"the columns {columns[0]!r} to {columns[-1]!r}"
            fix = "Save it in that shape, or resize its pictures with --image-size." if len(first) > 1 else ""
            raise InputError(
                f"each sample of {named} is {list(first)}, and input {slot.name!r} is {slot.info}. "
                + (fix or "Save one column for each of its values, or one list of them.")
            )

    def fill(self, chunk: Chunk, into: Prepared) -> None:
        whole = [numbers(chunk[key]) for key in self.columns]
        try:
            if all(array is not None for array in whole):
                into.inputs[self._slot.name] = self._fitted([array for array in whole if array is not None])
                return
        except InputError:  # each sample is then tried alone, to find those at fault
            pass
        arrays: list[Array | None] = [None] * len(into.places)
        for at in range(len(arrays)):
            try:
                arrays[at] = self._fitted([array_of(chunk[key][at], key)[None] for key in self.columns])[0, ...]
            except InputError as error:
                into.failed.setdefault(at, str(error))
        into.inputs[self._slot.name] = arrays

    def _fitted(self, columns: list[Array]) -> Array:
        if len(columns) > 1 and any(array.ndim > 1 for array in columns):
            raise InputError("it has a list where a number belongs.")
        values = columns[0] if len(columns) == 1 else np.stack(columns, axis=1)
        if (way := _fit(values.shape[1:], self._wanted, self._layouts)) is None or not values.size:
            raise InputError(f"it is {list(values.shape[1:])}, and input {self._slot.name!r} is {self._slot.info}.")
        axes, shape = way
        return self._slot.cast(values.transpose(0, *(axis + 1 for axis in axes)).reshape(len(values), *shape))


class StringFiller(Filler):
    """An input that takes text as it is."""

    def __init__(self, slot: Slot, column: str) -> None:
        self.slots, self.columns = [slot], [column]
        self.batched = slot.info.shape != ()
        self._shape = (1,) * len((slot.info.shape or ())[1:])

    def fill(self, chunk: Chunk, into: Prepared) -> None:
        arrays: list[Array | None] = [None] * len(into.places)
        for at, cell in enumerate(chunk[self.columns[0]]):
            try:
                array = np.array(usable(cell, self.columns[0]), str)
                arrays[at] = array if array.ndim else array.reshape(self._shape)
            except ValueError as error:
                into.failed.setdefault(at, str(error))
        into.inputs[self.slots[0].name] = arrays


def _fit(
    shape: tuple[int, ...], wanted: tuple[Dimension, ...] | None, layouts: tuple[str | None, str]
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """How a sample gets a wanted shape: the order of its axes, and then its sizes. None if that is not clear.

    `layouts` are the sample's, if the user has stated it, and the input's.
    """
    same = tuple(range(len(shape)))
    if wanted is None:
        return same, shape
    orders = [same]
    if len(shape) == len(wanted) == 3:
        own, its = layouts[0] or layout_by_channels(shape), layouts[1]
        if own and own != its:
            moved = (2, 0, 1) if its == "NCHW" else (1, 2, 0)
            # An array that fits as it is stays so, unless it is said to lie otherwise or has three colours.
            orders.insert(0 if layouts[0] or 3 in (shape[0], shape[2]) else 1, moved)
    for axes in orders:
        if (sizes := _but_for_ones([shape[axis] for axis in axes], wanted)) is not None:
            return axes, sizes
    fixed = tuple(size for size in wanted if isinstance(size, int))
    is_flat = min(sum(size != 1 for size in one) for one in (shape, fixed)) <= 1
    return (same, fixed) if is_flat and len(fixed) == len(wanted) and math.prod(fixed) == math.prod(shape) else None


def _but_for_ones(sizes: Sequence[int], wanted: Sequence[Dimension]) -> tuple[int, ...] | None:
    """The wanted shape with these sizes in it, if only axes of size 1 must come or go. Open axes fill from the end."""
    for own in (sizes, [size for size in sizes if size != 1]):
        for axes in islice(combinations(reversed(range(len(wanted))), len(own)), 100):
            placed = dict(zip(reversed(axes), own, strict=True))
            shape = tuple(placed.get(axis, 1) for axis in range(len(wanted)))
            if all(size == fixed or not isinstance(fixed, int) for size, fixed in zip(shape, wanted, strict=True)):
                return shape
    return None
