"""A detector's outputs as one table of boxes, whichever of the usual forms they have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Literal

import numpy as np

from normcheck.signature import Array, Tensors

# An output's name, and a column of its rows.
Column = tuple[str, int]
# Where one output has everything: the first column of the box, and those of the score and the class. In turn, these are
# the rows of YOLOv5 to v10, of PaddleDetection, of Caffe's and OpenVINO's SSD, and of YOLOv7.
_ROWS: dict[int, list[tuple[int, int, int | None]]] = {
    5: [(0, 4, None)],
    6: [(0, 4, 5), (2, 1, 0)],
    7: [(3, 2, 1), (1, 6, 5)],
}
# COCO counts no more for one picture. The other two are the usual settings of a YOLO when it is evaluated.
MOST_BOXES, _LEAST_SCORE, _SAME_OBJECT = 100, 0.001, 0.7
_MOST_CANDIDATES = 3000


@dataclass(frozen=True)
class Form:
    """Where a detector's outputs have their boxes, scores and classes."""

    # The first of four columns.
    box: Column
    # "rows" have one score each. "table" has one for each class from this column on, and "grid" is a table from which
    # overlapping boxes are still to be removed.
    kind: Literal["rows", "table", "grid"]
    score: Column
    label: Column | None = None
    # The output that says how many of the rows count.
    count: str | None = None
    sides: Literal["xyxy", "yxyx", "xywh", "centre"] = "xyxy"
    # What makes a table's values probabilities. "softmax" has a last column for no object, and "object" a first one
    # that multiplies the others.
    squash: Literal["none", "sigmoid", "softmax", "object"] = "none"
    # Whether a grid has one column, and not one row, for each box.
    turned: bool = False

    def rows_of(self, outputs: Tensors, name: str) -> Array:
        """An output with one row for each box."""
        values = outputs[name]
        if name != self.box[0]:
            count = len(self.rows_of(outputs, self.box[0]))
            return values.reshape(count, -1 if count else 1)
        values = values.swapaxes(-1, -2) if self.turned else values
        return values.reshape(-1, values.shape[-1])

    def each_row(self, outputs: Tensors) -> Array:
        """x1, y1, x2, y2, score and class of each of the model's own rows. A table's has its best class."""
        boxes, scores = self._corners(outputs), self._scores(outputs)
        labels = self.rows_of(outputs, self.label[0])[:, self.label[1]] if self.label else scores.argmax(1)
        return np.column_stack([boxes, scores.max(1), labels])

    def detections(self, outputs: Tensors) -> Array:
        """The same columns for the objects that the model has found."""
        if self.kind == "table" and self.squash != "softmax":  # a box may be of several classes
            scores = self._scores(outputs)
            at, labels = np.unravel_index(np.argsort(-scores, axis=None, kind="stable")[:MOST_BOXES], scores.shape)
            rows = np.column_stack([self._corners(outputs)[at], scores[at, labels], labels])
        else:
            rows = self.each_row(outputs)[: int(outputs[self.count].item()) if self.count else None]
        rows = rows[np.isfinite(rows).all(1) & (rows[:, 4] > 0) & (rows[:, 5] >= 0)]
        return _without_overlaps(rows[rows[:, 4] > _LEAST_SCORE]) if self.kind == "grid" else rows

    def _corners(self, outputs: Tensors) -> Array:
        name, first = self.box
        boxes = self.rows_of(outputs, name)[:, first : first + 4].astype(np.float64)
        start, end = boxes[:, :2], boxes[:, 2:]
        if self.sides in ("xywh", "centre"):
            start = start - end / 2 if self.sides == "centre" else start
            return np.hstack([start, start + end])
        return boxes[:, [1, 0, 3, 2]] if self.sides == "yxyx" else boxes

    def _scores(self, outputs: Tensors) -> Array:
        name, first = self.score
        scores = self.rows_of(outputs, name)[:, first : first + 1 if self.kind == "rows" else None].astype(np.float64)
        if self.squash == "softmax":
            powers = np.exp(scores - scores.max(1, keepdims=True))
            return np.asarray(powers[:, :-1] / powers.sum(1, keepdims=True))
        if self.squash == "sigmoid":
            return np.asarray((1 + np.tanh(scores / 2)) / 2)
        return scores[:, :1] * scores[:, 1:] if self.squash == "object" else scores


