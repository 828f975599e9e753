"""A metric as another package would add it."""

from normcheck.metrics import MeanMetric


class ErrorRate(MeanMetric):
    higher_is_better = False

    def score(self, prediction, label):
        return bool(prediction.argmax() != label)
