"""The rounding floor: how far a model's outputs move when every tensor in it is rounded once.

It is never less than one rounding of the output, or of 1 if that is all zeros. Slices that are 30 times smaller than
the output's largest get a floor of their own. So do masks, such as -1e9 or a repeated 1e9: each is held to the simple
rule's `l2_rel` of its own size.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from normcheck.records.folder import RecordedArray
from normcheck.signature import Array
from normcheck.tensors.norms import Difference, Masks, find_masks, measure

# The bits of float32 that each precision lacks.
DROPPED_BITS = {"f32": 0, "tf32": 13, "f16": 13, "bf16": 16}
# The default rule where there is no floor, relative to the output's scale.
SIMPLE_LIMITS = {
    "f32": {"l2_rel": 2e-5, "rel_max": 1e-4},
    "tf32": {"l2_rel": 4e-3, "rel_max": 2e-2},
    "f16": {"l2_rel": 4e-3, "rel_max": 2e-2},
    "bf16": {"l2_rel": 3e-2, "rel_max": 1e-1},
}
_MINOR_RATIO, _LEAST_SLICE = 30, 32
_BLOCK = 2**18


@dataclass(frozen=True)
class Floor:
    """One output's rounding floor, as a root mean square and as a maximum."""

    rms: float
    linf: float
    # How many floors a right answer may be off.
    allowed: float
    # The coarsest precision that it simulates.
    precision: str = "f32"
    # An output may join large and small things, such as boxes and scores. The slices along this axis that stay
    # below this size have a floor of their own.
    minor_axis: int = 0
    minor_below: float = 0
    minor_rms: float = 0
    minor_linf: float = 0
    # Whether quantisers lie upstream.
    quantised: bool = False

    def multiple(self, whole: Difference, got: Array, expected: Array, masks: Masks | None) -> float:
        """The error in floors."""
        found = max(whole.rms / self.rms, whole.linf / self.linf)
        if self.minor_rms and self.minor_axis < expected.ndim:
            minor = measure_minor(got, expected, masks, self.minor_axis, self.minor_below)
            found = max(found, minor.rms / self.minor_rms, minor.linf / self.minor_linf)
        return found


@dataclass(frozen=True)
class Jumps:
    """What rounding did to one output by a jump, such as a tie that tips or an integer that is one step off."""

    # The elements that it moved by more than `limit`, which is what the rule allows.
    moved: RecordedArray
    limit: float
    # The largest errors that it caused.
    rms: float
    linf: float
    # Whether it changed the output's shape.
    reshaped: bool = False
    # The elements that depend on what an operator picks from among NaNs, which ONNX leaves open.
    open: RecordedArray | None = None
    # Whether it comes from 8-bit products whose pairwise sums overflow 16 bits.
    may_saturate: bool = False

    def widened(self, rounded: Array, exact: Array) -> "Jumps":
        """The jumps with what one more trial did."""
        if rounded.shape != exact.shape:
            return replace(self, reshaped=True)
        error, moved = measure(rounded, exact), np.asarray(self.moved | beyond(self.limit, rounded, exact))
        return replace(self, moved=moved, rms=max(self.rms, error.rms), linf=max(self.linf, error.linf))


def masks_in(expected: Array, precision: str) -> Masks | None:
    """An output's mask values, which two right answers give alike within the simple rule's limit."""
    return find_masks(expected, SIMPLE_LIMITS[precision]["l2_rel"])


def beyond(limit: float, one: Array, other: Array) -> Array:
    """Which elements differ by more than the limit or, if they are no floats, at all."""
    if other.dtype.kind != "f":
        return np.asarray(one != other)
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(one - other) > limit)


def find_minor_part(exact: Array, masks: Masks | None) -> tuple[int, float] | None:
    """The axis along which the most values lie in slices far smaller than the largest, and their bound."""
    best, most = None, 2 * _LEAST_SLICE - 1
    for axis, length in enumerate(exact.shape):
        if length > 1 and exact.size >= length * _LEAST_SLICE:
            sizes = _slice_sizes(exact, masks, axis)
            below = float(sizes.max()) / _MINOR_RATIO
            if not (small := sizes < below).any():
                continue
            count = sum(int(np.count_nonzero(x[:, small[slices]])) for slices, x in _blocks(exact, masks, axis))
            # Nearly dead channels are too few numbers to measure a floor on.
            if most < count and count > small.mean() * exact.size / 2:
                best, most = (axis, below), count
    return best


def measure_minor(got: Array, expected: Array, masks: Masks | None, axis: int, below: float) -> Difference:
    small, inner = _slice_sizes(expected, masks, axis) < below, math.prod(expected.shape[axis + 1 :])
    return measure(got, expected, masks=masks, chosen=lambda a, b: small[np.arange(a, b) // inner % small.size])


def _slice_sizes(array: Array, masks: Masks | None, axis: int) -> Array:
    sizes = np.zeros(array.shape[axis], array.dtype if array.dtype.kind == "f" else np.float64)
    for slices, block in _blocks(array, masks, axis):
        sizes[slices] = np.maximum(sizes[slices], np.abs(block).max(axis=(0, 2), where=np.isfinite(block), initial=0))
    return sizes


def _blocks(array: Array, masks: Masks | None, axis: int) -> Iterator[tuple[slice, Array]]:
    """Small pieces with `axis` in the middle of three and no mask values, each with its place along that axis."""
    if not array.size:
        return
    whole = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
    outer, length, inner = whole.shape
    steps = max(1, _BLOCK // (length * inner)), max(1, _BLOCK // inner)
    for first in range(0, outer, steps[0]):
        for middle in range(0, length, steps[1]):
            for last in range(0, inner, _BLOCK):
                block = whole[first : first + steps[0], middle : middle + steps[1], last : last + _BLOCK]
                yield slice(middle, middle + steps[1]), np.where(masks.cover(block), 0, block) if masks else block
