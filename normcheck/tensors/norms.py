"""All norms of one difference, in float64, in one pass and in constant memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from normcheck.signature import Array

# Fits the cache, and stays under the size at which OpenBLAS starts threads that go on spinning.
_BLOCK = 8192
# The least that models use to mask a logit is -10000.
_MASK_FROM = 9000
_FEW_CLASSES = 32


class Masks(NamedTuple):
    """Large values, such as -1e9, that would dwarf every relative limit. Each is held to its own size."""

    # The size from which they count.
    bar: float
    # How far one may be off, as a share of itself.
    rtol: float
    # A large positive value counts only as a fill, such as the distance to what is out of reach: it is repeated.
    fill: float = math.inf

    def cover(self, array: Array) -> Array:
        return np.asarray((array <= -self.bar) | ((array >= self.fill) & (array < math.inf)))


@dataclass
class Difference:
    """The norms of the difference of two arrays, over the elements that are finite on both sides."""

    compared: int = 0
    # NaN against anything but NaN, an infinity against anything but the same infinity.
    nonfinite_mismatches: int = 0
    # Elements outside `atol + rtol * |expected|`.
    outside: int = 0
    l1: float = 0.0
    linf: float = 0.0
    # Infinite where the expected output is all zeros and the target's is not.
    l2_rel: float = 0.0
    cosine: float | None = None
    rms: float = 0.0
    expected_rms: float = 0.0
    max_expected: float = 0.0
    # A flat index: the first non-finite mismatch, or else the largest difference.
    worst: int | None = None


def measure(
    got: Array,
    expected: Array,
    tolerance: tuple[float, float] | None = None,
    *,
    masks: Masks | None = None,
    chosen: Callable[[int, int], Array] | None = None,
) -> Difference:
    """Measure how far two arrays of one shape lie apart.

    `tolerance` is (rtol, atol). The values of `masks` count as zeros where both sides agree on them.
    `chosen` says which elements of a flat range count at all.
    """
    result = Difference()
    got, expected = got.reshape(-1), expected.reshape(-1)
    whole = got.dtype.kind in "iub" and expected.dtype.kind in "iub"
    scale = _scale(got, expected)
    total = d_squared = got_squared = expected_squared = product = 0.0
    first_nonfinite = None
    with np.errstate(all="ignore"):
        for start in range(0, got.size, _BLOCK):
            raw_got, raw_expected = got[start : start + _BLOCK], expected[start : start + _BLOCK]
            if chosen:
                keep = chosen(start, start + raw_got.size)
                raw_got, raw_expected = raw_got[keep], raw_expected[keep]
                if not raw_got.size:
                    continue
            g, e = raw_got.astype(np.float64), raw_expected.astype(np.float64)
            if masks:
                agreeing = masks.cover(e) & (np.abs(g - e) <= np.abs(e) * masks.rtol)
                g[agreeing] = e[agreeing] = 0
            d = _whole_distance(raw_got, raw_expected) if whole else np.abs(g - e)
            finite_count = d.size
            largest = int(d.argmax())  # NaN counts as largest
            if not math.isfinite(d[largest]):
                finite = np.isfinite(g) & np.isfinite(e)
                wrong = ~(finite | (g == e) | (np.isnan(g) & np.isnan(e)))
                if first_nonfinite is None and wrong.any():
                    first_nonfinite = start + int(wrong.argmax())
                result.nonfinite_mismatches += int(wrong.sum())
                finite_count = int(finite.sum())
                g, e, d = (np.where(finite, values, 0.0) for values in (g, e, d))
                largest = int(np.where(finite, d, -1.0).argmax())
            result.compared += finite_count
            if finite_count and (result.worst is None or d[largest] > result.linf):
                result.linf, result.worst = float(d[largest]), start + largest
            magnitude = np.abs(e)
            result.max_expected = max(result.max_expected, float(magnitude.max()))
            if tolerance and d[largest] > tolerance[1]:
                result.outside += int(np.count_nonzero(d > tolerance[1] + tolerance[0] * magnitude))
            if scale != 1:
                g, e, d = g / scale, e / scale, d / scale
            total += float(d.sum())
            d_squared += float(d @ d)
            got_squared += float(g @ g)
            expected_squared += float(e @ e)
            product += float(g @ e)
    if first_nonfinite is not None:
        result.worst = first_nonfinite
    if result.compared:
        result.l1 = total / result.compared * scale
        result.rms, result.expected_rms = (
            math.sqrt(x / result.compared) * scale for x in (d_squared, expected_squared)
        )
    if result.linf:
        result.l2_rel = math.sqrt(d_squared / expected_squared) if expected_squared else math.inf
    if got_squared and expected_squared:
        result.cosine = max(-1.0, min(1.0, product / math.sqrt(got_squared) / math.sqrt(expected_squared)))
    return result


def top_agreement(got: Array, expected: Array, k: int = 1) -> float | None:
    """The share of the target's k largest elements that are among the expected k largest, ties included.

    Rows run along the last axis longer than 1. A row that is all one value ranks nothing, unless it should be so.
    """
    classes = next((size for size in reversed(expected.shape) if size != 1), 0)
    if not (classes and expected.size):
        return None
    k, step = min(k, classes), max(1, 16 * _BLOCK // classes)
    got, expected = got.reshape(-1, classes), expected.reshape(-1, classes)
    shared = 0
    for row in range(0, len(got), step):
        g, e = got[row : row + step], expected[row : row + step]
        if k == 1 and classes < _FEW_CLASSES:  # numpy is slow along a short axis
            chosen, bar = g.argmax(1)[:, None], reduce(np.maximum, e.T)[:, None]
        elif k == 1:
            chosen, bar = g.argmax(1)[:, None], e.max(1, keepdims=True)
        else:
            chosen, bar = np.argpartition(g, -k, axis=1)[:, -k:], np.partition(e, -k, axis=1)[:, -k, None]
        picked = np.take_along_axis(e, chosen, 1)
        # Elements that tie with the k-th may fill only the places that the larger ones leave.
        tied = np.minimum((picked == bar).sum(1), k - (e > bar).sum(1)) if k > 1 else (picked == bar)[:, 0]
        hits = ((picked > bar) | (picked != picked)).sum(1) + tied
        rows = np.flatnonzero(g[:, 0] == g[:, -1])
        hits[rows[(g[rows] == g[rows, :1]).all(1) & (e[rows] != e[rows, :1]).any(1)]] = 0
        shared += int(hits.sum())
    return shared / (len(got) * k)


def find_masks(expected: Array, rtol: float) -> Masks | None:
    """An array's mask values, if it has any that dwarf the rest."""
    if expected.dtype.kind != "f" or not expected.size:
        return None
    top = float(expected.max())
    is_fill = _MASK_FROM <= top < math.inf and np.count_nonzero(expected == top) > 1
    if expected.min() > -_MASK_FROM and not is_fill:  # NaN goes on
        return None
    largest = _largest(expected)
    masks = Masks(max(_MASK_FROM, largest / 4), rtol, top * (1 - rtol) if is_fill else math.inf)
    return masks if 0 < _largest(expected, masks) * 100 < largest else None


