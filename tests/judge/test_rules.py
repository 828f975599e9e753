import math

import numpy as np
import pytest

from normcheck.judge.rules import judge_output
from normcheck.signature import TensorInfo
from normcheck.tensors.norms import measure, top_agreement

NAN, INF = math.nan, math.inf


def verdict(got, expected, precision="f32", dtype=np.float32, **limits):
    return judge_output(TensorInfo("y"), "0", np.array(got, dtype), np.array(expected, dtype), limits, precision)


@pytest.mark.parametrize("size", [1, 8191, 8192, 8193, 100_003])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.uint8])
def test_norms_equal_plain_float64_numpy(size, dtype):
    random = np.random.default_rng(size)
    got, expected = (random.uniform(1, 120, size).astype(dtype) for _ in range(2))
    g, e = got.astype(np.float64), expected.astype(np.float64)
    found, d = measure(got, expected, (0.1, 2)), np.abs(g - e)
    norm = np.linalg.norm
    wanted = (d.mean(), d.max(), norm(d) / norm(e), g @ e / norm(g) / norm(e))
    assert (found.l1, found.linf, found.l2_rel, found.cosine) == pytest.approx(wanted, rel=1e-12)
    assert (found.worst, found.outside) == (d.argmax(), np.count_nonzero(~np.isclose(g, e, 0.1, 2)))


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


def test_anything_against_zeros_fails_and_has_no_relative_norm():
    result = verdict([1e-9, 0], [0, 0])
    assert (result.passed, result.l2_rel, result.cosine) == (False, None, None)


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


def test_top1_ignores_trailing_axes_of_one():
    expected = np.array([[1.0, 2, 3], [3, 2, 1]]).reshape(2, 3, 1, 1)
    assert top_agreement(np.array([[0.0, 0, 9], [0, 9, 0]]).reshape(2, 3, 1, 1), expected) == 0.5