def forms_of(answers: Sequence[Tensors]) -> list[Form]:
    """The forms in which all of these answers are valid detections, the likeliest first."""
    fullest = max(answers, key=lambda outputs: sum(x.size for x in outputs.values()))
    numeric = {name: x for name, x in fullest.items() if x.dtype.kind in "fiu"}
    ways = (replace(form, sides=sides) for form in _by_shape(numeric) for sides in _likely_sides(form))
    return [form for form in ways if all(_is_valid(form, outputs) for outputs in answers)]


def _likely_sides(form: Form) -> list[Literal["xyxy", "yxyx", "xywh", "centre"]]:
    return ["centre", "xyxy"] if form.kind == "grid" else ["xyxy", "yxyx", "centre", "xywh"]


def _by_shape(outputs: Tensors) -> Iterator[Form]:
    counts = [name for name, x in outputs.items() if x.size == 1 and ("num" in name.lower() or "count" in name.lower())]
    count = next(iter(counts), None)
    for name, x in outputs.items():
        if x.ndim < 2 or x.dtype.kind != "f" or not x.size:
            continue
        width, rows = x.shape[-1], x.size // x.shape[-1]
        others = {other: y for other, y in outputs.items() if other not in (name, count)}
        # Scores come first where the values alone cannot tell them from classes.
        beside = sorted((other for other, y in others.items() if y.size == rows), key=lambda one: "score" not in one)
        if width == 4:
            yield from (Form((name, 0), "rows", (one, 0), (other, 0), count) for one, other in permutations(beside, 2))
            for other, y in others.items():
                if y.size > rows and y.ndim == x.ndim and y.size == rows * y.shape[-1]:
                    is_raw = y.min() < 0 or y.max() > 1
                    # DETR's last column is for no object, and wins in most rows.
                    is_detr = is_raw and np.mean(y.argmax(-1) == y.shape[-1] - 1) > 0.5
                    squash: Literal["none", "sigmoid"] = "sigmoid" if is_raw else "none"
                    yield Form((name, 0), "table", (other, 0), squash="softmax" if is_detr else squash)
                    if not is_raw:
                        yield Form((name, 0), "grid", (other, 0))
            yield from (Form((name, 0), "rows", (one, 0), None, count) for one in beside)
        if width == 5:
            yield from (Form((name, 0), "rows", (name, 4), (other, 0), count) for other in beside)
        for box, score, label in _ROWS.get(width, ()):
            yield Form((name, box), "rows", (name, score), None if label is None else (name, label), count)
        if 5 < width < rows:
            yield Form((name, 0), "grid", (name, 4), squash="object")
        if 4 < min(width, rows) == rows or 4 < width < rows:
            yield Form((name, 0), "grid", (name, 4), turned=rows <= width)


def _is_valid(form: Form, outputs: Tensors) -> bool:
    try:
        rows = form.each_row(outputs)[: int(outputs[form.count].item()) if form.count else None]
    except (ValueError, IndexError):  # its outputs do not have one length
        return False
    # Rows that only fill a fixed size have zeros or -1.
    rows = rows[(rows[:, 4] != 0) & (rows[:, 4] != -1) & (rows[:, 5] != -1)]
    scores, labels = rows[:, 4], rows[:, 5]
    has_sides = (rows[:, 2:4] >= rows[:, :2]).all()
    return bool(has_sides and ((scores >= 0) & (scores <= 1) & (labels >= 0) & (labels == labels.round())).all())


def overlaps(boxes: Array, others: Array, crowds: Array | None = None) -> Array:
    """Each box's intersection over union with each other one. With a crowd, the union is the box alone."""
    sides = np.minimum(boxes[:, None, 2:4], others[:, 2:4]) - np.maximum(boxes[:, None, :2], others[:, :2])
    shared = sides.clip(0).prod(2)
    own, theirs = ((x[:, 2:4] - x[:, :2]).prod(1) for x in (boxes, others))
    union = own[:, None] + theirs - shared
    union = union if crowds is None else np.where(crowds, own[:, None], union)
    return np.asarray(np.divide(shared, union, out=np.zeros(shared.shape), where=union > 0))


def _without_overlaps(rows: Array) -> Array:
    """Non-maximum suppression, class by class."""
    left, kept = rows[np.argsort(-rows[:, 4], kind="stable")[:_MOST_CANDIDATES]], list[Array]()
    while len(left) and len(kept) < MOST_BOXES:
        best, left = left[:1], left[1:]
        kept.append(best)
        left = left[(left[:, 5] != best[0, 5]) | (overlaps(best, left)[0] <= _SAME_OBJECT)]
    return np.vstack([rows[:0], *kept])
