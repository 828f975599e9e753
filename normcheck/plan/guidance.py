"""What an original says of the inputs of its conversion. It has the last word, since the conversion may be wrong."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from onnx import helper

from normcheck.formats.base import ModelInfo
from normcheck.formats.sketch import Body, Sketch, Step
from normcheck.plan.pairs import Counterpart, Pairing
from normcheck.signature import Signature, TensorInfo


def guided(model: ModelInfo, original: ModelInfo, pairing: Pairing, settled: Collection[str]) -> ModelInfo:
    """The model's facts with the original's graph, and with its sizes and their names where the model has none.

    The inputs and sizes that are `settled` by the user stay as they are declared.
    """
    theirs = {info.name: info for info in original.signature.inputs}
    if len(pairing.inputs) != len(model.signature.inputs):
        return model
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
