"""Whether the candidate still gives the base's answers. That is an ordinary run, with the base as the original."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from normcheck.errors import InputError
from normcheck.judge.change import measured_change
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.plan.pairing import with_original
from normcheck.sandbox.host import is_installed
from normcheck.sandbox.supervision import RunError
from normcheck.schema.options import Declared
from normcheck.schema.results import Change, RunResult
from normcheck.schema.targets import Target


def find_change(plan: Plan, base: Model, base_target: Target, run: Callable[[Plan], RunResult]) -> Change | None:
    """How the answers moved. None if the job checks none, or if both sides are one model, which it has checked."""
    if not plan.spec.checks or plan.model.hashes == base.hashes:
        return None
    try:
        own = _for_answers(plan)
        against = replace(own, original=base, between=()) if plan.language else with_original(own, base)
    except InputError as error:
        return Change(changed=True, message=f"The model no longer pairs with the base: {error}")
    for reference in _references(plan, base, base_target):
        result = run(replace(against, reference=reference))
        if result.outcome == "cancelled":
            raise RunError("cancelled", result.message or "")
        if result.outcome != "error":
            break
    return measured_change(result, str(reference))


def plan_against(plan: Plan, base: Model) -> Plan | None:
    """The first plan that `find_change` runs, if the base then is on a plain runtime."""
    if plan.spec.checks and plan.model.hashes != base.hashes and (reference := _plain_runtime(plan, base)):
        return replace(with_original(_for_answers(plan), base), reference=reference)
    return None


def _for_answers(plan: Plan) -> Plan:
    """The job with only the calls that give new answers, and with no expected outputs of its own."""
    checks = ["first_run", *(check for check in plan.spec.checks if check == "changed_input")]
    changes = {"checks": checks, "rule": plan.spec.rule, "expected": [], "declared": Declared(), "time": 0}
    # The base may fix a size that the job does not use.
    sized = plan.at_base_shapes or plan
    return replace(
        sized,
        spec=sized.spec.model_copy(update=changes | {"diagnose": False}),
        samples=[replace(sample, stored={}, unshaped={}) for sample in sized.samples],
        stored_sets=0,
        all_stored=False,
    )


def _references(plan: Plan, base: Model, base_target: Target) -> Iterator[Target]:
    """Where to run the base: on a plain runtime or, if that cannot, where it is timed."""
    if (first := _plain_runtime(plan, base)) and first != base_target:
        yield first
    yield base_target


def _plain_runtime(plan: Plan, base: Model) -> Target | None:
    plain = filter(None, (plan.reference, *map(Target.parse, base.format.references)))
    return next((one for one in plain if base.format.name in one.adapter.formats and is_installed(one)), None)
