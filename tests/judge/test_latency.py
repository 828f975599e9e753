import numpy as np
import pytest

from normcheck.judge.latency import Interval, ratio_interval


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
