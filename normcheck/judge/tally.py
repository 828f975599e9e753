"""Judging a metric: both sides' predictions come in sample by sample, and a gate decides on the drop."""

import heapq
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from normcheck.datasets.base import Item
from normcheck.errors import InputError
from normcheck.judge.intervals import LEAST_SAMPLES, CountedDrop, Drop, SpreadDrop, samples_needed, verdict
from normcheck.metrics import MeanMetric, Metric, load_metric
from normcheck.metrics.base import GROUPS
from normcheck.schema.results import ClassDrop, FlippedSample, MetricResult, Outcome
from normcheck.signature import Array

# The share of the reference's value that may be lost by default, as in MLPerf.
_USUAL_SHARE = 0.01
_MOST_CLASSES, _MOST_FLIPPED = 10, 24
# A sample's score must move by this share to be shown.
_NOTICEABLE = 1e-3
# A reference must get this share of the way from guessing to a perfect score.
_LEAST_SKILL = 0.05


class _Flip(NamedTuple):
    # Lost samples come first. Ties are shuffled, since a data set is often sorted by class.
    rank: tuple[bool, float, int]
    sample: int
    label: str | None
    answer: str
    reference_answer: str


class Tally:
    """One metric of a target against one reference, or against none."""

    def __init__(
        self,
        name: str,
        classes: Sequence[str],
        reading: dict[str, Any],
        against: str | None,
        *,
        labelled: bool,
    ) -> None:
        self._name, self._against, self._labelled = name, against, labelled
        self._ours, self._theirs = (load_metric(name)(classes, reading) for _ in range(2))
        self._sign, self._samples = 1 if self._ours.higher_is_better else -1, 0
        self._flips: list[_Flip] = []

    def update(self, item: Item, ours: Array, theirs: Array | None) -> None:
        label = item.label if self._labelled or theirs is None else self._theirs.as_label(theirs)
        assert label is not None
        group, self._samples = self._samples % GROUPS, self._samples + 1
        score = self._ours.update(ours, label, group)
        if theirs is None:
            return
        before = self._theirs.update(theirs, label, group)
        if abs(loss := self._sign * (before - score)) > _NOTICEABLE * abs(before):
            rank = (loss > 0, abs(loss), zlib.crc32(str(item.index).encode()))
            if len(self._flips) < _MOST_FLIPPED or rank > self._flips[0].rank:
                shown = self._ours.describe_label(label) if self._labelled else None
                flip = _Flip(
                    rank, item.index, shown, self._ours.describe(ours, score), self._theirs.describe(theirs, before)
                )
                (heapq.heappush if len(self._flips) < _MOST_FLIPPED else heapq.heapreplace)(self._flips, flip)

    def flipped(self) -> dict[int, FlippedSample]:
        """The samples that changed most, by index. They have no name and no preview yet."""
        return {
            flip.sample: FlippedSample(
                name="", label=flip.label, answer=flip.answer, reference_answer=flip.reference_answer
            )
            for flip in sorted(self._flips, reverse=True)
        }

    def result(self, max_drop: float | None) -> MetricResult:
        ours, theirs = self._ours, self._theirs
        value = ours.result() if self._samples else math.nan
        result = MetricResult(
            name=self._name,
            value=value if math.isfinite(value) else 0,
            against=self._against,
            bounded=ours.bounded,
            higher_is_better=ours.higher_is_better,
            labelled=self._labelled,
            samples=self._samples,
        )
        if not math.isfinite(value):
            if self._labelled or not self._samples:
                raise InputError(
                    f"{self._name} has no value on this data set: it has nothing to count, or a score is not finite."
                )
            result.reference, result.message = 0, f"{self._name} has nothing to count in the reference's answers."
            return result
        # An unbounded metric of the reference against itself has no value to drop from.
        if self._against is None or not (self._labelled or ours.bounded):
            result.message = f"{self._name} is {_spelt(value, result)} on {self._samples:,} samples."
            return result
        result.reference = reference = theirs.result()
        result.drop = self._sign * (reference - value)
        share = _USUAL_SHARE if max_drop is None else max_drop
        result.max_drop = share if ours.bounded and max_drop is not None else share * abs(reference)
        drop = self._drop(result.drop)
        result.interval, result.passed = drop.interval, verdict(drop, result.max_drop)
        if isinstance(drop, CountedDrop):
            result.lost, result.gained = drop.lost, drop.gained
        result.classes = _worst_classes(ours, theirs, self._sign)
        doubt = self._doubt(reference, result.max_drop) if result.passed is not False else None
        if doubt:
            result.passed = None
        elif result.passed is None:
            result.samples_needed = samples_needed(drop, result.max_drop)
        result.message = f"{_found(result)} {doubt or _decided(result, drop)}"
        return result

    def _drop(self, drop: float) -> Drop:
        ours, theirs = self._ours, self._theirs
        if not (isinstance(ours, MeanMetric) and isinstance(theirs, MeanMetric)):
            without = [theirs.result(group) - ours.result(group) for group in range(min(GROUPS, self._samples))]
            return SpreadDrop.by_jackknife(drop, self._sign * np.array(without), self._samples)
        after, before = np.array(ours.scores), np.array(theirs.scores)
        losses = self._sign * (before.astype(np.float64) - after)
        if before.dtype == after.dtype == bool:
            return CountedDrop(int((losses > 0).sum()), int((losses < 0).sum()), self._samples)
        return SpreadDrop(drop, losses, self._samples)

    def _doubt(self, reference: float, allowed: float) -> str | None:
        """Why no drop from this reference would prove anything."""
        if not (self._theirs.bounded and self._theirs.higher_is_better):
            return None
        guessing = self._theirs.guessing() or 0
        # Without labels the reference is perfect by definition, and the doubt is whether its answers differ at all.
        chance = 2 * math.sqrt(guessing * max(1 - guessing, 0) / self._samples) if self._labelled else 0
        if reference - guessing > max(allowed, chance, _LEAST_SKILL * (1 - guessing)):
            return None
        advice = "Check the preprocessing and the order of classes." if self._labelled else "Check the preprocessing."
        return f"But the reference is no better than guessing ({guessing:.1%}), so that proves little. {advice}"


