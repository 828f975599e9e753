"""Pairing a PyTorch model with its export. Exporters keep the order of tensors, and often not their names."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice

from normcheck.errors import quoted
from normcheck.plan.matching import could_be, match
from normcheck.plan.model import Model
from normcheck.signature import TensorInfo
from normcheck.tensors.shapes import is_named_mask

# The tracing exporter names a tensor after its first user or some local variable, or numbers it.
_TRACED_NAME = re.compile(r"onnx::.*|.*\.\d+|\d+")
_MOST_CHOICES = 5000


def keeps_order(one: Model, other: Model) -> bool:
    formats = one.format, other.format
    exported = all(its.is_pytorch or its.name in ("onnx", "openvino") for its in formats)
    return exported and any(its.is_pytorch for its in formats)


def match_inputs(model: Model, other: Model) -> tuple[dict[str, TensorInfo], list[str]]:
    """The other model's input for each of ours that has one, and those of ours that are not where they should be."""
    ours, theirs = model.info.signature.inputs, other.info.signature.inputs
    by_name = {info.name: info for info in theirs}
    named = {info.name: by_name[info.name] for info in ours if info.name in by_name}

    def droppable(info: TensorInfo) -> tuple[bool, bool]:
        role = other.info.roles.get(info.name)
        return info.name not in other.info.unused_inputs, not (is_named_mask(info) or (role and role.mask))

    is_traced = any(_TRACED_NAME.fullmatch(info.name) for info in ours if info.name not in named)
    # Unless all names agree, those that do may do so by chance.
    attempts = [named] if len(named) == len(ours) else [{}, named] if is_traced else [named, {}]
    for settled in attempts:
        found = _in_order(ours, theirs, settled, sorted(theirs, key=droppable))
        if found and all(could_be(info, found[info.name]) for info in ours):
            return found, []
    # Perhaps they fit in another order. Then a caller who goes by the original feeds the wrong ones.
    found = _in_order(ours, theirs, named, sorted(theirs, key=droppable)) or named
    by_shape, _ = match([replace(info, name=f"{place}") for place, info in enumerate(ours)], theirs)
    if len(by_shape) == len(ours):
        fitting = {ours[int(place)].name: info for place, info in by_shape.items()}
        return fitting, [info.name for info in ours if fitting[info.name] != found.get(info.name)]
    return found, []


def match_outputs(
    ours: Sequence[TensorInfo], theirs: Sequence[TensorInfo], invented: Collection[str]
) -> dict[str, TensorInfo]:
    """The other model's output for each of ours that has one: by a name that a user chose, or else by its place."""
    by_name = {info.name: info for info in theirs if info.name not in invented}
    named = {info.name: by_name[info.name] for info in ours if info.name in by_name}
    # Unless all names agree, those that do may do so by chance, as the key "mean" with the node of a mean.
    if len(named) < len(ours) == len(theirs) and all(map(could_be, ours, theirs)):
        named = {}
    if len(ours) <= len(theirs):
        return _in_order(ours, theirs, named, theirs[::-1])
    backwards = _in_order(theirs, ours, {info.name: info for info in ours if info.name in named}, ours[::-1])
    return {backwards[info.name].name: info for info in theirs}


def _in_order(
    ours: Sequence[TensorInfo],
    theirs: Sequence[TensorInfo],
    settled: dict[str, TensorInfo],
    spare: Sequence[TensorInfo],
) -> dict[str, TensorInfo]:
    """Pair what is not `settled` in order. If they have more, the first of `spare` that let all fit are left out."""
    names = [info for info in ours if info.name not in settled]
    rest = [info for info in theirs if info not in settled.values()]
    if len(names) > len(rest):
        return {}
    choices = islice(combinations([info for info in spare if info in rest], len(rest) - len(names)), _MOST_CHOICES)
    kept = [[info for info in rest if info not in left_out] for left_out in choices]
    best = next((one for one in kept if all(map(could_be, names, one))), kept[0])
    return settled | {info.name: its for info, its in zip(names, best, strict=True)}


def faults(model: Model, original: Model, dropped: Collection[str], misplaced: Sequence[str]) -> Iterator[str]:
    """What the inputs alone show to be wrong with an export."""
    if lost := [name for name in dropped if name not in original.info.unused_inputs]:
        yield f"{model.filename} has lost the input {quoted(lost)}, on which the answer of {original.filename} depends."
    if misplaced:
        yield f"{model.filename} takes {quoted(misplaced)} in another order than {original.filename}, or misnames them."


def new_noise(model: Model, original: Model, pairs: dict[str, str]) -> Iterator[str]:
    """The fault of an export that draws random numbers on the way to an output, where its original draws none."""
    if any(ours in model.info.random and theirs not in original.info.random for ours, theirs in pairs.items()):
        draws = ", ".join(model.info.random_operators[:3])
        yield (
            f"{model.filename} draws random numbers in {draws}, and {original.filename} does not. "
            "It may have been exported in training mode."
        )


def places_of_inputs(model: Model, original: Model) -> list[str]:
    """The original's inputs in order: by the model's names, and by their own where the model has dropped them."""
    if not (original.format.is_pytorch and keeps_order(model, original)):
        return []
    ours = {its.name: name for name, its in match_inputs(model, original)[0].items()}
    is_paired = len(ours) == len(model.info.input_names)
    return [ours.get(name, name) for name in original.info.input_names if is_paired]
