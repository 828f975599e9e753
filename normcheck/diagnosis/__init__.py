"""Find the step and the nodes at fault after a run has failed. The verdict always comes from the untouched model."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from normcheck.diagnosis import trust
from normcheck.diagnosis.budget import Budget, OutOfTimeError
from normcheck.diagnosis.departure import explain_model, explain_target
from normcheck.diagnosis.drop import explain_mismatch
from normcheck.diagnosis.incident import Incident
from normcheck.diagnosis.inquiry import Inquiry
from normcheck.diagnosis.probes import have_one_graph
from normcheck.diagnosis.side import Side
from normcheck.diagnosis.steps import Chain, blame_by_signatures
from normcheck.diagnosis.trust import FindingError
from normcheck.formats import onnx
from normcheck.plan import Plan
from normcheck.records.expectation import Expectation
from normcheck.records.trace import Trace
from normcheck.sandbox.meter import diagnosing
from normcheck.sandbox.supervision import ReusedChildren, RunError, Supervision
from normcheck.schema.results import Diagnosis, RunResult
from normcheck.schema.targets import Target


def add_diagnosis(
    result: RunResult,
    plan: Plan,
    target: Target,
    expectation: Expectation,
    trace: Trace,
    supervision: Supervision,
    reproducers: Path | None = None,
) -> None:
    """Diagnose a failed run. If the live reference turns out to be what is wrong, the run has no verdict.

    The reproducer goes into a folder under `reproducers`, or else under the user's cache.
    """
    if not (incident := Incident.of(plan, target, expectation, trace)):
        result.diagnosis = blame_by_signatures(plan, target)
        return
    result.diagnosis = diagnosis = Diagnosis(cause="unknown", message="")
    with ExitStack() as stack:
        reuse = stack.enter_context(ReusedChildren())
        budget = Budget(plan, target, replace(supervision, reuse=reuse))
        inquiry = Inquiry(diagnosis, budget, stack, reproducers)
        try:
            with diagnosing(plan.spec.diagnose_time):
                _find(diagnosis, incident, budget, inquiry)
        except Exception as error:  # an odd graph must not cost the run its verdict
            if not (diagnosis.nodes or inquiry.reference_at_fault):
                finding = _as_finding(error, result.message or "")
                diagnosis.cause, diagnosis.message = finding.cause, f"{diagnosis.message} {finding.message}".lstrip()
        diagnosis.seconds = round(budget.elapsed, 2)
    if inquiry.reference_at_fault:
        result.outcome, result.message, diagnosis.step = "inconclusive", diagnosis.message, None


def _find(diagnosis: Diagnosis, incident: Incident, budget: Budget, inquiry: Inquiry) -> None:
    """Fill in the diagnosis, which has the best finding so far whenever this raises."""
    if not (incident.crashed or incident.wrong):
        raise FindingError("unknown", "The model has no such output, so no node makes it.")
    trusted = None
    if incident.plan.original:
        wrong, right = Chain(incident, budget).find_step(diagnosis)
        if wrong:
            trust.check_that_it_is_more_than_rounding(incident)
            find_fault = partial(_find_in_model, diagnosis, incident, (wrong, right), budget, inquiry)
            explain_mismatch(diagnosis, incident, (wrong, right), budget, find_fault)
            return
        if incident.refused:
            raise FindingError("unknown", "What a runtime refuses is not taken apart.")
        incident, trusted = replace(incident, plan=right.plan), right.target
    diagnosis.step = str(incident.target)
    trust.check_that_it_repeats(incident, budget)
    trust.check_that_it_is_more_than_rounding(incident)
    # A reference that has given the original's answer needs no other check.
    is_confirmed = trusted is not None
    trusted = trusted or trust.find_trusted(incident, budget, diagnosis)
    if incident.plan.model.format is onnx.FORMAT:
        inquiry.between_runtimes(incident, trusted, is_confirmed=is_confirmed)
    else:
        explain_target(diagnosis, incident, Side(incident.plan, incident.target), Side(incident.plan, trusted), budget)


def _find_in_model(
    diagnosis: Diagnosis, incident: Incident, sides: tuple[Side, Side], budget: Budget, inquiry: Inquiry
) -> None:
    wrong, right = sides
    if wrong.is_candidate and not wrong.failure and have_one_graph(right.plan, incident.wrong):
        inquiry.between_models(replace(incident, plan=right.plan, target=wrong.target), right.target)
    else:
        explain_model(diagnosis, incident, wrong, right, budget)


def _as_finding(error: Exception, run_message: str) -> FindingError:
    if isinstance(error, FindingError):
        return error
    if isinstance(error, OutOfTimeError):
        return FindingError("unknown", "The time ran out before any node was found. See --diagnose-time.")
    if not isinstance(error, RunError):
        return FindingError("unknown", f"The model could not be taken apart: {error!r}")
    why = ", as it fails in the same way." if error.message in run_message else f": {error.message}"
    return FindingError("unknown", f"The model could not be taken apart{why}")
