"""Sizes that an output shares by name with an input."""

import numpy as np
import pytest

from normcheck.signature import Signature, TensorInfo
from support.records import expected, expecting, judged


def outcome(x, y, *calls, **changes):
    """Of a model that declares these shapes, and in each call takes the first shape and gives the second."""
    random = np.random.default_rng(0)
    samples = [
        expected(str(number), random.standard_normal(given, np.float32), shapes={"x": fed})
        for number, (fed, given) in enumerate(calls)
    ]
    output = TensorInfo("y", "float32", y)
    signature = Signature((TensorInfo("x", "float32", x),), (output,))
    return judged(expecting(*samples, signature=signature, outputs={"y": output}, **changes)).outcome


@pytest.mark.parametrize(
    ("x", "y", "calls"),
    [
        (("batch", 4), ("batch", 10), [((5, 4), (2, 10))]),
        (("N", 4), ("N", 10), [((10, 4), (1, 10))]),
        (("rows", 4), ("rows", 10), [((5, 4), (3, 10))]),
        (("batch", 4), ("batch", 10), [((2, 4), (2, 10)), ((1, 4), (2, 10))]),
        (("batch", 4), ("batch", 10), [((2, 4), (4, 10)), ((1, 4), (4, 10))]),
        ((1, "tokens"), (1, "tokens", 3), [((1, 16), (1, 16, 3)), ((1, 24), (1, 16, 3))]),
    ],
)
def test_a_size_that_does_not_follow_the_input(x, y, calls):
    assert outcome(x, y, *calls) == "mismatch"


@pytest.mark.parametrize(
    ("x", "y", "calls"),
    [
        (("batch", 4), ("batch", 10), [((5, 4), (5, 10)), ((2, 4), (2, 10))]),
        (("None", 4), ("None", 10), [((5, 4), (5, 10)), ((2, 4), (5, 10))]),
        (("n", "n"), ("n", 10), [((5, 5), (2, 10))]),
        ((1, "height"), (1, "height"), [((1, 64), (1, 16)), ((1, 96), (1, 24))]),
        ((1, "height"), (1, "height"), [((1, 64), (1, 64)), ((1, 80), (1, 96))]),
        ((1, "sequence"), (1, "sequence"), [((1, 16), (1, 384)), ((1, 24), (1, 384))]),
        (("batch", 4), ("batch", 10), [((2, 4), (8, 10)), ((3, 4), (12, 10))]),
        (("batch", 4), ("batch", "b", 8), [((2, 4), (2, 2, 8)), ((3, 4), (2, 3, 8))]),
        (("frames", 4), ("frames", 10), [((16, 4), (8, 10)), ((24, 4), (12, 10))]),
    ],
    ids=["kept", "placeholder", "twice", "smaller map", "padded", "pooled", "merged", "recurrent state", "time"],
)
def test_names_that_exporters_misplace(x, y, calls):
    assert outcome(x, y, *calls) == "pass"


def test_a_detectors_count_of_boxes_is_no_batch():
    assert outcome(("batch", 4), ("batch", 7), ((2, 4), (5, 7)), sized_by_values=frozenset("y")) == "pass"
