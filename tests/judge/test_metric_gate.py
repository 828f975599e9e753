"""The gate on a metric's drop. benchmarks/metric_gate.py has the larger simulation."""

import numpy as np
import pytest
from scipy import stats

from normcheck.datasets.base import Item
from normcheck.judge.intervals import CountedDrop, SpreadDrop, samples_needed, verdict
from normcheck.judge.tally import Tally, outcome_of


@pytest.mark.parametrize("lost", [0, 1, 7, 60])
def test_with_no_gain_the_upper_end_is_clopper_and_pearsons(lost):
    assert CountedDrop(lost, 0, 540).interval[1] == pytest.approx(stats.beta.ppf(0.975, lost + 1, 540 - lost), abs=1e-6)


@pytest.mark.parametrize("counts", [(0, 0, 1), (1, 0, 1), (0, 5, 5), (5, 5, 10), (900, 400, 50_000)])
def test_an_interval_holds_its_drop(counts):
    low, high = CountedDrop(*counts).interval
    assert -1 <= low <= (counts[0] - counts[1]) / counts[2] <= high <= 1
    assert low < high


@pytest.mark.parametrize(("samples", "gain"), [(100, 0), (540, 0), (540, 0.01)])
def test_at_the_margin_counts_decide_in_at_most_one_trial_of_twenty(samples, gain):
    trials = np.random.default_rng(0).multinomial(samples, [gain + 0.01, gain, 0.99 - 2 * gain], 2000).tolist()
    assert np.mean([verdict(CountedDrop(lost, gained, samples), 0.01) is not None for lost, gained, _ in trials]) < 0.05


def test_a_mean_gets_students_interval_and_more_on_the_side_of_its_skew():
    even = np.linspace(0, 1, 25)
    low, high = stats.ttest_1samp(even, 0).confidence_interval()
    assert SpreadDrop(0.5, even, 25).interval == pytest.approx((low - 0.5 / 25, high + 0.5 / 25), 1e-4)
    low, high = SpreadDrop(0, even**8, 25).interval
    assert high > -1.5 * low


@pytest.mark.parametrize("samples", [30, 200])
def test_at_the_margin_skewed_means_decide_in_at_most_one_trial_of_twenty(samples):
    trials = np.random.default_rng(0).exponential(size=(2000, samples))
    assert np.mean([verdict(SpreadDrop(x.mean(), x, samples), 1) is not None for x in trials]) < 0.05


@pytest.mark.parametrize("drop", [CountedDrop(0, 0, 100), CountedDrop(9, 6, 500), CountedDrop(9, 1, 500)])
def test_the_samples_needed_are_about_the_fewest_that_decide(drop):
    needed = samples_needed(drop, 0.01)
    assert verdict(drop.at(needed), 0.01) is not None
    assert verdict(drop.at(needed * 3 // 4), 0.01) is None


def test_a_few_samples_decide_no_mean():
    few = SpreadDrop(0, np.zeros(5), 5)
    assert (verdict(few, 0.01), samples_needed(few, 0.01)) == (None, 20)


def tally(labels, ours, theirs, max_drop=None, labelled=True):
    counted = Tally("top1", ["cat", "dog", "bird"], {}, "float.onnx", labelled=labelled)
    for at, answers in enumerate(zip(labels, ours, theirs, strict=True)):
        counted.update(Item(at, np.array(answers[0])), np.array(answers[1:2]), np.array(answers[2:]))
    return counted.result(max_drop), counted.flipped()


LABELS = np.arange(1200) % 3
FAIR = np.where(np.arange(1200) < 240, (LABELS + 1) % 3, LABELS)


def losing(count):
    return np.where((np.arange(1200) >= 1200 - 3 * count) & (LABELS == 1), 0, FAIR)


@pytest.mark.parametrize(
    ("lost", "max_drop", "outcome"),
    [(2, None, "pass"), (10, None, "inconclusive"), (30, None, "mismatch"), (30, 0.05, "pass"), (0, 0, "inconclusive")],
)
def test_only_an_interval_on_one_side_decides(lost, max_drop, outcome):
    result, _ = tally(LABELS, losing(lost), FAIR, max_drop)
    assert outcome_of(result) == outcome
    assert result.max_drop == (pytest.approx(0.008) if max_drop is None else max_drop)
    assert (result.reference, result.drop, result.lost) == (0.8, pytest.approx(lost / 1200), lost)


def test_the_lost_class_and_its_samples_are_named():
    result, flipped = tally(LABELS, np.where(np.arange(1200) == 0, 0, losing(30)), FAIR)
    assert [(one.name, one.samples) for one in result.classes] == [("dog", 400)]
    assert len(flipped) == 24
    assert {(one.label, one.answer, one.reference_answer) for one in flipped.values()} == {("dog", "cat", "dog")}


def test_a_reference_that_only_guesses_proves_nothing():
    guesses = np.random.default_rng(0).integers(3, size=1200)
    for result, _ in (tally(LABELS, guesses, guesses, 0.01), tally(LABELS, 0 * LABELS, 0 * LABELS, labelled=False)):
        assert result.passed is None
        assert "guessing" in result.message


def test_a_plug_in_is_allowed_a_share_of_its_value_unless_it_says_that_it_is_bounded():
    tally = Tally("squared_error", (), {}, "the reference", labelled=True)
    for at, error in enumerate(np.random.default_rng(0).normal(0, 0.01, (100, 4))):
        tally.update(Item(at, np.zeros(4)), 8 * error, error)
    result = tally.result(0.01)
    assert result.drop < 0.01
    assert (result.passed, result.max_drop) == (False, pytest.approx(result.reference / 100))
