"""How an output's errors spread over powers of ten."""

import math

import numpy as np

from normcheck.schema.results import ErrorBin
from normcheck.signature import Array

_MOST_ELEMENTS = 2**18
_LOWEST, _HIGHEST = -45, 38


def histogram(got: Array, expected: Array) -> list[ErrorBin]:
    """Of the finite differences, with no empty bin. Of a larger output than `_MOST_ELEMENTS`, an even sample."""
    step = -(-expected.size // _MOST_ELEMENTS) or 1
    # A step that shares a factor with an axis would meet only some of its positions.
    while math.gcd(step, expected.size or 1) > 1:
        step += 1
    with np.errstate(all="ignore"):
        distance = np.abs(got.reshape(-1)[::step].astype(np.float64) - expected.reshape(-1)[::step])
    distance = distance[np.isfinite(distance)]
    powers, counts = np.unique(np.ceil(np.log10(distance[distance > 0])).clip(_LOWEST, _HIGHEST), return_counts=True)
    exact = distance.size - int(counts.sum())
    bins = [ErrorBin(up_to=float(f"1e{power:.0f}"), count=n) for power, n in zip(powers, counts.tolist(), strict=True)]
    return [ErrorBin(up_to=0, count=exact), *bins] if exact else bins
