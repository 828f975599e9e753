"""A sweep's points, each of which is a whole run at other shapes, and what they do to the verdict."""

from statistics import fmean

from normcheck.plan import Plan
from normcheck.schema.results import Latency, Outcome, RunResult, SweepPoint, verdict_of
from normcheck.tensors.shapes import spelt


def point_of(plan: Plan, result: RunResult) -> SweepPoint:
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


def worst_point(points: list[SweepPoint]) -> tuple[Outcome, str] | None:
    for verdict in ("fail", "inconclusive"):
        for point in points:
            if verdict_of([point.outcome]) == verdict:
                return point.outcome, f"At {spelt(point.shapes)} of the sweep: {point.message}"
    return None
