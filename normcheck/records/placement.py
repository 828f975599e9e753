"""Placement: where and how a target was asked to compute, and whether it was seen to."""

from dataclasses import dataclass

from normcheck.errors import quoted
from normcheck.schema.options import Fallback
from normcheck.schema.results import Environment
from normcheck.schema.targets import Target


@dataclass(frozen=True)
class TargetFacts:
    """What a record says of a target, so that it can be judged where the target's adapter is not installed."""

    name: str
    runtime: str
    device: str
    precision: str
    # Equal for targets that run the same kernels, whose agreement proves nothing.
    kernels: str
    # The runtime has few types, and adds or drops axes of size 1.
    loose_tensors: bool

    @classmethod
    def of(cls, target: Target) -> "TargetFacts":
        loose = target.adapter.loose_tensors
        return cls(str(target), target.runtime, target.device, target.precision, target.kernels, loose)

    def __str__(self) -> str:
        return self.name


def fallback_reason(target: TargetFacts, seen: Environment, allowed: Fallback = "any") -> str | None:
    """Why what was seen is not what was asked for. None if it is."""
    if seen.device != target.device:
        return f"{target} ran on {seen.device}, not on {target.device}."
    if seen.placement and target.device not in seen.placement:
        return f"{target} ran every node on {' and '.join(seen.placement)}, and none on {target.device}."
    # Only a reference computes in float64.
    if seen.precision not in (target.precision, "f64", None):
        return (
            f"{target} computed in {seen.precision}, not in {target.precision}; "
            f"to test that, ask for precision={seen.precision}."
        )
    if allowed == "shapes" and seen.fallback_arithmetic:
        return f"{partial_fallback(target, seen)} To accept that, give --allow-fallback."
    return partial_fallback(target, seen) if allowed == "none" else None


def partial_fallback(target: TargetFacts, seen: Environment) -> str | None:
    """A sentence on the nodes that ran on another device, if any did."""
    elsewhere = {device: count for device, count in seen.placement.items() if device != target.device}
    if not elsewhere:
        return None
    left = (
        f"{target} left {sum(elsewhere.values())} of {sum(seen.placement.values())} nodes to {' and '.join(elsewhere)}"
    )
    if seen.fallback_arithmetic:
        return f"{left}, among them the arithmetic of {quoted(seen.fallback_arithmetic[:5])}."
    return f"{left}, all for shapes, indices or copies, such as {quoted(seen.fallback_nodes[:5])}."
