"""Boxes are compared by overlap, and other rows by their place."""

import numpy as np
import pytest

from support.records import expected, expecting, judged

RANDOM = np.random.default_rng(0)
CORNERS = RANDOM.uniform(0, 100, (2, 6, 2))
BOXES = np.dstack([CORNERS, CORNERS + RANDOM.uniform(20, 50, CORNERS.shape)]).astype(np.float32)
SCORES, LABELS = RANDOM.random((2, 6), np.float32), RANDOM.integers(3, size=(2, 6))
# One box is found twice, as two classes.
BOXES[:, 1], LABELS[:, :2] = BOXES[:, 0], [0, 1]
ORDER = [3, 1, 0, 5, 4, 2]
FORMS = {
    "one output": {"y": np.dstack([BOXES, SCORES, LABELS]).astype(np.float32)},
    "three": {"a": BOXES, "b": LABELS, "c": SCORES},
    "with masks": {"boxes": BOXES, "scores": SCORES, "masks": RANDOM.random((2, 6, 3, 3), np.float32)},
    "a table": {"pred_boxes": BOXES / 200, "logits": RANDOM.normal(size=(2, 6, 9)).astype(np.float32)},
}


def shuffled(check, label, right):
    return {name: x[:, ORDER] for name, x in right.items()}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_boxes_in_another_order_pass(form):
    assert judged(expecting(FORMS[form]), shuffled).outcome == "pass"
    alone = {name: x[0] for name, x in FORMS[form].items()}
    assert judged(expecting(alone), lambda *call: {name: x[ORDER] for name, x in call[2].items()}).outcome == "pass"


@pytest.mark.parametrize(
    "fault",
    [
        lambda got: got | {"a": got["a"] + np.float32(0.5)},
        lambda got: got | {"b": np.roll(got["b"], 1, 1)},
        lambda got: got | {"c": np.roll(got["c"], 1, 1)},
        lambda got: {name: x[:, [0, 0, 2, 3, 4, 5]] for name, x in got.items()},
        lambda got: {name: x[::-1] for name, x in got.items()},
    ],
    ids=["moved", "other classes", "other scores", "one twice", "the other picture's"],
)
def test_other_boxes_fail_in_any_order(fault):
    assert judged(expecting(FORMS["three"]), lambda *call: fault(shuffled(*call))).outcome == "mismatch"


@pytest.mark.parametrize("width", [4, 5, 6, 7])
def test_rows_that_are_no_boxes_keep_their_order(width):
    rising = np.sort(RANDOM.random((2, 6, width), np.float32))
    assert judged(expecting(rising), shuffled).outcome == "mismatch"


def test_one_box_for_each_picture_keeps_its_place():
    sample = expected("0", {"box": BOXES[0], "score": SCORES[0]}, shapes={"x": (6, 3, 8, 8)})
    assert judged(expecting(sample), lambda *call: {n: x[ORDER] for n, x in call[2].items()}).outcome == "mismatch"
