"""Other values for a set of inputs, the user's own too, that may send a branch in Python code the other way."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest

import numpy as np

from normcheck.formats.base import InputRole
from normcheck.signature import Array, TensorInfo, Tensors
from normcheck.tensors.drawing import Drawer
from normcheck.tensors.generate import extremes, range_for

_MOST_THRESHOLDS = 3


def steered(
    drawer: Drawer, inputs: Tensors, names: Sequence[str], thresholds: Collection[float], magnitude: float
) -> Iterator[Tensors]:
    """The inputs with other values for those named, the mildest first.

    The branch compares something of this `magnitude`, which was computed from them, with the `thresholds`.
    """
    roles, numbers = drawer.roles(drawer.first), sorted(thresholds, key=abs, reverse=True)[:_MOST_THRESHOLDS]
    random = np.random.default_rng(drawer.options.seed)

    def changes(name: str) -> Iterator[Tensors]:
        array, role = inputs[name], roles[name]
        if array.dtype.kind not in "biuf" or not array.size:
            return
        least, most = range_for(TensorInfo.of(name, array), drawer.options.ranges) or _valid(array, role)
        if array.dtype.kind == "b" or (np.isin(array, (0, 1)).all() and (role.mask or array.dtype.kind != "f")):
            others: Iterable[Array] = [
                *_masks(array),
                *([] if role.mask or array.dtype.kind == "b" else _integers(array, numbers)),
            ]
        else:
            others = (
                _floats(array, numbers, magnitude, random) if array.dtype.kind == "f" else _integers(array, numbers)
            )
        seen = {array.tobytes()}
        for other in others:
            # Infinities are masks, and stay where they are.
            other = np.where(np.isfinite(array), np.clip(other, least, most), array).astype(array.dtype)
            if other.tobytes() not in seen:
                seen.add(other.tobytes())
                yield {name: other}

    for row in zip_longest(*map(changes, names)):
        yield from (drawer.representable(inputs | change) for change in row if change)


def _valid(array: Array, role: InputRole) -> tuple[float, float]:
    if role.table_size or role.length:
        return (0, role.table_size - 1) if role.table_size else (1, max(role.length or 0, float(array.max())))
    return extremes(array.dtype)


def _masks(array: Array) -> Iterator[Array]:
    """With padding at the end, and with none. A mask that hides everything comes last, as few models take it."""
    first = bool(array.flat[0])
    if array.ndim:
        yield (np.arange(array.shape[-1]) < (array.shape[-1] + 1) // 2) == np.full(array.shape, first)
    yield np.full(array.shape, first)
    yield np.full(array.shape, not first)


def _floats(array: Array, numbers: Sequence[float], magnitude: float, random: np.random.Generator) -> Iterator[Array]:
    x = np.where(np.isfinite(array), array, 0).astype(np.float64)
    yield -x
    # Well past each threshold, where rounding cannot change the side.
    for ratio in (abs(n) / magnitude for n in numbers if n and magnitude):
        factor = 2 * ratio if ratio >= 1 else ratio / 2
        yield from (x * factor, x * -factor)
    yield from (np.abs(x), -np.abs(x), x * 10, x / 10)
    for n in dict.fromkeys([*numbers, 0]):
        yield from (n + side * (abs(n) / 2 + 0.5) + x / (10 * np.abs(x).max() or 1) for side in (1, -1))
    yield from (random.standard_normal(x.shape) * scale * (x.std() or 1) for scale in (1, 1, 4, 4))
    yield from (x * 100, x * -100, x / 1000, x * 1000)
    yield from _with_values(x, [*numbers, 0])


def _integers(array: Array, numbers: Sequence[float]) -> Iterator[Array]:
    x = array.astype(np.float64)
    yield from _with_values(x, [n + step for step in (0, 1, -1) for n in numbers])
    yield from (x // 2, x + 1, x - 1, x * 2, np.ones_like(x), np.zeros_like(x))


def _with_values(x: Array, values: Sequence[float]) -> Iterator[Array]:
    """Each value at the end of every row, as padding is, and then everywhere."""
    for value in dict.fromkeys(values):
        if x.ndim and x.shape[-1] > 1:
            yield np.where(np.arange(x.shape[-1]) == x.shape[-1] - 1, value, x)
        yield np.full(x.shape, value)
