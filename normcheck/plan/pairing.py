"""Pairing a job's model with another one, its original or its base: which tensors correspond, and at which shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from normcheck.errors import InputError, quoted
from normcheck.formats.base import ModelInfo
from normcheck.plan import exports
from normcheck.plan.matching import Channels, axes_for, converts_to, fitting_channels, match, moved
from normcheck.plan.model import Model
from normcheck.plan.pairs import Counterpart, Pairing
from normcheck.plan.plan import Plan
from normcheck.signature import TensorInfo
from normcheck.tensors.shapes import bind_shapes, misfit

_BY_LAYOUTS: dict[tuple[str | None, str | None], Channels] = {
    ("NHWC", "NCHW"): "last",
    ("NCHW", "NHWC"): "first",
    ("NHWC", "NHWC"): "same",
    ("NCHW", "NCHW"): "same",
}


def with_original(plan: Plan, original: Model) -> Plan:
    """The plan, with its expected outputs coming from another model. One that does not pair raises `InputError`."""
    pairing = _with_outputs(inputs_of_original(plan, original), plan, original)
    original = original.returning([pairing.outputs[name].name for name in plan.model.outputs])
    return replace(plan, original=original, pairing=pairing)


def inputs_of_original(plan: Plan, original: Model) -> Pairing:
    """How a model of `--reference-model` takes the plan's inputs. One that cannot raises `InputError`."""
    if plan.model.info.opaque or original.info.opaque:
        raise InputError("--reference-model needs two models whose files state their signatures.")
    inputs = same_inputs(plan, original, may_drop=original.format.is_pytorch)
    if inputs is None:
        fed = [replace(info, shape=plan.shapes[info.name]) for info in plan.model.info.signature.inputs]
        raise InputError(
            f"{original.filename} must take the same inputs, but takes {_described(original.info.signature.inputs)}; "
            f"not {_described(fed)}."
        )
    for drawer in plan.drawers if original.info.size_ranges else ():
        shapes = drawer.shapes(drawer.first) | {name: array.shape for name, array in drawer.given.items()}
        theirs = {
            its.name: [shapes[name][axis] for axis in its.axes or range(len(shapes[name]))]
            for name, its in inputs.inputs.items()
        }
        if problem := misfit(original.info, theirs):
            raise InputError(f"{original.filename} does not take these inputs: {problem}")
    return inputs


def same_inputs(plan: Plan, other: Model, *, may_drop: bool = False) -> Pairing | None:
    """How the other model takes the plan's inputs. None if it cannot. With `may_drop`, it may take more."""
    pairing, theirs = paired_inputs(plan, other), {info.name: info for info in other.info.signature.inputs}
    if len(pairing.inputs) != len(plan.shapes) or (pairing.dropped and not may_drop):
        return None
    for info in plan.model.info.signature.inputs:
        counterpart = pairing.inputs[info.name]
        fed, wanted = moved(replace(info, shape=plan.shapes[info.name]), counterpart.axes), theirs[counterpart.name]
        if not (fed.shape_fits(wanted) and converts_to(fed, wanted)):
            return None
    return pairing


