"""Judging a paired comparison: an interval for the ratio of two sides' latency, and its outcome."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from normcheck.schema.results import Comparison, FirstTokenRatio, Outcome

CONFIDENCE = 0.95
LEAST_PAIRS = 5
# Any value keeps the confidence. This one is tightest for effects of about two standard deviations.
_PRIOR_PRECISION = 0.25


class Interval(NamedTuple):
    """The candidate's latency over the base's, with its confidence interval."""

    ratio: float
    low: float
    high: float

    def verdict(self, margin: float) -> Literal["slower", "pass", "inconclusive"]:
        return "slower" if self.low > 1 + margin else "pass" if self.high < 1 + margin else "inconclusive"


def ratio_interval(ratios: Sequence[float]) -> Interval:
    """The geometric mean of `LEAST_PAIRS` or more ratios, in an interval that may be looked at after every pair.

    Student's interval loses its confidence when one stops as soon as it decides. This is the confidence sequence
    for a normal mean of unknown variance (Wang and Ramdas, "Anytime-valid t-tests", 2023), which does not.
    """
    logs, count = np.log(ratios), len(ratios)
    weight = count + _PRIOR_PRECISION
    root = ((1 - CONFIDENCE) ** 2 * _PRIOR_PRECISION / weight) ** (1 / count)
    radius = math.sqrt(weight * (1 - root) / (root * weight - _PRIOR_PRECISION) * logs.var())
    mean = float(logs.mean())
    return Interval(*(math.exp(min(value, 700)) for value in (mean, mean - radius, mean + radius)))


def verdict_on(
    interval: Interval, first_token: FirstTokenRatio | None, margin: float
) -> Literal["slower", "pass", "inconclusive"]:
    """The worse verdict of a latency and, for a generation, of its first token."""
    own = interval.verdict(margin)
    first = Interval(first_token.ratio, first_token.low, first_token.high).verdict(margin) if first_token else own
    return "slower" if "slower" in (own, first) else own if own == first else "inconclusive"


def judge_comparison(comparison: Comparison) -> tuple[Outcome, str]:
    """A comparison's outcome and message. Only an interval that lies on one side of the margin decides."""
    first = comparison.first_token
    outcome = verdict_on(Interval(comparison.ratio, comparison.low, comparison.high), first, comparison.margin)
    found = (
        f"{'The time per token' if first else 'Latency'} is {comparison.ratio:.3f} times the base's "
        f"({comparison.low:.3f} to {comparison.high:.3f}, {len(comparison.ratios)} pairs)"
    )
    if first:
        found += f", and that to the first token {first.ratio:.3f} times ({first.low:.3f} to {first.high:.3f})"
    margin = f"the margin of {comparison.margin * 100:g}%"
    if outcome == "inconclusive":
        return outcome, f"{found}, which may lie on either side of {margin}. Raise --compare-time."
    return outcome, f"{found}, {'beyond' if outcome == 'slower' else 'within'} {margin}."


def judge_software(device: str) -> tuple[Outcome, str]:
    """The outcome of a comparison that is not timed, since an emulator's speed says nothing of the device's."""
    advice = "To gate only the answers, give the base as --reference-model, or add --time 0 to a data set."
    return "inconclusive", f"Latency is not compared, since {device} is a software device. {advice}"
