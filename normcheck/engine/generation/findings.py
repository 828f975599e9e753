"""Judging a walk to the end: each check gets its rule, and what fails gets a closer look."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from onnx import TensorProto

from normcheck.engine.generation.walk import Walk, call_width, walk
from normcheck.expect.generation import measure_floors
from normcheck.expect.rounded import UnmeasurableError
from normcheck.formats.narrowing import Narrowing
from normcheck.judge.generation import (
    OPENING,
    Finding,
    Floors,
    Steps,
    by_divergence,
    by_floors,
    by_limits,
    divergence,
    place,
    simple_floors,
)
from normcheck.judge.logits import StepError
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.records.floor import Floor
from normcheck.sandbox.supervision import RuntimeRaisedError, Supervision
from normcheck.schema.options import CheckName
from normcheck.schema.targets import Target, coarsest

_MOST_RISE = 10
# A floor is what one answer may be off from the truth. Two answers of one target each have their own errors.
_ONE_SIDE, _BOTH_SIDES = 1, math.sqrt(2)
# Two calls on one device may differ by this many times the largest error that it has against the reference.
_OWN_NOISE = 3
# A constant with more values is a weight, or a mask.
_FEW_VALUES = 256
_UNQUANTISED = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.BOOL, TensorProto.INT64}


class Findings:
    """The checks of one walk. Floors are measured when they are first needed, on the tokens that the walk was fed."""

    def __init__(self, plan: Plan, target: Target, found: Walk, supervision: Supervision) -> None:
        self._plan, self._target, self._walk, self._supervision = plan, target, found, supervision
        self._limits = plan.spec.rule.limits_for(next(iter(plan.model.outputs)))
        self._floors: dict[int, list[Floor]] = {}
        self._thorough: set[int] = set()
        self._has_floors = True

    def all(self) -> dict[CheckName, Finding]:
        """After a failure of the runtime there is none, unless the cache explains that."""
        found = self._walk
        if found.failure:
            is_explained = isinstance(found.failure, RuntimeRaisedError) and found.reached and found.oddity
            return {"cache": self._odd_cache()} if is_explained else {}
        checks = {check: self._judge(check, steps) for check, steps in found.steps.items()}
        if self._plan.spec.checks_cache and call_width(self._plan) == 1 and found.oddity:
            checks["cache"] = self._odd_cache()
        return checks

    def against_reference(self, steps: Steps) -> Finding:
        if not self._plan.original:
            return by_limits(steps, self._limits) if self._limits else self._by_floors(steps, _ONE_SIDE)
        finding = by_divergence(steps, self._limits, self._plan.spec.max_drop)
        return self._unless_it_is_rounding(finding, steps) if finding.passed is False else finding

    def _unless_it_is_rounding(self, finding: Finding, steps: Steps) -> Finding:
        """A faithful conversion on a right 16-bit device can diverge that far, as GPT-2 does with its large logits."""
        plan, precision = self._plan, self._target.precision
        if precision == "f32" or self._limits or plan.spec.max_drop is not None or not _has_float_weights(plan.model):
            return finding
        texts = {number: (self._prompt(number), self._walk.tokens[number]) for number in steps}
        with suppress(UnmeasurableError):
            floors = measure_floors(plan, self._target, texts, self._supervision, thorough=False)
            if (rounded := by_floors(steps, lambda prompt, error: floors[prompt][error.step])).passed:
                within = f"every step is within the rounding of {precision}"
                return replace(
                    rounded, message=f"{within}, though the mean KL divergence is {divergence(steps).kl:.3g}"
                )
        return finding

    def _judge(self, check: CheckName, steps: Steps) -> Finding:
        if check == "first_run":
            return self.against_reference(steps)
        # A repeat is nearly always exact, and then needs no floor.
        if check != "cache" and not any(one.problem or one.rms for errors in steps.values() for one in errors):
            return by_limits(steps, {})
        finding = self._by_floors(steps, _BOTH_SIDES)
        if check == "cache" and finding.passed is False:
            finding = self._excused(self._confirmed(finding))
        if finding.passed is False and (odd := self._walk.oddity) and odd[:2] == (finding.prompt, finding.step):
            return replace(finding, message=f"{finding.message}, and {odd[2]}")
        return finding

    def _by_floors(self, steps: Steps, factor: float) -> Finding:
        """The default rule, with its floors times a factor."""
        plan = self._plan
        narrowing = plan.model.info.narrowing.get(next(iter(plan.model.outputs)), Narrowing())
        simple = simple_floors(coarsest(self._target.precision, narrowing.computed))
        # Where two models are compared, floors would be measured for this alone, and an error this small needs none.
        if plan.original and (finding := by_floors(steps, simple_floors("f32", 1))).passed:
            return finding
        while self.measure(steps):
            finding = by_floors(steps, self._raised(lambda prompt, error: self._floors[prompt][error.step], factor))
            if finding.passed is not False or finding.prompt in self._thorough or _is_far_beyond(finding):
                return finding
            self._thorough.add(finding.prompt)
            self.measure([finding.prompt], thorough=True)
        finding = by_floors(steps, self._raised(simple, 1))
        return (
            _without_verdict(finding, "its quantisers")
            if plan.model.info.quantises or plan.model.info.steps
            else finding
        )

    def _raised(self, floors: Floors, factor: float) -> Floors:
        """The user's limits accept a noisier device, and not a wrong cache. So its own noise raises the floors."""
        against = self._walk.steps.get("first_run", {}) if self._limits and not self._plan.original else {}
        errors = [one for steps in against.values() for one in steps]
        rms, linf = (
            max((one.rms for one in errors), default=0),
            max((one.result.linf or 0 for one in errors), default=0),
        )

        def raised(prompt: int, error: StepError) -> Floor:
            floor = floors(prompt, error)
            share = _OWN_NOISE / floor.allowed
            return replace(floor, rms=max(factor * floor.rms, share * rms), linf=max(factor * floor.linf, share * linf))

        return raised

    def _excused(self, finding: Finding) -> Finding:
        """A quantiser that takes its range from all tokens of a call rounds a whole text otherwise than its steps."""
        sketch = self._plan.model.info.sketch
        is_dynamic = sketch and any(step.operator.startswith("DynamicQuantize") for step in sketch.steps())
        return _without_verdict(finding, "its dynamic quantisers") if is_dynamic and not self._walk.oddity else finding

    def measure(self, wanted: Iterable[int], *, thorough: bool = False) -> bool:
        """Add the floors of these prompts, and tell whether there are any."""
        prompts = [number for number in wanted if thorough or number not in self._floors]
        if prompts and self._has_floors:
            self._has_floors = False
            with suppress(UnmeasurableError):
                texts = {number: (self._prompt(number), self._walk.tokens[number]) for number in prompts}
                own = replace(self._plan, original=None)
                self._floors |= measure_floors(own, self._target, texts, self._supervision, thorough=thorough)
                self._has_floors = True
        return self._has_floors

    def _prompt(self, number: int) -> list[int]:
        assert self._plan.language
        prompts = self._plan.language.prompts
        return prompts[0].tokens[:1] if number == OPENING else prompts[number].tokens

    def _confirmed(self, finding: Finding) -> Finding:
        """A failure by a pass that went in pieces, or left steps out, must hold against a whole one."""
        plan = self._plan
        if self._walk.was_whole:
            return finding
        spec = plan.spec.model_copy(update={"checks": ["cache"], "time": 0})
        again = walk(replace(plan, spec=spec), self._target, None, self._supervision, again=self._walk)
        return finding if again.failure else self._by_floors(again.steps["cache"], _BOTH_SIDES)

    def _odd_cache(self) -> Finding:
        assert self._walk.oddity
        prompt, step, oddity = self._walk.oddity
        return Finding(False, f"at {place(prompt, step)}, {oddity}", prompt, step)


def _has_float_weights(model: Model) -> bool:
    sketches = [part.info.sketch for part in model.parts]
    weights = (one for sketch in sketches if sketch for one in sketch.constants.values() if one.shape)
    types = {one.dtype for one in weights if math.prod(size or 1 for size in one.shape or ()) > _FEW_VALUES}
    return all(sketches) and types <= _UNQUANTISED


def _is_far_beyond(finding: Finding) -> bool:
    """Whether more trials could not raise the floor of the first wrong step that far."""
    wrong = next(one for one in finding.outputs if not one.passed)
    return wrong.floors is None or wrong.floors > _MOST_RISE * wrong.limits["floors"]


def _without_verdict(finding: Finding, cause: str) -> Finding:
    if finding.passed is not False or any(one.nonfinite_mismatches for one in finding.outputs):
        return finding
    outputs = [one.model_copy(update={"passed": one.passed or None}) for one in finding.outputs]
    return Finding(None, f"{finding.message}, which {cause} may explain", outputs=outputs)
