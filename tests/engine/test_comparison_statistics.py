"""The gate's arithmetic, on seeded samples and a clock of the test's own."""

import itertools
from collections import Counter

import numpy as np
import pytest

from normcheck.engine.comparison import measure_pairs
from normcheck.execute.pairs import Pair, take_turns
from normcheck.judge.latency import LEAST_PAIRS, Interval, ratio_interval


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


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(1.06, 1.2, "slower"), (0.5, 1.049, "pass"), (1.04, 1.06, "inconclusive"), (1.05, 1.2, "inconclusive")],
)
def test_only_a_whole_interval_decides(low, high, verdict):
    assert Interval((low + high) / 2, low, high).verdict(0.05) == verdict


def test_the_interval_ends_where_the_mixture_likelihood_ratio_is_twenty():
    ratios = np.array([1.10, 1.13, 1.08, 1.12, 1.11, 1.15, 1.09])
    interval = ratio_interval(ratios)
    assert interval.ratio == pytest.approx(ratios.prod() ** (1 / 7))
    for end in (interval.low, interval.high):
        x = np.log(ratios / end)
        whole = 7.25 * (x @ x)
        assert np.sqrt(0.25 / 7.25) * (whole / (whole - x.sum() ** 2)) ** 3.5 == pytest.approx(20)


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


def test_turns_cancel_a_drifting_machine_and_its_bursts():
    random, order = np.random.default_rng(0), []

    def side(name, ms):
        def block():
            order.append(name)
            return ms * (1 + len(order) / 200) * (3 if random.random() < 0.15 else 1)

        return block

    pair = take_turns(side("base", 10), side("candidate", 11), 200, lambda: len(order))
    assert pair.ratio == pytest.approx(1.1, rel=0.005)
    firsts = order[::2][-80:]
    assert firsts.count("base") == 40
    assert firsts[::2] != firsts[:1] * 40