def paired_inputs(plan: Plan, other: Model) -> Pairing:
    """The counterparts of those inputs that have one, whether or not they take the plan's shapes."""
    ours, theirs = plan.model.info.signature.inputs, other.info.signature.inputs
    keeps_order, unsure, misplaced = exports.keeps_order(plan.model, other), list[str](), list[str]()
    if keeps_order:
        found, misplaced = exports.match_inputs(plan.model, other)
    else:
        found, unsure = match(ours, theirs)
    if len(ours) == len(theirs):
        found |= _rest_in_order(ours, theirs, found)
    guesses = [_by_order("input", unsure, found)] if unsure else []
    usual = _BY_LAYOUTS[plan.model.format.usual_layout, other.format.usual_layout]
    inputs = {}
    for info in (info for info in ours if info.name in found):
        its, shape = found[info.name], plan.shapes[info.name]
        ways = fitting_channels(info, its)
        # An exporter changes no layout unless it is asked to, and then the declared sizes show it.
        ways = {"same": 0} if keeps_order and "same" in ways else ways
        fed = fitting_channels(replace(info, shape=shape), its)
        ways = {way: ways[way] for way in ways if way in fed} or ways
        layouts = info.layout or plan.model.format.usual_layout, its.layout or other.format.usual_layout
        # Three axes are as likely tokens as channels.
        channels, sure = _channels(info, its, ways, _BY_LAYOUTS.get(layouts, usual) if len(shape) > 3 else "same")
        if not sure and (info.name != its.name or plan.model.format is not other.format):
            guesses.append(_by_layout("input", info.name, channels))
        dtype = its.as_held().dtype if converts_to(info, its) and not info.dtype_fits(its) else None
        inputs[info.name] = Counterpart(its.name, axes_for(channels, len(shape)), dtype)
    dropped = tuple(info.name for info in theirs if info not in found.values())
    faults = tuple(exports.faults(plan.model, other, dropped, misplaced))
    return Pairing(inputs, guesses=tuple(guesses), keeps_order=keeps_order, dropped=dropped, faults=faults)


def _with_outputs(pairing: Pairing, plan: Plan, original: Model) -> Pairing:
    found, unsure, lost = _matched_outputs(plan, original)
    guesses = [_by_order("output", unsure, found)] if unsure else []
    turned = [one.axes for one in pairing.inputs.values() if one.axes]
    converted = bool(turned) or (plan.model.format is not original.format and not pairing.keeps_order)
    outputs = {}
    for name, info in plan.model.outputs.items():
        its = found[name]
        rank = len(info.shape or its.shape or ())
        ways = fitting_channels(info, its)
        # Without any other sign of a change of layout, a transposed output is a fault.
        if not (converted or (info.layout and its.layout)):
            ways = {}
        like_inputs = (way for way in ways if axes_for(way, rank) in turned)
        channels, sure = _channels(info, its, ways, next(like_inputs, "same"))
        if not sure:
            guesses.append(_by_layout("output", name, channels))
        if its.name != name and name in original.info.inner and not original.format.is_pytorch:
            guesses.append(f"{name!r} is an inner tensor of {original.filename}, which goes on to {its.name!r}.")
        outputs[name] = Counterpart(its.name, axes_for(channels, rank))
    if original.format.is_pytorch:
        noise = exports.new_noise(plan.model, original, {name: its.name for name, its in outputs.items()})
        pairing = replace(pairing, faults=(*pairing.faults, *noise))
    return replace(pairing, outputs=outputs, lost=lost, unsure=tuple(unsure), guesses=(*pairing.guesses, *guesses))


def _matched_outputs(plan: Plan, original: Model) -> tuple[dict[str, TensorInfo], list[str], tuple[str, ...]]:
    """The original's tensor for each compared output, those that only order decided, and the original's lost ones.

    An inner tensor stands in only if `--output` names it or the model has outputs to spare. Otherwise a model that
    lost its last node would be compared with what its original had before that node.
    """
    ours, theirs = plan.model.info.signature.outputs, original.info.signature.outputs
    final = {info.name: info for info in theirs}
    known = {**original.info.inner, **final}
    invented = plan.model.info.invented_names | original.info.invented_names
    if plan.model.format.is_pytorch or original.format.is_pytorch:
        # Each export numbers its nodes anew, so an output may have the name of quite another tensor in the other file.
        known = {name: info for name, info in known.items() if not any(name == own.name for own in ours)}
    spare = [info.name for info in reversed(ours) if info.name in known and info.name not in final]
    found = {
        name: known[name] for name in (*plan.spec.outputs, *spare[: max(len(ours) - len(theirs), 0)]) if name in known
    }
    ours, theirs = (tuple(info for info in side if info.name not in found) for side in (ours, theirs))
    if exports.keeps_order(plan.model, original):
        matched, unsure = exports.match_outputs(ours, theirs, invented), list[str]()
    else:
        matched, unsure = match(ours, theirs)
    found |= matched | (_rest_in_order(ours, theirs, matched) if len(ours) == len(theirs) else {})
    found |= {name: known[name] for name in plan.model.outputs if name in known and name not in found}
    if alone := [name for name in plan.model.outputs if name not in found]:
        gives = quoted(final)
        raise InputError(f"{original.filename} gives {gives}, and nothing like {quoted(alone)}. Choose with --output.")
    taken = {info.name for info in found.values()}
    lost = () if plan.spec.outputs else tuple(name for name in final if name not in taken)
    return found, [name for name in unsure if name in plan.model.outputs], lost


