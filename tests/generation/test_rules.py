"""The rules for steps, on arrays."""

import numpy as np
import pytest

from normcheck.judge.generation import by_divergence, by_floors, by_limits
from normcheck.judge.latency import Interval, verdict_on
from normcheck.judge.logits import compare_logits
from normcheck.records.floor import Floor
from normcheck.schema.results import FirstTokenRatio

RANDOM = np.random.default_rng(0)
RIGHT, NOISE = (RANDOM.normal(size=(200, 300)).astype(np.float32) * scale for scale in (3, 1))


def steps(got, expected=RIGHT, **limits):
    rows = zip(got, expected, [None, *expected[:-1]], strict=True)
    return {0: [compare_logits(step, "logits", *row, limits) for step, row in enumerate(rows)]}


def changed(step, row):
    got = RIGHT.copy()
    got[step] = row
    return got


def test_the_limit_on_kl_is_a_rise_of_perplexity():
    found = steps(RIGHT + 0.25 * NOISE)
    assert [by_divergence(found, {}, drop).passed for drop in (None, 0.02, 0.05)] == [False, False, True]


def test_an_offset_of_all_logits_and_near_ties_are_no_divergence():
    tied = np.minimum(RIGHT, 5) + NOISE * 1e-3
    assert by_divergence(steps(tied - NOISE * 2e-3 + 40, tied), {}, None).passed


def test_one_bad_step_is_not_averaged_away():
    found = by_divergence(steps(changed(150, RIGHT[150] / 4)), {}, None)
    assert (found.passed, found.step) == (False, 150)


@pytest.mark.parametrize("got", [NOISE / 100, np.zeros_like(NOISE)])
def test_a_flat_reference_does_not_let_other_logits_pass(got):
    assert by_divergence(steps(got, RIGHT / 300), {}, None).passed is False


@pytest.mark.parametrize("row", [np.nan, np.where(RIGHT[7] == RIGHT[7].min(), np.inf, RIGHT[7])])
def test_what_is_not_finite_fails_under_every_rule(row):
    found = steps(changed(7, row))
    findings = by_divergence(found, {}, 1), by_floors(found, lambda *_: Floor(1, 1, 4)), by_limits(found, {})
    assert [(one.passed, one.step) for one in findings] == [(False, 7)] * 3


def test_masked_tokens_count_for_nothing():
    expected = np.where(np.arange(300) < 20, -np.inf, RIGHT)
    assert by_divergence(steps(expected + NOISE * 1e-3, expected), {}, None).passed


def test_floors_name_the_first_step_beyond_them_and_prove_nothing_if_they_are_too_wide():
    found = steps(changed(9, RIGHT[9] + NOISE[9]))
    assert (by_floors(found, lambda *_: Floor(0.01, 0.04, 4)).step) == 9
    assert by_floors(found, lambda *_: Floor(0.3, 1.2, 4)).passed
    assert by_floors(found, lambda *_: Floor(3, 12, 4)).passed is None


def test_agreement_is_of_all_steps_together():
    found = steps(changed(9, -RIGHT[9]), agreement=0.99)
    assert [by_limits(found, {"agreement": least}).passed for least in (0.99, 1)] == [True, False]


@pytest.mark.parametrize(
    ("token", "first", "verdict"),
    [(1, 1, "pass"), (1, 1.2, "slower"), (1.2, 1, "slower"), (1, 1.05, "inconclusive"), (1.05, 1.2, "slower")],
)
def test_the_gate_goes_by_the_worse_of_both_figures(token, first, verdict):
    ratio = FirstTokenRatio(ratio=first, low=first - 0.02, high=first + 0.02, base_ms=1, candidate_ms=first)
    assert verdict_on(Interval(token, token - 0.02, token + 0.02), ratio, 0.05) == verdict
