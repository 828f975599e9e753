"""Whether the work ran where, and how, it was asked to."""

from normcheck.errors import quoted
from normcheck.schema.results import Environment
from normcheck.schema.targets import Target


def fallback_reason(target: Target, seen: Environment, *, allow_partial: bool) -> str | None:
    if seen.device != target.device:
        return f"{target} ran on {seen.device}, not on {target.device}."
    if seen.placement and target.device not in seen.placement:
        return f"{target} ran every node on {' and '.join(seen.placement)}, and none on {target.device}."
    if seen.precision not in (target.precision, None):
        return (
            f"{target} computed in {seen.precision}, not in {target.precision}; "
            f"to test that, ask for precision={seen.precision}."
        )
    return None if allow_partial else partial_fallback(target, seen)


def partial_fallback(target: Target, seen: Environment) -> str | None:
    elsewhere = {device: count for device, count in seen.placement.items() if device != target.device}
    if not elsewhere:
        return None
    return (
        f"{target} left {sum(elsewhere.values())} of {sum(seen.placement.values())} nodes to "
        f"{' and '.join(elsewhere)}, among them {quoted(seen.fallback_nodes[:5])}."
    )
