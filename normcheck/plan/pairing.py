"""Pairing a job's model with another one, its original or its base: which tensors correspond, and at which shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from normcheck.errors import InputError, quoted
from normcheck.formats.base import ModelInfo
from normcheck.plan.model import Model
from normcheck.plan.plan import Plan
from normcheck.signature import TensorInfo
from normcheck.tensors.shapes import bind_shapes


def paired_original(plan: Plan, original: Model) -> Model:
    """The original with the outputs that pair with the plan's: by name, or else in order. Its inputs must be alike."""
    if plan.model.info.opaque or original.info.opaque:
        raise InputError("--reference-model needs two models whose files state their signatures.")
    theirs = {info.name: info for info in original.info.signature.inputs}
    for info in plan.model.info.signature.inputs:
        fed = replace(info, shape=plan.shapes[info.name], layout=None)
        if theirs.keys() != plan.shapes.keys() or not fed.fits(theirs[info.name]):
            takes = ", ".join(f"{name!r} as {one}" for name, one in theirs.items())
            raise InputError(
                f"the reference model must take the same inputs, but takes {takes}; not {info.name!r} as {fed}."
            )
    outputs, names = [info.name for info in original.info.signature.outputs], list(plan.model.outputs)
    if {*outputs, *original.info.inner}.issuperset(names):
        return original.returning(names)
    if plan.spec.outputs or len(outputs) != len(names):
        raise InputError(f"the reference model gives {quoted(outputs)}, and not {quoted(names)}. Choose with --output.")
    return original.returning(outputs)


def same_inputs(plan: Plan, other: ModelInfo) -> dict[str, str] | None:
    """The other model's name for each of the plan's inputs. None if it cannot take the same ones."""
    pairs = _paired_inputs(plan, other)
    if len(pairs) == len(plan.shapes) == len(other.signature.inputs) and all(a.fits(b) for a, b in pairs):
        return {a.name: b.name for a, b in pairs}
    return None


def nearest_shapes(plan: Plan, other: ModelInfo) -> dict[str, list[int]]:
    """Shapes for the other model's inputs: the plan's sizes, on each axis that it leaves open."""
    found = {}
    for ours, theirs in _paired_inputs(plan, other):
        sizes = plan.shapes[ours.name]
        declared = sizes if theirs.shape is None else theirs.shape
        if len(declared) == len(sizes):
            found[theirs.name] = [
                own if isinstance(own, int) else size for own, size in zip(declared, sizes, strict=True)
            ]
    return found if _takes(other, found) else {}


def shapes_like(plan: Plan, other: Plan) -> dict[str, tuple[int, ...]] | None:
    """The other plan's shapes under this one's names, where they differ from its own and its model can take them."""
    pairs = _paired_inputs(plan, other.model.info)
    shapes = plan.shapes | {ours.name: other.shapes[theirs.name] for ours, theirs in pairs}
    return shapes if shapes != plan.shapes and _takes(plan.model.info, shapes) else None


def _paired_inputs(plan: Plan, other: ModelInfo) -> list[tuple[TensorInfo, TensorInfo]]:
    """The plan's inputs at its shapes, each with the other model's: by name, or else in order."""
    ours = [replace(info, shape=plan.shapes[info.name]) for info in plan.model.info.signature.inputs]
    theirs = {info.name: info for info in other.signature.inputs}
    if len(ours) == len(theirs) and theirs.keys() != plan.shapes.keys():
        return list(zip(ours, theirs.values(), strict=True))
    return [(info, theirs[info.name]) for info in ours if info.name in theirs]


def _takes(model: ModelInfo, shapes: Mapping[str, Sequence[int]]) -> bool:
    try:
        bind_shapes(model, shapes)
    except InputError:
        return False
    return True
