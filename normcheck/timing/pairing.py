"""How two sides take turns, and when enough pairs have been measured. No process is handled here."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import monotonic

from normcheck.timing.statistics import LEAST_PAIRS, Interval, ratio_interval

# Short enough that both sides of a round meet the same neighbours and the same clock speed.
BLOCK_SECONDS = 0.02
_LEAST_ROUNDS = 4
_WARMUP_SHARE = 0.1


@dataclass(frozen=True)
class Pair:
    """What one process of each side measured."""

    ratio: float
    base_ms: float
    candidate_ms: float


def take_turns(
    base: Callable[[], float], candidate: Callable[[], float], seconds: float, clock: Callable[[], float] = monotonic
) -> Pair:
    """Each side is a call that times one block. A round is a block of each."""
    started = clock()
    while True:
        _round(base, candidate, random.random() < 0.5)
        if clock() - started >= seconds * _WARMUP_SHARE:
            break
    rounds: list[tuple[float, float]] = []
    while len(rounds) < _LEAST_ROUNDS or clock() - started < seconds:
        # Each side goes first equally often, in an order that no periodic disturbance can follow.
        rounds += [_round(base, candidate, base_first) for base_first in random.sample([True, False], 2)]
    return Pair(median(new / old for old, new in rounds), *map(median, zip(*rounds, strict=True)))


def _round(base: Callable[[], float], candidate: Callable[[], float], base_first: bool) -> tuple[float, float]:
    if base_first:
        return base(), candidate()
    new = candidate()
    return base(), new


def measure_pairs(
    measure: Callable[[Sequence[Pair]], Pair], margin: float, seconds: float, clock: Callable[[], float] = monotonic
) -> tuple[list[Pair], Interval]:
    """Add pairs until the interval lies on one side of the margin, or the time is up. `measure` sees those so far."""
    started = clock()
    pairs: list[Pair] = []
    while True:
        pairs.append(measure(pairs))
        if len(pairs) >= LEAST_PAIRS:
            interval = ratio_interval([pair.ratio for pair in pairs])
            if interval.verdict(margin) != "inconclusive" or clock() - started >= seconds:
                return pairs, interval
