"""The rules for the steps of a generation: floors for one model, and KL divergence and agreement for two."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypeAlias

from normcheck.judge.logits import StepError
from normcheck.records.floor import SIMPLE_LIMITS, Floor
from normcheck.schema.results import Divergence, OutputResult

# Each prompt's steps, by its number from 0.
Steps: TypeAlias = Mapping[int, Sequence[StepError]]
# The number that stands for a prompt of one token, which is followed by as many as fit one call of a fixed length.
OPENING = -1
# Gives the floor of a step of a prompt.
Floors: TypeAlias = Callable[[int, StepError], Floor]
# The mean KL divergence is what the logarithm of perplexity rises by, on text that the reference would write.
_USUAL_DROP = 0.01
# One step may diverge this many times further than the mean, or a fault that sets in late would be averaged away.
_WORST_STEP = 100
_USUAL_AGREEMENT = 0.9
# Behind quantisers the floor holds for the mean over the steps. Single ones scatter, and fail only beyond this.
_QUANTISED_STEP = 4
# The simple rule is for one small model. A language model has many layers, and a fault of its cache is far larger.
_SIMPLE_ALLOWED = {"f32": 10, "tf32": 10, "f16": 10, "bf16": 5}
# An error beyond this share of the logits' standard deviation proves little, also where rounding explains it.
_LOOSE = 0.2


@dataclass(frozen=True)
class Finding:
    """One check of a generation."""

    passed: bool | None
    message: str | None = None
    # The first step that is wrong, and its prompt.
    prompt: int = 0
    step: int = 0
    # For each prompt, its first wrong step or else its worst.
    outputs: list[OutputResult] = field(default_factory=list)


def place(prompt: int, step: int) -> str:
    return f"step {step} " + ("after the first token of prompt 1" if prompt == OPENING else f"of prompt {prompt + 1}")


def simple_floors(precision: str, allowed: float = 0) -> Floors:
    """What stands in for the floors of a model that cannot be rewritten."""
    simple, allowed = SIMPLE_LIMITS[precision], allowed or _SIMPLE_ALLOWED[precision]
    return lambda _, one: Floor(simple["l2_rel"] * (one.spread or 1), simple["rel_max"] * (one.reach or 1), allowed)


def by_floors(steps: Steps, floors: Floors) -> Finding:
    """The default rule. One step's floor is mostly chance, so it is no less than the mean of its prompt's."""
    judged: dict[int, list[OutputResult]] = {}
    doubts = []
    for prompt, errors in steps.items():
        its = [floors(prompt, one) for one in errors]
        rms, linf = _rms([floor.rms for floor in its]), _rms([floor.linf for floor in its])
        allowed = _QUANTISED_STEP if its[0].quantised else its[0].allowed
        judged[prompt] = [
            _in_floors(one, max(floor.rms, rms), max(floor.linf, linf), allowed)
            for one, floor in zip(errors, its, strict=True)
        ]
        error, spread = _rms([one.rms for one in errors]), _rms([one.spread for one in errors])
        if its[0].quantised and error > its[0].allowed * rms:
            doubts.append(
                f"prompt {max(prompt, 0) + 1} is off by {error / rms:.1f} times the noise of the model's quantisers"
            )
        elif (error := _rms([one.centred_rms for one in errors])) > _LOOSE * spread:
            doubts.append(
                f"rounding moves the logits of prompt {max(prompt, 0) + 1} by {error / spread:.0%} of their spread"
            )
    found = _first_wrong(steps, judged, lambda error, result: result.floors or 0)
    doubts += _stale_would_pass(steps, judged)
    return Finding(None, doubts[0], outputs=found.outputs) if found.passed and doubts else found


def _in_floors(error: StepError, rms: float, linf: float, allowed: float) -> OutputResult:
    result = error.result.model_copy(update={"rule": "floor", "floor_rms": rms, "floor_linf": linf})
    result.limits = {"floors": allowed, "rms": allowed * rms, "linf": allowed * linf}
    result.passed, result.message = not error.problem, error.problem
    if not error.problem:
        result.floors = floors = max(error.rms / rms, (result.linf or 0) / linf)
        if floors > allowed:
            size = f"{floors:,.0f}" if floors >= 100 else f"{floors:.1f}"
            result.passed = False
            result.message = f"has linf {result.linf:.3g}, an error of {size} rounding floors (limit {allowed:g})"
    return result


def _stale_would_pass(steps: Steps, judged: Mapping[int, Sequence[OutputResult]]) -> Iterator[str]:
    pairs = (pair for prompt, errors in steps.items() for pair in zip(errors, judged[prompt], strict=True))
    would_pass = {error.change <= result.limits["rms"] for error, result in pairs if error.step}
    if would_pass == {True} or not any(one.spread for errors in steps.values() for one in errors):
        yield "the logits hardly change from step to step, so stale ones would pass"


def by_limits(steps: Steps, limits: Mapping[str, float]) -> Finding:
    """The user's limits. A ranking is judged over all steps together."""
    judged = {prompt: [_by_own_limits(one, bool(limits)) for one in errors] for prompt, errors in steps.items()}
    found = _first_wrong(steps, judged, lambda error, result: result.l2_rel or 0)
    if found.passed and limits.keys() & {"agreement", "top_k"}:
        least, share = limits.get("agreement", 1), fmean(one.result.top_k_agreement or 0 for one in _all(steps))
        if share < least:
            breach = f"top-{limits.get('top_k', 1):g} agreement is {share:.1%} (at least {least:.1%} is needed)"
            return _wrong_where(steps, judged, lambda one: one.result.top_k_agreement != 1, breach)
    return found


