"""95% intervals for the drop of a metric, from the same samples on both sides."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import NormalDist
from typing import Protocol

import numpy as np

from normcheck.signature import Array

# What each end of an interval may miss.
_TAIL = 0.025
# The spread of fewer samples says too little of those that were not drawn.
LEAST_SAMPLES = 20
_MOST_NEEDED = 10**7


class Drop(Protocol):
    @property
    def samples(self) -> int: ...

    @property
    def interval(self) -> tuple[float, float]: ...

    def at(self, samples: int) -> "Drop":
        """The same finding, if it had come from this many samples."""


@dataclass(frozen=True)
class CountedDrop:
    """The drop in a share of right answers. Only the samples that one side alone has right bear on it.

    The normal approximation fails just where it matters, with few such samples or none. So each end is the drop at
    which the observed one lies in the tail of its exact distribution.
    """

    lost: int
    gained: int
    samples: int

    @property
    def interval(self) -> tuple[float, float]:
        return -_highest(self.gained, self.lost, self.samples), _highest(self.lost, self.gained, self.samples)

    def at(self, samples: int) -> "CountedDrop":
        net, gained = (round(count * samples / self.samples) for count in (self.lost - self.gained, self.gained))
        return CountedDrop(min(max(net + gained, 0), samples - gained), gained, samples)


@lru_cache(4096)
def _highest(lost: int, gained: int, samples: int) -> float:
    low, high = (lost - gained) / samples, 1.0
    # Beyond this many standard deviations no end can lie, and starting there keeps the distributions short.
    high = min(high, low + 6 * (math.sqrt(lost + gained) + 2) / samples)
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if _chance_of_no_more(lost, gained, samples, middle) > _TAIL else (low, middle)
    return high


def _chance_of_no_more(lost: int, gained: int, samples: int, drop: float) -> float:
    """The chance that `lost - gained` is no larger than it was, if this is the true drop."""
    # The likeliest chance of a gain, given the drop (Tango, Statistics in Medicine 17, 1998).
    linear = (2 * samples - lost + gained) * drop - lost - gained
    gain = (math.sqrt(max(linear**2 + 8 * samples * gained * drop * (1 - drop), 0)) - linear) / (4 * samples)
    loss = gain + drop
    # The sum's distribution comes from its characteristic function, on a window around what was observed.
    half = 2 ** math.ceil(math.log2(10 * math.sqrt(samples * (gain + loss) + 1) + abs(samples * drop - lost + gained)))
    turns = np.exp(-1j * np.pi * np.arange(half + 1) / half)
    chances = np.fft.irfft((1 - gain - loss + loss * turns + gain / turns) ** samples)
    return float(np.roll(chances, half - 1 - (lost - gained))[:half].sum())


@dataclass(frozen=True)
class SpreadDrop:
    """A drop that is about the mean of some values: each sample's own, or the jackknife's for groups of samples.

    Errors of rounding are mostly small and now and then large. So Student's interval is widened on the side to which
    the values are skewed (Hall, Journal of the Royal Statistical Society B 54, 1992). Few values mostly miss the
    tail, so each end also leaves room for one more value like the farthest on its side.
    """

    drop: float
    values: Array
    samples: int
    # The number of samples that the values came from, if not `samples`.
    measured: int | None = None

    @classmethod
    def by_jackknife(cls, drop: float, without_each: Array, samples: int) -> "SpreadDrop":
        known = without_each[np.isfinite(without_each)]
        return cls(drop, (1 - len(known)) * known, samples)

    @cached_property
    def interval(self) -> tuple[float, float]:
        count = len(self.values) * self.samples / (self.measured or self.samples)
        spread = float(self.values.std(ddof=1)) if len(self.values) > 1 else 0
        if not spread:
            return self.drop, self.drop
        apart = self.values - self.values.mean()
        lean = float(np.mean((apart / spread) ** 3)) / (3 * math.sqrt(count))
        reach, error = _student(count - 1), spread / math.sqrt(count)
        below, above = (
            max(reach, abs(math.cbrt(1 + 3 * lean * (end - lean / 2)) - 1) / abs(lean)) if abs(lean) > 1e-9 else reach
            for end in (reach, -reach)
        )
        return self.drop - below * error + float(apart.min()) / count, self.drop + above * error + float(
            apart.max()
        ) / count

    def at(self, samples: int) -> "SpreadDrop":
        return SpreadDrop(self.drop, self.values, samples, self.measured or self.samples)


def _student(freedom: float) -> float:
    """Student's quantile for `_TAIL`, by its series. It is right to three digits from 10 degrees of freedom."""
    z = NormalDist().inv_cdf(1 - _TAIL)
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + sum(term / freedom ** (power + 1) for power, term in enumerate(terms))


def verdict(drop: Drop, allowed: float) -> bool | None:
    """True if the drop is surely within what is allowed, False if it is surely beyond, and else None."""
    if isinstance(drop, SpreadDrop) and drop.samples < LEAST_SAMPLES:
        return None
    low, high = drop.interval
    return False if low > allowed else True if high <= allowed else None


def samples_needed(drop: Drop, allowed: float) -> int | None:
    """About how many samples would decide if they were like these. None if no practical number would."""
    steps = np.geomspace(drop.samples + 1, max(_MOST_NEEDED, 2 * drop.samples), 400)
    sizes = sorted({max(int(float(f"{size:.2g}")), drop.samples + 1) for size in steps})
    at = bisect_left(sizes, True, key=lambda size: verdict(drop.at(size), allowed) is not None)
    return sizes[at] if at < len(sizes) else None
