"""The sweep: the same checks at other shapes, and what they do to the verdict."""

from collections.abc import Iterable
from statistics import fmean

from normcheck.judge.outcome import weigh
from normcheck.plan import Plan
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import Latency, RunResult, SweepPoint, verdict_of
from normcheck.tensors.shapes import spelt


def add_sweep(result: RunResult, points: Iterable[tuple[Plan, RunResult]]) -> None:
    """Add each point to a run's result as it comes. The worst one then decides."""
    for plan, found in points:
        if found.outcome == "cancelled":
            raise RunError("cancelled", found.message or "")
        result.sweep.append(_point(plan, found))
        result.warnings = list(dict.fromkeys([*result.warnings, *found.warnings]))
    for verdict in ("fail", "inconclusive"):
        for point in result.sweep:
            if verdict_of([point.outcome]) == verdict:
                weigh(result, point.outcome, f"At {spelt(point.shapes)} of the sweep: {point.message}")
                return


def _point(plan: Plan, result: RunResult) -> SweepPoint:
    assert result.outcome
    shapes = {name: list(shape) for name, shape in plan.shapes.items()}
    batch_size = (next(iter(shapes.values()), None) or [1])[0]
    latency = result.latency or Latency()
    return SweepPoint(
        shapes=shapes,
        outcome=result.outcome,
        message=result.message,
        batch_size=batch_size,
        items_per_second=batch_size / fmean(latency.samples_ms) * 1000 if latency.samples_ms else None,
        **latency.model_dump(include={"p50_ms", "p90_ms", "p99_ms", "peak_memory_mb"}),
    )
