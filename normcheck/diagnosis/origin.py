"""The PyTorch module and the line of Python behind the layers at fault."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from normcheck.diagnosis.counterparts import Counterparts
from normcheck.diagnosis.parting import Parting
from normcheck.diagnosis.recording import Recording
from normcheck.runtimes.layers import Layer


class Origin(NamedTuple):
    module: str | None = None
    source: str | None = None
    # Whether the two models took different branches of the Python code there.
    is_a_branch: bool = False
    # Whether the blamed layers belong to another module, since the wrong model lacks what this one does.
    is_missing: bool = False


def find_origin(
    blamed: Sequence[Layer], parting: Parting | None, ours: Recording, theirs: Recording, paired: Counterparts
) -> Origin:
    """Where the blamed layers come from. The right model knows best, since it also has what the wrong one lost."""
    modules = {layer.module for layer in theirs.layers}
    first = blamed[0]
    own = first.module
    # The tracing exporter numbers the later calls of a module.
    if own and own not in modules and (plain := re.sub(r"_\d+(?=\.|$)", "", own)) in modules:
        own = plain
    their_layer = _counterpart(parting) if parting else _after_the_same_tensor(first, theirs, paired)
    if their_layer is None or their_layer.module is None:
        return Origin(own, first.source or _source_in(own, theirs.layers))
    has_both_sides = any(layer.operator in ("If", "cond") for layer in blamed)
    if parting and not has_both_sides and (decision := _decision_before(parting.fork or their_layer, theirs, paired)):
        return Origin(decision.module, decision.source, is_a_branch=True)
    stretch = {layer.module for layer in parting.theirs} if parting else {their_layer.module}
    if own is None or own in stretch or not any(layer.module for layer in ours.layers):
        is_missing = own is not None and their_layer.module not in {own, *(layer.module for layer in ours.layers)}
        return Origin(their_layer.module, their_layer.source, is_missing=is_missing and not _is_a_norm(their_layer))
    if own not in modules and their_layer.module not in {layer.module for layer in ours.layers} and parting:
        shared = _common_parent(own, their_layer.module)
        if not any(layer.module in stretch for layer in blamed):
            return Origin(shared, their_layer.source, is_a_branch=True)
    # The wrong model has a layer there that the right one lacks.
    return Origin(own, first.source or _source_in(own, theirs.layers))


def _counterpart(parting: Parting) -> Layer | None:
    last = parting.theirs[-1] if parting.theirs else None
    return last if last and _is_a_norm(last) and len(parting.ours) == 1 else parting.fork or last


def _is_a_norm(layer: Layer) -> bool:
    """Exporters fold a batch norm into the layer before it, whose own output then has no counterpart."""
    return bool(re.search("(?i)batch_?norm", layer.operator))


def _after_the_same_tensor(layer: Layer, theirs: Recording, paired: Counterparts) -> Layer | None:
    """Their first layer that reads what this one reads, in the same module if any is."""
    ours, facts = paired.our_facts(), paired.their_facts()
    read = {ours[name].counterpart for name in layer.inputs if name in ours}
    readers = [one for one in theirs.layers if any(facts[n].counterpart in read for n in one.inputs if n in facts)]
    return next((one for one in readers if layer.module in (None, one.module)), None)


def _decision_before(layer: Layer, theirs: Recording, paired: Counterparts) -> Layer | None:
    """The place where Python read a tensor's value, if nothing that both models compute lies between it and a layer."""
    shared = paired.shared()
    for earlier in reversed(theirs.layers[: theirs.layers.index(layer)]):
        if not earlier.outputs:
            return earlier
        if not shared.isdisjoint(earlier.outputs):
            break
    return None


def _source_in(module: str | None, layers: Iterable[Layer]) -> str | None:
    sources = {layer.source for layer in layers if layer.module == module}
    return sources.pop() if module is not None and len(sources) == 1 else None


def _common_parent(one: str, other: str) -> str:
    shared = []
    for ours, theirs in zip(one.split("."), other.split("."), strict=False):
        if ours != theirs:
            break
        shared.append(ours)
    return ".".join(shared)
