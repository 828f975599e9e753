"""Judging a change: what it means for a run that the candidate's answers moved from the base's."""

from normcheck.schema.results import Change, Outcome, OutputResult, RunResult


def measured_change(result: RunResult, reference: str) -> Change:
    """The change that a run against the base as its original shows."""
    compared = [output for check in result.checks for output in check.outputs if output.rule or not output.passed]
    worst: dict[str, OutputResult] = {}
    for output in sorted(compared, key=_telling):
        worst[output.name] = output.model_copy(update={"histogram": []})
    outputs = [worst[name] for name in dict.fromkeys(output.name for output in compared)]
    if result.outcome == "pass":
        changed, message = False, (result.generation and result.message) or "The answers are the base's."
    elif result.outcome == "mismatch":
        moved = (
            f" Output {one.name!r} moved by {one.l2_rel:.2%} (l2_rel)."
            for one in outputs
            if one.passed is False and one.l2_rel
        )
        changed, message = True, f"The answers differ from the base's: {result.message}{next(moved, '')}"
    else:
        changed, message = None, f"No verdict on the base's answers: {result.message}"
    return Change(changed=changed, message=message, reference=reference, outputs=outputs)


def _telling(output: OutputResult) -> tuple[bool, bool, float]:
    """A failure says the most about a change, and then the job's own inputs, and then the largest error."""
    return output.passed is False, output.input_set == "generated" or output.input_set.isdecimal(), output.l2_rel or 0


def judge_change(change: Change | None, latency: tuple[Outcome, str], *, allowed: bool) -> tuple[Outcome, str]:
    """A comparison's outcome and message, from its answers and its latency."""
    outcome, timing = latency
    if change is None:
        return latency
    if allowed or change.changed is False:
        return outcome, f"{timing} {change.message}" + ("" if change.changed is False else " That is allowed.")
    message = f"{change.message} If a change is meant, add --allow-change."
    if outcome == "slower":
        return outcome, f"{timing} {message}"
    return "mismatch" if change.changed else "inconclusive", f"{message} {timing}"
