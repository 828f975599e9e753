"""The second opinion on a reference that shares its code with the target: another runtime makes its first steps."""

from dataclasses import replace

from normcheck.engine.generation.findings import Findings
from normcheck.engine.generation.walk import walk
from normcheck.engine.opinions import witnesses
from normcheck.expect.cache import CacheEntry
from normcheck.expect.generation import ExpectedSteps
from normcheck.formats import onnx
from normcheck.plan import Plan
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.targets import Target

_STEPS = 4


def second_opinion(
    plan: Plan,
    target: Target,
    expected: ExpectedSteps,
    version: str | None,
    findings: Findings,
    supervision: Supervision,
) -> tuple[bool, str]:
    """Whether the reference, of that `version`, can be trusted for this target, and what there is to say of that."""
    reference, model, language = plan.reference, plan.reference_model, plan.language
    assert reference
    assert language
    if model.format is not onnx.FORMAT or reference.adapter.codebase() != target.adapter.codebase():
        return True, ""
    few = replace(language, prompts=language.prompts[:1], steps=min(language.steps, _STEPS))
    spec = plan.spec.model_copy(update={"checks": ["first_run"], "time": 0})
    rule = [spec.rule, spec.max_drop, bool(plan.original), target.precision]
    entry = CacheEntry(f"witness for {reference} {version} on {few.prompts} {few.steps} by {rule}", model, None, {})
    if known := entry.read_json():
        return True, known["said"]
    truth = replace(model, as_truth=True, partner=model.partner and replace(model.partner, as_truth=True))
    short, said = replace(plan, spec=spec, model=truth, language=few), []
    for witness in witnesses(plan, target):
        found = walk(short, witness, expected, supervision.doing("getting a second opinion"))
        if found.failure and found.failure.outcome == "cancelled":
            raise found.failure
        if not found.failure and findings.against_reference(found.steps["first_run"]).passed is not False:
            return True, entry.write_json({"said": f"{witness} confirms the reference."})["said"]
        said.append(f"{witness} {'cannot run the model' if found.failure else 'gives another answer'}")
    others = " and ".join(said) or "no other runtime is here"
    return False, f"The reference {reference} shares its code with {target}, and {others}. Name another --reference."
