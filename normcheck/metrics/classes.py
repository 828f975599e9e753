"""The metrics of a classifier: top-1, top-5, and agreement with the reference."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from normcheck.errors import InputError
from normcheck.metrics.base import Answer, ClassScore, MeanMetric, none_fits
from normcheck.signature import Array

# The answer of scores that hold NaN. It equals no label.
_NO_ANSWER = -1


class Top1(MeanMetric):
    """The share of samples whose label is among the `k` highest scores. Of equal scores, the first class wins."""

    bounded = True
    label_kinds = frozenset({"class"})
    k: ClassVar[int] = 1

    def __init__(self, classes: Sequence[str], reading: dict[str, Any]) -> None:
        super().__init__(classes, reading)
        self._numbers = {name: number for number, name in enumerate(classes)}
        self._labels, self._right, self._answers = Counter[int](), Counter[int](), Counter[int]()

    @classmethod
    def study(cls, answers: Sequence[Answer], classes: Sequence[str]) -> dict[str, Any]:
        outputs = {name: x for name, x in answers[0].outputs.items() if x.squeeze().ndim <= 1}
        # scikit-learn's exports give their decision beside the scores, and its classes need not count from 0.
        decisions = [name for name, x in outputs.items() if x.size == 1 and x.dtype.kind != "f" and x.itemsize > 1]
        if decisions and cls.k == 1:
            return {"output": decisions[0], "form": "class"}
        if scores := [name for name, x in outputs.items() if x.size > cls.k and x.dtype.kind != "U"]:
            return {"output": min(scores, key=lambda name: outputs[name].size != len(classes)), "form": "scores"}
        single = next((name for name, x in outputs.items() if x.size == 1), None)
        if single is None or cls.k > 1:
            raise none_fits(
                f"top{cls.k}", f"scores for more than {cls.k} classes" if cls.k > 1 else "scores", answers[0]
            )
        if outputs[single].dtype.kind != "f":
            return {"output": single, "form": "class"}
        is_probability = all(0 <= answer.outputs[single].item() <= 1 for answer in answers)
        return {"output": single, "form": "binary", "threshold": 0.5 if is_probability else 0}

    def predict(self, answer: Answer) -> Array:
        values, form = answer.outputs[self.reading["output"]].reshape(-1), self.reading["form"]
        if values.dtype.kind == "U":
            # A name that the data set lacks gets a number that is the same on both sides.
            return np.array([self._numbers.get(values[0], 2**32 + zlib.crc32(values[0].encode()))])
        if form == "class":
            return values[:1].astype(np.int64)
        count, label = 2 if form == "binary" else values.size, answer.item.label
        if label is not None and not self.ignores_labels and label >= count:
            raise InputError(
                f"the data set has the label {label}, and the model only classes 0 to {count - 1}. "
                "Labels count from 0. Give the model's order of classes with --classes."
            )
        values = values.astype(np.float64)
        if np.isnan(values).any():
            return np.array([_NO_ANSWER])
        if form == "binary":
            return np.array([values[0] > self.reading["threshold"]], np.int64)
        return np.argsort(-values, kind="stable")[: self.k] if self.k > 1 else np.array([values.argmax()])

    def as_label(self, prediction: Array) -> Array:
        return np.asarray(prediction[0])

    def score(self, prediction: Array, label: Array) -> bool:
        number, answers = int(label), prediction.tolist()
        is_right = number != _NO_ANSWER and number in answers
        self._labels[number] += 1
        self._right[number] += is_right
        self._answers.update(answers)
        return is_right

    def by_class(self) -> dict[int, ClassScore]:
        return {number: ClassScore(count, self._right[number] / count) for number, count in self._labels.items()}

    def guessing(self) -> float:
        return sum(count * self._answers[number] for number, count in self._labels.items()) / len(self.scores) ** 2

    def describe(self, prediction: Array, score: float) -> str:
        return ", ".join("NaN" if number == _NO_ANSWER else self.class_name(number) for number in prediction.tolist())

    def describe_label(self, label: Array) -> str:
        return self.class_name(int(label))


class Top5(Top1):
    k = 5


class Agreement(Top1):
    """The share of samples that get the reference's class."""

    ignores_labels = True
