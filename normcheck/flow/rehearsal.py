"""A rehearsal: a run of a model's sketch that computes every shape, and the values of small tensors.

ONNX infers each step's shapes. Its own pass over a whole graph would not do: that loses track of sizes at the first
Where, Div or Range that computes one, and cannot follow the branch that an If takes.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto, defs, helper, numpy_helper, shape_inference

from normcheck.flow.demands import Demand, broken_demand
from normcheck.flow.folding import fold
from normcheck.formats.sketch import LIKE_ITS_INPUT, MOST_KNOWN_VALUES, Body, Known, Sketch, Step
from normcheck.signature import Array, Tensors

_UNKNOWN = Known()
# Shape inference reads the values of shapes, axes and pads, and none of those is longer.
_MOST_INFERENCE_VALUES = 16
_MOST_REMEMBERED = 20_000
# ONNX Runtime's own operators whose first output is like their first input. ONNX cannot infer them.
_LIKE_FIRST_INPUT = {
    "BiasGelu", "FastGelu", "Gelu", "GroupNorm", "QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax", "QuickGelu",
    "RotaryEmbedding", "SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
    LIKE_ITS_INPUT,
}  # fmt: skip


class Misfit(NamedTuple):
    """The first step that cannot take its inputs' sizes."""

    # The number of steps before it.
    place: int
    # None where only shape inference objects.
    demand: Demand | None = None
    # Every step can, but an output has no elements.
    is_empty_output: bool = False


@dataclass
class Rehearsal:
    """What one rehearsal found. It ends at a misfit."""

    tensors: dict[str, Known]
    misfit: Misfit | None = None
    # The side that each If took, for those whose condition could be told, and the Ifs whose condition could not.
    taken: dict[Step, bool] = field(default_factory=dict)
    undecided: list[Step] = field(default_factory=list)
    steps: int = 0

    def largest(self) -> int:
        """The number of elements of the largest tensor that was computed."""
        return max((_count(one) or 0 for one in self.tensors.values()), default=0)


class _MisfitError(Exception):
    def __init__(self, demand: Demand | None = None) -> None:
        self.demand = demand


