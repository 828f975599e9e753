"""The run of a language model. Its steps do not fit in a trace, so they are compared as they come.

`checks.py` reaches the verdict, from the calls of `walk.py` and the rules that `findings.py` chooses.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from normcheck.engine.comparison import add_comparison
from normcheck.engine.evaluation import rivals_of
from normcheck.engine.generation.checks import RunCall, check_steps
from normcheck.engine.generation.findings import Findings
from normcheck.engine.generation.perplexity import add_perplexity, losses_of
from normcheck.engine.generation.walk import Walk
from normcheck.engine.generation.witness import second_opinion
from normcheck.engine.metrics import plain_runtime
from normcheck.execute.profile import profile
from normcheck.expect.generation import expected_steps, measure_floors, simulated
from normcheck.expect.rounded import UnmeasurableError
from normcheck.expect.sharing import offer_closer_looks
from normcheck.judge.outcome import NOT_FAILED
from normcheck.plan import Plan
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.fleet import CloserLook
from normcheck.schema.results import RunResult
from normcheck.schema.targets import Target


def run_generation(
    plan: Plan, target: Target, supervision: Supervision, run_call: RunCall, reproducers: Path | None
) -> RunResult:
    """One target's checks and perplexity and, unless those fail, its profile and its comparison.

    A reference that fails raises `RunError`.
    """
    assert plan.language
    spec, checked = plan.spec, _for_checks(plan)
    result, tokens = check_steps(checked, target, supervision)
    assert result.generation
    try:
        if plan.language.texts:
            # Perplexity reads no cache, so where that is in doubt the original's steps must vouch for it.
            is_open = any(one.name == "cache" and one.passed is None and not one.skipped for one in result.checks)
            is_sound = not is_open or (checked is not plan and _agrees(plan, target, supervision))
            add_perplexity(result, plan, target, supervision, decides_alone=is_sound)
        if checked is not plan and not result.generation.first_wrong:  # they would be taken for the original's
            result.generation.divergence, result.generation.texts = None, []
        if spec.diagnose and result.outcome == "mismatch":
            from normcheck.engine.generation.blame import diagnose  # with onnx-ir and SymPy

            blamed = checked if result.generation.first_wrong else plan
            result.diagnosis = diagnose(result, blamed, target, tokens, run_call, supervision, reproducers)
        if spec.profile and result.outcome in NOT_FAILED:
            _add_profile(result, plan, target, tokens[0], supervision)
        if (plan.base or spec.baseline) and result.outcome in NOT_FAILED:
            add_comparison(
                result,
                plan,
                target,
                supervision,
                lambda one: check_steps(one, target, supervision, confirm=False).result,
            )
    except RunError as error:
        result.outcome, result.message, result.log = error.outcome, error.message, error.log
    return result


def prepare_generation(plan: Plan, targets: Sequence[Target], supervision: Supervision) -> None:
    """Ask the references all that runs which pass would ask them, for the cache. One that fails raises `RunError`."""
    assert plan.language
    checked = _for_checks(plan)
    if checked.reference and "first_run" in plan.spec.checks:
        with expected_steps(checked, supervision) as (expected, version):
            tokens = dict(enumerate([int(logits.argmax()) for logits in steps] for steps in expected()))
            for target, assuming in product(targets, _on_each_processor(plan, supervision)):
                fed = replace(Walk.before(checked, target, assuming), tokens=tokens)
                findings = Findings(checked, target, fed, assuming)
                findings.measure(tokens)
                second_opinion(checked, target, expected, version, findings, assuming)
        for target in targets:
            offer_closer_looks(*(subject for subject, _, _ in _subjects(checked, target, supervision)))
    for target in targets if plan.language.texts else ():
        for rival in (one for one in rivals_of(plan, target, supervision) if one.model is plan.reference_model):
            with losses_of(rival, plan, supervision):
                pass


def prepare_closer_floors(plan: Plan, target: Target, question: CloserLook, supervision: Supervision) -> None:
    """Measure the floors that a failed run asks for, for the cache."""
    for subject, its_plan, assuming in _subjects(_for_checks(plan), target, supervision):
        if subject == question.subject:
            with suppress(UnmeasurableError):
                measure_floors(its_plan, target, question.texts, assuming, thorough=question.thorough)
            return


def _subjects(plan: Plan, target: Target, supervision: Supervision) -> Iterator[tuple[str, Plan, Supervision]]:
    """What a target's checks may measure floors on: the job's model and its original, for each kind of processor."""
    for one, assuming in product((replace(plan, original=None), plan), _on_each_processor(plan, supervision)):
        with suppress(UnmeasurableError):
            yield simulated(one, target, assuming)[2], one, assuming


def _on_each_processor(plan: Plan, supervision: Supervision) -> list[Supervision]:
    """Any worker may get the run, and in f16 the floors depend on its processor."""
    is_narrow = plan.model.info.narrowing or plan.reference_model.info.narrowing
    return [replace(supervision, on_arm=on_arm) for on_arm in ((False, True) if is_narrow else (False,))]


def _agrees(plan: Plan, target: Target, supervision: Supervision) -> bool:
    spec = plan.spec.model_copy(update={"checks": ["first_run"], "time": 0})
    return check_steps(replace(plan, spec=spec), target, supervision, confirm=False).result.outcome == "pass"


def _for_checks(plan: Plan) -> Plan:
    """With perplexity alone, that judges the model, and the checks ask only whether the target runs it as written."""
    if plan.spec.generate or not plan.original:
        return plan
    return replace(plan, original=None, between=(), reference=plain_runtime(plan.model))


def _add_profile(result: RunResult, plan: Plan, target: Target, tokens: list[int], supervision: Supervision) -> None:
    """Profile the last step of the first prompt. A stateful model's cache would grow with each call."""
    from normcheck.diagnosis.recorded_steps import record_steps
    from normcheck.engine.generation.blame import as_one_call

    assert plan.language
    if any(part.wiring and part.wiring.stateful for part in plan.model.parts):
        result.warnings.append("No profile, as one step of a stateful model cannot be repeated.")
        return
    last, within = len(tokens) - 1, supervision.within(plan.spec)
    call = record_steps(plan.model, target, plan.language.prompts[0].tokens, tokens, [last], within)[last]
    result.profile, warnings = profile(as_one_call(plan, call, "the last step"), target, supervision)
    result.warnings += warnings
