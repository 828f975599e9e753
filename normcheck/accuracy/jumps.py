"""Whether a difference is one that rounding can cause by a jump: a tie that tips, an integer one step off."""

import numpy as np

from normcheck.accuracy.floor import DROPPED_BITS, Floor
from normcheck.signature import Array
from normcheck.tensors.norms import measure

# One flip changes which elements flip next, so a few may be off that no trial moved.
_UNEXPLAINED_SHARE = 0.05
_HEADROOM = 2


def trials(precision: str, *, quantised: bool) -> list[tuple[int, float]]:
    """Twelve different errors, each about as large as the default rule allows, in pairs of opposite sign."""
    # Integer kernels also round biases and multipliers, which is far coarser than float32.
    level = max(DROPPED_BITS[precision], 13 if quantised else 0) + 2 if quantised or precision != "f32" else 7
    return [(level - less, sign * 2**less) for less in range(6) for sign in (1, -1)]


class Reach:
    """Which elements of one output rounding moved by more than the rule allows, and how far."""

    def __init__(self, exact: Array, floor: Floor | None) -> None:
        self._exact = exact
        self._limit = floor.linf * floor.allowed if floor else 0
        self._moved = np.zeros(exact.shape, bool)
        self._rms = self._linf = 0.0
        self._reshaped = False

    def add(self, rounded: Array) -> None:
        if rounded.shape != self._exact.shape:
            self._reshaped = True
            return
        found = measure(rounded, self._exact)
        self._rms, self._linf = max(self._rms, found.rms), max(self._linf, found.linf)
        self._moved |= self._beyond_limit(rounded, self._exact)

    def explains(self, got: Array, expected: Array) -> bool:
        if not got.shape == expected.shape == self._exact.shape:
            return self._reshaped and got.ndim == expected.ndim
        found = measure(got, expected)
        if found.nonfinite_mismatches or found.rms > _HEADROOM * self._rms or found.linf > _HEADROOM * self._linf:
            return False
        unexplained = np.count_nonzero(self._beyond_limit(got, expected) & ~self._moved)
        return bool(self._moved.any() and unexplained <= _UNEXPLAINED_SHARE * np.count_nonzero(self._moved))

    def _beyond_limit(self, one: Array, other: Array) -> Array:
        if other.dtype.kind != "f":
            return np.asarray(one != other)
        with np.errstate(all="ignore"):
            return np.asarray(np.abs(one - other) > self._limit)
