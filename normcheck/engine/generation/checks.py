"""The verdict on a language model's steps: a walk, its findings, and the doubts that withhold a pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple, TypeAlias

from normcheck.engine.generation.findings import Findings
from normcheck.engine.generation.walk import MOST_TEXTS, Walk, call_width, walk
from normcheck.engine.generation.witness import second_opinion
from normcheck.expect.generation import BrokenCacheError, expected_steps
from normcheck.judge.checks import unreached
from normcheck.judge.generation import OPENING, Finding, divergence, kl_limit, place
from normcheck.judge.outcome import placement_warnings
from normcheck.judge.signature import signature_problems
from normcheck.plan import Plan
from normcheck.plan.language import Language, shared_length
from normcheck.records.placement import TargetFacts
from normcheck.records.trace import Trace
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.options import CheckName
from normcheck.schema.results import Check, GeneratedText, Outcome, RunResult, WrongStep
from normcheck.schema.targets import Target

# Judges and diagnoses an ordinary plan on the run's target.
RunCall: TypeAlias = Callable[[Plan], RunResult]
_PROMPT_CHARACTERS = 400
_ONE_TOKEN = "the model takes one token at a time, so it has no pass over a whole text"
_AGAINST_ITSELF = {
    "cache": "Step by step, it does not give the logits of one pass over the whole text",
    "repeat": "The second time, prompt 1 gets other logits: an earlier prompt or an unused slot of the cache counts",
}


class Checked(NamedTuple):
    result: RunResult
    # The tokens that each prompt's steps were fed.
    tokens: Mapping[int, list[int]]


def check_steps(plan: Plan, target: Target, supervision: Supervision, *, confirm: bool = True) -> Checked:
    """One target's checks and times. With `confirm`, a reference that shares its code gets a second opinion."""
    with ExitStack() as stack:
        expected, version, broken = None, None, None
        try:
            if plan.reference and "first_run" in plan.spec.checks:
                expected, version = stack.enter_context(expected_steps(plan, supervision))
        except BrokenCacheError as error:
            if plan.original:
                raise
            broken = error  # the fault is the model's, and the target will meet it too
        found = walk(plan, target, expected, supervision)
        findings = Findings(plan, target, found, supervision)
        checks = findings.all()
        result = _result(plan, found, checks)
        assert result.environment
        result.environment.reference_version = version
        if broken and result.outcome != "mismatch":
            raise broken
        if confirm and expected and result.outcome == "pass":
            is_confirmed, said = second_opinion(plan, target, expected, version, findings, supervision)
            result.outcome = "pass" if is_confirmed else "inconclusive"
            result.message = f"{result.message} {said}".rstrip() if is_confirmed else said
    return Checked(result, found.tokens)


def _result(plan: Plan, found: Walk, findings: Mapping[CheckName, Finding]) -> RunResult:
    session, generation, facts = found.session, found.generation, TargetFacts.of(found.session.target)
    assert plan.language
    result = RunResult(
        checks=_checks(plan, found, findings),
        generation=generation,
        latency=session.latency if session.latency.load_ms is not None else None,
        environment=session.environment,
        signature=found.signature,
        log=found.log,
    )
    if "first_run" in findings:
        generation.divergence = divergence(found.steps["first_run"])
        generation.divergence.kl_limit = kl_limit(plan.spec.max_drop) if plan.original else None
    if failed := _most_telling(findings):
        check, finding = failed
        number, step = max(finding.prompt, 0), finding.step
        position = step + (0 if finding.prompt == OPENING else len(plan.language.prompts[number].tokens) - 1)
        generation.first_wrong = WrongStep(check=check, prompt=number + 1, step=step, position=position)
        why = finding.outputs and _AGAINST_ITSELF.get("repeat" if check == "after_timing" else check)
        result.outcome, result.message = "mismatch", f"{check}: {finding.message}." + f" {why}." * bool(why)
    elif error := found.failure:
        where = f" That was at {place(*found.reached)}." if found.reached and error.outcome != "cancelled" else ""
        result.outcome, result.message, result.log = error.outcome, error.message + where, error.log
    else:
        result.outcome, result.message = _conclude(plan, session.target, result.checks)
    if not found.failure:
        result.warnings += placement_warnings(Trace(facts, session.environment))
        generation.texts = _texts(plan.language, found)
    if result.outcome == "pass":
        result.warnings += [f"No verdict on {one.name}: {one.message}." for one in result.checks if _is_open(one)]
        if plan.spec.checks_cache and call_width(plan) == 1 and not plan.original:
            result.warnings.append(f"Only a --reference-model would show a wrong position, as {_ONE_TOKEN}.")
    return result


