"""The metrics of outputs with many values: mean IoU for masks, PSNR for pictures, and the cosine for embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from normcheck.errors import InputError
from normcheck.metrics.base import GROUPS, Answer, ClassScore, MeanMetric, Metric, none_fits
from normcheck.signature import Array

# Pascal VOC, Cityscapes and ADE20K mark the pixels that do not count with this, or with a negative number.
_VOID = 255
_MOST_CLASSES = 2**16
# Equal pictures have no finite PSNR. This is about the rounding of float32.
_HIGHEST_DB = 140


class MeanIou(Metric):
    """Each class's intersection over union across all pixels, averaged over the classes that either side has."""

    bounded = True
    label_kinds = frozenset({"mask"})

    def __init__(self, classes: Sequence[str], reading: dict[str, Any]) -> None:
        super().__init__(classes, reading)
        # For each group and class: the pixels in both, the pixels in either, and the samples that have it.
        self._counts = np.zeros((GROUPS, 3, 1), np.int64)

    @classmethod
    def study(cls, answers: Sequence[Answer], classes: Sequence[str]) -> dict[str, Any]:
        first, label = answers[0], answers[0].item.label
        name = next((name for name, x in first.outputs.items() if x.squeeze().ndim in (2, 3)), None)
        if name is None:
            raise none_fits("miou", "a class, or scores, for each pixel", first)
        shape = first.outputs[name].squeeze().shape
        if len(shape) == 3:
            sides = label.shape if label is not None else (first.item.fed_size or (0, 0))[::-1]
            is_last = shape[:2] == sides if sides in (shape[:2], shape[1:]) else shape[2] < shape[0]
            return {"output": name, "axis": 2 if is_last and shape[1:] != sides else 0}
        maps = [answer.outputs[name] for answer in answers]
        if all(np.array_equal(x, x.round()) for x in maps):
            return {"output": name}
        return {"output": name, "threshold": 0.5 if all(0 <= x.min() <= x.max() <= 1 for x in maps) else 0}

    def predict(self, answer: Answer) -> Array:
        values = answer.outputs[self.reading["output"]].squeeze()
        if "axis" in self.reading:
            values = values.argmax(self.reading["axis"])
        elif "threshold" in self.reading:
            values = values > self.reading["threshold"]
        return np.nan_to_num(values).astype(np.int64).clip(0, _MOST_CLASSES - 1).astype(np.uint16)

    def update(self, prediction: Array, label: Array, group: int) -> float:
        if prediction.shape != label.shape:  # the nearest pixel of a coarser answer
            sides = zip(prediction.shape, label.shape, strict=True)
            prediction = prediction[np.ix_(*((2 * np.arange(to) + 1) * own // (2 * to) for own, to in sides))]
        label = label.astype(np.int64)
        if "threshold" in self.reading:  # masks of two classes are saved in black and white
            label = np.minimum(label, 1)
        counted = (label >= 0) & (label < _MOST_CLASSES) & ((label != _VOID) | (len(self.classes) > _VOID))
        got, wanted = prediction[counted].astype(np.int64), label[counted]
        size = max(self._counts.shape[2], got.max(initial=0) + 1, wanted.max(initial=0) + 1)
        if size > self._counts.shape[2]:
            self._counts = np.pad(self._counts, [(0, 0), (0, 0), (0, size - self._counts.shape[2])])
        both, ours, theirs = (np.bincount(x, minlength=size) for x in (got[got == wanted], got, wanted))
        self._counts[group] += np.stack([both, ours + theirs - both, theirs > 0])
        return _mean_ratio(both, ours + theirs - both)

    def result(self, without: int | None = None) -> float:
        both, either, _ = self._counts.sum(0) - (0 if without is None else self._counts[without])
        return _mean_ratio(both, either)

    def by_class(self) -> dict[int, ClassScore]:
        both, either, samples = self._counts.sum(0)
        return {int(n): ClassScore(int(samples[n]), both[n] / either[n]) for n in np.flatnonzero(samples)}

    def guessing(self) -> float | None:
        """With only one class in the labels, a constant answer is right."""
        return 1 if len(self.by_class()) < 2 else None


def _mean_ratio(both: Array, either: Array) -> float:
    return float((both[either > 0] / either[either > 0]).mean()) if either.any() else math.nan


class Psnr(MeanMetric):
    """The mean over samples of the peak signal-to-noise ratio, in dB."""

    label_kinds = frozenset({"values", "mask"})

    @classmethod
    def study(cls, answers: Sequence[Answer], classes: Sequence[str]) -> dict[str, Any]:
        """Find the peak, and the scale from the labels to the outputs: pictures run to 255, and models often to 1."""
        name = _output_like_label("psnr", answers[0])
        pairs = [
            (one.outputs[name], _laid_out(label, one.outputs[name]))
            for one in answers
            if (label := one.item.label) is not None
        ]
        labels = [label for _, label in pairs] or [answer.outputs[name] for answer in answers]
        low, high = min(float(x.min()) for x in labels), max(float(x.max()) for x in labels)
        peak = answers[0].item.peak or ((2 if low < -0.5 else 1) if high <= 2 else max(255, high))
        ways = [(1, 0), (1 / 255, 0), (2 / 255, -1)] if peak == 255 else [(1, 0)]
        scale, offset = min(ways, key=lambda way: sum(_mse(got, x * way[0] + way[1]) for got, x in pairs))
        return {"output": name, "peak": peak * scale, "scale": scale, "offset": offset}

    def score(self, prediction: Array, label: Array) -> float:
        clean = _laid_out(label, prediction) * self.reading["scale"] + self.reading["offset"]
        error = _mse(prediction, clean) / self.reading["peak"] ** 2
        return -10 * math.log10(max(error, 10 ** (-_HIGHEST_DB / 10))) if math.isfinite(error) else 0.0


def _mse(one: Array, other: Array) -> float:
    return float(np.mean(np.square(one.astype(np.float64) - other)))


class Cosine(MeanMetric):
    """The mean over samples of the cosine between the output and its label."""

    bounded = True
    label_kinds = frozenset({"values"})

    def __init__(self, classes: Sequence[str], reading: dict[str, Any]) -> None:
        super().__init__(classes, reading)
        self._last: Array | None = None
        self._with_last: list[float] = []

    @classmethod
    def study(cls, answers: Sequence[Answer], classes: Sequence[str]) -> dict[str, Any]:
        return {"output": _output_like_label("cosine", answers[0])}

    def score(self, prediction: Array, label: Array) -> float:
        label = _laid_out(label, prediction)
        if self._last is not None and self._last.shape == label.shape:
            self._with_last.append(_cosine(self._last, label))
        self._last = prediction
        return _cosine(prediction, label)

    def guessing(self) -> float | None:
        return float(np.mean(self._with_last)) if 2 * len(self._with_last) > len(self.scores) else None


def _cosine(one: Array, other: Array) -> float:
    """0 for an answer that is not finite, and 1 for two that are all zeros."""
    one, other = (x.astype(np.float64).reshape(-1) for x in (one, other))
    with np.errstate(all="ignore"):
        cosine = float(one @ other / math.sqrt((one @ one) * (other @ other)))
    return min(cosine, 1.0) if math.isfinite(cosine) else float(not (one.any() or other.any()))


def _output_like_label(metric: str, answer: Answer) -> str:
    label = answer.item.label
    for name, x in answer.outputs.items():
        if x.dtype.kind in "fiu" and x.size > 1 and (label is None or x.size == label.size):
            return name
    raise none_fits(
        metric, "many values" if label is None else f"an output like the label, {list(label.shape)}", answer
    )


def _laid_out(label: Array, like: Array) -> Array:
    """A label as float64 in an output's shape. A picture has its channels last, and most models have them first."""
    label, shape = label.squeeze().astype(np.float64), like.squeeze().shape
    turned = (np.moveaxis(label, -1, 0), np.moveaxis(label, 0, -1)) if label.ndim == 3 else ()
    for way in (label, *turned):
        if way.shape == shape or (way.size == like.size and 1 in (way.ndim, len(shape))):
            return way.reshape(like.shape)
    raise InputError(f"an output has the shape {list(shape)}, and what it is compared with {list(label.shape)}.")
