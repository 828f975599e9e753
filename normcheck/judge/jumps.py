"""Excusing jumps: an error that rounding alone can cause, or that ONNX leaves open, gives no verdict."""

from collections.abc import Sequence

import numpy as np

from normcheck.judge.answers import Answer
from normcheck.records.expectation import Expectation
from normcheck.records.floor import Floor, Jumps, beyond
from normcheck.records.trace import Trace
from normcheck.schema.results import OutputResult, RunResult
from normcheck.signature import Array
from normcheck.tensors.norms import in_order, measure

# One flip changes which elements flip next, so a few may be off that no trial moved.
_UNEXPLAINED_SHARE = 0.05
_HEADROOM = 2
# The largest of a million normal errors is about five times their RMS.
_HEAVY_TAIL = 8
# Saturation costs a few percent, so it excuses no more than this.
_MOST_SATURATION = 0.1


def worth_a_closer_look(expectation: Expectation, result: RunResult) -> dict[str, list[str]]:
    """The failed outputs, by sample, of which more trials could still change this result.

    One real failure decides a run, so the first sample is measured alone, and the others only if that cleared it.
    """
    wanted: dict[str, list[str]] = {}
    for output in (output for check in result.checks for output in check.outputs if result.outcome == "mismatch"):
        if output.passed is False and _is_excusable(output, expectation):
            wanted.setdefault(output.input_set, []).append(output.name)
    for first, names in list(wanted.items())[:1]:
        if any(name in one.jumps for one in expectation.samples if one.label == first for name in names):
            return {}
        if not any(one.jumps or one.thorough for one in expectation.samples if one.label != first):
            return {first: names}
    return wanted


def excuse_jumps(wrong: Sequence[Answer], expectation: Expectation, trace: Trace) -> None:
    """Turn the result of each wrong answer that has an excuse into no verdict, up to the first that has none."""
    for _, _, result in wrong:
        if result.rule and expectation.unordered.get(result.name, 0) is None:
            _excuse(result, "it depends on the order of an unsorted TopK, which ONNX leaves open")
    suspects = [one for one in wrong if one.result.passed is False and _is_excusable(one.result, expectation)]
    order = list(dict.fromkeys(answer.sample.label for answer in suspects))
    for sample, got, result in sorted(suspects, key=lambda answer: order.index(answer.sample.label)):
        jumps, expected = sample.jumps.get(result.name), sample.output_like(result.name, got)
        # With no rule it failed on its type or shape. Only a count of elements can jump.
        if got is None or jumps is None or (not result.rule and got.shape == expected.shape):
            return
        axis = expectation.unordered.get(result.name)
        got, expected = in_order(got.reshape(expected.shape) if result.rule else got, axis), in_order(expected, axis)
        if _is_left_open(jumps, got, expected):
            _excuse(result, "only where a NaN met a maximum or a minimum, which ONNX leaves open")
        elif _explains(jumps, sample.floors.get(result.name), got, expected):
            _excuse(result, "rounding alone moves it as far, at a tie, a cast or a quantiser")
        elif trace.saturating_kernels and jumps.may_saturate and _is_slight(result):
            # ONNX Runtime and OpenVINO both document it.
            overflow = "8-bit kernels overflow on this processor without VNNI"
            _excuse(result, f"that may be saturation, as {overflow}; weights quantised with reduce_range avoid that")
        else:
            return


def _excuse(result: OutputResult, excuse: str) -> None:
    result.passed, result.message = None, f"{result.message}, but {excuse}"


def _is_left_open(jumps: Jumps, got: Array, expected: Array) -> bool:
    if jumps.open is None or not got.shape == expected.shape == jumps.open.shape:
        return False
    found = measure(got[~jumps.open], expected[~jumps.open])
    return not found.nonfinite_mismatches and found.linf <= jumps.limit


def _is_excusable(result: OutputResult, expectation: Expectation) -> bool:
    """Whether the default rule judged it. A limit that the user set is never excused."""
    return result.name in expectation.outputs and expectation.has_default_rule(result.name)


def _explains(jumps: Jumps, floor: Floor | None, got: Array, expected: Array) -> bool:
    if not got.shape == expected.shape == jumps.moved.shape:
        return jumps.reshaped and got.ndim == expected.ndim
    found = measure(got, expected)
    if found.nonfinite_mismatches or found.rms > _HEADROOM * jumps.rms or found.linf > _HEADROOM * jumps.linf:
        return False
    if floor and _is_erratic(jumps, floor) and found.rms <= floor.allowed * floor.rms:
        return True
    unexplained = np.count_nonzero(beyond(jumps.limit, got, expected) & ~jumps.moved)
    return bool(jumps.moved.any() and unexplained <= _UNEXPLAINED_SHARE * np.count_nonzero(jumps.moved))


def _is_erratic(jumps: Jumps, floor: Floor) -> bool:
    """Whether any error at all sets off steps that move a few elements far, and other ones each time, as in DETR.

    Larger errors then move the output no further, and a few trials show neither which elements nor how far.
    """
    return floor.quantised and _HEAVY_TAIL * jumps.rms < jumps.linf and jumps.rms < floor.allowed * floor.rms


def _is_slight(result: OutputResult) -> bool:
    return result.l2_rel is not None and result.l2_rel < _MOST_SATURATION and not result.nonfinite_mismatches
