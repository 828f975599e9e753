"""COCO's mean average precision, over the overlaps from 0.5 to 0.95."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from normcheck.metrics.base import GROUPS, Answer, ClassScore, Metric, none_fits
from normcheck.metrics.boxes import MOST_BOXES, Form, forms_of, overlaps
from normcheck.signature import Array

# Spelt as in COCO's own evaluator, since their last bits decide ties.
_OVERLAPS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
# Without labels, the reference's boxes of this score are the objects.
_SURE = 0.3
# Coordinates up to this are shares of the picture's sides.
_MOST_SHARE = 4
_MISS, _HIT, _IGNORED = 0, 1, 2


class _Found(NamedTuple):
    """Detections of one class, each with its group, and with what it is at each overlap."""

    scores: Array
    groups: Array
    kinds: Array


class MeanAveragePrecision(Metric):
    bounded = True
    label_kinds = frozenset({"boxes"})

    def __init__(self, classes: Sequence[str], reading: dict[str, Any]) -> None:
        super().__init__(classes, reading)
        self._form = Form(**reading["form"])
        # One array for each picture, so that memory goes to numbers and not to objects.
        self._found: list[tuple[Array, Array, int, Array]] = []
        self._objects: dict[int, Array] = defaultdict(lambda: np.zeros(GROUPS, np.int64))

    @classmethod
    def study(cls, answers: Sequence[Answer], classes: Sequence[str]) -> dict[str, Any]:
        """Of the readings that the outputs allow, take the one that fits the labels best, or else the likeliest."""
        readings = list(_readings(answers, classes))
        if not readings:
            raise none_fits("map", "boxes with their scores", answers[0])

        def fit(reading: dict[str, Any]) -> float:
            metric = cls(classes, reading)
            for answer in answers:
                if answer.item.label is not None:
                    metric.update(metric.predict(answer), answer.item.label, 0)
            return float(np.nan_to_num(metric.result()))

        return max(readings, key=fit)

    @classmethod
    def outputs_read(cls, reading: dict[str, Any]) -> set[str]:
        form = Form(**reading["form"])
        return {*(column[0] for column in (form.box, form.score, form.label) if column), *filter(None, [form.count])}

    def predict(self, answer: Answer) -> Array:
        """Boxes in the pixels of the picture's file, with the data set's numbers for their classes."""
        rows, item = self._form.detections(answer.outputs), answer.item
        if item.file_size and item.fed_size:
            rows[:, :4] *= np.tile(np.divide(item.file_size, 1 if self.reading["shares"] else item.fed_size), 2)
        if numbers := self.reading["numbers"]:
            rows = rows[rows[:, 5] < len(numbers)]
            rows[:, 5] = np.take(numbers, rows[:, 5].astype(np.int64))
        return rows

    def as_label(self, prediction: Array) -> Array:
        sure = prediction[prediction[:, 4] >= self.reading["sure"]]
        return np.column_stack([sure[:, :4], sure[:, 5], np.zeros((len(sure), 2))])

    def update(self, prediction: Array, label: Array, group: int) -> float:
        """Gives the share of the picture's objects that were found, over all overlaps."""
        rows, label = prediction[np.argsort(-prediction[:, 4], kind="stable")], label.reshape(-1, 7)
        kinds, kept = np.full((len(rows), len(_OVERLAPS)), _MISS, np.int8), np.zeros(len(rows), bool)
        for number in np.unique(rows[:, 5]):
            at = np.flatnonzero(rows[:, 5] == number)[:MOST_BOXES]
            kept[at] = True
            if len(objects := label[label[:, 4] == number]):
                kinds[at] = _matched(rows[at], objects)
        self._found.append((rows[kept, 4], rows[kept, 5].astype(np.int32), group, kinds[kept]))
        single = label[label[:, 5] == 0, 4]
        for number in single:
            self._objects[int(number)][group] += 1
        return float((kinds == _HIT).sum() / len(_OVERLAPS) / len(single)) if len(single) else 1

    def result(self, without: int | None = None) -> float:
        values = [value for number in self._objects if (value := self._precision(number, without)) is not None]
        return float(np.mean(values)) if values else math.nan

    def by_class(self) -> dict[int, ClassScore]:
        return {n: ClassScore(int(counts.sum()), self._precision(n) or 0) for n, counts in self._objects.items()}

    def describe(self, prediction: Array, score: float) -> str:
        return f"{score:.0%} of the objects"

    @cached_property
    def _ranked(self) -> dict[int, _Found]:
        """Each class's detections in all pictures, the surest first."""
        scores, numbers, groups, kinds = zip(*self._found, strict=True)
        every = _Found(np.concatenate(scores), np.repeat(groups, list(map(len, scores))), np.concatenate(kinds))
        order = np.argsort(-every.scores, kind="stable")
        of = np.concatenate(numbers)[order]
        return {number: _Found(*(part[order[of == number]] for part in every)) for number in self._objects}

    def _precision(self, number: int, without: int | None = None) -> float | None:
        """One class's average precision. None if it has no object."""
        counts, found = self._objects[number], self._ranked[number]
        objects = counts.sum() - (0 if without is None else counts[without])
        if not objects:
            return None
        total = 0.0
        for kinds in (found.kinds if without is None else found.kinds[found.groups != without]).T:
            ranks = np.flatnonzero(kinds[kinds != _IGNORED] == _HIT) + 1
            hits = np.arange(1, len(ranks) + 1)
            best_from_here = np.maximum.accumulate((hits / ranks)[::-1])[::-1]
            total += np.append(best_from_here, 0)[np.searchsorted(hits / objects, _RECALLS)].mean()
        return total / len(_OVERLAPS)


def _matched(rows: Array, objects: Array) -> Array:
    """What each detection of one class is at each overlap. In turn, each takes the free object that it covers best.

    One that lies only in a crowd is ignored.
    """
    crowds = objects[:, 5] != 0
    shared = overlaps(rows, objects, crowds)
    kinds = np.where(shared[:, crowds].max(1, initial=0)[:, None] >= _OVERLAPS, _IGNORED, _MISS)
    # Reversed, since of two equal overlaps COCO takes the later object.
    shared, levels = shared[:, ~crowds][:, ::-1], np.arange(len(_OVERLAPS))
    free = np.ones((len(_OVERLAPS), shared.shape[1]), bool)
    for row in np.flatnonzero(shared.max(1, initial=0) >= _OVERLAPS[0]):
        offered = shared[row] * free
        best = offered.argmax(1)
        is_hit = offered[levels, best] >= _OVERLAPS
        kinds[row, is_hit], free[levels[is_hit], best[is_hit]] = _HIT, False
    return kinds


def _readings(answers: Sequence[Answer], classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A model may give the data set's own numbers, or count the classes that are in use, from 0 or from 1."""
    used = [number for number, name in enumerate(classes) if name]
    numberings = [[], used, [-1, *used], [*range(1, len(classes))]] if used else [list[int]()]
    for form in forms_of([answer.outputs for answer in answers]):
        rows = np.vstack([form.detections(answer.outputs) for answer in answers])
        shares, best = bool(np.abs(rows[:, :4]).max(initial=0) <= _MOST_SHARE), float(rows[:, 4].max(initial=_SURE))
        for numbers in numberings:
            yield {"form": asdict(form), "shares": shares, "numbers": numbers, "sure": min(_SURE, best / 2)}
