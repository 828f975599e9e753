"""The PyTorch module and the line of Python behind the layers at fault."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from normcheck.diagnosis.counterparts import Counterparts
from normcheck.diagnosis.parting import Parting
from normcheck.diagnosis.recording import Recording
from normcheck.runtimes.layers import Layer
from normcheck.signature import Array

# The operators by which Python learns only a yes or a no. With the others it may also compute.
_QUESTIONS = {"bool", "allclose", "equal", "is_nonzero"}
_ASSERTION = re.compile(r":\d+: assert\b")


class Origin(NamedTuple):
    module: str | None = None
    source: str | None = None
    # What the original's Python code takes from a tensor there, and the wrong model has fixed.
    frozen: Literal["branch", "value"] | None = None
    # The operator that the right model runs there, if the blamed layers are not known to belong to the module.
    theirs: str | None = None


def find_origin(
    blamed: Sequence[Layer], parting: Parting | None, ours: Recording, theirs: Recording, paired: Counterparts
) -> Origin:
    """Where the blamed layers come from. The right model knows best, since it also has what the wrong one lost."""
    modules, our_modules = ({layer.module for layer in one.layers} for one in (theirs, ours))
    first = blamed[0]
    own = first.module
    # The tracing exporter numbers the later calls of a module.
    if own and own not in modules and (plain := re.sub(r"_\d+(?=\.|$)", "", own)) in modules:
        own = plain
    by_itself = Origin(own, first.source or _source_in(own, theirs.layers))
    their_layer = _counterpart(parting, ours, theirs) if parting else _after_the_same_tensor(first, theirs, paired)
    if their_layer is None or their_layer.module is None:
        return by_itself
    has_both_sides = any(layer.operator in ("If", "cond") for layer in blamed)
    fork = parting.fork or their_layer if parting and not has_both_sides else None
    decision = _decision_before(fork, theirs, paired) if fork else None
    # Models that go on into the same other module took the same way, as they do after a check of the input.
    if fork and decision and (own == decision.module or own != fork.module):
        return Origin(decision.module, decision.source, "branch" if decision.operator in _QUESTIONS else "value")
    stretch = {layer.module for layer in parting.theirs} if parting else {their_layer.module}
    # Paths say nothing if the export has none, or was made from a wrapper.
    are_alike = any(modules & our_modules)
    if own is None or own in stretch or not are_alike or _is_next(own, their_layer, theirs.layers):
        operator = their_layer.operator if own != their_layer.module else None
        return Origin(their_layer.module, their_layer.source, theirs=operator)
    if own not in modules and their_layer.module not in our_modules and parting:
        shared = _common_parent(own, their_layer.module)
        if not any(layer.module in stretch for layer in blamed):
            return Origin(shared, their_layer.source, "branch")
    # The wrong model has a layer there that the right one lacks.
    return by_itself


def _counterpart(parting: Parting, ours: Recording, theirs: Recording) -> Layer | None:
    last = parting.theirs[-1] if parting.theirs else None
    if last and parting.pair and _is_a_norm(last) and len(parting.theirs) <= 2:
        got, right = ours.values.get(parting.pair.ours), theirs.values.get(parting.pair.theirs)
        if got is None or right is None or _could_be_a_norms_fault(got, right):
            return last
    return parting.fork or last


def _could_be_a_norms_fault(got: Array, right: Array) -> bool:
    """A wrong batch norm only scales and shifts each channel. Any other error comes from the layer before it."""
    if got.shape != right.shape or got.ndim < 2:
        return got.size == right.size
    x, y = (one.swapaxes(0, 1).reshape(one.shape[1], -1).astype(np.float64) for one in (right, got - right))
    with np.errstate(all="ignore"):
        x, centred = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
        left = centred - x * np.nan_to_num((x * centred).sum(1) / (x * x).sum(1))[:, None]
        return not np.linalg.norm(left) > 0.3 * np.linalg.norm(y)


def _is_next(module: str, layer: Layer, layers: Sequence[Layer]) -> bool:
    """Whether an innermost module runs only after a layer, or on its result. A model that is there has lost that."""
    if not module or any((one.module or "").startswith(f"{module}.") for one in layers):
        return False
    its = [one for one in layers if one.module == module]
    reads = any(not set(layer.outputs).isdisjoint(one.inputs) for one in its)
    return reads or (bool(its) and layers.index(its[0]) > layers.index(layer))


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
        if not earlier.outputs and not _ASSERTION.search(earlier.source or ""):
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
