"""The gate's arithmetic, on seeded samples and a clock of the test's own."""

import itertools
from collections import Counter

import numpy as np

from normcheck.engine.comparison import measure_pairs
from normcheck.execute.pairs import Pair
from normcheck.judge.latency import LEAST_PAIRS


def gate(random, ratio, spread, most_pairs=20, draw=None):
    draw = draw or random.standard_normal
    ticks = itertools.count()
    pairs, interval = measure_pairs(
        lambda earlier: Pair(ratio * np.exp(spread * draw()), 1, 1),
        0.05,
        most_pairs - LEAST_PAIRS + 1,
        lambda: next(ticks),
    )
    return interval.verdict(0.05), len(pairs)


def verdicts(trials, *arguments, **keywords):
    random = np.random.default_rng(0)
    return Counter(gate(random, *arguments, **keywords)[0] for _ in range(trials))


def test_looking_after_every_pair_keeps_the_confidence():
    # At the margin itself every decision is an error. Student's interval, used so, errs in a third of the trials.
    found = verdicts(300, 1.05, 0.02, most_pairs=100)
    assert 0 < found["slower"] + found["pass"] <= 15


def test_heavy_tails_keep_it_too():
    random = np.random.default_rng(1)
    assert verdicts(300, 1.05, 0.02, draw=lambda: random.standard_t(2))["inconclusive"] >= 285


def test_identical_sides_pass_and_a_tenth_more_is_slower():
    assert verdicts(200, 1.0, 0.02) == {"pass": 200}
    assert verdicts(200, 1.1, 0.02) == {"slower": 200}


def test_clear_cases_stop_early_and_noise_ends_undecided_at_the_budget():
    random = np.random.default_rng(0)
    assert gate(random, 2.0, 0.02) == ("slower", LEAST_PAIRS)
    assert gate(random, 1.05, 0.5, most_pairs=12) == ("inconclusive", 12)