def _rest_in_order(
    ours: Sequence[TensorInfo], theirs: Sequence[TensorInfo], found: Mapping[str, TensorInfo]
) -> dict[str, TensorInfo]:
    """Pair what does not fit, so that the difference can be shown."""
    names = (info.name for info in ours if info.name not in found)
    return dict(zip(names, (info for info in theirs if info not in found.values()), strict=True))


def _channels(
    ours: TensorInfo, theirs: TensorInfo, ways: Mapping[Channels, int], likely: Channels
) -> tuple[Channels, bool]:
    """One of the ways that fit, and whether the files show it: by known layouts, or else by sizes."""
    if (stated := _BY_LAYOUTS.get((ours.layout, theirs.layout))) and stated in ways:
        return stated, True
    best = [way for way, score in ways.items() if score == max(ways.values())] or ["same"]
    return likely if likely in best else best[0], len(best) == 1


def _by_order(side: str, names: Sequence[str], found: Mapping[str, TensorInfo]) -> str:
    pairs = ", ".join(f"{name!r} with {found[name].name!r}" for name in names[:8])
    return f"Only their order pairs these {side}s: {pairs}. If that is wrong, name them alike in both models."


def _by_layout(side: str, name: str, channels: Channels) -> str:
    taken = "the same layout in both models" if channels == "same" else f"its channels {channels}, unlike the other's"
    return f"The sizes of {side} {name!r} do not show its layout. It was taken to have {taken}."


def _described(infos: Sequence[TensorInfo]) -> str:
    return ", ".join(f"{info.name!r} as {info}" for info in infos) or "none"


def nearest_shapes(plan: Plan, other: Model) -> dict[str, list[int]]:
    """Shapes for the other model's inputs: the plan's sizes, on each axis that it leaves open."""
    found, theirs = {}, {info.name: info for info in other.info.signature.inputs}
    for name, its in paired_inputs(plan, other).inputs.items():
        sizes = [plan.shapes[name][axis] for axis in its.axes or range(len(plan.shapes[name]))]
        declared = sizes if (shape := theirs[its.name].shape) is None else shape
        if len(declared) == len(sizes):
            found[its.name] = [own if isinstance(own, int) else size for own, size in zip(declared, sizes, strict=True)]
    return found if _takes(other.info, found) else {}


def shapes_like(plan: Plan, other: Model, theirs: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]] | None:
    """The other model's shapes in the plan's terms, where they differ from its own and its model can take them."""
    shapes = dict(plan.shapes)
    for name, its in paired_inputs(plan, other).inputs.items():
        sizes = theirs.get(its.name, ())
        if len(sizes) == len(shapes[name]):
            shapes[name] = tuple(sizes[axis] for axis in np.argsort(its.axes)) if its.axes else tuple(sizes)
    return shapes if shapes != plan.shapes and _takes(plan.model.info, shapes) else None


def _takes(model: ModelInfo, shapes: Mapping[str, Sequence[int]]) -> bool:
    try:
        bind_shapes(model, shapes)
    except InputError:
        return False
    return True
