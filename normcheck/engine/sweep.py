"""The sweep: the same checks at other shapes, and what they do to the verdict."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from normcheck.judge.outcome import weigh
from normcheck.plan import Plan
from normcheck.sandbox.host import is_installed
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import Latency, RunResult, SweepPoint, verdict_of
from normcheck.schema.targets import Target
from normcheck.tensors.shapes import spelt


def add_sweep(result: RunResult, plan: Plan, target: Target, run: Callable[[Plan], RunResult]) -> None:
    """Add each point to a run's result as it comes. The worst one then decides. `run` judges a plan."""
    for point in plan.sweep:
        with with_reference(point, plan, target).staged() as staged:
            found = run(staged)
        if found.outcome == "cancelled":
            raise RunError("cancelled", found.message or "")
        if found.outcome == "measured" and plan.spec.checks:
            unchecked = f"No other runtime reads {plan.model.format.title} models, so it was only timed"
            found.outcome, found.message = "inconclusive", f"{unchecked}. Sweep with --checks none."
        result.sweep.append(_point(staged, found))
        result.warnings = list(dict.fromkeys([*result.warnings, *found.warnings]))
    if plan.spec.expected and (reference := result.sweep[0].reference):
        result.warnings.append(
            f"--expected is for the job's own inputs. The sweep's were generated, and compared with {reference}."
        )
    for verdict in ("fail", "inconclusive"):
        for one in result.sweep:
            if verdict_of([one.outcome]) == verdict:
                weigh(result, one.outcome, f"At {spelt(one.shapes)} of the sweep: {one.message}")
                return


def with_reference(point: Plan, plan: Plan, target: Target) -> Plan:
    return replace(point, reference=plan.reference or _reference_for(point, target))


def _reference_for(point: Plan, target: Target) -> Target | None:
    """A point needs a reference even where the job's outputs are stored: another one than the target, if possible."""
    other = point.choose_reference(lambda one: one.kernels != target.kernels and is_installed(one))
    return other if other and is_installed(other) else point.choose_reference(is_installed)


def _point(plan: Plan, result: RunResult) -> SweepPoint:
    assert result.outcome
    shapes = {name: list(shape) for name, shape in plan.shapes.items()}
    batch_size = (next(iter(shapes.values()), None) or [1])[0]
    latency = result.latency or Latency()
    original = f"{plan.original.filename} on " if plan.original else ""
    return SweepPoint(
        shapes=shapes,
        outcome=result.outcome,
        message=result.message,
        reference=f"{original}{plan.reference}" if plan.reference else None,
        batch_size=batch_size,
        items_per_second=batch_size / fmean(latency.samples_ms) * 1000 if latency.samples_ms else None,
        **latency.model_dump(include={"p50_ms", "p90_ms", "p99_ms", "peak_memory_mb"}),
    )
