"""Perplexity. Its predictions are the negative log-likelihoods of a text's tokens."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from normcheck.metrics.base import GROUPS, Metric
from normcheck.signature import Array


class Perplexity(Metric):
    """The exponential of the mean loss over all tokens, so a long text counts for more than a short one."""

    higher_is_better = False

    def __init__(self, classes: Sequence[str], reading: dict[str, Any]) -> None:
        super().__init__(classes, reading)
        self._losses, self._tokens = np.zeros(GROUPS), np.zeros(GROUPS)

    def update(self, prediction: Array, label: Array, group: int) -> float:
        self._losses[group] += prediction.sum()
        self._tokens[group] += prediction.size
        return math.exp(prediction.mean())

    def result(self, without: int | None = None) -> float:
        kept = np.arange(GROUPS) != without
        return math.exp(self._losses[kept].sum() / tokens) if (tokens := self._tokens[kept].sum()) else math.nan

    def describe(self, prediction: Array, score: float) -> str:
        return f"a perplexity of {score:.4g}"