def in_order(array: Array, axis: int | None) -> Array:
    """The array sorted along an axis whose order means nothing. With no such axis it stays as it is."""
    return np.sort(array, axis) if axis is not None and -array.ndim <= axis < array.ndim else array


def _largest(array: Array, masks: Masks | None = None) -> float:
    """The largest size of the finite elements that are no mask values."""
    flat = array.reshape(-1)
    blocks = (flat[start : start + 8 * _BLOCK] for start in range(0, flat.size, 8 * _BLOCK))
    kept = ((x, np.isfinite(x) & ~masks.cover(x) if masks else np.isfinite(x)) for x in blocks)
    return max((float(np.abs(x).max(where=counts, initial=0)) for x, counts in kept), default=0)


def _whole_distance(got: Array, expected: Array) -> Array:
    """The distance of integers, taken by halves, since float64 cannot tell neighbours apart above 2**53."""

    def halves(values: Array) -> tuple[Array, Array]:
        wide = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64)
        return (wide >> 32).astype(np.float64), (wide & 0xFFFFFFFF).astype(np.float64)

    (got_high, got_low), (expected_high, expected_low) = halves(got), halves(expected)
    distance: Array = np.abs((got_high - expected_high) * 2.0**32 + (got_low - expected_low))
    return distance


def _scale(*arrays: Array) -> float:
    """A divisor that keeps squares inside float64. Only float64 data can be large or small enough to need one."""
    largest = max((_largest(array) for array in arrays if array.dtype == np.float64), default=0)
    return largest if largest > 1e100 or 0 < largest < 1e-100 else 1.0
