"""The rounding floor: how far a model's outputs move when every tensor in it is rounded once."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from normcheck.signature import Array
from normcheck.tensors.norms import Difference, mask_bar, measure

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
    rms: float
    linf: float
    # How many floors a right answer may be off.
    allowed: float
    # An output may join large and small things, such as boxes and scores. The slices along this axis that stay
    # below this size have a floor of their own.
    minor_axis: float = 0
    minor_below: float = 0
    minor_rms: float = 0
    minor_linf: float = 0

    def multiple(self, whole: Difference, got: Array, expected: Array, masks: float | None) -> float:
        """The error in floors."""
        found = max(whole.rms / self.rms, whole.linf / self.linf)
        if self.minor_rms and self.minor_axis < expected.ndim:
            minor = _measure_minor(got, expected, masks, int(self.minor_axis), self.minor_below)
            found = max(found, minor.rms / self.minor_rms, minor.linf / self.minor_linf)
        return found


def allowed_floors(precision: str, *, long_sums: bool) -> int:
    """Inside one f32 node, sums of many terms round many times. 16-bit devices add them up in f32.

    Winograd and FFT convolutions, and reductions over a whole picture, are right but round far more again.
    """
    if precision != "f32":
        return 4
    return 1000 if long_sums else 100


def trials(precision: str) -> list[tuple[int, float]]:
    """Bits to drop, and the gain on the error, for each run that measures the floor."""
    if precision == "f32":
        # Nothing is finer than float32 here, so more is dropped and the result is scaled back.
        return [(bits, 1) for bits in (4, 5, 6)]
    # The second and third are errors of the same size with other values, as one number is a poor sample.
    bits = DROPPED_BITS[precision]
    return [(bits, 1), (bits - 1, 2), (bits - 2, -4)]


class Movement:
    """How one output moved in each of the trials."""

    def __init__(self, exact: Array, precision: str) -> None:
        self._exact, self._precision = exact, precision
        self._masks = mask_bar(exact)
        self._split = _find_minor_part(exact, self._masks)
        self._whole: list[Difference] = []
        self._minor: list[Difference] = []

    def add(self, rounded: Array) -> None:
        if rounded.shape == self._exact.shape:
            self._whole.append(measure(rounded, self._exact, masks=self._masks))
            self._minor += [_measure_minor(rounded, self._exact, self._masks, *self._split)] if self._split else []

    def floor(self, allowed: int, *, without_jumps: bool) -> Floor | None:
        """None if rounding changed the output's shape, or left nothing finite."""
        if len(self._whole) < len(trials(self._precision)) or not all(found.compared for found in self._whole):
            return None
        whole = Floor(*self._sizes(self._whole, allowed, without_jumps), allowed)
        if not self._split:
            return whole
        rms, linf = self._sizes(self._minor, allowed, without_jumps)
        return replace(whole, minor_axis=self._split[0], minor_below=self._split[1], minor_rms=rms, minor_linf=linf)

    def _sizes(self, found: list[Difference], allowed: int, without_jumps: bool) -> tuple[float, float]:
        own = found[0]
        if self._precision == "f32":
            scaled = [
                (one.rms / 2**bits, one.linf / 2**bits) for one, (bits, _) in zip(found, trials("f32"), strict=True)
            ]
            rms, linf = (statistics.median(sizes) for sizes in zip(*scaled, strict=True))
            # A jump does not grow with the bits. Scaled back, it would let whole steps pass.
            if without_jumps and max(size for _, size in scaled) > 3 * min(size for _, size in scaled):
                rms = min(rms, SIMPLE_LIMITS["f32"]["l2_rel"] * own.expected_rms / allowed)
                linf = min(linf, SIMPLE_LIMITS["f32"]["rel_max"] * own.max_expected / allowed)
        else:
            rms, linf = max(one.rms for one in found), max(one.linf for one in found)
        # Never less than one rounding of the output itself.
        unit = 2.0 ** (DROPPED_BITS[self._precision] - 24)
        return max(rms, unit * own.expected_rms / 2), max(linf, unit * own.max_expected)


def _find_minor_part(exact: Array, masks: float | None) -> tuple[int, float] | None:
    """The axis along which the most values lie in slices far smaller than the largest."""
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


def _measure_minor(got: Array, expected: Array, masks: float | None, axis: int, below: float) -> Difference:
    small, inner = _slice_sizes(expected, masks, axis) < below, math.prod(expected.shape[axis + 1 :])
    return measure(got, expected, masks=masks, chosen=lambda a, b: small[np.arange(a, b) // inner % small.size])


def _slice_sizes(array: Array, masks: float | None, axis: int) -> Array:
    sizes = np.zeros(array.shape[axis], array.dtype if array.dtype.kind == "f" else np.float64)
    for slices, block in _blocks(array, masks, axis):
        sizes[slices] = np.maximum(sizes[slices], np.abs(block).max(axis=(0, 2), where=np.isfinite(block), initial=0))
    return sizes


def _blocks(array: Array, masks: float | None, axis: int) -> Iterator[tuple[slice, Array]]:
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
                yield slice(middle, middle + steps[1]), np.where(block <= -masks, 0, block) if masks else block
