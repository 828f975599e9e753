"""The reference's share of a job's runs, done for other workers and with no target. It ends up in the cache."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from normcheck.engine.change import plan_against
from normcheck.engine.evaluation import Evaluation, rivals_of
from normcheck.engine.generation import prepare_closer_floors, prepare_generation
from normcheck.engine.metrics import as_written
from normcheck.engine.opinions import hear_witnesses
from normcheck.engine.sweep import with_reference
from normcheck.errors import InputError
from normcheck.expect import ExpectedOutputs, expect, settle
from normcheck.expect.closer import look_ahead
from normcheck.expect.sharing import offer_closer_looks, subject_of, unshared
from normcheck.plan import Plan
from normcheck.records.expectation import Expectation
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.fleet import CloserLook
from normcheck.schema.targets import Target


class _Made(NamedTuple):
    """One expectation of a job, with its staged plan and the supervision that stands for one kind of processor."""

    plan: Plan
    target: Target
    expectation: Expectation
    supervision: Supervision
    # That two models agree on one runtime needs no other witness.
    confirm: bool


def prepare(plan: Plan, targets: Sequence[Target], supervision: Supervision) -> None:
    """Ask the references all that runs which pass would ask them. What fails is left for those runs to report."""
    targets = [target for target in targets if plan.model.format.name in target.adapter.formats]
    with suppress(RunError, InputError), plan.staged() as whole:
        if whole.language:
            prepare_generation(whole, targets, supervision)
            return
        with closing(_expectations(whole, targets, supervision)) as expectations:
            for made in expectations:
                offer_closer_looks(subject_of(made.plan, made.expectation.simulations))
                if made.confirm:
                    hear_witnesses(made.plan, made.expectation, made.target, made.supervision)
        if whole.dataset:
            _predict(whole, targets, supervision)


def prepare_closer_look(plan: Plan, question: CloserLook, supervision: Supervision) -> None:
    """Take the closer look that a failed run asks for. The expectation that it extends comes from the cache."""
    target = Target.parse(question.target)
    with suppress(RunError, InputError), plan.staged() as whole:
        if whole.language:
            prepare_closer_floors(whole, target, question, supervision)
            return
        with closing(_expectations(whole, [target], supervision)) as expectations:
            with unshared():  # the run has that already
                asked = (
                    one for one in expectations if subject_of(one.plan, one.expectation.simulations) == question.subject
                )
                made = next(asked, None)
            if made:
                look_ahead(made.expectation, question.outputs, made.plan, made.supervision, target)


def _expectations(whole: Plan, targets: Sequence[Target], supervision: Supervision) -> Generator[_Made]:
    """The expectations of the job's own checks, of its sweep and of its answers against the base's."""
    checked = settle(as_written(whole), supervision)
    yield from _for_each(checked, targets, supervision)
    for point in checked.sweep:
        for target in targets:
            with with_reference(point, checked, target).staged() as staged:
                yield from _for_each(settle(staged, supervision), [target], supervision)
    if checked.base and checked.spec.time and not checked.dataset:
        with checked.base.staged() as base:
            if against := plan_against(checked, base.model):
                yield from _for_each(against, targets, supervision, confirm=False)


def _for_each(
    plan: Plan, targets: Sequence[Target], supervision: Supervision, *, confirm: bool = True
) -> Iterator[_Made]:
    if plan.obstacle:
        raise RunError(*plan.obstacle)
    outputs = ExpectedOutputs()
    for target in targets:
        # Any worker may get the run, and in f16 the floors depend on its processor.
        for assuming in (replace(supervision, on_arm=on_arm) for on_arm in (True, False)):
            expectation = expect(plan, target.precision, assuming, target, outputs)
            yield _Made(plan, target, expectation, assuming, confirm)
            if not any(one.narrow_sums for one in expectation.simulations.values()):
                break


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
