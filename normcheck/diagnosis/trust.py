"""What is settled before any node is blamed: that the failure repeats, and which runtime can be trusted."""

from contextlib import suppress
from dataclasses import dataclass, replace

from normcheck.diagnosis.budget import Budget, OutOfTimeError
from normcheck.diagnosis.incident import Incident, distance
from normcheck.formats import onnx
from normcheck.judge.rules import judge_output
from normcheck.plan.model import Model
from normcheck.sandbox.host import is_installed
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import Cause, Diagnosis
from normcheck.schema.targets import Target
from normcheck.signature import TensorInfo, Tensors

EVALUATOR = Target("onnx", "cpu")
_CANDIDATES = (onnx.FORMAT.references[0], "openvino:cpu", *onnx.FORMAT.references[1:])
# One answer stands for another if it is this much nearer to it than the wrong one is.
NEAR = 0.1


@dataclass
class FindingError(Exception):
    """A finding that ends the diagnosis with no node."""

    cause: Cause
    message: str


def check_that_it_repeats(incident: Incident, budget: Budget) -> None:
    """End the diagnosis if a fresh process does not fail in the same way."""
    target = incident.target
    try:
        first, second = incident.rerun(incident.plan.model, target, budget, twice=True)
    except RunError as error:
        if incident.crashed and error.outcome == "crash":
            return
        raise FindingError(
            "nondeterministic", f"In a fresh process it failed in another way: {error.message}"
        ) from None
    if incident.crashed:
        raise FindingError("nondeterministic", f"In a fresh process {target} did not crash on the same inputs.")
    if incident.passes(first) or incident.passes(second):
        raise FindingError(
            "nondeterministic",
            f"In a fresh process {target} gave the right answer for the same inputs, so the fault depends on "
            "earlier calls or on chance.",
        )
    wrong_by = distance(first, incident.expected_like(first))
    if distance(second, {name: first[name] for name in incident.wrong if name in first}) > NEAR * wrong_by:
        raise FindingError("nondeterministic", f"{target} gives a different answer each time for the same inputs.")


def check_that_it_is_more_than_rounding(incident: Incident) -> None:
    """End the diagnosis if a limit is merely too tight. At f32 no finer precision can be tried, so size must tell."""
    got, expectation = incident.got, incident.rule.expectation
    if incident.crashed or any(
        expectation.precision_of(name) != "f32" or expectation.has_default_rule(name) for name in got
    ):
        return
    expected = incident.expected_like(got)
    if all(
        judge_output(TensorInfo(name), "", got.get(name), right, {}, "f32").passed for name, right in expected.items()
    ):
        raise FindingError(
            "precision", "The error is the size of ordinary float32 rounding. The limit is tighter than that."
        )


def evaluator_agrees_with(incident: Incident, budget: Budget) -> str | None:
    """The side that ONNX's evaluator takes, "target" or "reference". None for neither, or if it cannot run in time."""
    with suppress(RunError, OutOfTimeError), budget.leaving(0.65):
        [answer] = incident.rerun(incident.plan.model, EVALUATOR, budget)
        if incident.passes(answer):
            return "reference"
        if incident.passes(incident.got, {name: answer[name] for name in incident.wrong}):
            return "target"
    return None


def plain_runtimes(model: Model) -> list[Target]:
    """The installed runtimes that can say what a model means, its usual reference first."""
    listed = dict.fromkeys(map(str, (*model.format.references[:1], *_CANDIDATES, *model.format.references)))
    return [one for one in map(Target.parse, listed) if model.format.name in one.adapter.formats and is_installed(one)]


def find_trusted(incident: Incident, budget: Budget, diagnosis: Diagnosis) -> Target:
    """The runtime to trust: the live reference or, for stored outputs, one that reproduces them."""
    plan, target = incident.plan, incident.target
    if plan.reference and not incident.against_stored:
        return plan.reference
    agreeing = []
    for candidate in filter(None, (plan.reference, *plain_runtimes(plan.model))):
        if not is_installed(candidate) or candidate.kernels == target.kernels:
            continue
        with suppress(RunError):
            [answer] = incident.rerun(replace(plan.model, as_truth=True), candidate, budget)
            if incident.crashed or _reproduces(incident, answer):
                return candidate
            if incident.passes(incident.got, {name: answer[name] for name in incident.wrong if name in answer}):
                agreeing.append(candidate)
    if independent := [one for one in agreeing if one.adapter.codebase() != target.adapter.codebase()]:
        diagnosis.step = plan.model.filename
        raise FindingError(
            "reference",
            f"{plan.model.filename} itself does not give the stored outputs: {independent[-1]} agrees with {target}. "
            "If they are the original's for these inputs, the export is wrong, and --reference-model finds where.",
        )
    diagnosis.step = None
    raise FindingError("unknown", "No other runtime here gives the expected outputs, so no node can be checked.")


def _reproduces(incident: Incident, answer: Tensors) -> bool:
    wrong_by = distance(incident.got, incident.expected_like(incident.got))
    # A limit may be too tight for any runtime but the one that wrote the outputs.
    return incident.passes(answer) or distance(answer, incident.expected_like(answer)) < NEAR * min(wrong_by, 1e-3)
