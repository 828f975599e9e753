"""The reasons why right answers may prove little. Each one withholds a pass."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from normcheck.judge.answers import AppliedRule
from normcheck.judge.invented import InventedRule
from normcheck.judge.rules import SIZE_LIMITS, judge_output
from normcheck.records.expectation import Expectation, Expected, input_set
from normcheck.records.trace import Trace
from normcheck.schema.results import Check, OutputResult
from normcheck.signature import Array, TensorInfo

# A cosine or a ranking lets an output of any size pass. Beyond this l2_rel, the user must say that this is meant.
_FAR = 0.5
# A measured limit beyond this share of its output would let real faults pass.
_LOOSE = 0.2
# In so few values, an error of this share may as well be a fault as the noise of quantisers.
_FEW_VALUES, _LOOSE_IN_FEW = 64, 0.1


def doubts(expectation: Expectation, trace: Trace, checks: Sequence[Check]) -> Iterator[str]:
    """Why a run in which no check failed is no proof, the plainest reason first."""
    outputs = [output for check in checks for output in check.outputs]
    own = {sample.label for sample in _own_samples(expectation)}
    yield from _undecided(checks, expectation)
    yield from _uncompared(outputs, expectation)
    yield from _own_reference(expectation, trace)
    yield from _idle(expectation)
    yield from _decoys(InventedRule(AppliedRule(expectation, trace.target.loose_tensors), trace))
    yield from _loose(outputs, expectation)
    yield from _few_and_off(outputs, expectation)
    yield from _far([output for output in outputs if output.input_set in own])


def _own_samples(expectation: Expectation) -> list[Expected]:
    return [sample for sample in expectation.samples if not sample.derived]


def _other_inputs(expectation: Expectation) -> str:
    if expectation.in_sweep:
        return "A sweep generates its inputs: try --range"
    return "Try --range or real --inputs" if expectation.generated else "Add other input sets"


def _undecided(checks: Sequence[Check], expectation: Expectation) -> Iterator[str]:
    for check in checks:
        if check.passed is None and not check.skipped:
            if any(output.passed is None and (output.linf or not output.rule) for output in check.outputs):
                advice = "Set a limit, or compare an earlier tensor with --output"
            elif expectation.generated:
                advice = _other_inputs(expectation)
            else:
                advice = "Leave out that set, or choose other outputs with --output"
            yield f"{check.name}: {check.message}. {advice}."


def _uncompared(outputs: Sequence[OutputResult], expectation: Expectation) -> Iterator[str]:
    compared = {(output.input_set, output.name) for output in outputs}
    for name in expectation.outputs:
        # Under the default rule, one generated sample is as good as another.
        if expectation.generated and expectation.has_default_rule(name) and name not in expectation.samples[0].stored:
            lacking = [] if any(output.name == name for output in outputs) else expectation.samples[:1]
        else:
            lacking = [sample for sample in _own_samples(expectation) if (sample.label, name) not in compared]
        for sample in lacking:
            yield f"No selected check compared output {name!r} of {input_set(sample)}. Add first_run to --checks."


def _own_reference(expectation: Expectation, trace: Trace) -> Iterator[str]:
    target, reference = trace.target, expectation.reference
    is_apart = expectation.all_stored or expectation.original or expectation.is_widened
    if reference and target.kernels == reference.kernels and not is_apart:
        yield f"{target} is its own reference, so agreement proves nothing. Give --expected or another --reference."


def _idle(expectation: Expectation) -> Iterator[str]:
    """Answers that a device could give without computing anything."""
    first, *others = expectation.samples
    if not any(x.dtype.kind == "U" or x.any() for sample in expectation.samples for x in sample.outputs.values()):
        yield f"Every expected value is 0, so a device that computes nothing would pass. {_other_inputs(expectation)}."
    # Another shape is another answer only if values decided it.
    alike = [
        (x, first.outputs[name])
        for sample in others
        for name, x in sample.outputs.items()
        if x.shape == first.outputs[name].shape or sample.shapes == first.shapes
    ]
    if expectation.generated and alike and not any(_is_wrong(x, before) for x, before in alike):
        yield f"All generated inputs give the same answer, so a stale one would pass. {_other_inputs(expectation)}."


def _decoys(invented: InventedRule) -> Iterator[str]:
    """Each output's rule must refuse each decoy, which is an answer known to be wrong, on some input set."""
    expectation = invented.rule.expectation
    for name in expectation.outputs:
        decoy = _accepted_decoy(invented, name)
        if decoy and expectation.has_default_rule(name):
            yield (
                f"The default rule for output {name!r} would also accept {decoy}: "
                f"at {expectation.precision_of(name)}, rounding hides the model's response to these inputs. "
                f"{_other_inputs(expectation)}, or set a limit."
            )
        elif decoy:
            yield (
                f"The limits for output {name!r} would also accept {decoy}, so they prove little. "
                f"{_other_inputs(expectation)}, or tighten them."
            )


