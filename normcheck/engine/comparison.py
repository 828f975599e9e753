"""The paired comparison, which is the gate: is the candidate slower than the base, or does it answer differently?"""

from collections.abc import Callable, Sequence
from statistics import median
from time import monotonic

from normcheck.engine.change import find_change
from normcheck.execute import readable_by
from normcheck.execute.pairs import Pair, Side, as_base, time_pair
from normcheck.judge.change import judge_change
from normcheck.judge.latency import (
    CONFIDENCE,
    LEAST_PAIRS,
    Interval,
    judge_comparison,
    judge_software,
    ratio_interval,
    verdict_on,
)
from normcheck.judge.outcome import weigh
from normcheck.plan import Plan
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.results import Comparison, FirstTokenRatio, RunResult
from normcheck.schema.targets import Target


def add_comparison(
    result: RunResult, plan: Plan, target: Target, supervision: Supervision, run: Callable[[Plan], RunResult]
) -> None:
    """Compare the target's latency and answers with the base's, and add that to a result. `run` judges a plan."""
    spec = plan.spec
    if not (plan.base and spec.base):
        missing = f"no passed job of {spec.model_name!r} that still has its model matches {spec.baseline!r}"
        weigh(result, "inconclusive", f"No baseline: {missing}. Submit one without --baseline, under that --name.")
        return
    if not spec.time:  # a metric has compared the two
        return
    base_target = Target.parse(spec.base.target) if spec.base.target else target
    # The hashes cover external data, libraries and attachments, and a target's `env` names the runtime's version.
    if plan.base.model.hashes == plan.model.hashes and base_target.without("pool") == target.without("pool"):
        result.comparison = _with_itself(result, plan.base, base_target)
        weigh(result, "pass", "The base is the same model on the same target, so its latency needs no gate.")
        return
    with plan.base.staged() as staged, (plan.at_base_shapes or plan).staged() as candidate:
        with as_base():
            base = readable_by(staged, base_target, supervision)
        result.warnings += base.warnings
        if software := _software_device(result, Side(base, base_target), target, supervision):
            latency = judge_software(software)
        else:
            result.comparison = _compare(Side(base, base_target), Side(candidate, target), supervision)
            latency = judge_comparison(result.comparison)
        answers = None if spec.dataset else find_change(plan, base.model, base_target, run)
        if result.comparison:
            result.comparison.answers = answers
    weigh(result, *judge_change(answers, latency, allowed=spec.allow_change))


def _with_itself(result: RunResult, base: Plan, target: Target) -> Comparison | None:
    """The comparison of two sides that are one. Their ratio is 1 with no pair timed, and the run has their latency."""
    seen, p50_ms = result.environment, result.latency and result.latency.p50_ms
    if p50_ms is None or seen is None or seen.software_device:
        return None
    return Comparison(
        ratio=1,
        low=1,
        high=1,
        confidence=1,
        margin=base.spec.margin,
        ratios=[],
        base_p50_ms=p50_ms,
        candidate_p50_ms=p50_ms,
        base_model=base.model.filename,
        base_target=str(target),
        base_runtime_version=seen.runtime_version,
        seconds=0,
    )


def _software_device(result: RunResult, base: Side, target: Target, supervision: Supervision) -> str | None:
    """The name of either side's device, if software stands in for it. `result` is the candidate's."""
    seen, supervision = result.environment, supervision.within(base.plan.spec)
    # Unless software is allowed, such a base is refused when it is timed.
    if base.target != target and supervision.allow_software and not (seen and seen.software_device):
        with as_base(), Session(base.target, supervision).started() as session:
            seen = session.environment
    return seen.device_name if seen and seen.software_device else None


def _compare(base: Side, candidate: Side, supervision: Supervision) -> Comparison:
    spec = candidate.plan.spec

    def measure(earlier: Sequence[Pair]) -> Pair:
        supervision.progress(f"{candidate.target}: timing pair {len(earlier) + 1} against the base")
        return time_pair(base, candidate, supervision)

    # Another run between two pairs would use up the gate's time, and leave the device hotter for the later ones.
    with supervision.turns.holding(base.target, candidate.target):
        started = monotonic()
        pairs, interval = measure_pairs(measure, spec.margin, spec.compare_time)
    return Comparison(
        ratio=interval.ratio,
        low=interval.low,
        high=interval.high,
        confidence=CONFIDENCE,
        margin=spec.margin,
        ratios=[pair.ratio for pair in pairs],
        base_p50_ms=median(pair.base_ms for pair in pairs),
        candidate_p50_ms=median(pair.candidate_ms for pair in pairs),
        base_model=base.plan.model.filename,
        base_target=str(base.target),
        base_runtime_version=pairs[-1].base_runtime_version,
        first_token=_first_token(pairs),
        seconds=round(monotonic() - started, 3),
    )


def _first_token(pairs: Sequence[Pair]) -> FirstTokenRatio | None:
    if not (firsts := [pair.first_token for pair in pairs if pair.first_token]):
        return None
    return FirstTokenRatio(
        **ratio_interval([pair.ratio for pair in firsts])._asdict(),
        base_ms=median(pair.base_ms for pair in firsts),
        candidate_ms=median(pair.candidate_ms for pair in firsts),
    )


def measure_pairs(
    measure: Callable[[Sequence[Pair]], Pair], margin: float, seconds: float, clock: Callable[[], float] = monotonic
) -> tuple[list[Pair], Interval]:
    """Add pairs until the interval lies on one side of the margin, or the time is up. `measure` sees those so far."""
    started = clock()
    pairs: list[Pair] = []
    while True:
        pairs.append(measure(pairs))
        if len(pairs) >= LEAST_PAIRS:
            interval = ratio_interval([pair.ratio for pair in pairs])
            if verdict_on(interval, _first_token(pairs), margin) != "inconclusive" or clock() - started >= seconds:
                return pairs, interval
