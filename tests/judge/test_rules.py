import math
import tracemalloc

import numpy as np
import pytest

from normcheck.judge.rules import histogram, judge_output
from normcheck.records.floor import Floor
from normcheck.signature import TensorInfo

NAN, INF = math.nan, math.inf


def verdict(got, expected, precision="f32", dtype=np.float32, **limits):
    return judge_output(TensorInfo("y"), "0", np.array(got, dtype), np.array(expected, dtype), limits, precision)


@pytest.mark.parametrize(
    ("limits", "passed"),
    [
        ({"l1": 0.125}, True),
        ({"l1": 0.12}, False),
        ({"linf": 0.5}, True),
        ({"linf": 0.49}, False),
        ({"l1": 1, "linf": 0.49}, False),
        ({"rel_max": 0.0625}, True),
        ({"rel_max": 0.06}, False),
        ({"rtol": 0.5}, True),
        ({"rtol": 0.4}, False),
        ({"atol": 0.4}, False),
        ({"rtol": 0.25, "atol": 0.25}, True),
    ],
)
def test_explicit_rules_at_their_edges(limits, passed):
    assert verdict([1.5, 2, 4, -8], [1, 2, 4, -8], **limits).passed is passed


@pytest.mark.parametrize(("precision", "limit"), [("f32", 2e-5), ("tf32", 4e-3), ("f16", 4e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_default_rule_follows_scale_and_precision(precision, limit, scale):
    expected = np.array([1, -2, 3]) * scale
    assert verdict(expected * (1 + 0.9 * limit), expected, precision).passed
    assert not verdict(expected * (1 + 1.1 * limit), expected, precision).passed


def test_one_wrong_element_does_not_drown_in_many_right_ones():
    expected = np.ones(1_000_000)
    got = expected.copy()
    got[123_456] += 2e-4
    result = verdict(got, expected)
    assert (result.passed, result.worst.index, result.worst.expected) == (False, [123_456], 1)


@pytest.mark.parametrize(
    ("got", "expected", "passed"),
    [
        ([NAN, 1], [NAN, 1], True),
        ([INF, -INF, 1], [INF, -INF, 1], True),
        ([NAN, 1], [0, 1], False),
        ([0, 1], [NAN, 1], False),
        ([-INF, 1], [INF, 1], False),
        ([NAN, 1], [INF, 1], False),
        ([NAN, 9], [NAN, 1], False),
        ([1, 1], [NAN, NAN], False),
        ([NAN, INF], [NAN, INF], None),
        ([], [], None),
        ([0, 0], [0, 0], True),
    ],
)
@pytest.mark.parametrize("limits", [{}, {"linf": 1}, {"rel_max": 1}, {"rtol": 1}])
def test_values_that_are_not_finite(got, expected, passed, limits):
    assert verdict(got, expected, **limits).passed is passed


@pytest.mark.parametrize(("got", "passed"), [(1e-9, True), (1e-4, False)])
def test_zeros_have_an_absolute_limit_and_no_relative_norm(got, passed):
    result = verdict([got, 0], [0, 0])
    assert (result.passed, result.l2_rel, result.cosine) == (passed, None, None)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_float64_at_its_extremes(scale):
    result = verdict([2 * scale, scale], [scale, scale], dtype=np.float64)
    assert (result.passed, result.l2_rel) == (False, pytest.approx(0.5**0.5))


def test_whole_numbers_are_exact_unless_a_rule_is_given():
    assert not verdict([2**62 + 1], [2**62], dtype=np.int64).passed
    assert not verdict([2**64 - 1], [2**64 - 2], dtype=np.uint64).passed
    assert verdict([-(2**62) - 1], [-(2**62)], dtype=np.int64, linf=1).passed
    assert verdict([0], [255], dtype=np.uint8).linf == 255
    assert not verdict([True, False], [True, True], dtype=bool).passed


def test_strings():
    assert verdict(["a", "b"], ["a", "b"], dtype=str).passed
    assert verdict(["a", "b"], ["a", "c"], dtype=str).message == "differs in 1 of 2 strings"


@pytest.mark.parametrize("mask", [-10000, -1e9, np.finfo(np.float32).min])
def test_mask_values_do_not_dwarf_the_limit(mask):
    expected = np.array([1, 2, mask], np.float32)
    passed = [
        judge_output(TensorInfo("y"), "", expected + d, expected, {}, "f32").passed for d in np.float32([0, 0.01])
    ]
    assert passed == [True, False]


def test_top_k_agreement_counts_shared_members_and_forgives_ties():
    def share(got, expected):
        return judge_output(
            TensorInfo("y"), "", np.float32(got), np.float32(expected), {"top_k": 2}, "f32"
        ).top_k_agreement

    assert share([[9, 8, 0, 0], [9, 0, 8, 0]], [[8, 9, 0, 0], [9, 8, 0, 0]]) == 0.75
    assert share([[9, 0, 8, 0]], [[9, 5, 5, 0]]) == 1


@pytest.mark.parametrize("shape", [(8, 2**20), (2**22, 2), (2**23,)])
def test_judging_copies_no_output_even_with_masks_and_a_minor_part(shape):
    expected = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected.flat[::1001] = -1e9
    floor = Floor(1e-7, 1e-6, 100, minor_axis=0, minor_below=100, minor_rms=1e-7, minor_linf=1e-6)
    got = expected + np.float32(1e-3)
    tracemalloc.start()
    result = judge_output(TensorInfo("y"), "0", got, expected, {}, "f32", floor=floor if shape[0] == 8 else None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.passed is False
    assert result.max_expected < 10
    assert peak < expected.nbytes / 4


def test_the_histogram_counts_errors_by_power_of_ten():
    got = np.array([1, 1, 1.5, 1.002, 1.003, np.nan])
    assert [(one.up_to, one.count) for one in histogram(got, np.ones(6))] == [(0, 2), (0.01, 2), (1, 1)]


def test_a_sampled_histogram_meets_every_column():
    got = np.zeros((2**18, 4), np.float32)
    got[:, 1] = 0.5
    exact, wrong = histogram(got, np.zeros_like(got))
    assert wrong.count / (exact.count + wrong.count) == pytest.approx(0.25, abs=0.001)
