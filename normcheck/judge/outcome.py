"""The outcome of a run that reached its end. A pass has to get past every reason for doubt here."""

from collections.abc import Iterator, Sequence

from normcheck.judge.answers import AppliedRule
from normcheck.records.expectation import Expectation
from normcheck.records.placement import partial_fallback
from normcheck.records.trace import Trace
from normcheck.schema.results import Check, Outcome, OutputResult, RunResult, verdict_of

# A limit above this share of the output is worth a word, although it accepts no decoy.
_LOOSE = 0.2
# A cosine or a ranking lets an output of any size pass.
_FAR = 0.5


def conclude(expectation: Expectation, trace: Trace, checks: Sequence[Check]) -> tuple[Outcome, str, list[str]]:
    """The outcome that the checks give, with its message and its warnings."""
    if not expectation.checks:
        return "measured", "Measured only: no output was checked.", []
    target, reference, warnings = trace.target, expectation.reference, []
    outputs = [output for check in checks for output in check.outputs]
    if failed := [check for check in checks if check.passed is False]:
        wrong = [output for output in outputs if output.passed is False]
        if all(check.outputs for check in failed) and all(o.rule and o.name in expectation.random for o in wrong):
            doubt = f"Output {wrong[0].name!r} depends on random numbers, so no two runtimes need agree."
            return "inconclusive", f"{doubt} Compare other tensors with --output.", []
        if expectation.original and any(expectation.has_default_rule(output.name) for output in wrong):
            warnings.append("The default rule expects equivalent models. For others, see --cosine and --top-k.")
        return "mismatch", f"{failed[0].name}: {failed[0].message}.", warnings
    if reason := _undecided(checks) or _uncompared(outputs, expectation):
        return "inconclusive", reason, []
    if reference and target.kernels == reference.kernels and not (expectation.all_stored or expectation.original):
        doubt = f"{target} is its own reference, so agreement proves nothing."
        return "inconclusive", f"{doubt} Give --expected or another --reference.", []
    for name, decoy in AppliedRule(expectation).accepted_decoys():
        if expectation.has_default_rule(name):
            doubt = (
                f"The default rule for output {name!r} would also accept {decoy}: at {expectation.precision}, "
                "rounding hides the model's response to these inputs."
            )
            return "inconclusive", f"{doubt} Give real --inputs, or set a limit.", warnings
        warnings.append(f"The limits for output {name!r} would also accept {decoy}, so this pass proves little.")
    source = f"{expectation.original} on {reference}" if expectation.original else str(reference)
    count = len(expectation.outputs)
    matches = f"{count} output matches" if count == 1 else f"{count} outputs match"
    message = f"{matches} {'the stored outputs' if expectation.all_stored else source}."
    return "pass", message, [*warnings, *_reservations(outputs, expectation)]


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


def agrees_without_numbers(result: RunResult) -> bool:
    """Whether a run is inconclusive only because an output is empty or has no finite value, just as expected.

    In a user's model that points at bad inputs. In a test of an operator it is the very answer.
    """
    outputs = [output for check in result.checks for output in check.outputs]
    open_ones = [output for output in outputs if not output.passed]
    blank = all(output.passed is None and output.rule and output.linf is None for output in open_ones)
    return result.outcome == "inconclusive" and bool(open_ones) and blank


def _undecided(checks: Sequence[Check]) -> str | None:
    for check in checks:
        if check.passed is None and not check.skipped:
            if any(output.passed is None and (output.linf or not output.rule) for output in check.outputs):
                return f"{check.name}: {check.message}. Set a limit, or compare an earlier tensor with --output."
            return f"{check.name}: {check.message}. Try --range or other --inputs."
    return None


def _uncompared(outputs: Sequence[OutputResult], expectation: Expectation) -> str | None:
    names, labels = {output.name for output in outputs}, {output.input_set for output in outputs}
    if names >= expectation.outputs.keys() and labels >= {one.label for one in expectation.samples if one.stored}:
        return None
    return "The selected checks did not compare every output. Add first_run to --checks."


def _reservations(outputs: Sequence[OutputResult], expectation: Expectation) -> Iterator[str]:
    precision = expectation.precision
    if precision != expectation.target_precision and any(output.rule in ("floor", "default") for output in outputs):
        yield f"The model or the reference computes in {precision}, so the default rule is that coarse."
    for name, share in {o.name: o.limits.get("l2_rel", 0) for o in outputs if o.rule == "floor"}.items():
        if share > _LOOSE:
            yield f"Rounding moves output {name!r} so much that an error of {share:.0%} would pass. Try real --inputs."
    if (worst := max(output.l2_rel or 0 for output in outputs)) > _FAR:
        yield f"It is within the limits, but an output is off by {worst:.0%} (l2_rel)."
