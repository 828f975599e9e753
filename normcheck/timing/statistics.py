"""What samples can support: percentiles of one process, and an interval for the ratio of two sides."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

CONFIDENCE = 0.95
LEAST_PAIRS = 5
# With 64 samples, at least two lie above the true 90th percentile with 99% confidence; 662 for the 99th.
_SAMPLES_NEEDED = {50: 1, 90: 64, 99: 662}
# Any value keeps the confidence. This one is tightest for effects of about two standard deviations.
_PRIOR_PRECISION = 0.25


def percentile(samples: Sequence[float], rank: int) -> float | None:
    return float(np.percentile(samples, rank)) if len(samples) >= _SAMPLES_NEEDED[rank] else None


class Interval(NamedTuple):
    ratio: float
    low: float
    high: float

    def verdict(self, margin: float) -> Literal["slower", "pass", "inconclusive"]:
        return "slower" if self.low > 1 + margin else "pass" if self.high < 1 + margin else "inconclusive"


def ratio_interval(ratios: Sequence[float]) -> Interval:
    """The geometric mean of `LEAST_PAIRS` or more ratios, in an interval that may be looked at after every pair.

    Student's interval loses its confidence when one stops as soon as it decides. This is the confidence sequence
    for a normal mean of unknown variance (Wang and Ramdas, "Anytime-valid t-tests", 2023), which does not.
    """
    logs, count = np.log(ratios), len(ratios)
    weight = count + _PRIOR_PRECISION
    root = ((1 - CONFIDENCE) ** 2 * _PRIOR_PRECISION / weight) ** (1 / count)
    radius = math.sqrt(weight * (1 - root) / (root * weight - _PRIOR_PRECISION) * logs.var())
    mean = float(logs.mean())
    return Interval(*(math.exp(min(value, 700)) for value in (mean, mean - radius, mean + radius)))
