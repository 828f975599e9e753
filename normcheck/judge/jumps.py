"""Excusing jumps: an error that rounding alone can cause, at a tie, a cast or a quantiser, gives no verdict."""

from collections.abc import Sequence

import numpy as np

from normcheck.judge.answers import Answer
from normcheck.records.expectation import Expectation
from normcheck.records.floor import Jumps, beyond
from normcheck.records.trace import Trace
from normcheck.schema.results import OutputResult, RunResult
from normcheck.signature import Array
from normcheck.tensors.norms import measure

# One flip changes which elements flip next, so a few may be off that no trial moved.
_UNEXPLAINED_SHARE = 0.05
_HEADROOM = 2
# Saturation costs a few percent, so it excuses no more than this.
_MOST_SATURATION = 0.1


def jumps_to_measure(expectation: Expectation, result: RunResult) -> dict[str, list[str]]:
    """The failed outputs, by sample, whose jumps could still change this result.

    One real failure decides a run, so the first sample is measured alone, and the others only if it is excused.
    """
    measured = {sample.label: sample.jumps for sample in expectation.samples}
    wanted: dict[str, list[str]] = {}
    for output in (output for check in result.checks for output in check.outputs if result.outcome == "mismatch"):
        if output.passed is False and _is_excusable(output, expectation):
            wanted.setdefault(output.input_set, []).append(output.name)
    if any(name in measured[label] for label, names in list(wanted.items())[:1] for name in names):
        return {}
    return wanted if any(measured.values()) else dict(list(wanted.items())[:1])


def excuse_jumps(wrong: Sequence[Answer], expectation: Expectation, trace: Trace) -> None:
    """Turn the result of each wrong answer that a jump explains into no verdict, up to the first that none does."""
    suspects = [answer for answer in wrong if answer.got is not None and _is_excusable(answer.result, expectation)]
    order = list(dict.fromkeys(answer.sample.label for answer in suspects))
    for sample, got, result in sorted(suspects, key=lambda answer: order.index(answer.sample.label)):
        assert got is not None
        jumps, expected = sample.jumps.get(result.name), sample.output_like(result.name, got)
        # With no rule it failed on its type or shape. Only a count of elements can jump.
        if jumps is None or (not result.rule and got.shape == expected.shape):
            return
        if _explains(jumps, got.reshape(expected.shape) if result.rule else got, expected):
            excuse = "rounding alone moves it as far, at a tie, a cast or a quantiser"
        elif trace.saturating_kernels and expectation.may_saturate and _is_slight(result):
            # ONNX Runtime and OpenVINO both document it.
            excuse = (
                "that may be saturation, as 8-bit kernels overflow on this processor without VNNI; "
                "weights quantised with reduce_range avoid that"
            )
        else:
            return
        result.passed, result.message = None, f"{result.message}, but {excuse}"


def _is_excusable(result: OutputResult, expectation: Expectation) -> bool:
    """Whether the default rule judged it. A limit that the user set is never excused."""
    return result.name in expectation.outputs and expectation.has_default_rule(result.name)


def _explains(jumps: Jumps, got: Array, expected: Array) -> bool:
    if not got.shape == expected.shape == jumps.moved.shape:
        return jumps.reshaped and got.ndim == expected.ndim
    found = measure(got, expected)
    if found.nonfinite_mismatches or found.rms > _HEADROOM * jumps.rms or found.linf > _HEADROOM * jumps.linf:
        return False
    unexplained = np.count_nonzero(beyond(jumps.limit, got, expected) & ~jumps.moved)
    return bool(jumps.moved.any() and unexplained <= _UNEXPLAINED_SHARE * np.count_nonzero(jumps.moved))


def _is_slight(result: OutputResult) -> bool:
    return result.l2_rel is not None and result.l2_rel < _MOST_SATURATION and not result.nonfinite_mismatches
