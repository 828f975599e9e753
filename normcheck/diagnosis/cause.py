"""Say what kind of fault some nodes have, for a program and for a person."""

from collections.abc import Sequence
from contextlib import suppress

from normcheck.diagnosis.incident import distance
from normcheck.diagnosis.probes import Probes
from normcheck.diagnosis.trust import EVALUATOR, NEAR
from normcheck.runtimes.layers import Layer
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import Cause
from normcheck.schema.targets import Target

_MOST_NAMED = 12


def classify(probes: Probes, places: Sequence[int]) -> tuple[Cause, str]:
    suspect, nodes = probes.suspect, in_words(probes, places)
    does = "crashes on" if probes.incident.crashed else "miscomputes"
    if suspect.precision != "f32" and _survives_on(probes, places, _at_f32(suspect)) is False:
        return "precision", f"{suspect} {does} {nodes} at {suspect.precision}, but not at f32."
    plain = None
    if "optimize" in suspect.adapter.switches:
        plain = "optimize" in suspect.keys or _survives_on(probes, places, suspect.having(optimize="false"))
    if plain is False:
        return "fusion", f"{suspect} {does} {nodes}, but not with its optimiser off."
    if len(places) > 1 and plain is None:
        return "fusion", f"{suspect} {does} {nodes} together, but no part of them alone, so it probably fuses them."
    return "node", f"{suspect} {does} {nodes}" + (", also with its optimiser off." if plain else ".")


def evaluator_sides_with_suspect(probes: Probes, places: Sequence[int]) -> bool | None:
    """Whether ONNX's evaluator agrees with the suspect on these nodes, which it can often run when not the whole."""
    names = probes.graph.leaving(places)
    with suppress(RunError):
        spec, got = (probes.run(places, names, one) for one in (EVALUATOR, probes.suspect))
        return distance(got, spec) < NEAR * distance({name: probes.values[name] for name in names}, spec)
    return None


def in_words(probes: Probes, places: Sequence[int]) -> str:
    return layers_in_words([probes.graph.layer(place) for place in places])


def layers_in_words(layers: Sequence[Layer]) -> str:
    named = [f"{layer.name!r} ({layer.operator})" for layer in layers]
    if len(named) > _MOST_NAMED:
        return f"the {len(named)} nodes from {named[0]} to {named[-1]}"
    return f"node {named[0]}" if len(named) == 1 else f"nodes {', '.join(named)}"


def _at_f32(target: Target) -> Target:
    return Target.parse(str(target.having(precision="f32")))


def _survives_on(probes: Probes, places: Sequence[int], target: Target) -> bool | None:
    """Whether these nodes also fail on another target. None if that target cannot be had."""
    with suppress(RunError):
        return probes.damage(places, target) > 0
    return None