def _accepted_decoy(invented: InventedRule, name: str) -> str | None:
    rule, expectation = invented.rule, invented.rule.expectation
    own, (first, *others) = _own_samples(expectation), expectation.samples
    makers = {"all zeros": _zeros}
    # A rule that bounds the error's size and refuses zeros refuses this one too.
    if not expectation.has_default_rule(name):
        makers["the negated output"] = _negated
    for what, make in makers.items() if first.outputs[name].dtype.kind != "U" else ():
        results = (rule.judge(one, name, make(one.outputs[name]), one.outputs[name], loose=True) for one in own)
        if all(result.passed for result in results) and any(
            _is_wrong(make(one.outputs[name]), one.outputs[name]) for one in own
        ):
            return what
    before = first.outputs[name]
    alike = [one for one in others if name in one.outputs and one.outputs[name].shape == before.shape]
    # Invented inputs can show that the rule tells answers apart. That they do not says nothing of the user's own.
    peers = (one for one in alike if expectation.generated or not one.derived)
    if not any(invented.tells_apart(one, name) for one in alike) and any(
        _is_wrong(before, one.outputs[name]) for one in peers
    ):
        return "another input's output"
    return None


def _zeros(array: Array) -> Array:
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _negated(array: Array) -> Array:
    # Inverting the bits turns the order of any whole type around, with no overflow.
    return np.asarray(-array if array.dtype.kind == "f" else ~array)


def _is_wrong(answer: Array, expected: Array) -> bool:
    """Whether two answers differ by more than rounding. A constant output or an unchanged ArgMax does not."""
    return judge_output(TensorInfo(""), "", answer, expected, {}, "f32").passed is False


def _loose(outputs: Sequence[OutputResult], expectation: Expectation) -> Iterator[str]:
    floors = {sample.label: sample.floors for sample in expectation.samples}

    def doubt(result: OutputResult) -> float:
        """The share of the output by which it could be wrong and pass."""
        if result.rule != "floor" or not result.max_expected:
            return math.inf if result.rule == "floor" else 0
        share = min(result.limits.get("l2_rel", 0), result.limits["linf"] / result.max_expected)
        # Two right answers of a deep quantised model lie that far apart on any input, so the error itself must tell.
        return min(share, result.l2_rel or 0) if floors[result.input_set][result.name].quantised else share

    for name in expectation.outputs:
        share = min((doubt(output) for output in outputs if output.name == name), default=0)
        if _LOOSE < share < math.inf:
            yield (
                f"Rounding moves output {name!r} so much that an error of {share:.0%} would pass. "
                f"{_other_inputs(expectation)}, or set a limit."
            )


def _few_and_off(outputs: Sequence[OutputResult], expectation: Expectation) -> Iterator[str]:
    """A floor that rests on few values is mostly chance, so it cannot vouch for an error that is large on most sets."""
    for name in expectation.outputs:
        noisy = {
            sample.label
            for sample in expectation.samples
            if name in sample.floors and sample.floors[name].quantised and sample.outputs[name].size < _FEW_VALUES
        }
        errors = {one.input_set: one.l2_rel for one in outputs if one.name == name and one.input_set in noisy}
        if errors and (error := median(x or 0 for x in errors.values())) > _LOOSE_IN_FEW:
            yield (
                f"Output {name!r} is off by {error:.0%}, and has too few values to tell that from the noise of its "
                f"quantisers. {_other_inputs(expectation)}, or set a limit."
            )


def _far(outputs: Sequence[OutputResult]) -> Iterator[str]:
    for name in dict.fromkeys(output.name for output in outputs):
        results = [one for one in outputs if one.name == name and one.limits.keys() & {"cosine", "top_k", "agreement"}]
        errors = sorted(one.l2_rel or 0 for one in results if one.limits.keys().isdisjoint(SIZE_LIMITS))
        # The median, since one near tie can move a classifier's probabilities that far.
        if errors and (error := errors[(len(errors) - 1) // 2]) > _FAR:
            yield (
                f"Output {name!r} is within its limits, but off by {error:.0%} (l2_rel), and none of them bounds its "
                "size. If that is meant, add --rel-max or --linf."
            )
