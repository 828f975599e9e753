"""Asking other runtimes, where a verdict would rest on a doubtful reference or on stored outputs alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from normcheck.expect import ExpectedOutputs, expect
from normcheck.expect.cache import CacheEntry
from normcheck.formats import onnx
from normcheck.judging import Judged, judge_closely
from normcheck.plan import Plan
from normcheck.plan.pairs import Pairing
from normcheck.records.expectation import Expectation, Expected
from normcheck.records.placement import TargetFacts
from normcheck.records.trace import Call, Trace
from normcheck.sandbox.host import is_installed, this_host
from normcheck.sandbox.machine import lacks_vnni
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.options import Rule
from normcheck.schema.results import Environment, RunResult
from normcheck.schema.targets import Target
from normcheck.signature import COMPARABLE, Tensors

# Three implementations that share no code, the fastest first.
_WITNESSES = (onnx.FORMAT.references[0], "openvino:cpu", "onnx:cpu")


def with_other_opinions(judged: Judged, target: Target, trace: Trace, supervision: Supervision) -> Judged:
    """The verdict once other runtimes have been heard, if it needs them."""
    if _may_be_stale(judged, trace):
        return _with_late_reference(judged, target, trace, supervision)
    if _needs_second_opinion(judged, target):
        return _with_second_opinion(judged, target, trace, supervision)
    return judged


def hear_witnesses(plan: Plan, expectation: Expectation, target: Target, supervision: Supervision) -> None:
    """Get the second opinion that a target would need if it gave the reference's own answers, for the cache."""
    judged = Judged(plan, expectation, RunResult(outcome="pass"))
    if plan.reference and _needs_second_opinion(judged, target):
        _with_second_opinion(judged, target, _as_trace(plan.reference, expectation.samples, expectation), supervision)


def _may_be_stale(judged: Judged, trace: Trace) -> bool:
    """Whether a pass rests on stored outputs alone, and every changed input got the very same answer."""
    if judged.plan.reference or judged.result.outcome != "pass":
        return False
    derived = {sample.label for sample in judged.expectation.samples if sample.derived}
    changed = [call.outputs for call in trace.calls if call.sample in derived and not call.failure]
    first = trace.calls[0].outputs
    return bool(changed) and all(np.array_equal(x, first.get(name, ())) for one in changed for name, x in one.items())


def _with_late_reference(judged: Judged, target: Target, trace: Trace, supervision: Supervision) -> Judged:
    """Let a reference say whether the model really gives one answer to all those inputs."""
    for reference in judged.plan.other_references(target, is_installed):
        with _unless_it_fails():
            return judge_closely(replace(judged.plan, reference=reference), target, trace, supervision)
    # Labels and a constant fill may well stay as they are. Varied floats hardly do.
    if any(x.dtype.kind == "f" and x.size and x.min() < x.max() for x in trace.calls[0].outputs.values()):
        doubt = "Changed inputs got the very same answer, and no other runtime can say whether that is stale."
        judged.result.outcome, judged.result.message = "inconclusive", f"{doubt} Store a second set."
    return judged


def _needs_second_opinion(judged: Judged, target: Target) -> bool:
    plan, expectation, result = judged
    if not plan.reference or expectation.all_stored or plan.reference_model.format is not onnx.FORMAT:
        return False
    if _gaps(plan.reference, plan):
        return result.outcome in ("pass", "mismatch")
    return result.outcome == "pass" and plan.reference.adapter.codebase() == target.adapter.codebase()


def _with_second_opinion(judged: Judged, target: Target, trace: Trace, supervision: Supervision) -> Judged:
    """Ask one witness after another until one agrees with the reference. It takes two to overrule it, or a gap."""
    plan, expectation, result = judged
    assert plan.reference
    entry, gaps = _confirmation(plan, target, expectation), _gaps(plan.reference, plan)
    if known := entry.read_json():
        return _confirmed(judged, known["witness"])
    supervision = supervision.doing("getting a second opinion")

    def overruled(better: Target, why: str) -> Judged:
        again = judge_closely(replace(plan, reference=better), target, trace, supervision)
        again.result.warnings.append(f"{why}, so {better} took its place.")
        return again

    said: dict[str, str] = {}
    dissenters: list[Target] = []
    for witness in witnesses(plan, target):
        said[str(witness)], theirs = "cannot run the model", None
        with _unless_it_fails():
            answers, _ = ExpectedOutputs().get(replace(plan, reference=witness), supervision.within(plan.spec))
            theirs = _as_trace(witness, answers, expectation)
        if theirs is None:
            continue
        if _agrees(plan, target, theirs, supervision, expectation):
            return _confirmed(judged, entry.write_json({"witness": str(witness)})["witness"])
        if gaps:
            return overruled(witness, f"The reference {plan.reference} ignores {gaps}")
        for other in dissenters:
            if _agrees(replace(plan, reference=other), target, theirs, supervision):
                return overruled(other, f"{other} and {witness} agree against the reference {plan.reference}")
        said[str(witness)] = "gives another answer"
        dissenters.append(witness)
    doubt = f"ignores {gaps}" if gaps else f"shares its code with {target}"
    others = " and ".join(map(" ".join, said.items())) or "no other runtime is here"
    result.outcome = "inconclusive"
    result.message = f"The reference {plan.reference} {doubt}, and {others}. Give --expected."
    return judged


def _confirmed(judged: Judged, witness: str) -> Judged:
    if judged.result.outcome == "pass":
        judged.result.message = f"{judged.result.message} {witness} confirms that."
    return judged


@contextmanager
def _unless_it_fails() -> Iterator[None]:
    """Pass over a runtime that fails, but not over a cancellation."""
    try:
        yield
    except RunError as error:
        if error.outcome == "cancelled":
            raise


def _gaps(runtime: Target, plan: Plan) -> str:
    """What a runtime is known to ignore, of the things that the reference's model uses."""
    return " and ".join(sorted(runtime.adapter.ignores & plan.reference_model.info.features))


def witnesses(plan: Plan, target: Target) -> Iterator[Target]:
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
    what = f"witness for {target.adapter.codebase()} by {expectation.rule} {expectation.simulations}"
    return CacheEntry(what, plan.reference_model, None, tensors)


def _as_trace(witness: Target, answers: list[Expected], expectation: Expectation) -> Trace:
    """A witness's answers as if it were the target."""
    facts = replace(TargetFacts.of(witness), precision=expectation.target_precision)
    calls = [Call("first_run", one.label, one.outputs) for one in answers if one.outputs]
    seen = Environment(host=this_host(), runtime=witness.runtime, device=witness.device)
    return Trace(facts, seen, calls, ["first_run"], saturating_kernels=lacks_vnni())


def _agrees(
    plan: Plan, target: Target, trace: Trace, supervision: Supervision, expectation: Expectation | None = None
) -> bool:
    """Whether the job's rule accepts a witness's answers, or else the default: limits may suit only one runtime."""
    expectation = expectation or expect(plan, target.precision, supervision, not_on=target)
    # A witness runs the original, whose types a conversion may have changed.
    retyped = (one for one in expectation.outputs.values() if plan.original and one.dtype in COMPARABLE)
    outputs = expectation.outputs | {one.name: replace(one, dtype=None) for one in retyped}
    alone = replace(expectation, checks=["first_run"], pairing=Pairing(), outputs=outputs)
    if judge_closely(plan, target, trace, supervision, alone).result.outcome != "mismatch":
        return True
    by_default = replace(plan, spec=plan.spec.model_copy(update={"rule": Rule()}))
    return plan.spec.rule != Rule() and _agrees(by_default, target, trace, supervision)
