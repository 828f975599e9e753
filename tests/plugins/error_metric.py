"""Metrics as another package would add them."""

from normcheck.metrics import MeanMetric


class ErrorRate(MeanMetric):
    bounded = True
    higher_is_better = False

    def score(self, prediction, label):
        return bool(prediction.argmax() != label)


class SquaredError(MeanMetric):
    higher_is_better = False

    def score(self, prediction, label):
        return float(((prediction - label) ** 2).mean())
