"""What a run says of its inputs: the shapes that were chosen, and what they left unchecked."""

from normcheck.judge.outcome import weigh
from normcheck.plan import Plan
from normcheck.schema.results import InputSet, RunResult


def add_inputs(result: RunResult, plan: Plan) -> None:
    """Add the input sets that are not wholly the user's, and withhold a pass if they missed a branch."""
    generated = [info.name for drawer in plan.drawers[:1] for info in drawer.missing]
    used = {output.input_set for check in result.checks for output in check.outputs}
    for number, sample in enumerate(plan.samples):
        if sample.label in used if sample.derived else generated and (not number or sample.label in used):
            shapes = {name: list(array.shape) for name, array in sample.inputs.items()}
            result.input_sets.append(InputSet(label=sample.label, shapes=shapes, generated=generated))
    result.random_operators = list(plan.model.info.random_operators or plan.reference_model.info.random_operators)
    result.fixed_noise = plan.model.fixed_noise and not plan.random
    if plan.doubts and result.outcome == "pass":
        weigh(result, "inconclusive", plan.doubts[0])