def _by_own_limits(error: StepError, has_own: bool) -> OutputResult:
    if has_own:
        return error.result
    changes: dict[str, object] = {
        "passed": not error.problem,
        "message": error.problem,
        "rule": "explicit",
        "limits": {},
    }
    return error.result.model_copy(update=changes)


def kl_limit(max_drop: float | None) -> float:
    return math.log1p(_USUAL_DROP if max_drop is None else max_drop)


def by_divergence(steps: Steps, limits: Mapping[str, float], max_drop: float | None) -> Finding:
    """The rule for two models, which holds beside the user's limits. Only `agreement` replaces its own."""
    own = by_limits(steps, limits)
    errors, limit, found = list(_all(steps)), kl_limit(max_drop), divergence(steps)
    if any(one.problem for one in errors):
        return own
    judged = {prompt: [_by_own_limits(one, False) for one in its] for prompt, its in steps.items()}
    figures = f"the mean KL divergence is {found.kl:.3g}"
    agreement = f"the top token agrees at {found.agreement:.1%} of {len(errors):,} steps"
    if found.kl > limit:
        breach = f"{figures} (limit {limit:.3g}, see --max-drop), and {agreement}"
        return _wrong_where(steps, judged, lambda one: one.kl > limit, breach)
    if found.max_kl > (most := _WORST_STEP * limit):
        breach = f"one step's KL divergence is {found.max_kl:.3g} (limit {most:.3g}), though {figures}"
        return _wrong_where(steps, judged, lambda one: one.kl > most, breach)
    if "agreement" not in limits and fmean(one.nearly_agrees for one in errors) < _USUAL_AGREEMENT:
        breach = f"{agreement} ({_USUAL_AGREEMENT:.0%} is needed, apart from near ties), though {figures}"
        return _wrong_where(steps, judged, lambda one: not one.nearly_agrees, breach)
    if not own.passed:
        return own
    if not any(one.spread for one in errors):
        return Finding(None, "the reference's logits are all one value", outputs=own.outputs)
    outputs = _first_wrong(steps, judged, lambda error, result: error.kl).outputs
    return Finding(True, f"{figures} (limit {limit:.3g}), and {agreement}", outputs=outputs)


def divergence(steps: Steps) -> Divergence:
    errors = list(_all(steps))
    by_step: dict[int, list[float]] = {}
    for one in errors:
        by_step.setdefault(one.step, []).append(one.kl)
    return Divergence(
        kl=fmean(one.kl for one in errors),
        max_kl=max(one.kl for one in errors),
        agreement=fmean(one.agrees for one in errors),
        kl_by_step=[float(f"{fmean(values):.4g}") for values in by_step.values()],
    )


def _wrong_where(
    steps: Steps, judged: Mapping[int, Sequence[OutputResult]], is_wrong: Callable[[StepError], bool], breach: str
) -> Finding:
    """A breach by all steps together, put at the first step that has a part in it."""

    def marked(error: StepError, result: OutputResult) -> OutputResult:
        said = f"has a KL divergence of {error.kl:.3g}" + ("" if error.agrees else ", and another top token")
        return result.model_copy(update={"passed": False, "message": said}) if is_wrong(error) else result

    judged = {prompt: list(map(marked, errors, judged[prompt])) for prompt, errors in steps.items()}
    found = _first_wrong(steps, judged, lambda error, result: error.kl)
    message = f"{breach}. The first wrong step is {place(found.prompt, found.step)}"
    return Finding(False, message, found.prompt, found.step, found.outputs)


def _first_wrong(
    steps: Steps, judged: Mapping[int, Sequence[OutputResult]], size: Callable[[StepError, OutputResult], float]
) -> Finding:
    shown: dict[int, tuple[int, OutputResult]] = {}
    for prompt, errors in steps.items():
        pairs = list(zip(errors, judged[prompt], strict=True))
        wrong = (pair for pair in pairs if pair[1].passed is not True)
        error, result = next(wrong, None) or max(pairs, key=lambda pair: size(*pair))
        shown[prompt] = error.step, result.model_copy(update={"input_set": place(prompt, error.step)})
    outputs = [result for _, result in shown.values()]
    for prompt, (step, result) in shown.items():
        if not result.passed:
            message = f"{result.input_set} {result.message}"
            # What is not finite on both sides is the reference's fault too.
            passed = None if result.l1 is None and not result.nonfinite_mismatches and result.rule else False
            return Finding(passed, message, prompt, step, outputs)
    return Finding(True, outputs=outputs)


def _all(steps: Steps) -> Iterator[StepError]:
    return (one for errors in steps.values() for one in errors)


def _rms(values: Sequence[float]) -> float:
    return math.sqrt(fmean(value * value for value in values))
