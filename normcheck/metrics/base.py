"""What a metric is. Other packages subclass these, and name their class in the entry point `normcheck.metrics`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from normcheck.datasets.base import Item, LabelKind
from normcheck.errors import InputError, quoted
from normcheck.signature import Array, Tensors

# A metric that is no mean gets its interval by leaving out one of these groups of samples at a time.
GROUPS = 50


class Answer(NamedTuple):
    """What a model gave for one sample, by output, with no axis for the batch and no padding."""

    outputs: Tensors
    item: Item


class ClassScore(NamedTuple):
    samples: int
    value: float


class Metric(ABC):
    """One side's score on a data set. `predict` boils an answer down, and `update` takes that with its label."""

    # Whether it runs from 0 to 1, so that --max-drop is in points, and not a share of the reference's value.
    bounded: ClassVar[bool] = False
    higher_is_better: ClassVar[bool] = True
    # The labels that it takes. None takes any.
    label_kinds: ClassVar[frozenset[LabelKind] | None] = None
    # Whether the reference's answers stand in even where the data set has labels.
    ignores_labels: ClassVar[bool] = False

    def __init__(self, classes: Sequence[str], reading: dict[str, Any]) -> None:
        """`classes` are the data set's, by number, and `reading` is what `study` gave."""
        self.classes, self.reading = classes, reading

    @classmethod
    def study(cls, answers: Sequence[Answer], classes: Sequence[str]) -> dict[str, Any]:
        """Work out from the reference's first answers how they are to be read, as JSON. Both sides are read so."""
        return {"output": next(iter(answers[0].outputs))}

    @classmethod
    def outputs_read(cls, reading: dict[str, Any]) -> set[str] | None:
        """The outputs that it scores. None for all."""
        return {reading["output"]} if "output" in reading else None

    def predict(self, answer: Answer) -> Array:
        """All that `update` needs of an answer. The reference's are cached, so less is better."""
        return answer.outputs[self.reading["output"]]

    def as_label(self, prediction: Array) -> Array:
        """The label for which this prediction of the reference's would be right."""
        return prediction

    @abstractmethod
    def update(self, prediction: Array, label: Array, group: int) -> float:
        """Add a sample to a group. Gives its own score, by which reports choose the samples that they show."""

    @abstractmethod
    def result(self, without: int | None = None) -> float:
        """The value over all samples, or over all but one group's. NaN if it has none."""

    def by_class(self) -> dict[int, ClassScore]:
        return {}

    def guessing(self) -> float | None:
        """The value that these predictions would get if they were paired with the labels at random."""
        return None

    def describe(self, prediction: Array, score: float) -> str:
        return f"a score of {score:.4g}"

    def describe_label(self, label: Array) -> str | None:
        return None

    def class_name(self, number: int) -> str:
        return (self.classes[number] if 0 <= number < len(self.classes) else "") or str(number)


class MeanMetric(Metric):
    """The mean of a score for each sample. Scores of type bool get the exact interval for counts."""

    def __init__(self, classes: Sequence[str], reading: dict[str, Any]) -> None:
        super().__init__(classes, reading)
        self.scores: list[float | bool] = []

    @abstractmethod
    def score(self, prediction: Array, label: Array) -> float | bool: ...

    def update(self, prediction: Array, label: Array, group: int) -> float:
        self.scores.append(self.score(prediction, label))
        return float(self.scores[-1])

    def result(self, without: int | None = None) -> float:
        return float(np.mean(self.scores))


def none_fits(metric: str, needs: str, answer: Answer) -> InputError:
    gives = quoted(f"{name} {list(array.shape)}" for name, array in answer.outputs.items())
    return InputError(f"{metric} needs {needs}, and for one sample the model gives {gives}. See --metric and --output.")
