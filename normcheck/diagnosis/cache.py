"""Finding the node at which a step of an ONNX decoder parts from a pass over the whole text.

Both calls give all their inner tensors. A tensor of the step should equal the whole pass's at the last position. From
the logits, the search goes upstream through those that do not, as far as it can.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from normcheck.diagnosis.recorded_steps import StepCall
from normcheck.formats.onnx.proto import outline
from normcheck.plan.model import stage
from normcheck.runtimes.decoder import call_inputs, empty_cache
from normcheck.runtimes.wiring import Wiring
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.results import BlamedNode, Diagnosis
from normcheck.schema.targets import Target
from normcheck.signature import Array, TensorInfo

_TOLERANCE = {"f32": 2e-4, "f16": 2e-2, "bf16": 1e-1}
# Masks of any size hide a token alike.
_MASKED = 1e4
# All inner tensors of a longer text would take gigabytes.
LONGEST_TEXT = 256


def explain_cache(
    diagnosis: Diagnosis, call: StepCall, text: list[int], runtime: Target, supervision: Supervision
) -> None:
    """Add the node to a diagnosis, if one is found. `call` is the step that takes the last token of the text."""
    model, wiring = call.model, call.model.wiring
    assert wiring
    exposed = replace(
        model, outputs=model.outputs | {name: TensorInfo(name) for name in model.info.inner}, staged=False
    )
    with stage(exposed) as staged, Session(runtime, supervision).started() as session:
        session.open(staged.setup(runtime, call.inputs))
        step = call.inputs | session.infer(call.inputs)
        whole = session.infer(call_inputs(wiring, text, 0) | empty_cache(wiring))
    nodes = outline(model.path).graph.node
    makers = {name: node for node in nodes for name in node.output}
    order = {name: place for place, name in enumerate(makers)}
    tolerance = _TOLERANCE[model.info.precision]

    def differs(name: str) -> bool:
        return name in whole and _differs(step[name], whole[name], len(text), tolerance)

    if stale := _stale(wiring, step, whole, len(text), tolerance):
        _blame(diagnosis, makers.get(stale), f"the cache is not updated: {stale!r} lacks what earlier steps gave it")
    elif differs(name := wiring.logits):
        while earlier := [one for one in makers[name].input if differs(one)]:
            name = min(earlier, key=order.__getitem__)
        _blame(diagnosis, makers[name], _in_words(name, step[name], whole[name], len(text)))


def _stale(
    wiring: Wiring, step: Mapping[str, Array], whole: Mapping[str, Array], length: int, tolerance: float
) -> str | None:
    """The first output whose entries, as the step takes them, are not those of the whole pass."""
    for one in wiring.carried:
        if one.axis is not None:
            right = np.take(whole[one.present], range(min(length - 1, whole[one.present].shape[one.axis])), one.axis)
            if step[one.past].shape[one.axis] != length - 1 or not _are_close(step[one.past], right, tolerance):
                return one.present
    return None


def _differs(step: Array, whole: Array, length: int, tolerance: float) -> bool:
    """Only a tensor that has an axis for the positions can be compared. Sizes differ rightly."""
    tail = _at_the_end(step, whole, length)
    return tail is not None and not _are_close(step, tail, tolerance)


def _at_the_end(step: Array, whole: Array, length: int) -> Array | None:
    if step.ndim != whole.ndim or length not in whole.shape or not step.size or step.dtype.kind not in "biuf":
        return None
    sizes = list(zip(step.shape, whole.shape, strict=True))
    if any(ours != theirs and (ours, theirs) != (1, length) for ours, theirs in sizes):
        return None
    return whole[tuple(slice(-ours, None) for ours, _ in sizes)]


def _are_close(one: Array, other: Array, tolerance: float) -> bool:
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    one, other = (np.nan_to_num(x.astype(np.float64)).clip(-_MASKED, None) for x in (one, other))
    return bool(np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other))


def _in_words(name: str, step: Array, whole: Array, length: int) -> str:
    right = _at_the_end(step, whole, length)
    assert right is not None
    if step.size == 1:
        return (
            f"{name!r} is {step.item():g} in the step, and {right.item():g} in the whole pass, as for a wrong position"
        )
    if step.size == length == step.shape[-1]:
        return f"{name!r} differs for {np.count_nonzero(step != right)} of {length} tokens, as for a wrong mask"
    return f"{name!r} is the first tensor that differs from the whole pass's"


def _blame(diagnosis: Diagnosis, node: NodeProto | None, finding: str) -> None:
    diagnosis.message = f"There, {finding}."
    if node:
        name = node.name or node.output[0]
        diagnosis.cause, diagnosis.nodes, diagnosis.complete = "node", [name], True
        diagnosis.details = [BlamedNode(name=name, operator=node.op_type, domain=node.domain, attributes={})]
        diagnosis.message += f" It comes from node {name!r} ({node.op_type})."
