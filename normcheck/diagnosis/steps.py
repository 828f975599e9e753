"""The first step that is wrong, on the way from the original through its conversions to the target."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from normcheck.diagnosis import trust
from normcheck.diagnosis.budget import Budget, InferenceFailedError
from normcheck.diagnosis.incident import Incident, distance
from normcheck.diagnosis.recording import record
from normcheck.diagnosis.side import Side
from normcheck.diagnosis.trust import NEAR, FindingError
from normcheck.errors import InputError, quoted
from normcheck.formats import onnx
from normcheck.plan import Plan
from normcheck.plan.pairing import with_original
from normcheck.plan.pairs import Pairing
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import Diagnosis, StepError
from normcheck.schema.targets import Target
from normcheck.signature import Tensors
from normcheck.tensors.norms import measure

# A model is wrong once this many runtimes that share no code say so, or all that can run it.
_WITNESSES = 2


class Chain:
    """Runs each model of a job on the input set that failed, and judges it by the job's own rule."""

    def __init__(self, incident: Incident, budget: Budget) -> None:
        self._incident, self._budget = incident, budget

    def find_step(self, diagnosis: Diagnosis) -> tuple[Side | None, Side]:
        """The first wrong model and the last right one before it. If no model is wrong: None and the job's model."""
        incident, plan = self._incident, self._incident.plan
        before = right = self._truth()
        diagnosis.steps, wrong = [StepError(name=right.model.filename, ran_on=str(right.target))], None
        for name, its_plan in conversions_of(plan):
            side, step = self._tried(its_plan, before) if isinstance(its_plan, Plan) else (None, None)
            diagnosis.steps.append(step or StepError(name=name, problem=str(its_plan)))
            if side and step and not wrong:
                wrong, right = (None, side) if step.passed else (side, right)
                diagnosis.step = name if wrong else None
            before = side if side and side.outputs else before
        failure = "it fails" if incident.crashed else None
        last = self._step(Side(plan, incident.target, None if failure else incident.got, failure), before)
        diagnosis.steps.append(last.model_copy(update={"name": str(incident.target), "passed": False}))
        if wrong and self._is_its_runtimes_fault(wrong, right):
            diagnosis.step = str(incident.target)
            diagnosis.message = f"{wrong.target} gets {right.model.filename} wrong in the same way, so it is at fault."
        elif wrong:
            diagnosis.message = f"{wrong.model.filename} is the first that is wrong."
        elif right.is_candidate:
            diagnosis.step = str(incident.target)
        else:
            raise FindingError(
                "unknown",
                f"{right.model.filename} is right. No other runtime here runs {plan.model.filename}, so either that or "
                f"{incident.target} is at fault.",
            )
        return wrong, right

    def _truth(self) -> Side:
        incident, plan = self._incident, self._incident.plan
        target = plan.reference or next(iter(trust.plain_runtimes(plan.reference_model)), None)
        if target is None:
            raise FindingError("unknown", f"No runtime here reads {plan.reference_model.filename}.")
        side, outputs = Side(plan, target), incident.expected.outputs
        if not incident.expected.stored.isdisjoint(incident.judged) or not outputs:
            outputs = incident.matched(side.answer(incident.sample.inputs, self._budget))
            if not incident.accepts(outputs):
                raise FindingError("reference", f"{side.model.filename} does not give the stored outputs either.")
        return replace(side, outputs=outputs)

    def _tried(self, plan: Plan, before: Side) -> tuple[Side | None, StepError]:
        """A model on the first runtime that gets it right, or else on the first that loads it."""
        incident, model, failed = self._incident, plan.reference_model, list[Side]()
        for target in trust.plain_runtimes(model):
            if len(failed) == _WITNESSES:
                break
            if side := self._ran(Side(plan, target)):
                if side.outputs and incident.accepts(side.outputs):
                    side = self._in_its_own_types(side)
                    return side, self._step(side, before)
                failed.append(side)
        if not failed:
            return None, StepError(name=model.filename, problem="no runtime here loads it")
        return failed[0], self._step(failed[0], before)

    def _ran(self, side: Side) -> Side | None:
        try:
            outputs = side.answer(self._incident.sample.inputs, self._budget)
            return replace(side, outputs=self._incident.matched(outputs))
        except InferenceFailedError as error:
            return replace(side, failure=error.message) if error.outcome != "crash" else None
        except RunError:
            return None

    def _in_its_own_types(self, side: Side) -> Side:
        """The side with the answer that it gives if float16 overflows, as it does on devices. Processors widen it."""
        model, incident = side.model, self._incident
        if model.format is onnx.FORMAT and any(one.computed == "f16" for one in model.info.narrowing.values()):
            plain = replace(side, target=trust.plain_runtimes(model)[0])
            with suppress(RunError), record(plain, incident.sample.inputs, self._budget) as recording:
                outputs = side.plan.from_reference({name: recording.values[name] for name in model.outputs})
                if any(map(recording.overflows, recording.layers)) and not incident.accepts(outputs):
                    return replace(plain, outputs=outputs)
        return side

    def _is_its_runtimes_fault(self, wrong: Side, right: Side) -> bool:
        """For a format that only one runtime reads: whether that runtime also miscomputes the model before it."""
        target, incident = wrong.target, self._incident
        if target.runtime != incident.target.runtime or len(trust.plain_runtimes(wrong.model)) > 1:
            return False
        if target == right.target or right.model.format.name not in target.adapter.formats or not wrong.outputs:
            return False
        other = self._ran(Side(right.plan, target))
        got = {name: wrong.outputs[name] for name in incident.judged if name in wrong.outputs}
        wrong_by = distance(got, {name: incident.expected.outputs[name] for name in got})
        return bool(other and other.outputs and distance(other.outputs, got) < NEAR * min(wrong_by, 1))

    def _step(self, side: Side, before: Side) -> StepError:
        incident = self._incident
        step = StepError(name=side.model.filename, ran_on=str(side.target), passed=False, problem=side.failure)
        if side.outputs is not None:
            step.passed = incident.accepts(side.outputs)
            expected = {name: incident.expected.output_like(name, side.outputs.get(name)) for name in incident.judged}
            step.l2_rel, step.linf, step.problem = _errors(side.outputs, expected)
            earlier = {name: x for name, x in (before.outputs or {}).items() if name in expected}
            step.added_l2_rel = _errors(side.outputs, earlier)[0]
        return step