class Rehearser:
    """Rehearses one sketch. It remembers each step's result, since layers repeat, and so do rehearsals."""

    def __init__(self, sketch: Sketch, conditions: frozenset[str] = frozenset()) -> None:
        """`conditions` are the tensors that decide an If. Their values are computed whatever their size."""
        self._sketch, self._conditions = sketch, conditions
        self._kinds: dict[Step, Step] = {}
        self._examples: dict[Hashable, Step] = {}
        self._inferred: dict[Hashable, list[Known] | _MisfitError] = {}

    def rehearse(self, inputs: Mapping[str, Known], told: Tensors | None = None) -> Rehearsal:
        """Rehearse on the model's inputs, by its names. `told` has conditions that only a real run can compute."""
        if len(self._inferred) > _MOST_REMEMBERED:
            self._inferred = {}
        found = Rehearsal(
            {self._sketch.inputs[name]: one for name, one in inputs.items() if name in self._sketch.inputs}
        )
        try:
            self._run(self._sketch.body, found, told or {}, certain=True)
        except _MisfitError as error:
            found.misfit = Misfit(found.steps, error.demand)
            return found
        has_empty_input = any(_count(one) == 0 for one in inputs.values())
        if not has_empty_input and any(_count(found.tensors.get(name)) == 0 for name in self._sketch.body.outputs):
            found.misfit = Misfit(found.steps + 1, Demand("least", 0, 1), is_empty_output=True)
        return found

    def _run(self, body: Body, found: Rehearsal, told: Tensors, *, certain: bool) -> None:
        """Run a body's steps. If it is not `certain` to run at all, its misfits do not count."""
        tensors, constants = found.tensors, self._sketch.constants
        for step in body.steps:
            inputs = [tensors.get(name) or constants.get(name, _UNKNOWN) for name in step.inputs]
            found.steps += 1
            try:
                if step.bodies:
                    outputs = self._branch(step, inputs, found, told, certain=certain)
                else:
                    outputs = self._outputs(step, inputs)
            except _MisfitError:
                if certain:
                    raise
                outputs = []
            for place, name in enumerate(step.outputs):
                known = outputs[place] if place < len(outputs) else _UNKNOWN
                tensors[name] = known if known.shape is not None else self._declared(name, known)

    def _declared(self, name: str, known: Known) -> Known:
        declared = self._sketch.declared.get(name, _UNKNOWN)
        return Known(known.dtype or declared.dtype, declared.shape)

    def _branch(
        self, step: Step, inputs: list[Known], found: Rehearsal, told: Tensors, *, certain: bool
    ) -> list[Known]:
        def outputs(body: Body) -> list[Known]:
            return [found.tensors.get(name) or self._sketch.constants.get(name, _UNKNOWN) for name in body.outputs]

        is_if = step.operator == "If" and len(step.bodies) == 2 and len(inputs) == 1
        condition = told.get(step.inputs[0], inputs[0].value) if is_if else None
        if condition is not None and condition.size == 1:
            side = bool(condition.item())
            if certain:
                found.taken[step] = side
            self._run(step.bodies[not side], found, told, certain=certain)
            return outputs(step.bodies[not side])
        if is_if and certain:
            found.undecided.append(step)
        for body in step.bodies:
            self._run(body, found, told, certain=False)
        if not is_if:
            return []
        pairs = zip(*map(outputs, step.bodies), strict=False)
        return [Known(one.dtype, one.shape if one.shape == other.shape else None) for one, other in pairs]

    def _outputs(self, step: Step, inputs: list[Known]) -> list[Known]:
        key = (self._kind(step), *((one.dtype, one.shape, _bytes(one.value)) for one in inputs))
        if (outputs := self._inferred.get(key)) is None:
            try:
                outputs = self._infer(step, inputs)
            except _MisfitError as error:
                outputs = error
            self._inferred[key] = outputs
        if isinstance(outputs, _MisfitError):
            raise _MisfitError(outputs.demand)
        if step.operator == "Gather" and (demand := broken_demand(step, inputs)):  # its key lacks long indices
            raise _MisfitError(demand)
        count = _count(outputs[0]) if outputs and not step.domain else None
        if count is not None and count <= self._most_values(step, inputs):
            with suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                return [Known(*outputs[0][:2], fold(step, inputs, outputs[0])), *outputs[1:]]
        return outputs

    def _most_values(self, step: Step, inputs: list[Known]) -> int:
        if step.outputs[0] not in self._conditions:
            return MOST_KNOWN_VALUES
        return max(MOST_KNOWN_VALUES, *(one.value.size for one in inputs if one.value is not None), 0)

    def _kind(self, step: Step) -> Step:
        """The first step that does the same as this one."""
        if (kind := self._kinds.get(step)) is None:
            what = step.domain, step.operator, repr(step.attributes) if step.domain != "ai.onnx.ml" else step
            kind = self._examples.setdefault((*what, *map(bool, step.inputs), len(step.outputs)), step)
            self._kinds[step] = kind
        return kind

    def _infer(self, step: Step, inputs: list[Known]) -> list[Known]:
        inputs = [one if _bytes(one.value) is not None else Known(*one[:2]) for one in inputs]
        if demand := broken_demand(step, inputs):
            raise _MisfitError(demand)
        try:
            if step.operator in _LIKE_FIRST_INPUT:
                first = Known(*inputs[0][:2])
                return [first, _UNKNOWN, _UNKNOWN, first] if step.operator.startswith("Skip") else [first]
            if step.operator == "MatMulNBits":
                return [Known(inputs[0].dtype, inputs[0].shape and (*inputs[0].shape[:-1], step.attributes["N"]))]
            return _infer_with_onnx(step, inputs, self._sketch.opsets[step.domain])
        except shape_inference.InferenceError as error:
            # No other sizes would mend a rank, of which runtimes forgive many.
            is_about_sizes = "ShapeInferenceError" in str(error) and "rank" not in str(error).lower()
            if is_about_sizes and all(_count(one) is not None for one in inputs if one.dtype):
                raise _MisfitError from None
        except Exception:  # ONNX does not know the operator, or the node is not as its schema says
            pass
        return []


def _infer_with_onnx(step: Step, inputs: Sequence[Known], opset: int) -> list[Known]:
    names = [name and f"in{place}" for place, name in enumerate(step.inputs)]
    given = {name: one for name, one in zip(names, inputs, strict=True) if name}
    if step.domain == "ai.onnx.ml" or not all(one.dtype for one in given.values()):
        return []
    attributes = {
        name: numpy_helper.from_array(value.value) if isinstance(value, Known) and value.value is not None else value
        for name, value in step.attributes.items()
    }
    node = helper.make_node(step.operator, names, [f"out{n}" for n in range(len(step.outputs))], domain=step.domain)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items() if value != [])
    types = shape_inference.infer_node_outputs(
        defs.get_schema(step.operator, opset, step.domain),
        node,
        {name: helper.make_tensor_type_proto(one.dtype, one.shape) for name, one in given.items()},
        {name: numpy_helper.from_array(one.value) for name, one in given.items() if one.value is not None},
        opset_imports=[helper.make_opsetid(step.domain, opset)],
    )
    return [_known(types[name]) if name in types else _UNKNOWN for name in node.output]


def _known(found: TypeProto) -> Known:
    tensor = found.tensor_type
    sizes = tuple(size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim)
    if any(size and size < 0 for size in sizes):
        raise shape_inference.InferenceError("ShapeInferenceError: a size is negative")
    return Known(tensor.elem_type, sizes if tensor.HasField("shape") else None)


def known_input(dtype: str | None, shape: tuple[int, ...], value: Array | None) -> Known:
    """One of the model's inputs, for a rehearsal."""
    try:
        return Known(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape, value)
    except (TypeError, ValueError):
        return Known(0, shape)


def _bytes(value: Array | None) -> bytes | None:
    is_short = value is not None and value.size <= _MOST_INFERENCE_VALUES and value.dtype.kind in "biuf"
    return value.tobytes() if value is not None and is_short else None


def _count(known: Known | None) -> int | None:
    shape: Any = known and known.shape
    return None if shape is None or None in shape else math.prod(shape)
