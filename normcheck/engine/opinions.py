"""The second opinion on a reference that shares its code with the target, or that has a known gap."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from normcheck.expect import ExpectedOutputs, expect
from normcheck.expect.cache import CacheEntry
from normcheck.formats import onnx
from normcheck.plan import Plan
from normcheck.plan.pairs import Pairing
from normcheck.records.expectation import Expectation, Expected
from normcheck.records.placement import TargetFacts
from normcheck.records.trace import Call, Trace
from normcheck.sandbox.host import is_installed, lacks_vnni, this_host
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.results import Environment, RunResult
from normcheck.schema.spec import Rule
from normcheck.schema.targets import Target
from normcheck.signature import COMPARABLE, Tensors

# Three implementations that share no code, the fastest first.
_WITNESSES = (onnx.FORMAT.references[0], "openvino:cpu", "onnx:cpu")
# Judges a trace by a plan's expectation, with the closer look that a failure gets.
Judging: TypeAlias = Callable[[Plan, Expectation, Trace], RunResult]


@dataclass(frozen=True)
class Opinion:
    """What independent runtimes say of the reference."""

    # A sentence for the run's message.
    message: str
    confirmed: bool = False
    # The runtime to believe instead, if the reference has been shown wrong.
    better: Target | None = None


def needs_second_opinion(plan: Plan, target: Target, expectation: Expectation, result: RunResult) -> bool:
    reference = plan.reference
    if not reference or expectation.all_stored or plan.reference_model.format is not onnx.FORMAT:
        return False
    if _gaps(reference, plan):
        return result.outcome in ("pass", "mismatch")
    return result.outcome == "pass" and reference.adapter.codebase() == target.adapter.codebase()


def may_be_stale(plan: Plan, trace: Trace, result: RunResult) -> bool:
    """Whether a pass rests on stored outputs alone, and every changed input got the very same answer."""
    if plan.reference or result.outcome != "pass":
        return False
    derived = {sample.label for sample in plan.samples if sample.derived}
    changed = [call.outputs for call in trace.calls if call.sample in derived and not call.failure]
    first = trace.calls[0].outputs
    return bool(changed) and all(np.array_equal(x, first.get(name, ())) for one in changed for name, x in one.items())


def second_opinion(
    plan: Plan, target: Target, expectation: Expectation, supervision: Supervision, judging: Judging
) -> Opinion:
    """Ask one witness after another until one agrees with the reference. It takes two to overrule it."""
    assert plan.reference
    entry = _confirmation(plan, target, expectation)
    if known := entry.read_json():
        return Opinion(known["message"], confirmed=True)
    supervision = supervision.doing("getting a second opinion")
    dissenters: list[Target] = []
    silent = []
    for witness in _witnesses(plan, target):
        try:
            answers, _ = ExpectedOutputs().get(replace(plan, reference=witness), supervision.within(plan.spec))
        except RunError as error:
            if error.outcome == "cancelled":
                raise
            silent.append(witness)
            continue
        trace = _as_trace(witness, answers, expectation)
        if _agrees(plan, target, expectation, trace, supervision, judging):
            return Opinion(entry.write_json({"message": f"{witness} confirms that."})["message"], confirmed=True)
        if gaps := _gaps(plan.reference, plan):
            return Opinion(
                f"The reference {plan.reference} ignores {gaps}, so {witness} took its place.", better=witness
            )
        for other in dissenters:
            theirs = replace(plan, reference=other)
            if _agrees(
                theirs, target, expect(theirs, target.precision, supervision, target), trace, supervision, judging
            ):
                overruled = f"{other} and {witness} agree against the reference {plan.reference}"
                return Opinion(f"{overruled}, so the first took its place.", better=other)
        dissenters.append(witness)
    gaps = _gaps(plan.reference, plan)
    doubt = f"The reference {plan.reference} " + (f"ignores {gaps}" if gaps else f"shares its code with {target}")
    said = [f"{one} gives another answer" for one in dissenters] + [f"{one} cannot run the model" for one in silent]
    return Opinion(f"{doubt}, and {' and '.join(said) or 'no other runtime is here'}. Give --expected.")


def _gaps(runtime: Target, plan: Plan) -> str:
    """What a runtime is known to ignore, of the things that the reference's model uses."""
    return " and ".join(sorted(runtime.adapter.ignores & plan.reference_model.info.features))


def _witnesses(plan: Plan, target: Target) -> Iterator[Target]:
    involved = {one.adapter.codebase() for one in (plan.reference, target) if one}
    for witness in map(Target.parse, _WITNESSES):
        if witness.adapter.codebase() not in involved and not _gaps(witness, plan) and is_installed(witness):
            yield witness


def _confirmation(plan: Plan, target: Target, expectation: Expectation) -> CacheEntry:
    """Where it is noted that just these answers were confirmed, within just this rule."""
    tensors: Tensors = {}
    for sample, expected in zip(plan.samples, expectation.samples, strict=True):
        for side, arrays in (("input", sample.inputs), ("output", expected.outputs)):
            tensors |= {f"{sample.label} {side} {name}": array for name, array in arrays.items()}
    what = f"confirmed for {target.adapter.codebase()} by {expectation.rule} {expectation.simulations}"
    return CacheEntry(what, plan.reference_model, None, tensors)


def _as_trace(witness: Target, answers: list[Expected], expectation: Expectation) -> Trace:
    """A witness's answers as if it were the target."""
    facts = replace(TargetFacts.of(witness), precision=expectation.target_precision)
    calls = [Call("first_run", one.label, one.outputs) for one in answers if one.outputs]
    seen = Environment(host=this_host(), runtime=witness.runtime, device=witness.device)
    return Trace(facts, seen, calls, ["first_run"], saturating_kernels=lacks_vnni())


def _agrees(
    plan: Plan, target: Target, expectation: Expectation, trace: Trace, supervision: Supervision, judging: Judging
) -> bool:
    """Whether the job's rule accepts a witness's answers, or else the default: limits may suit only one runtime."""

    def accepts(plan: Plan, expectation: Expectation) -> bool:
        # A witness runs the original, whose types a conversion may have changed.
        retyped = (one for one in expectation.outputs.values() if plan.original and one.dtype in COMPARABLE)
        outputs = expectation.outputs | {one.name: replace(one, dtype=None) for one in retyped}
        alone = replace(expectation, checks=["first_run"], pairing=Pairing(), outputs=outputs)
        return judging(plan, alone, trace).outcome != "mismatch"

    if accepts(plan, expectation):
        return True
    if plan.spec.rule != Rule():
        default = replace(plan, spec=plan.spec.model_copy(update={"rule": Rule()}))
        return accepts(default, expect(default, target.precision, supervision, target))
    return False
