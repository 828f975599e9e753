"""The outcome of a run that reached its end. A pass has to get past every reason for doubt."""

from collections.abc import Iterator, Sequence

from normcheck.errors import quoted
from normcheck.judge.answers import AppliedRule
from normcheck.judge.doubts import doubts
from normcheck.records.expectation import Expectation, input_set
from normcheck.records.placement import partial_fallback
from normcheck.records.trace import Trace
from normcheck.schema.results import Check, Outcome, OutputResult, RunResult, verdict_of
from normcheck.schema.targets import coarsest
from normcheck.schema.worst import count_outputs, wrong_outputs

# The outcomes after which a run goes on to its later parts.
NOT_FAILED = ("pass", "measured", "inconclusive")


def conclude(expectation: Expectation, trace: Trace, checks: Sequence[Check]) -> tuple[Outcome, str, list[str]]:
    """The outcome that the checks give, with its message and its warnings."""
    if not expectation.checks:
        return "measured", "Measured only: no output was checked.", []
    if lost := expectation.pairing.lost:
        lacks = f"The model has no output for {quoted(lost)} of {expectation.original}."
        return "mismatch", f"{lacks} If that is meant, choose the outputs to compare with --output.", []
    reference = expectation.reference
    outputs = [output for check in checks for output in check.outputs]
    failed = [check for check in checks if check.passed is False]
    if faults := expectation.pairing.faults:
        return "mismatch", " ".join([*faults, *(f"{check.name}: {check.message}." for check in failed[:1])]), []
    if failed:
        wrong = [output for output in outputs if output.passed is False]
        if all(check.outputs for check in failed) and all(_may_be_noise(output, expectation) for output in wrong):
            doubt = f"Output {wrong[0].name!r} depends on random numbers, so no two runtimes need agree."
            advice = "Compare other tensors with --output."
            if draws := expectation.random_operators:
                doubt += f" {expectation.original or 'The model'} draws them in {', '.join(draws[:3])}."
                advice = "Call eval() before exporting it." if "training" in draws[0] else advice
            return "inconclusive", f"{doubt} {advice}", []
        if _are_swapped(wrong, expectation, trace):
            if expectation.pairing.keeps_order:
                names = quoted(dict.fromkeys(output.name for output in wrong))
                return "mismatch", f"Outputs {names} are those of {expectation.original}, but in another order.", []
            doubt = f"The outputs match those of {expectation.original}, but in another order, and their names do not"
            return (
                "inconclusive",
                f"{doubt} say which is which. Name {quoted(expectation.pairing.unsure)} as it does.",
                [],
            )
        return "mismatch", _worst(failed, checks, expectation), list(_advice(wrong, expectation))
    if reason := next(doubts(expectation, trace, checks), None):
        return "inconclusive", reason, []
    source = f"{expectation.original} on {reference}" if expectation.original else str(reference)
    source += " in float64" if expectation.is_widened else ""
    count = len(expectation.outputs)
    matches = f"{count} output matches" if count == 1 else f"{count} outputs match"
    message = f"{matches} {'the stored outputs' if expectation.all_stored else source}."
    return "pass", message, list(_reservations(outputs, expectation))


def placement_warnings(trace: Trace) -> Iterator[str]:
    """What the user should know of a device that did run the model."""
    target, seen = trace.target, trace.environment
    if partial := partial_fallback(target, seen):
        yield partial
    if seen.software_device:
        yield f"{seen.device_name} is a software device, not an accelerator."
    if seen.precision is None:
        yield f"{target.runtime} does not report its precision, so {target.precision} is assumed."


def weigh(result: RunResult, outcome: Outcome, message: str) -> None:
    """Add a later finding to a run that has not failed. It can make the outcome worse, and never better."""
    if outcome == "pass" or (result.outcome == "inconclusive" and verdict_of([outcome]) != "fail"):
        result.message = f"{result.message} {message}"
        return
    if result.outcome == "inconclusive" and result.message:
        result.warnings.append(result.message)
    result.outcome, result.message = outcome, message


def agrees_but_proves_little(result: RunResult) -> bool:
    """Whether a run is inconclusive although it gave the expected outputs: empty ones, all zeros, or mostly NaN.

    In a user's model that points at bad inputs. In a test of an operator it is the very answer.
    """
    outputs = [output for check in result.checks for output in check.outputs]
    agree = all(output.passed or (output.passed is None and output.rule) for output in outputs)
    return result.outcome == "inconclusive" and bool(outputs) and agree


def _worst(failed: Sequence[Check], checks: Sequence[Check], expectation: Expectation) -> str:
    """Name the worst output and count the wrong ones, unless the signature is wrong, which may explain them."""
    wrong = wrong_outputs(failed)
    if len(wrong) < 2 or not failed[0].outputs:
        return f"{failed[0].name}: {failed[0].message}."
    check, output = wrong[0]
    sample = next(sample for sample in expectation.samples if sample.label == output.input_set)
    count = f"It is the worst of {len(wrong):,} wrong outputs among {count_outputs(checks):,}"
    return f"{check.name}: output {output.name!r} of {input_set(sample)} {output.message}. {count}."


def _may_be_noise(output: OutputResult, expectation: Expectation) -> bool:
    """Whether random numbers may explain a difference. They may also decide a free size, as of a spoken sentence."""
    if output.name not in expectation.random:
        return False
    declared = expectation.outputs[output.name].shape if output.name in expectation.outputs else ()
    return bool(output.rule) or any(not isinstance(size, int) for size in declared or ())


def _are_swapped(wrong: Sequence[OutputResult], expectation: Expectation, trace: Trace) -> bool:
    """Whether the wrong outputs were paired by order alone, and would all be right if paired in another way."""
    names, first = {output.name for output in wrong}, expectation.samples[0]
    doubtful = names if expectation.pairing.keeps_order else set(expectation.pairing.unsure)
    if not names or not names <= doubtful or not names <= trace.calls[0].outputs.keys():
        return False
    rule, got = AppliedRule(expectation, trace.target.loose_tensors), trace.calls[0].outputs
    return all(any(rule.judge(first, name, got[other]).passed for other in names - {name}) for name in names)


def _advice(wrong: Sequence[OutputResult], expectation: Expectation) -> Iterator[str]:
    """What may explain a mismatch other than a fault."""
    yield from expectation.pairing.guesses
    default = [output.name for output in wrong if output.rule and expectation.has_default_rule(output.name)]
    if labels := [name for name in default if expectation.holds_labels(name) and expectation.rule.limits_for(name)]:
        yield f"Output {labels[0]!r} holds no floats, so it is exact without --agreement or a limit that names it."
    elif expectation.original and default and not expectation.pairing.keeps_order:
        yield "The default rule expects equivalent models. For others, see --cosine and --top-k."


def _reservations(outputs: Sequence[OutputResult], expectation: Expectation) -> Iterator[str]:
    by_default = dict.fromkeys(output.name for output in outputs if output.rule in ("floor", "default"))
    if coarse := [name for name in by_default if expectation.precision_of(name) != expectation.target_precision]:
        precision = coarsest(*map(expectation.precision_of, coarse))
        yield f"A model or the reference uses {precision} for {quoted(coarse, 3)}, so the default rule allows for that."
