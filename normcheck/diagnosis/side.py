"""One side of a comparison: a model of the job, on a runtime."""

from dataclasses import dataclass, replace

from normcheck.diagnosis.budget import Budget
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.schema.targets import Target
from normcheck.signature import Tensors


@dataclass(frozen=True)
class Side:
    """The plan's reference model on a target. Its inputs and outputs go by the names and layouts of the job's model."""

    plan: Plan
    target: Target
    # On the input set that failed: its outputs, or how it failed.
    outputs: Tensors | None = None
    failure: str | None = None

    @property
    def model(self) -> Model:
        return self.plan.reference_model

    @property
    def is_candidate(self) -> bool:
        return self.plan.original is None

    def with_own_noise(self) -> "Side":
        """The side with its model as the file has it, where that was rewritten to draw fixed noise."""
        plan = self.plan
        if plan.original:
            return replace(self, plan=replace(plan, original=replace(plan.original, fixed_noise=False)))
        model = replace(plan.model, path=plan.locate(plan.spec.model), fixed_noise=False, staged=False)
        return replace(self, plan=replace(plan, model=model)) if plan.model.fixed_noise else self

    def as_run_by(self, budget: Budget) -> Model:
        """The model, as one that is asked for the right answer unless this is the target under test."""
        return replace(self.model, as_truth=not self.is_candidate or self.target != budget.suspect)

    def answer(self, inputs: Tensors, budget: Budget) -> Tensors:
        [outputs] = budget.whole(self.as_run_by(budget), self.target, self.plan.to_reference(inputs))
        return self.plan.from_reference(outputs)