def outcome_of(result: MetricResult) -> Outcome:
    if result.reference is None:
        return "measured"
    return "inconclusive" if result.passed is None else "pass" if result.passed else "mismatch"


def _worst_classes(ours: Metric, theirs: Metric, sign: int) -> list[ClassDrop]:
    after = ours.by_class()
    drops = [
        ClassDrop(name=ours.class_name(number), samples=samples, value=after[number].value, reference=value)
        for number, (samples, value) in sorted(theirs.by_class().items())
        if number in after and sign * (value - after[number].value) > 0
    ]
    return sorted(drops, key=lambda one: (-abs(one.value - one.reference), -one.samples))[:_MOST_CLASSES]


def _spelt(value: float, result: MetricResult) -> str:
    return f"{value:.2%}" if result.bounded else f"{value:.4g}"


def _points(drop: float, result: MetricResult) -> str:
    return f"{round(drop * 100, 2) + 0:.2f}" if result.bounded else f"{drop + 0:.3g}"


def _found(result: MetricResult) -> str:
    assert result.reference is not None
    assert result.drop is not None
    assert result.interval
    low, high = (_points(end, result) for end in result.interval)
    source = f"against {_spelt(result.reference, result)} for" if result.labelled else "taking as labels the answers of"
    return (
        f"{result.name} is {_spelt(result.value, result)}, {source} {result.against}: a drop of "
        f"{_points(result.drop, result)}{' points' * result.bounded} ({low} to {high}, {result.samples:,} samples)."
    )


def _decided(result: MetricResult, drop: Drop) -> str:
    allowed = f"the {_points(result.max_drop or 0, result)} allowed"
    if result.passed is not None:
        return f"That is {'within' if result.passed else 'beyond'} {allowed}."
    if isinstance(drop, SpreadDrop) and drop.samples < LEAST_SAMPLES:
        return f"It takes at least {max(LEAST_SAMPLES, result.samples_needed or 0):,} samples to decide."
    advice = f"About {result.samples_needed:,} samples would decide." if result.samples_needed else "It is too close."
    return f"That may lie on either side of {allowed}. {advice}"
