"""What an original says of the inputs of its conversion. It has the last word, since the conversion may be wrong."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import helper

from normcheck.errors import InputError
from normcheck.formats import pt2
from normcheck.formats.base import InputRole, ModelInfo
from normcheck.formats.sketch import Body, Sketch, Step
from normcheck.plan.matching import moved
from normcheck.plan.model import Model
from normcheck.plan.pairs import Counterpart, Pairing
from normcheck.runtimes.torch import formulas
from normcheck.signature import Signature, TensorInfo
from normcheck.tensors.shapes import is_named_mask


def guided(model: ModelInfo, source: Model, pairing: Pairing, settled: Mapping[str, Sequence[int]]) -> ModelInfo:
    """The model's facts with the original's graph, and with its sizes and their names where the model has none.

    The inputs and sizes that are `settled` by the user stay as they are declared.
    """
    original = source.info
    theirs = {info.name: info for info in original.signature.inputs}
    if len(pairing.inputs) != len(model.signature.inputs):
        return model
    if source.format.is_pytorch:
        return _guided_by_pytorch(model, source, pairing, settled)
    inputs = tuple(
        info if info.name in settled else _narrowed(info, theirs[its.name], its, settled)
        for info in model.signature.inputs
        for its in [pairing.inputs[info.name]]
    )
    roles = {
        name: role
        for name, its in pairing.inputs.items()
        if (role := original.roles.get(its.name)) and not (its.axes and role.sizes)
    }
    return replace(
        model,
        signature=Signature(inputs, model.signature.outputs),
        sketch=_fed_through(original.sketch, pairing) if original.sketch else model.sketch,
        noise_can_be_fixed=model.noise_can_be_fixed and original.noise_can_be_fixed,
        roles=roles | dict(model.roles),
    )


def _guided_by_pytorch(
    model: ModelInfo, source: Model, pairing: Pairing, settled: Mapping[str, Sequence[int]]
) -> ModelInfo:
    """Each free axis gets the original's size, symbol or formula, and each input the original's role.

    A live module has no graph, so the export's own says which values and first sizes suit it. It is never asked for
    other sizes, since it would choose the very one that tracing has frozen.
    """
    original = source.info
    theirs = {info.name: info for info in original.signature.inputs}
    inputs, roles, fixed = [], dict(model.roles), dict[str, int]()
    for info in model.signature.inputs:
        its = theirs[(counterpart := pairing.inputs[info.name]).name]
        others = moved(its, np.argsort(counterpart.axes).tolist() if counterpart.axes else None).shape
        shape = info.shape
        if others is not None and len(shape or others) == len(others):
            pairs = list(zip(shape or [None] * len(others), others, strict=True))
            fixed |= {other: own for own, other in pairs if isinstance(own, int) and isinstance(other, str)}
            shape = tuple(own if isinstance(own, int) or other is None else other for own, other in pairs)
        # Pairing refuses a shape of the user's that does not fit, and names both models.
        fits = info.name not in settled or TensorInfo("", shape=tuple(settled[info.name])).shape_fits(
            TensorInfo("", shape=shape)
        )
        inputs.append(replace(info, shape=shape) if fits else info)
        role = original.roles.get(its.name, InputRole())
        if is_named_mask(its) and (len(shape or ()) <= 2 or "float" not in (its.dtype or "")):
            by_name = role.marks_padding is None and "padding" in its.name.lower()
            role = replace(role, mask=True, marks_padding=by_name or role.marks_padding)
        roles |= {info.name: role} if role != InputRole() else {}
    ranges = dict(original.size_ranges)
    # Where the export has fixed a size, the other inputs that share it must follow. Pairing refuses what cannot be.
    with suppress(ValueError):
        ranges |= {name: (size, size) for name, size in formulas.bind(fixed).items() if name in ranges}
    return replace(
        model,
        signature=Signature(tuple(inputs), model.signature.outputs),
        sketch=None if source.format is pt2.FORMAT else model.sketch,
        may_be_frozen=True,
        roles=roles,
        size_ranges=ranges,
        traced_sizes=original.traced_sizes,
        unused_inputs=frozenset(name for name, its in pairing.inputs.items() if its.name in original.unused_inputs),
    )


def in_its_terms(
    shapes: Mapping[str, Sequence[int]], model: ModelInfo, guided: ModelInfo, flag: str
) -> dict[str, list[int]]:
    """Shapes and sizes by the model's names, under the names that its dimensions have once it is `guided`."""
    found: dict[str, list[int]] = {}
    for name, sizes in shapes.items():
        places = [
            (info, new)
            for info, other in zip(model.signature.inputs, guided.signature.inputs, strict=True)
            for old, new in zip(info.shape or (), other.shape or (), strict=False)
            if old == name and name not in model.input_names
        ]
        for info, new in places:
            if isinstance(new, int) and [new] != list(sizes):
                raise InputError(f"{flag} {name}: the original takes only {new} there, in input {info.name!r}.")
        renamed = [new for _, new in places if isinstance(new, str)] if places else [name]
        found |= {new: list(sizes) for new in renamed}
    return found


def _narrowed(info: TensorInfo, theirs: TensorInfo, its: Counterpart, settled: Collection[str]) -> TensorInfo:
    if info.shape is None or theirs.shape is None or len(info.shape) != len(theirs.shape):
        return info
    others = [theirs.shape[axis] for axis in np.argsort(its.axes)] if its.axes else theirs.shape
    shape = (
        other if own is None or (isinstance(own, str) and own not in settled and isinstance(other, int)) else own
        for own, other in zip(info.shape, others, strict=True)
    )
    return replace(info, shape=tuple(shape))


def _fed_through(sketch: Sketch, pairing: Pairing) -> Sketch:
    """The original's sketch, behind steps that turn the conversion's inputs into its own."""
    steps, inputs = [], {}
    for name, its in pairing.inputs.items():
        tensor = sketch.inputs.get(its.name, its.name)
        if its.dtype and its.dtype != "bfloat16":
            to = helper.np_dtype_to_tensor_dtype(np.dtype(its.dtype))
            steps.append(Step("Cast", [tensor := f"{tensor}\0"], [tensor[:-1]], {"to": to}))
        if its.axes:
            steps.append(Step("Transpose", [tensor := f"{tensor}\0"], [tensor[:-1]], {"perm": list(its.axes)}))
        inputs[name] = tensor
    return replace(sketch, body=Body([*reversed(steps), *sketch.body.steps], sketch.body.outputs), inputs=inputs)
