"""The whole way of a run. The command line, the library, conformance and the workers all come through here.

Request --plan--> Plan --expect--> Expectation --+
                   |                             +--judge--> Run --(failed)--> diagnose
                   +----execute--> Trace --------+
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from normcheck.engine.comparison import add_comparison
from normcheck.engine.inputs import add_inputs
from normcheck.engine.opinions import may_be_stale, needs_second_opinion, second_opinion
from normcheck.engine.sweep import add_sweep
from normcheck.execute import execute, readable_by
from normcheck.execute.profile import profile
from normcheck.expect import ExpectedOutputs, expect, look_closer, settle
from normcheck.formats import onnx
from normcheck.judge import judge
from normcheck.judge.checks import hints_for, unreached
from normcheck.judge.jumps import worth_a_closer_look
from normcheck.plan import Plan
from normcheck.records.expectation import Expectation
from normcheck.records.trace import Trace
from normcheck.sandbox.host import is_installed, this_host
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.results import Environment, RunResult
from normcheck.schema.targets import Target

_NOT_FAILED = ("pass", "measured", "inconclusive")


def run_targets(
    plan: Plan, targets: Sequence[Target], supervision: Supervision, reproducers: Path | None = None
) -> Iterator[RunResult]:
    """One run for each target, one after another. They share the staged model and the expected outputs."""
    outputs = ExpectedOutputs()
    with plan.staged() as unsettled:
        staged = settle(unsettled, supervision)
        for target in targets:
            # The samples of a model that only a runtime can read may differ from target to target.
            yield _run(staged, target, supervision, None if plan.model.info.opaque else outputs, reproducers)


def _run(
    plan: Plan, target: Target, supervision: Supervision, outputs: ExpectedOutputs | None, reproducers: Path | None
) -> RunResult:
    """One target's run: its accuracy and, unless that has failed, the profile, the sweep and the comparison."""
    try:
        plan = readable_by(plan, target, supervision)
    except RunError as error:
        return _never_started(plan, target, error)
    result = _reach_verdict(plan, target, supervision, outputs, reproducers)
    add_inputs(result, plan)
    verdict = partial(_reach_verdict, target=target, supervision=supervision)
    try:
        if plan.spec.profile and result.outcome in _NOT_FAILED:
            result.profile, warnings = profile(plan, target, supervision)
            result.warnings += warnings
        if plan.sweep and result.outcome in _NOT_FAILED:
            add_sweep(result, plan, target, lambda point: verdict(settle(point, supervision)))
        if (plan.base or plan.spec.baseline) and result.outcome in _NOT_FAILED:
            # That two models agree on one runtime needs no other witness.
            add_comparison(result, plan, target, supervision, partial(verdict, confirm=False))
    except RunError as error:
        result.outcome, result.message, result.log = error.outcome, error.message, error.log
    return result


def _reach_verdict(
    plan: Plan,
    target: Target,
    supervision: Supervision,
    outputs: ExpectedOutputs | None = None,
    reproducers: Path | None = None,
    *,
    confirm: bool = True,
) -> RunResult:
    """The picture above, for one plan and one target. With `confirm`, a doubtful reference gets a second opinion."""
    if plan.obstacle:
        return _never_started(plan, target, RunError(*plan.obstacle))
    try:
        expectation = expect(plan, target.precision, supervision, not_on=target, outputs=outputs)
    except RunError as error:
        return _never_started(plan, target, error)
    trace = execute(plan, target, supervision, hints_for(expectation))
    result = judge(expectation, trace)
    try:
        expectation, result = _look_closer(plan, target, expectation, trace, result, supervision)
        if may_be_stale(plan, trace, result):
            plan, expectation, result = _with_late_reference(plan, target, expectation, trace, result, supervision)
        elif confirm and needs_second_opinion(plan, target, expectation, result):
            plan, expectation, result = _with_second_opinion(plan, target, expectation, trace, result, supervision)
    except RunError as error:
        result.outcome, result.message = error.outcome, error.message
    if plan.spec.diagnose and plan.model.format is onnx.FORMAT and result.outcome in ("mismatch", "crash"):
        from normcheck.diagnosis import add_diagnosis  # with onnx-ir and SymPy, which a run that passes can do without

        add_diagnosis(result, plan, target, expectation, trace, supervision, reproducers)
    return result


def _look_closer(
    plan: Plan, target: Target, expectation: Expectation, trace: Trace, result: RunResult, supervision: Supervision
) -> tuple[Expectation, RunResult]:
    """Extend the expectation for the outputs that failed, and judge the same trace again, until that is no use."""
    while failed := worth_a_closer_look(expectation, result):
        expectation = look_closer(expectation, failed, plan, supervision, not_on=target)
        result = judge(expectation, trace)
    return expectation, result


def _with_late_reference(
    plan: Plan, target: Target, expectation: Expectation, trace: Trace, result: RunResult, supervision: Supervision
) -> tuple[Plan, Expectation, RunResult]:
    """The verdict once a reference has said whether the model really gives one answer to all those inputs."""
    for reference in plan.other_references(target, is_installed):
        asked = replace(plan, reference=reference)
        try:
            fuller = expect(asked, target.precision, supervision, not_on=target)
        except RunError as error:
            if error.outcome == "cancelled":
                raise
            continue
        return asked, *_look_closer(asked, target, fuller, trace, judge(fuller, trace), supervision)
    # Labels and a constant fill may well stay as they are. Varied floats hardly do.
    if any(x.dtype.kind == "f" and x.size and x.min() < x.max() for x in trace.calls[0].outputs.values()):
        doubt = "Changed inputs got the very same answer, and no other runtime can say whether that is stale."
        result.outcome, result.message = "inconclusive", f"{doubt} Store a second set."
    return plan, expectation, result


def _with_second_opinion(
    plan: Plan, target: Target, expectation: Expectation, trace: Trace, result: RunResult, supervision: Supervision
) -> tuple[Plan, Expectation, RunResult]:
    """The verdict once the reference has been confirmed, replaced, or left in doubt."""

    def judging(plan: Plan, expectation: Expectation, trace: Trace) -> RunResult:
        return _look_closer(plan, target, expectation, trace, judge(expectation, trace), supervision)[1]

    opinion = second_opinion(plan, target, expectation, supervision, judging)
    if opinion.better:
        plan = replace(plan, reference=opinion.better)
        expectation = expect(plan, target.precision, supervision, not_on=target)
        expectation, result = _look_closer(plan, target, expectation, trace, judge(expectation, trace), supervision)
        result.warnings.append(opinion.message)
    elif not opinion.confirmed:
        result.outcome, result.message = "inconclusive", opinion.message
    elif result.outcome == "pass":
        result.message = f"{result.message} {opinion.message}"
    return plan, expectation, result


def _never_started(plan: Plan, target: Target, error: RunError) -> RunResult:
    """The result of a run that ended before its target was given any inputs."""
    return RunResult(
        outcome=error.outcome,
        message=error.message,
        log=error.log,
        warnings=plan.warnings,
        checks=unreached(plan.spec.checks),
        environment=Environment(host=this_host(), runtime=target.runtime),
    )