def _checks(plan: Plan, found: Walk, findings: Mapping[CheckName, Finding]) -> list[Check]:
    spec = plan.spec
    checks = {check.name: check for check in unreached(spec.checks)}
    checks["cache"] = Check(name="cache", skipped=True, message="not reached" if spec.checks_cache else "not selected")
    if not found.failure:
        unmade: dict[CheckName, str] = {
            "changed_input": "every step has other inputs",
            "swap_backends": "it is not for a generation",
            "after_timing": "the repeat comes after the timing",
            "cache": _ONE_TOKEN if call_width(plan) == 1 else "a single step reads no cache",
        }
        for name in (name for name in unmade if checks[name].message == "not reached"):
            checks[name].message = unmade[name]
    if found.signature and "signature" in spec.checks:
        loose = found.session.target.adapter.loose_tensors
        problems = [*signature_problems(plan.model.info, plan.model.outputs, spec.declared, found.signature, loose)]
        checks["signature"] = Check(name="signature", passed=not problems, message="; ".join(problems) or None)
    for name, finding in findings.items():
        checks[name] = Check(name=name, passed=finding.passed, message=finding.message, outputs=finding.outputs)
    return list(checks.values())


def _most_telling(findings: Mapping[CheckName, Finding]) -> tuple[CheckName, Finding] | None:
    """The failure that is nearest its cause.

    What stays from one prompt spoils every later call, the whole passes too. Otherwise a fault of the cache says more
    than a difference from the reference, unless that comes sooner.
    """
    failed = {name: finding for name, finding in findings.items() if finding.passed is False}
    if leak := next((name for name in failed if name in ("repeat", "after_timing")), None):
        later = failed.get("first_run")
        return leak, later if later and later.prompt else failed[leak]
    return min(failed.items(), key=lambda one: (one[1].prompt, one[1].step, one[0] != "cache"), default=None)


def _conclude(plan: Plan, target: Target, checks: list[Check]) -> tuple[Outcome, str]:
    assert plan.language
    by_name = {check.name: check for check in checks}
    if not plan.spec.checks:
        return "measured", "Measured only: no step was checked."
    if by_name["signature"].passed is False:
        return "mismatch", f"signature: {by_name['signature'].message}."
    if doubt := next(_doubts(plan, target, by_name), None):
        return "inconclusive", doubt
    count = len(plan.language.prompts)
    steps = f"{plan.language.steps:,} step{'s' * (plan.language.steps > 1)} of {count:,} prompt{'s' * (count > 1)}"
    cache = [f"{_shown_by_cache_check(plan)}."] * bool(by_name["cache"].passed)
    if by_name["first_run"].skipped:
        return "pass", f"{cache[0]} That holds for {steps}."
    if plan.original:
        source = f"{plan.original.filename} on {plan.reference}"
        return "pass", " ".join([f"Against {source}, {by_name['first_run'].message}.", *cache])
    return "pass", " ".join([f"{steps} match {plan.reference}.", *cache])


def _shown_by_cache_check(plan: Plan) -> str:
    if width := call_width(plan):
        return f"The cache gives the logits of calls of {width} tokens"
    has_cache = any(part.wiring and part.wiring.has_cache for part in plan.model.parts)
    return f"{'The cache gives' if has_cache else 'Its steps give'} the logits of one pass over the whole text"


def _doubts(plan: Plan, target: Target, checks: Mapping[CheckName, Check]) -> Iterator[str]:
    compared, cache = checks["first_run"], checks["cache"]
    # An original's steps check the cache too.
    for check in [compared] if plan.original and compared.passed else checks.values():
        if _is_open(check):
            advice = "Add --generate, so that the original decides" if plan.spec.originals else "Give the original"
            yield f"{check.name}: {check.message}. {advice} as --reference-model."
    if compared.skipped and not cache.passed:
        yield f"No step was compared, as first_run is not selected, and for the cache, {cache.message}."
    if compared.passed and plan.reference and not plan.original and plan.reference.kernels == target.kernels:
        right = f"{_shown_by_cache_check(plan)}, but " * bool(cache.passed)
        yield (
            f"{right}{target} is its own reference, so agreement proves nothing. Give the original as "
            "--reference-model" + (", or check only that with --checks cache,repeat." if right else ".")
        )


def _is_open(check: Check) -> bool:
    return check.passed is None and not check.skipped


def _texts(language: Language, found: Walk) -> list[GeneratedText]:
    by_prompt, decode = found.steps.get("first_run", {}), language.vocabulary.decode
    alike = [
        number for number in found.tokens if number != OPENING and all(one.agrees for one in by_prompt.get(number, ()))
    ]
    texts = []
    for number in [*found.own_tokens, *alike][:MOST_TEXTS]:
        prompt, theirs = language.prompts[number].tokens, found.tokens[number]
        ours = found.own_tokens.get(number, theirs)
        text = GeneratedText(
            number=number + 1, prompt=decode(prompt)[-_PROMPT_CHARACTERS:], text=language.continuation(prompt, ours)
        )
        if by_prompt:
            text.reference_text = language.continuation(prompt, theirs)
            differing = (step for step, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1])
            text.first_difference = step = next(differing, None)
            before = language.continuation(prompt, ours[:step])
            text.shared = shared_length(text.text, text.reference_text, before)
        texts.append(text)
    return texts
