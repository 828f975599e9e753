"""The reference's share of a job's runs, done ahead of them and with no target. It ends up in the cache."""

from collections.abc import Sequence
from contextlib import suppress

from normcheck.engine.change import plan_against
from normcheck.engine.evaluation import Evaluation, rivals_of
from normcheck.engine.generation import prepare_generation
from normcheck.engine.metrics import as_written
from normcheck.engine.opinions import hear_witnesses
from normcheck.engine.sweep import with_reference
from normcheck.errors import InputError
from normcheck.expect import ExpectedOutputs, expect, settle
from normcheck.plan import Plan
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.targets import Target


def prepare(plan: Plan, targets: Sequence[Target], supervision: Supervision) -> None:
    """Ask the references all that runs which pass would ask them. What fails is left for those runs to report."""
    targets = [target for target in targets if plan.model.format.name in target.adapter.formats]
    with suppress(RunError, InputError), plan.staged() as whole:
        if whole.language:
            prepare_generation(whole, targets, supervision)
            return
        checked = _expect_for(as_written(whole), targets, supervision)
        if whole.dataset:
            _predict(whole, targets, supervision)
        for point in checked.sweep:
            for target in targets:
                with with_reference(point, checked, target).staged() as staged:
                    _expect_for(staged, [target], supervision)
        if checked.base and checked.spec.time and not checked.dataset:
            with checked.base.staged() as base:
                if against := plan_against(checked, base.model):
                    _expect_for(against, targets, supervision, confirm=False)


def _expect_for(plan: Plan, targets: Sequence[Target], supervision: Supervision, *, confirm: bool = True) -> Plan:
    """Make each target's expectation, and give the plan with its samples settled. A base's are those of the job."""
    plan, outputs = settle(plan, supervision) if confirm else plan, ExpectedOutputs()
    if plan.obstacle:
        raise RunError(*plan.obstacle)
    for target in targets:
        # Any worker may get the run, and in f16 the floors depend on its processor.
        for on_arm in (True, False):
            expectation = expect(plan, target.precision, supervision, target, outputs, on_arm)
            if confirm:
                hear_witnesses(plan, expectation, target, supervision)
            if not any(one.narrow_sums for one in expectation.simulations.values()):
                break
    return plan


def _predict(plan: Plan, targets: Sequence[Target], supervision: Supervision) -> None:
    """Run the references over the data set. A base is left out, since it runs on the job's device."""
    assert plan.dataset
    rivals = {
        str(rival): rival
        for target in targets
        for rival in rivals_of(plan, target, supervision)
        if rival.model is plan.reference_model
    }
    for rival in rivals.values():
        Evaluation(plan, plan.dataset, supervision).ask(rival)
