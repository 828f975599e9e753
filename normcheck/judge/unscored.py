"""A metric vouches only for the outputs that it reads. The others must be about as near to the original's."""

from collections.abc import Collection

from normcheck.errors import quoted
from normcheck.schema.results import Outcome, OutputResult, RunResult

# Quantisation moves a model's outputs alike, give or take this factor, and less than this l2_rel is its usual noise.
_ALIKE, _NOISE = 3, 0.1


def lost_finding(lost: Collection[str], scored: Collection[str]) -> tuple[Outcome, str]:
    return "mismatch", f"The model has lost its original's output {quoted(lost)}. {_advice(scored)}"


def unscored_finding(compared: RunResult, scored: Collection[str]) -> tuple[Outcome, str] | None:
    """What a comparison with the original, on a few samples, holds against the outputs that were not scored."""
    advice = _advice(scored)
    outputs = [output for check in compared.checks for output in check.outputs]
    if not outputs:
        return "inconclusive", f"The outputs that no metric reads could not be compared: {compared.message} {advice}"
    bar = max(_NOISE, _ALIKE * max((one.l2_rel or 0 for one in outputs if one.name in scored), default=0))
    failed = [one for one in outputs if one.passed is False and one.name not in scored]
    if broken := next((one for one in failed if one.rule == "explicit"), None):
        return "mismatch", f"No metric reads {broken.name!r}, and against the original it {broken.message}."
    if far := next((one for one in failed if _is_far(one, bar)), None):
        return "inconclusive", f"No metric reads {far.name!r}, and against the original it {far.message}. {advice}"
    return None


def _advice(scored: Collection[str]) -> str:
    return f"If only {quoted(sorted(scored))} matters, choose that with --output."


def _is_far(output: OutputResult, bar: float) -> bool:
    """An integer, such as the class beside its scores, flips wherever they do."""
    if output.l2_rel is None or output.nonfinite_mismatches:
        return True
    return output.rule != "exact" and output.l2_rel > bar
