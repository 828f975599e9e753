"""The step that finds what a right answer is: expected outputs, and how far rounding may move them."""

from dataclasses import replace

from normcheck.expect.closer import look_closer
from normcheck.expect.draws import settle
from normcheck.expect.floors import with_floors
from normcheck.expect.reference import ExpectedOutputs
from normcheck.expect.simulations import allowances, is_on_arm
from normcheck.plan import Plan
from normcheck.records.expectation import Expectation
from normcheck.records.placement import TargetFacts
from normcheck.sandbox.supervision import ReusedChildren, Supervision
from normcheck.schema.targets import Target

__all__ = ["ExpectedOutputs", "expect", "look_closer", "settle"]


def expect(
    plan: Plan,
    precision: str,
    supervision: Supervision,
    not_on: Target | None = None,
    outputs: ExpectedOutputs | None = None,
) -> Expectation:
    """The expectation for targets of one precision. A reference that fails raises `RunError`.

    `not_on` is the target, if it is known. The floors then allow for its algorithms, and are never measured on its
    kernels, unless those are the usual reference's. With `outputs`, the expectations of one plan share what the
    reference gave.
    """
    spec, model, reference, truth = plan.spec, plan.model, plan.reference, plan.reference_model
    # The reference's child also measures the floors. It ends here, so that it disturbs no timing.
    with ReusedChildren() as reuse:
        supervision = replace(supervision.within(spec), reuse=supervision.reuse or reuse)
        samples, version = (outputs or ExpectedOutputs()).get(plan, supervision)
        simulations, precisions = allowances(plan, precision, not_on, lambda: is_on_arm(not_on, supervision))
        expectation = Expectation(
            samples=samples,
            signature=model.info.signature,
            outputs=model.outputs,
            target_precision=precision,
            precisions=precisions,
            simulations=simulations,
            unordered=plan.unordered,
            checks=spec.checks,
            rule=spec.rule,
            declared=spec.declared,
            fallback=spec.fallback,
            unused_inputs=model.info.unused_inputs,
            random=plan.random,
            random_operators=truth.info.random_operators if truth.format.is_pytorch else (),
            reference=TargetFacts.of(reference) if reference else None,
            reference_version=version,
            original=plan.original.filename if plan.original else None,
            indices=model.info.indices.intersection(model.outputs),
            sized_by_values=model.info.sized_by_values.intersection(model.outputs),
            pairing=plan.pairing,
            generated=not spec.has_own_inputs,
            in_sweep=plan.in_sweep,
            warnings=plan.warnings,
        )
        return with_floors(expectation, plan, supervision, not_on)