def conversions_of(plan: Plan) -> Iterator[tuple[str, Plan | InputError]]:
    """Each model after the original, with the plan that has it as its reference model, or why there is none."""
    for model in reversed(plan.between):
        try:
            yield model.filename, with_original(plan, model)
        except InputError as error:
            yield model.filename, error
    yield plan.model.filename, replace(plan, original=None, between=(), pairing=Pairing())


def _errors(outputs: Tensors, expected: Tensors) -> tuple[float | None, float | None, str | None]:
    """The largest l2_rel and linf of these outputs, and any difference that they do not show."""
    found, problem = [], None
    for name, right in expected.items():
        got = outputs.get(name)
        if got is None or got.squeeze().shape != right.squeeze().shape:
            has = "is missing" if got is None else f"has shape {list(got.shape)}, expected {list(right.shape)}"
            problem = f"{name!r} {has}"
        elif "U" not in (got.dtype.kind, right.dtype.kind):
            found.append(measure(got, right))
            problem = f"NaN or infinity does not match in {name!r}" if found[-1].nonfinite_mismatches else problem
    l2_rel, linf = (
        max((x for one in found if one.compared and math.isfinite(x := getattr(one, norm))), default=None)
        for norm in ("l2_rel", "linf")
    )
    return l2_rel, linf, problem


def blame_by_signatures(plan: Plan, target: Target) -> Diagnosis | None:
    """The first model whose inputs or outputs are not the original's, where no answer was wrong."""
    if not (plan.pairing.lost or plan.pairing.faults):
        return None
    conversions = list(conversions_of(plan))
    names = [*(name for name, _ in conversions), str(target)]
    # The job's model differs in the same way from each model that is still right.
    first = next(
        place
        for place, (_, its) in enumerate(conversions)
        if isinstance(its, Plan) and not (its.pairing.lost or its.pairing.faults)
    )
    steps = [StepError(name=name, passed=False if place >= first else None) for place, name in enumerate(names)]
    lacking = [*plan.pairing.lost, *plan.pairing.dropped]
    differs = f"lacks {quoted(lacking)}" if lacking else "differs in that way"
    return Diagnosis(
        cause="node",
        message=f"{names[first]} is the first model that {differs}.",
        step=names[first],
        steps=[StepError(name=plan.reference_model.filename), *steps],
        complete=True,
    )
