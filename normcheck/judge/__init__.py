"""The step that decides. It starts no process, reads no file, and changes neither the expectation nor the trace."""

from normcheck.errors import InputError
from normcheck.judge.checks import Checks
from normcheck.judge.detections import with_boxes_matched
from normcheck.judge.outcome import conclude, placement_warnings
from normcheck.records.expectation import Expectation, input_set
from normcheck.records.placement import fallback_reason
from normcheck.records.trace import Failure, Trace
from normcheck.schema.results import RunResult


def judge(expectation: Expectation, trace: Trace) -> RunResult:
    """A run's checks, outcome and message. Records that do not belong together raise `InputError`."""
    if trace.target.precision != expectation.target_precision:
        raise InputError(f"the expectation is for {expectation.target_precision}, and {trace.target} is not.")
    if unknown := {call.sample for call in trace.calls} - {sample.label for sample in expectation.samples}:
        raise InputError(f"the trace has a sample {min(unknown)!r}, and the expectation does not.")
    trace = with_boxes_matched(trace, expectation)
    checks, seen = Checks(expectation, trace), trace.environment
    result = RunResult(
        warnings=list(expectation.warnings),
        checks=checks.results(),
        latency=trace.latency,
        environment=seen.model_copy(update={"reference_version": expectation.reference_version}),
        signature=trace.signature,
        log=trace.log,
    )
    fallback = fallback_reason(trace.target, seen, expectation.fallback)
    if not fallback:
        result.warnings += placement_warnings(trace)
    if failure := checks.failure or (fallback and Failure("fallback", fallback, trace.log)):
        result.outcome, result.message, result.log = failure.outcome, failure.message, failure.log
        # A runtime that failed before it had loaded the model saw no inputs.
        if trace.signature and failure.outcome in ("crash", "timeout", "unsupported"):
            fed = (sample for sample in expectation.samples if sample.label == failure.sample)
            result.message += "".join(f" That was on {input_set(sample)}." for sample in fed)
    else:
        result.outcome, result.message, warnings = conclude(expectation, trace, result.checks)
        result.warnings += expectation.rule_warnings + checks.warnings + warnings
    return result
