"""One step's logits against the expected ones, as a few numbers. The rules of `generation.py` need no more."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from normcheck.judge.rules import judge_output
from normcheck.records.floor import masks_in
from normcheck.schema.results import OutputResult
from normcheck.signature import Array, TensorInfo
from normcheck.tensors.norms import measure

# Two tokens nearly tie if their logits lie closer than this share of the standard deviation of all.
_TIE = 0.05
# What logits count as that are not finite, in nats.
_WORST_KL = 100.0


class StepError(NamedTuple):
    step: int
    # The norms, and the verdict by the user's limits if there are any.
    result: OutputResult
    # A fault that no limit excuses, such as a NaN.
    problem: str | None
    rms: float
    # The same without the part that all logits share, which changes no prediction.
    centred_rms: float
    # Of the expected logits: their standard deviation, their greatest distance from their mean, and the RMS of their
    # change since the step before. Their size says little, since GPT-2's are all near -100.
    spread: float
    reach: float
    change: float
    kl: float
    agrees: bool
    # Whether the target's top token is the expected one, or nearly ties with that.
    nearly_agrees: bool


def compare_logits(
    step: int, name: str, got: Array, expected: Array, before: Array | None, limits: Mapping[str, float]
) -> StepError:
    """`before` are the expected logits of the step before. Of the user's `limits`, agreement is for all steps."""
    limits = {**limits, "agreement": 0} if limits.keys() & {"agreement", "top_k"} else limits
    result = judge_output(TensorInfo(name), "", got.astype(np.float32), expected, limits, "f16")
    if got.shape != expected.shape or result.nonfinite_mismatches or result.l1 is None:
        return StepError(step, result, result.message, 0, 0, 0, 0, 0, _WORST_KL, False, False)
    masks = masks_in(expected, "f16")
    counted = np.isfinite(expected) & ~masks.cover(expected) if masks else np.isfinite(expected)
    centred = expected[counted].astype(np.float64)
    centred -= centred.mean()
    spread, gap = float(centred.std()), float(expected.max()) - float(expected[got.argmax()])
    # Logits that are all one value choose nothing.
    chooses = bool(got.min() < got.max())
    return StepError(
        step,
        result,
        None,
        measure(got, expected, masks=masks).rms,
        float((got[counted] - centred).std()),
        spread,
        float(np.abs(centred).max()),
        0 if before is None else measure(before, expected, masks=masks).rms,
        _kl(expected, got),
        chooses and gap == 0,
        chooses and gap <= _TIE * spread,
    )


def _kl(expected: Array, got: Array) -> float:
    with np.errstate(all="ignore"):
        right, other = _log_softmax(expected), _log_softmax(got)
        chances = np.exp(right)
        found = float(np.sum(chances * (right - other), where=chances > 0))
    return min(max(found, 0), _WORST_KL) if math.isfinite(found) else _WORST_KL


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
