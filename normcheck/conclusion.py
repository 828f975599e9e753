"""The outcome of a run that reached its end. A pass has to get past every reason for doubt here."""

from collections.abc import Iterator, Sequence

from normcheck.cases import Case
from normcheck.judging import Judge
from normcheck.plan import Plan
from normcheck.schema.results import Check, Outcome, OutputResult, RunResult, verdict_of
from normcheck.schema.targets import Target

# A limit above this share of the output is worth a word, although it accepts no decoy.
_LOOSE = 0.2
# A cosine or a ranking lets an output of any size pass.
_FAR = 0.5


def conclude(
    result: RunResult, plan: Plan, cases: Sequence[Case], judge: Judge, target: Target, reference: Target | None
) -> tuple[Outcome, str]:
    if not plan.spec.checks:
        return "measured", "Measured only: no output was checked."
    outputs = [output for check in result.checks for output in check.outputs]
    if failed := [check for check in result.checks if check.passed is False]:
        wrong = [output for output in outputs if output.passed is False]
        if all(check.outputs for check in failed) and all(o.rule and o.name in plan.model.random for o in wrong):
            return "inconclusive", (
                f"Output {wrong[0].name!r} depends on random numbers, so no two runtimes need agree. "
                "Compare other tensors with --output."
            )
        if plan.reference_plan and any(judge.derives_rule_for(output.name) for output in wrong):
            result.warnings.append("The default rule expects equivalent models. For others, see --cosine and --top-k.")
        return "mismatch", f"{failed[0].name}: {failed[0].message}."
    if doubt := _undecided(result.checks) or _uncompared(outputs, plan, cases):
        return "inconclusive", doubt
    if reference and target.computes_like(reference) and not (plan.all_stored or plan.reference_plan):
        return "inconclusive", (
            f"{target} is its own reference, so agreement proves nothing. Give --expected or another --reference."
        )
    for name, decoy in judge.accepted_decoys(cases):
        if judge.derives_rule_for(name):
            return "inconclusive", (
                f"The default rule for output {name!r} would also accept {decoy}: at {judge.precision}, rounding "
                "hides the model's response to these inputs. Give real --inputs, or set a limit."
            )
        result.warnings.append(f"The limits for output {name!r} would also accept {decoy}, so this pass proves little.")
    result.warnings += _reservations(outputs, judge, target)
    source = f"{plan.reference_plan.spec.model.filename} on {reference}" if plan.reference_plan else str(reference)
    count = len(plan.outputs)
    matches = f"{count} output matches" if count == 1 else f"{count} outputs match"
    return "pass", f"{matches} {'the stored outputs' if plan.all_stored else source}."


def weigh(result: RunResult, outcome: Outcome, message: str) -> None:
    """Add a later finding to a run that has not failed. It can make the outcome worse, and never better."""
    if outcome == "pass" or (result.outcome == "inconclusive" and verdict_of([outcome]) != "fail"):
        result.message = f"{result.message} {message}"
        return
    if result.outcome == "inconclusive" and result.message:
        result.warnings.append(result.message)
    result.outcome, result.message = outcome, message


def _undecided(checks: Sequence[Check]) -> str | None:
    for check in checks:
        if check.passed is None and not check.skipped:
            if any(output.passed is None and (output.linf or not output.rule) for output in check.outputs):
                return f"{check.name}: {check.message}. Set a limit, or compare an earlier tensor with --output."
            return f"{check.name}: {check.message}. Try --range or other --inputs."
    return None


def _uncompared(outputs: Sequence[OutputResult], plan: Plan, cases: Sequence[Case]) -> str | None:
    names, sets = {output.name for output in outputs}, {output.input_set for output in outputs}
    stored_sets = {case.label for case in cases if plan.stored and not case.derived}
    if names >= plan.outputs.keys() and sets >= stored_sets:
        return None
    return "The selected checks did not compare every output. Add first_run to --checks."


def _reservations(outputs: Sequence[OutputResult], judge: Judge, target: Target) -> Iterator[str]:
    if judge.precision != target.precision and any(output.rule in ("floor", "default") for output in outputs):
        yield f"The model or the reference computes in {judge.precision}, so the default rule is that coarse."
    for name, share in {o.name: o.limits.get("l2_rel", 0) for o in outputs if o.rule == "floor"}.items():
        if share > _LOOSE:
            yield f"Rounding moves output {name!r} so much that an error of {share:.0%} would pass. Try real --inputs."
    if (worst := max(output.l2_rel or 0 for output in outputs)) > _FAR:
        yield f"It is within the limits, but an output is off by {worst:.0%} (l2_rel)."
