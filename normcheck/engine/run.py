"""The whole way of a run. The command line, the library, conformance and the workers all come through here.

Request --plan--> Plan --expect--> Expectation --+
                   |                             +--judge--> Run --(failed)--> diagnose
                   +----execute--> Trace --------+
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from normcheck.engine.comparison import add_comparison
from normcheck.engine.inputs import add_inputs
from normcheck.engine.metrics import add_metrics, as_written
from normcheck.engine.opinions import with_other_opinions
from normcheck.engine.refusal import word_refusal
from normcheck.engine.saturation import excuse_saturation
from normcheck.engine.sweep import add_sweep
from normcheck.execute import execute, readable_by
from normcheck.execute.profile import profile
from normcheck.expect import ExpectedOutputs, expect, settle
from normcheck.formats import onnx
from normcheck.judge import judge
from normcheck.judge.checks import hints_for, unreached
from normcheck.judge.detections import with_boxes_matched
from normcheck.judge.outcome import NOT_FAILED
from normcheck.judging import judge_closely
from normcheck.plan import Plan
from normcheck.records.trace import Trace
from normcheck.sandbox.host import host_before_start
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.results import Environment, RunResult
from normcheck.schema.targets import Target


def run_targets(
    plan: Plan, targets: Sequence[Target], supervision: Supervision, reproducers: Path | None = None
) -> Generator[RunResult]:
    """One run for each target, one after another. They share the staged model and the expected outputs."""
    outputs = ExpectedOutputs()
    with plan.staged() as unsettled:
        if plan.language:
            for target in targets:
                yield _ended(_generate(unsettled, target, supervision, reproducers), plan, supervision)
            return
        staged = settle(as_written(unsettled), supervision)
        for target in targets:
            # The samples of a model that only a runtime can read may differ from target to target.
            shared = None if plan.model.info.opaque else outputs
            yield _ended(_run(unsettled, staged, target, supervision, shared, reproducers), plan, supervision)


def _ended(result: RunResult, plan: Plan, supervision: Supervision) -> RunResult:
    """A board that failed at any step makes the run an error, also where that step passes over a runtime's failure."""
    if (loss := supervision.boards.take_loss()) and result.outcome != "cancelled":
        result.outcome, result.message, result.diagnosis = "error", loss, None
    word_refusal(result, plan.model.info.sketch)
    return result


def _generate(plan: Plan, target: Target, supervision: Supervision, reproducers: Path | None) -> RunResult:
    from normcheck.engine.generation import run_generation  # with the readers of data sets

    one_call = partial(_reach_verdict, target=target, supervision=supervision, reproducers=reproducers, confirm=False)
    try:
        return run_generation(readable_by(plan, target, supervision), target, supervision, one_call, reproducers)
    except RunError as error:
        return _never_started(plan, target, error)


def _run(
    whole: Plan,
    plan: Plan,
    target: Target,
    supervision: Supervision,
    outputs: ExpectedOutputs | None,
    reproducers: Path | None,
) -> RunResult:
    """One target's run: its checks and its metrics and, unless those fail, the profile, the sweep and the comparison.

    `plan` is for the checks. With a data set, only `whole` has the originals.
    """
    try:
        plan = readable_by(plan, target, supervision)
    except RunError as error:
        return _never_started(plan, target, error)
    result = _reach_verdict(plan, target, supervision, outputs, reproducers)
    add_inputs(result, plan)
    verdict = partial(_reach_verdict, target=target, supervision=supervision)
    try:
        if plan.dataset:
            measured = replace(whole, model=plan.model, shapes=plan.shapes)
            add_metrics(
                result, measured, target, supervision, lambda one: verdict(settle(one, supervision), confirm=False)
            )
        if plan.spec.profile and result.outcome in NOT_FAILED:
            result.profile, warnings = profile(plan, target, supervision)
            result.warnings += warnings
        if plan.sweep and result.outcome in NOT_FAILED:
            add_sweep(result, plan, target, lambda point: verdict(settle(point, supervision)))
        if (plan.base or plan.spec.baseline) and result.outcome in NOT_FAILED:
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
    try:
        judged = judge_closely(plan, target, trace, supervision, expectation)
        plan, expectation, result = with_other_opinions(judged, target, trace, supervision) if confirm else judged
        if confirm:
            control = partial(_reach_verdict, target=target, supervision=supervision, confirm=False)
            excuse_saturation(result, plan, trace, control)
    except RunError as error:
        result = judge(expectation, trace)
        result.outcome, result.message = error.outcome, error.message
    if plan.spec.diagnose and _can_be_diagnosed(plan, result, trace):
        from normcheck.diagnosis import add_diagnosis  # with onnx-ir and SymPy, which a run that passes can do without

        matched = with_boxes_matched(trace, expectation)
        add_diagnosis(result, plan, target, expectation, matched, supervision, reproducers)
    return result


def _can_be_diagnosed(plan: Plan, result: RunResult, trace: Trace) -> bool:
    if plan.original:
        # A conversion that loads, and then refuses inputs that its original takes, may have frozen a size.
        return result.outcome in ("mismatch", "crash") or (result.outcome == "unsupported" and bool(trace.signature))
    if plan.model.format is onnx.FORMAT:
        return result.outcome in ("mismatch", "crash")
    return result.outcome == "mismatch" and bool(plan.model.format.layers or plan.model.format.is_pytorch)


def _never_started(plan: Plan, target: Target, error: RunError) -> RunResult:
    """The result of a run that ended before its target was given any inputs."""
    return RunResult(
        outcome=error.outcome,
        message=error.message,
        log=error.log,
        warnings=plan.warnings,
        checks=unreached(plan.spec.checks),
        environment=Environment(host=host_before_start(target), runtime=target.runtime, board=target.board),
    )
